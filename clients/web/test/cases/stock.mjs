// The frameworks' own clients, unchanged but for the one line, in a project that Vite has built.
import assert from "node:assert/strict";
import { join } from "node:path";
import { stockServer } from "../support/programs.mjs";
import { project } from "../support/project.mjs";
import { newHost, newNetwork, newOrigin, newPage } from "../support/rig.mjs";
import { site } from "../support/site.mjs";
import { sleep, until } from "../support/wait.mjs";

/** Two heartbeats of the slowest game, which is what it takes to learn their interval. */
const SETTLING = 7000;
/** Longer than any of these clients and servers waits for a heartbeat. */
const OUTAGE = 7500;

const RULES = {
  "socket.io": `error = '[{"error":"{reason}"}]'`,
};

/** With `hasPublicAddress`, the room is joined at another address than the one that the page asks. */
const playsThroughAnOutage = (game, hasPublicAddress) => async (t, browser) => {
  const host = newHost();
  const network = await newNetwork(t, host);
  const address = `${host}:${network.tcpPort}`;
  const server = await stockServer(t, game, { cors: { origin: true }, pingTimeout: 5000, publicAddress: hasPublicAddress && address });
  const rules = `protocol = "${game}"\n${RULES[game] ?? ""}`;
  const origin = await newOrigin(t, { host, network, upstream: server.address, rules });
  network.tcpTarget = origin.port;
  network.udpTarget = origin.udpPort;
  const port = await site(t, host, join(await project(), "dist"));
  const page = await newPage(t, browser, `http://${host}:${port}/index.html`);
  await page.evaluate((game, address) => play(game, address), game, hasPublicAddress ? server.address : address);
  assert.deepEqual(await page.evaluate(() => call("buy")), { purchases: 1 });
  await sleep(SETTLING);

  network.cut();
  await page.evaluate(() => void (window.purchase = call("buy")));
  server.push(1);
  await sleep(OUTAGE);
  network.restore();
  await until(() => page.evaluate(() => seen.pushes.length + seen.drops > 0));
  assert.deepEqual([await page.evaluate(() => seen.drops), server.hasSeenDrop()], [0, false]);
  assert.deepEqual(await page.evaluate(() => purchase), { purchases: 2 });
  assert.deepEqual(await page.evaluate(() => call("buy")), { purchases: 3 });
  const { pushes, drops, outages } = await page.evaluate(() => seen);
  assert.deepEqual([pushes, drops, [...new Set(outages)]], [[1], 0, [address]]);
};

export const cases = {
  "Socket.IO, which starts on polling": playsThroughAnOutage("socket.io"),
  "Colyseus": playsThroughAnOutage("colyseus"),
  "Colyseus with publicAddress": playsThroughAnOutage("colyseus", true),
  "SignalR": playsThroughAnOutage("signalr"),
  "Phoenix": playsThroughAnOutage("phoenix"),
  "Nakama": playsThroughAnOutage("nakama"),
  "JSON-RPC": playsThroughAnOutage("json-rpc"),
};

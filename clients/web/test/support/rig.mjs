// A page, a network that can be cut, an origin and a server.
import assert from "node:assert/strict";
import { randomInt } from "node:crypto";
import { Network } from "../../example/network.mjs";
import { freePort, tideover } from "./programs.mjs";
import { echoServer } from "./server.mjs";
import { site } from "./site.mjs";

/**
 * A loopback address for one test. Browsers keep cookies and failures for each host, and let only
 * one WebSocket to it connect at a time, so tests that shared one would disturb each other.
 */
export const newHost = () => `127.${randomInt(1, 255)}.${randomInt(1, 255)}.${randomInt(1, 255)}`;

export async function newNetwork(t, host) {
  const network = await new Network(host).listen();
  t.after(() => network.close());
  return network;
}

/** Starts an origin behind `network`, and gives the ports on which it listens. */
export async function newOrigin(t, { host, network, upstream, top = "state = 'memory'", rules = "" }) {
  const udpPort = await freePort(host);
  const config = `${top}
    [[proxy]]
    listen = "ws://${host}:0"
    upstream = "ws://${upstream}"
    edges = { udp = "${host}:${network.udpPort}", listen = "${host}:${udpPort}" }
    ${rules}`;
  return Object.assign(await tideover(t, config), { udpPort });
}

/** Opens `url` in a window of its own, since a tab behind another has its timers slowed. */
export async function newPage(t, browser, url) {
  const page = await browser.newPage({ type: "window" });
  const errors = [];
  // Puppeteer's own `pageerror` would count Firefox's notes on failed connections too.
  await page.evaluateOnNewDocument(() => {
    addEventListener("error", ({ message }) => console.error(`uncaught: ${message}`));
    addEventListener("unhandledrejection", ({ reason }) => console.error(`uncaught: ${reason}`));
  });
  page.on("console", (message) => {
    if (message.text().startsWith("uncaught")) errors.push(message.text());
    if (process.env.LOGS) console.log(`page: ${message.text()}`);
  });
  t.after(async () => {
    if (!page.isClosed()) await page.close();
    assert.deepEqual(errors, []);
  });
  await page.goto(url);
  return page;
}

/** A page from `host` that has loaded the plain script, and installed it for `hosts`. */
export async function installedPage(t, browser, host, hosts, query = "") {
  const page = await newPage(t, browser, `http://${host}:${await site(t, host)}/test/support/page.html${query}`);
  await page.evaluate((hosts) => Tideover.install({ hosts }), hosts);
  return page;
}

/** With the carrier "tcp", UDP is blocked. `url` leads through the origin, and `direct` past it. */
export async function newRig(t, browser, { carrier = "udp", rules, query } = {}) {
  const host = newHost();
  const [server, network] = await Promise.all([echoServer(t, host), newNetwork(t, host)]);
  const address = `${host}:${network.tcpPort}`;
  const [origin, page] = await Promise.all([
    newOrigin(t, { host, network, upstream: server.address, rules }),
    installedPage(t, browser, host, [address], query),
  ]);
  network.tcpTarget = origin.port;
  if (carrier === "udp") network.udpTarget = origin.udpPort;
  return { host, address, server, network, origin, page, url: `ws://${address}`, direct: `ws://${server.address}` };
}

/** Opens the page's global `socket`, and waits until it is on `carrier`. */
export const joinOn = (page, url, carrier) =>
  page.evaluate(async (url, carrier) => reach((window.socket = await join(url)), carrier), url, carrier);

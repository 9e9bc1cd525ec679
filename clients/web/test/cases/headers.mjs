// Cookies and Origin reach the server as they would directly, and a page has no say in them.
import assert from "node:assert/strict";
import { once } from "node:events";
import WebSocket from "ws";
import { installedPage, newHost, newRig } from "../support/rig.mjs";
import { until } from "../support/wait.mjs";

const COOKIES = ["secret=1; HttpOnly; Path=/; SameSite=Strict", "room=2; Path=/play", "shop=3; Path=/shop", "deep=4; Path=/play/deep"];
const asQuery = (cookies) => `?${new URLSearchParams(cookies.map((cookie) => ["cookie", cookie]))}`;

/** Opens `path` directly and through the link. The server must see the same, which is returned. */
async function compare({ server, url, direct }, page, path) {
  const openBoth = async (direct, url) => {
    await join(direct, [], BrowserWebSocket);
    return (await join(url)).link.state;
  };
  assert.notEqual(await page.evaluate(openBoth, direct + path, url + path), "direct");
  const [own, ours] = server.sessions.splice(0).map(({ url, headers }) => {
    const { origin, cookie, "user-agent": agent, "accept-language": language } = headers;
    return { url, origin, cookie, agent, language };
  });
  assert.deepEqual(ours, own);
  return ours;
}

const counted = (text) => [text.length, ...Buffer.from(text)];

/** A hello, and an envelope that opens `channel` with headers of the sender's choice. See docs/link.md. */
function forgery(channel) {
  const headers = [2, ...["origin", "http://game", "cookie", "secret=1"].flatMap(counted)];
  return { hello: [2, 0, 1, 0, 0, 0], open: [0x83, 100, 0x47, channel, 0, 0, ...counted("/forged"), ...headers] };
}

/** Runs in the page. It sends the forgery on each kind of carrier, and waits for the origin's answers. */
async function forge(address, { hello, open }) {
  const [WELCOME, ANNOUNCEMENT] = [1, 3];
  // A refusal is the first fragment of channel 1, and has the status 403.
  const holdsRefusal = (packet) => /,(73,1,0|9,1,0,\d+(,\d+)?),147,3,/.test(packet.join());
  const isGreeting = (packet, kind) => packet[0] === 2 && packet[1] === kind;
  let announcement;

  const socket = await join(`ws://${address}/.tideover/link`, ["tideover"], BrowserWebSocket);
  socket.send(new Uint8Array(hello));
  for (let packet = []; !holdsRefusal(packet); ) {
    if (socket.heard.length === 0) await next(socket, "message");
    packet = new Uint8Array(await socket.heard.shift().arrayBuffer());
    if (isGreeting(packet, ANNOUNCEMENT)) announcement = packet;
    if (isGreeting(packet, WELCOME)) socket.send(new Uint8Array(open));
  }

  const serverCertificateHashes = [announcement.slice(-32), announcement.slice(-64, -32)].map((value) => ({ algorithm: "sha-256", value }));
  const transport = new WebTransport(`https://${window.udpAddress}/`, { serverCertificateHashes });
  await transport.ready;
  const [writer, reader] = [transport.datagrams.writable.getWriter(), transport.datagrams.readable.getReader()];
  writer.write(new Uint8Array(hello));
  for (let packet = []; !holdsRefusal(packet); ) {
    packet = (await reader.read()).value;
    if (isGreeting(packet, WELCOME)) writer.write(new Uint8Array(open));
  }

  const body = new Uint8Array([hello.length, ...hello, open.length, ...open]);
  await fetch(`http://${address}/.tideover/link`, { method: "POST", body });
}

export const cases = {
  async "cookies and Origin arrive as they do directly"(t, browser) {
    const rig = await newRig(t, browser, { query: asQuery(COOKIES) });
    const { page, url, server, address } = rig;
    const first = await compare(rig, page, "/play?token=a%20b");
    assert.deepEqual([first.cookie, first.origin], ["room=2; secret=1", new URL(page.url()).origin]);
    assert.equal((await compare(rig, page, "/")).cookie, "secret=1");
    assert.equal((await compare(rig, page, "/shop/")).cookie, "shop=3; secret=1");

    await page.evaluate(() => (document.cookie = "room=5; Path=/play"));
    assert.equal((await compare(rig, page, "/play")).cookie, "room=5; secret=1");

    // A cookie with no Path gets the folder of the URL that set it.
    const fromUpgrade = asQuery(["sticky=6; HttpOnly; Path=/", "near=7"]);
    await page.evaluate(async (url) => void (await join(url)), `${url}/lobby/join${fromUpgrade}`);
    assert.equal(server.sessions.pop().headers.host, address);
    assert.equal((await compare(rig, page, "/lobby/other")).cookie, "near=7; secret=1; sticky=6");
    assert.equal((await compare(rig, page, "/")).cookie, "secret=1; sticky=6");
    assert.equal(await page.evaluate(() => document.cookie), "");
  },

  async "a page on another site is seen as itself, and without the player's cookie"(t, browser) {
    const rig = await newRig(t, browser, { query: asQuery(COOKIES.slice(0, 1)) });
    const stranger = await installedPage(t, browser, newHost(), [rig.address]);
    const seen = await compare(rig, stranger, "/play?x=%0d%0aOrigin:%20http://game%0d%0aCookie:%20secret=1");
    assert.deepEqual([seen.origin, seen.cookie], [new URL(stranger.url()).origin, undefined]);
  },

  async "a page that speaks the link itself cannot supply headers"(t, browser) {
    const { server, network, host, address } = await newRig(t, browser);
    const stranger = await installedPage(t, browser, newHost(), []);
    await stranger.evaluate((address) => void (window.udpAddress = address), `${host}:${network.udpPort}`);
    await stranger.evaluate(forge, address, forgery(1));

    // The same packets work for a program, which could as well send those headers directly.
    const { hello, open } = forgery(1);
    const program = new WebSocket(`ws://${address}/.tideover/link`, { headers: { "tideover-edge": "1", te: "tideover" } });
    t.after(() => program.terminate());
    await once(program, "open");
    [hello, open].forEach((packet) => program.send(Buffer.from(packet)));
    await until(() => server.sessions.length > 0);
    assert.deepEqual(server.sessions.map(({ url, headers }) => [url, headers.cookie]), [["/forged", "secret=1"]]);
  },
};

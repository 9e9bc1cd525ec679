// Where there can be no link, the game plays as it did without tideover.
import assert from "node:assert/strict";
import { installedPage, newHost, newRig } from "../support/rig.mjs";
import { echoServer, refuse } from "../support/server.mjs";

const isCarrier = (request) => request.url.includes("/.tideover/");

async function playsDirectly(page, url) {
  const play = async (url) => {
    const socket = await join(`${url}/play?greet=hello`, ["game"]);
    socket.binaryType = "arraybuffer";
    if (socket.heard.length === 0) await next(socket, "message");
    const bytes = [...new Uint8Array(await echo(socket, new Uint8Array([1, 2])))];
    socket.close(4000);
    await next(socket, "close");
    return [socket.link.state, socket.protocol, socket.heard[0], bytes, socket.events];
  };
  assert.deepEqual(await page.evaluate(play, url), ["direct", "game", "hello", [1, 2], ["close 4000"]]);
}

const withNoOrigin = (intercept) => async (t, browser) => {
  const host = newHost();
  const server = await echoServer(t, host, intercept);
  const page = await installedPage(t, browser, host, [host]);
  await playsDirectly(page, `ws://${server.address}`);
  await playsDirectly(page, `ws://${server.address}`);
  const others = server.sessions.filter(isCarrier);
  assert.deepEqual(others.flatMap(({ received }) => received), [], "the server was sent the link's packets");
};

export const cases = {
  "a server that answers 404": withNoOrigin((request, stream) => isCarrier(request) && refuse(stream, 404)),
  "a server that accepts any path": withNoOrigin(),
  "a server that never answers": withNoOrigin(isCarrier),

  async "no WebAssembly"(t, browser) {
    const { page, url, server } = await newRig(t, browser);
    await page.evaluateOnNewDocument(() => void delete window.WebAssembly);
    await page.reload();
    await page.evaluate((host) => Tideover.install({ hosts: [host] }), new URL(url).host);
    await playsDirectly(page, url);
    assert.equal(server.sessions.length, 1);
  },

  async "a Content-Security-Policy that forbids WebAssembly"(t, browser) {
    const { page, url, server } = await newRig(t, browser, { query: "?policy=script-src 'self' 'unsafe-inline'" });
    await playsDirectly(page, url);
    assert.equal(server.sessions.length, 1);
  },

  async "no WebTransport"(t, browser) {
    const { page, url } = await newRig(t, browser);
    const play = async (url) => {
      delete window.WebTransport;
      const socket = await join(url);
      await new Promise((resolve) => setTimeout(resolve, 1500));
      return [await echo(socket, "hello"), socket.link.carrier];
    };
    assert.deepEqual(await page.evaluate(play, url), ["hello", "tcp"]);
  },

  async "a host that was not named"(t, browser) {
    const { page, direct, server } = await newRig(t, browser);
    const play = async (url) => {
      const socket = await join(`${url}/play`);
      return [await echo(socket, "hello"), socket.link.state];
    };
    assert.deepEqual(await page.evaluate(play, direct), ["hello", "direct"]);
    assert.deepEqual(server.sessions.map(({ url }) => url), ["/play"]);
  },
};

// The class beside the browser's own: each script runs with both, and must note the same.
import assert from "node:assert/strict";
import { newRig } from "../support/rig.mjs";
import { until } from "../support/wait.mjs";

/** These run in the page. `open` gives a socket whose events are noted, and `attempt` notes a throw. */
const scripts = {
  async "constants and first values"({ Socket, open, note }) {
    const socket = open("/play?a=1&b=%20");
    for (const name of ["CONNECTING", "OPEN", "CLOSING", "CLOSED"]) note(Socket[name], socket[name], Socket.prototype[name]);
    note(socket.url, socket.readyState, socket.binaryType, socket.protocol, socket.extensions, socket.bufferedAmount);
    note(socket.onopen, socket.onmessage, socket.onerror, socket.onclose, String(socket), Object.keys(socket));
    note([WebSocket, BrowserWebSocket, EventTarget].map((type) => socket instanceof type));
    await next(socket, "open");
    socket.close();
    note(socket.readyState);
    await next(socket, "close");
  },

  async "a subclass"({ Socket, url, note }) {
    class Mine extends Socket {
      greet() {
        this.send("hello");
      }
    }
    const socket = new Mine(`${url}/play`);
    await next(socket, "open");
    socket.greet();
    note((await next(socket, "message")).data, socket instanceof Mine, socket instanceof Socket, {} instanceof Mine);
    const plain = new Socket(`${url}/play`);
    note(plain instanceof Mine);
    await next(plain, "open");
    for (const each of [socket, plain]) {
      each.close();
      await next(each, "close");
    }
  },

  async "handlers keep their place among listeners"({ open, note }) {
    const socket = open("/play");
    socket.addEventListener("message", () => note("first"));
    socket.onmessage = () => note("replaced");
    socket.addEventListener("message", () => note("last"));
    socket.onmessage = function (event) {
      note("handler", this === socket, event.target === socket, event.currentTarget === socket);
    };
    await next(socket, "open");
    await echo(socket, "one");
    socket.onmessage = "not a function";
    note(socket.onmessage);
    await echo(socket, "two");
    socket.onmessage = () => note("now behind");
    await echo(socket, "three");
    socket.close(1000);
    await next(socket, "close");
  },

  async "each event has a task of its own"({ open, note }) {
    const socket = open("/play?greet=a&greet=b&greet=c");
    await next(socket, "open");
    for (let count = 0; count < 3; count++) note((await next(socket, "message")).data);
    socket.close();
    await next(socket, "close");
  },

  async "every kind of data, in order"({ open, note }) {
    const socket = open("/play");
    await next(socket, "open");
    const frame = document.body.appendChild(document.createElement("iframe")).contentWindow;
    const bytes = new Uint8Array([0, 1, 2, 3, 4, 5, 6, 255]);
    const text = ["", "é漢😀", "lone \ud800", "\ufeffmark", 42, null, { toString: () => "object" }];
    const binary = [new Blob(["blob"]), bytes, bytes.buffer, new Blob([]), new ArrayBuffer(0), new frame.Blob(["far"])];
    const views = [bytes.subarray(2, 4), new DataView(bytes.buffer, 1, 3), new Uint16Array(bytes.buffer, 2, 2)];
    for (const type of ["blob", "arraybuffer", "nonsense"]) {
      socket.binaryType = type;
      note(socket.binaryType);
      const all = [...binary, ...text, ...views];
      bytes[2] = 2;
      all.forEach((data) => socket.send(data));
      // What was sent is a copy.
      bytes[2] = 99;
      for (const _ of all) await next(socket, "message");
    }
    socket.close();
    await next(socket, "close");
  },

  async "large messages, fragments and pings"({ open }) {
    const socket = open("/play");
    socket.binaryType = "arraybuffer";
    await next(socket, "open");
    await echo(socket, Uint8Array.from({ length: 700_000 }, (_, index) => index % 251));
    await echo(socket, "漢".repeat(50_000));
    await echo(socket, "!fragments");
    await echo(socket, "!ping");
    socket.close();
    await next(socket, "close");
  },

  async "bufferedAmount"({ open, note }) {
    const socket = open("/play");
    await next(socket, "open");
    for (const data of ["é", new Uint8Array(10), new Blob(["abc"])]) {
      socket.send(data);
      note(socket.bufferedAmount);
    }
    for (let count = 0; count < 3; count++) await next(socket, "message");
    while (socket.bufferedAmount > 0) await new Promise((resolve) => setTimeout(resolve, 10));
    socket.close();
    socket.send("late");
    note(socket.bufferedAmount);
    await next(socket, "close");
    socket.send("later");
    note(socket.bufferedAmount);
  },

  async "subprotocols"({ open, note }) {
    for (const [query, protocols] of [["", "one"], ["?protocol=two", ["one", "two"]], ["", new Set(["a.b-c"])], ["", []]]) {
      const socket = open(`/play${query}`, protocols);
      await next(socket, "open");
      note(socket.protocol);
      socket.close();
      await next(socket, "close");
    }
  },

  async "deflate"({ open, note }) {
    const socket = open("/play?deflate");
    await next(socket, "open");
    note(socket.extensions.startsWith("permessage-deflate"));
    for (const data of ["again ".repeat(500), "again ".repeat(500), new Uint8Array(3000), ""]) await echo(socket, data);
    socket.close();
    await next(socket, "close");
  },

  async "the page closes"({ open }) {
    for (const args of [[], [1000], [3000, "é".repeat(61)], [4999, ""]]) {
      const socket = open("/play");
      await next(socket, "open");
      socket.close(...args);
      socket.close(4000, "the second call counts for nothing");
      await next(socket, "close");
    }
  },

  async "the server closes"({ open }) {
    for (const command of ["!close", "!close 1000", "!close 1001 away", "!close 4001 bye", "!terminate"]) {
      const socket = open("/play");
      await next(socket, "open");
      socket.send("last words");
      await next(socket, "message");
      socket.send(command);
      await next(socket, "close");
    }
  },

  async "the server greets and closes at once"({ open }) {
    await next(open("/play?greet=sorry&dismiss"), "close");
  },

  async "exceptions"({ Socket, url, open, attempt }) {
    attempt(() => Socket(url));
    attempt(() => new Socket());
    for (const bad of [`${url}/#fragment`, `${url}/#`, url.replace("ws", "ftp"), "ws://"]) attempt(() => new Socket(bad));
    for (const bad of [["a", "a"], "", "a b", "a,b", "é", "a\r\nCookie: x", { headers: {} }]) attempt(() => new Socket(url, bad));
    const socket = open("/play");
    attempt(() => socket.send("early"));
    await next(socket, "open");
    attempt(() => socket.send());
    for (const code of [0, 999, 1001, 1005, 2999, 5000, 66_536, NaN, null, "x"]) attempt(() => socket.close(code));
    attempt(() => socket.close(1000, "é".repeat(62)));
    socket.close("3000");
    await next(socket, "close");
  },

  async "an http URL"({ Socket, url, note }) {
    const socket = new Socket(new URL(`${url.replace("ws", "http")}/play`));
    note(socket.url);
    await next(socket, "open");
    socket.close();
    await next(socket, "close");
  },

  async "a close before it opens"({ open, note }) {
    const socket = open("/early?hang");
    socket.close();
    note(socket.readyState);
    await next(socket, "close");
  },

  async "refusals"({ open }) {
    for (const status of [401, 503]) await next(open(`/refused/${status}?refuse=${status}`), "close");
    await next(open("/refused/protocol?protocol=other", "one"), "close");
  },
};

/** Runs in the page, and gives what a script noted and the states of its sockets' links. */
async function transcribe(source, className, url) {
  const Socket = window[className];
  const [notes, links] = [[], []];
  const note = (...values) => notes.push(values);
  const describe = async (data) => {
    const bytes = await new Blob([data]).arrayBuffer();
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-1", bytes));
    return [data.constructor.name, data.type, bytes.byteLength, bytes.byteLength < 20 ? String(data) : "", digest.join()];
  };
  const open = (path, ...protocols) => {
    const socket = new Socket(url + path, ...protocols);
    socket.addEventListener("open", () => links.push(socket.link?.state));
    for (const type of ["open", "message", "error", "close"]) {
      socket.addEventListener(type, (event) => {
        const { constructor, bubbles, cancelable, code, reason, wasClean, origin, data } = event;
        // Whether a server's close has begun by the time of an earlier event is a race.
        const state = type === "error" || type === "close" ? socket.readyState : socket.readyState > 0;
        note(type, constructor.name, state, bubbles, cancelable, code, reason, wasClean, origin, data === undefined || describe(data));
      });
    }
    return socket;
  };
  const attempt = (action) => {
    try {
      action();
      note("no exception", String(action));
    } catch (error) {
      note(error.name, error instanceof DOMException);
    }
  };
  const [script] = Object.values(new Function(`return { ${source} }`)());
  await script({ Socket, url, open, note, attempt });
  const settled = await Promise.all(notes.map((values) => Promise.all(values)));
  return { notes: JSON.parse(JSON.stringify(settled).replaceAll(url, "URL")), links };
}

/** What the server saw of the sessions that began since the last call. */
async function seenBy(server) {
  const sessions = server.sessions.splice(0).filter(({ url }) => !url.startsWith("/refused"));
  await until(() => sessions.every(({ closed }) => closed));
  return sessions.map(({ url, headers, received, closed }) => [url, headers["sec-websocket-protocol"], received, closed]);
}

export const cases = {
  async "the same script notes the same, at the page and at the server"(t, browser) {
    const { page, server, url, direct } = await newRig(t, browser);
    for (const [title, script] of Object.entries(scripts)) {
      await t.test(title, { timeout: 60_000 }, async () => {
        const own = await page.evaluate(transcribe, String(script), "BrowserWebSocket", direct);
        const seenOfOwn = await seenBy(server);
        const ours = await page.evaluate(transcribe, String(script), "WebSocket", url);
        const seenOfOurs = await seenBy(server);
        assert.notDeepEqual(own.notes, []);
        assert.deepEqual(ours.notes, own.notes);
        assert.deepEqual(seenOfOurs, seenOfOwn);
        assert.ok(!ours.links.includes("direct"), "a socket had no link");

        // A socket to a host that was not named has the same class, and no link.
        const unnamed = await page.evaluate(transcribe, String(script), "WebSocket", direct);
        assert.deepEqual([unnamed.notes, await seenBy(server)], [own.notes, seenOfOwn]);
      });
    }
  },
};

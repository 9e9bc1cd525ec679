// JSON-RPC on the `ws` package, which negotiates permessage-deflate. Each connection's query says
// what the server is to agree to.
import assert from "node:assert/strict";
import { on, once } from "node:events";
import { createServer } from "node:http";
import { WebSocket, WebSocketServer } from "ws";
import { states } from "./states.mjs";

export async function serve() {
  let logins = 0;
  const http = createServer().listen(0, "127.0.0.1");
  http.on("upgrade", (request, stream, head) => {
    const query = new URL(request.url, "ws://game").searchParams;
    const perMessageDeflate = JSON.parse(query.get("deflate"));
    const server = new WebSocketServer({ noServer: true, perMessageDeflate });
    server.handleUpgrade(request, stream, head, (socket) => {
      socket.on("message", (data) => {
        const { id, method, params } = JSON.parse(data);
        const result = method === "login" ? { logins: ++logins } : params;
        const reply = JSON.stringify({ jsonrpc: "2.0", id, result });
        socket.send(reply, { compress: method !== "plain" });
        if (method === "restart") socket.close(1012);
      });
    });
  });
  await once(http, "listening");
  return { port: http.address().port };
}

/** The options `client` and `server` are each end's `perMessageDeflate`. */
export async function connect(address, player) {
  const { client = true, server = true } = player.options;
  const query = new URLSearchParams({ token: "ann", deflate: JSON.stringify(server) });
  const socket = new WebSocket(`ws://${address}/?${query}`, { perMessageDeflate: client });
  const replies = on(socket, "message");
  socket.on("close", player.dropped);
  const [[response]] = await Promise.all([once(socket, "upgrade"), once(socket, "open")]);

  let id = 0;
  async function ask(method, params) {
    const request = JSON.stringify({ jsonrpc: "2.0", id: ++id, method, params });
    socket.send(request, { compress: method !== "plain" });
    const reply = JSON.parse((await replies.next()).value[0]);
    if (!reply.error && method !== "login") assert.deepEqual(reply.result, params);
    return reply;
  }

  return {
    /** `move` and `plain` exchange many states, with a small `chat` after every third. */
    async call(route) {
      if (route !== "move" && route !== "plain") return (await ask(route, { token: "ann" })).result;
      let refused = 0;
      for (const state of states(30)) {
        await ask(route, state);
        if (state.tick % 3 === 0 && (await ask("chat", ["hi"])).error) refused++;
      }
      return { extensions: response.headers["sec-websocket-extensions"] ?? null, refused };
    },
  };
}

// Socket.IO with permessage-deflate. Play starts once the client has left long-polling.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { Server } from "socket.io";
import { io } from "socket.io-client";
import { states } from "./states.mjs";

export async function serve() {
  const http = createServer().listen(0, "127.0.0.1");
  new Server(http, { perMessageDeflate: true }).on("connection", (socket) => {
    socket.on("move", (state, ack) => ack(state));
  });
  await once(http, "listening");
  return { port: http.address().port };
}

export async function connect(address, player) {
  const socket = io(`ws://${address}`, { forceNew: true, reconnection: false });
  socket.on("disconnect", player.dropped);
  await Promise.all([once(socket, "connect"), once(socket.io.engine, "upgrade")]);
  return {
    async call(route) {
      for (const state of states(30)) assert.deepEqual(await socket.emitWithAck(route, state), state);
      return {};
    },
  };
}

import { once } from "node:events";
import { createServer } from "node:http";
import { Server } from "socket.io";
import { io } from "socket.io-client";
import { tuned } from "./tuning.mjs";

/** The options go to the server. A player who has asked for `rooms` gets pushes only after a `join`. */
export async function serve(shop, options) {
  const http = createServer().listen(0, "127.0.0.1");
  const cors = { origin: ["https://game.test"], credentials: true };
  const heartbeats = tuned({ pingInterval: 1000, pingTimeout: 3000 });
  const players = new Server(http, { ...heartbeats, cors, ...options }).of("/shop");
  players.on("connection", (socket) => {
    socket.on("disconnect", shop.left);
    if (!socket.handshake.query.rooms) socket.join("match");
    socket.on("join", (_, ack) => {
      socket.join("match");
      ack({ joined: true });
    });
    for (const [name, handler] of Object.entries(shop.routes)) {
      socket.on(name, async ({ receipt, ...body }, ack) => {
        const reply = await handler(body).catch(({ message }) => ({ error: message }));
        ack?.({ ...reply, receipt });
      });
    }
  });
  await once(http, "listening");
  return {
    port: http.address().port,
    push: (number) => players.to("match").emit("tick", number),
    kick: () => players.disconnectSockets(true),
  };
}

/**
 * With the option `binary`, requests and replies carry an attachment. With `upgraded`, play starts
 * once the client has left long-polling. Other options go to the client.
 */
export async function connect(address, player) {
  const { binary, upgraded, rooms, ...options } = player.options;
  const receipt = binary ? Buffer.from([1, 2, 255]) : undefined;
  const socket = io(`ws://${address}/shop${rooms ? "?rooms=1" : ""}`, options);
  socket.on("tick", player.pushed);
  socket.on("disconnect", player.dropped);
  socket.on("connect", () => socket.recovered && player.reconnected());
  await Promise.all([once(socket, "connect"), upgraded && once(socket.io.engine, "upgrade")]);
  return {
    async call(route, body) {
      const { error, receipt: echo, ...reply } = await socket.emitWithAck(route, { ...body, receipt });
      if (error) throw new Error(error);
      if (binary && !receipt.equals(echo)) throw new Error("the attachment changed");
      return reply;
    },
    notify: (body) => socket.emit("note", body),
    leave: () => socket.disconnect(),
  };
}

import { once } from "node:events";
import { createServer } from "node:http";
import { Server } from "socket.io";
import { io } from "socket.io-client";

export async function serve(shop) {
  const http = createServer().listen(0, "127.0.0.1");
  const cors = { origin: ["https://game.test"], credentials: true };
  const players = new Server(http, { pingInterval: 1000, pingTimeout: 3000, cors }).of("/shop");
  players.on("connection", (socket) => {
    socket.on("disconnect", shop.left);
    for (const [name, handler] of Object.entries(shop.routes)) {
      socket.on(name, async ({ receipt }, ack) => ack({ ...(await handler()), receipt }));
    }
  });
  await once(http, "listening");
  return { port: http.address().port, push: (number) => players.emit("tick", number) };
}

/**
 * With the option `binary`, requests and replies carry an attachment. With `upgraded`, play starts
 * once the client has left long-polling. Other options go to the client.
 */
export async function connect(address, player) {
  const { binary, upgraded, ...options } = player.options;
  const receipt = binary ? Buffer.from([1, 2, 255]) : undefined;
  const socket = io(`ws://${address}/shop`, options);
  socket.on("tick", player.pushed);
  socket.on("disconnect", player.dropped);
  await Promise.all([once(socket, "connect"), upgraded && once(socket.io.engine, "upgrade")]);
  return {
    async call(route, body) {
      const { error, receipt: echo, ...reply } = await socket.emitWithAck(route, { ...body, receipt });
      if (error) throw new Error(error);
      if (binary && !receipt.equals(echo)) throw new Error("the attachment changed");
      return reply;
    },
  };
}

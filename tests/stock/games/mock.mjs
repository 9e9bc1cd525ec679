// For the protocols whose stock servers do not run on Node.
import { once } from "node:events";
import { createServer } from "node:http";
import { WebSocketServer } from "ws";

/** `welcome` sets up a new socket, and gives the function that pushes to it. */
export async function serveSockets(shop, welcome, answerHttp) {
  const http = createServer(answerHttp).listen(0, "127.0.0.1");
  const pushers = [];
  const sockets = new WebSocketServer({ server: http }).on("connection", (socket, request) => {
    socket.on("close", shop.left);
    pushers.push(welcome(socket, request));
  });
  await once(http, "listening");
  return {
    port: http.address().port,
    push: (number) => pushers.forEach((push) => push(number)),
    kick: () => sockets.clients.forEach((socket) => socket.close(1000)),
  };
}

/** Drops the socket unless it emits `event` at least this often. */
export function demand(socket, event, milliseconds) {
  const timer = setTimeout(() => socket.terminate(), milliseconds);
  socket.on(event, () => timer.refresh());
}

import { once } from "node:events";
import { Client, Server } from "rpc-websockets";

export async function serve(shop) {
  const server = new Server({ host: "127.0.0.1", port: 0 });
  Object.entries(shop.routes).forEach(([name, handler]) => server.register(name, handler));
  server.event("tick");
  server.on("connection", (socket) => socket.on("close", shop.left));
  await once(server, "listening");
  return {
    port: server.wss.address().port,
    push: (number) => server.emit("tick", number),
    kick: () => server.wss.clients.forEach((socket) => socket.close(1000, "kicked")),
  };
}

export async function connect(address, player) {
  const client = new Client(`ws://${address}`, player.options);
  client.on("tick", player.pushed);
  client.on("close", player.dropped);
  await once(client, "open");
  await client.subscribe("tick");
  return {
    call: (route, body) => client.call(route, body),
    notify: (body) => client.notify("note", body),
    leave: () => client.close(),
  };
}

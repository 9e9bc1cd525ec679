import { Room, Server } from "@colyseus/core";
import { Client } from "@colyseus/sdk";
import { WebSocketTransport } from "@colyseus/ws-transport";
import { tuned } from "./tuning.mjs";

export async function serve(shop, { publicAddress }) {
  const rooms = [];
  class Shop extends Room {
    onCreate() {
      rooms.push(this);
      Object.entries(shop.routes).forEach(([name, handler]) => this.onMessage(name, (_, body) => handler(body)));
    }
    onDrop(client, code) {
      shop.left(code);
      this.allowReconnection(client, 30);
    }
    onLeave(_, code) {
      shop.left(code);
    }
  }
  const transport = new WebSocketTransport(tuned({ pingInterval: 1500 }));
  const server = new Server({ transport, greet: false, publicAddress });
  server.define("shop", Shop);
  await server.listen(0, "127.0.0.1");
  const push = (number) => rooms.forEach((room) => room.broadcast("tick", number));
  const kick = () => rooms.at(-1).clients.forEach((client) => client.leave(4000));
  return { port: transport.server.address().port, push, kick };
}

export async function connect(address, player) {
  const room = await new Client(`ws://${address}`).joinOrCreate("shop");
  room.onMessage("tick", player.pushed);
  room.onDrop(player.dropped);
  room.onReconnect(player.reconnected);
  room.onLeave(player.dropped);
  return {
    call: (route, body) => room.request(route, body, tuned({ timeout: 60000 })),
    notify: (body) => room.send("note", body),
    leave: () => room.leave(),
  };
}

// Colyseus before 0.18, which has no requests. As in most such games, the room answers a message
// with one of the same type. The folder of each version holds its packages.
import { createRequire } from "node:module";
import { tuned } from "./tuning.mjs";

export function colyseus(version) {
  const require = createRequire(new URL(`colyseus-${version}/`, import.meta.url));
  const { Room, Server } = require("@colyseus/core");
  const { Schema, defineTypes } = require("@colyseus/schema");
  const { WebSocketTransport } = require("@colyseus/ws-transport");
  const { Client } = require("colyseus.js");

  class State extends Schema {}
  defineTypes(State, { tick: "number" });

  async function serve(shop) {
    const rooms = [];
    class Shop extends Room {
      onCreate() {
        rooms.push(this);
        this.setState(new State());
        this.onMessage("*", async (client, route, body) => {
          const reply = await shop.routes[route](body).catch(({ message }) => ({ error: message }));
          if (reply) client.send(route, reply);
        });
      }
      onLeave(_, consented) {
        shop.left(consented ? "consented" : "dropped");
      }
    }
    const transport = new WebSocketTransport(tuned({ pingInterval: 1500 }));
    const server = new Server({ transport, greet: false });
    server.define("shop", Shop);
    await server.listen(0, "127.0.0.1");
    return {
      port: transport.server.address().port,
      push(number) {
        rooms.at(-1).state.tick = number;
        rooms.at(-1).broadcastPatch();
      },
      kick: () => rooms.at(-1).clients.forEach((client) => client.leave(4100)),
    };
  }

  async function connect(address, player) {
    const room = await new Client(`ws://${address}`).joinOrCreate("shop");
    await new Promise((resolve) => room.onStateChange.once(resolve));
    const callers = {};
    room.onMessage("*", (route, reply) => callers[route].shift()(reply));
    room.onStateChange(({ tick }) => tick && player.pushed(tick));
    room.onLeave(player.dropped);
    return {
      async call(route, body) {
        room.send(route, body);
        const reply = await new Promise((resolve) => (callers[route] ??= []).push(resolve));
        if (reply.error) throw new Error(reply.error);
        return reply;
      },
      notify: (body) => room.send("note", body),
      leave: () => room.leave(),
    };
  }

  return { serve, connect };
}

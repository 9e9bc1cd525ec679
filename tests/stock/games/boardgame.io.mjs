// A client applies each of its moves at once, and the server never answers one that it did not get.
import { createRequire } from "node:module";

const require = createRequire(import.meta.url);
const { Client } = require("boardgame.io/client");
const { SocketIO } = require("boardgame.io/multiplayer");
const { Server } = require("boardgame.io/server");

const game = {
  name: "shop",
  setup: () => ({ purchases: 0 }),
  moves: { buy: ({ G }) => void G.purchases++ },
};
const server = Server({ games: [game], origins: [] });

export async function serve() {
  const { appServer } = await server.run({ port: { host: "127.0.0.1", port: 0 } });
  return { port: appServer.address().port };
}

/** `buy` makes a move and gives the client's count of purchases. `count` gives the server's. */
export async function connect(address, player) {
  const client = Client({ game, multiplayer: SocketIO({ server: address }), playerID: "0", debug: false });
  client.start();
  await new Promise((resolve) => client.subscribe((state) => state && resolve()));
  client.transport.socket.on("disconnect", player.dropped);
  return {
    async call(route) {
      if (route === "count") return (await server.db.fetch(client.matchID, { state: true })).state.G;
      client.moves.buy();
      return client.getState().G;
    },
  };
}

// Runs one game's server and client for game.rs: commands in, events out, as lines of JSON.
//
// A module in games/ exports two functions:
//   serve(shop, options)     listens on loopback, and gives its port and a `push` to all players;
//   connect(address, player) joins, and gives a `call` that resolves to the shop's reply.
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";

const game = await import(`./games/${process.argv[2]}.mjs`);

// The mark tells events from what the libraries print.
const report = (event) => process.stdout.write(`\nevent ${JSON.stringify(event)}\n`);

let purchases = 0;
let open = Promise.resolve();
let reopen;

const shop = {
  routes: {
    async buy() {
      const reply = { purchases: ++purchases };
      await open;
      return reply;
    },
    slowbuy: () => setTimeout(3000, { purchases: ++purchases }),
    count: async () => ({ purchases }),
    hang: () => new Promise(() => {}),
  },
  left: () => report({ dropped: "server" }),
};

const server = await game.serve(shop, JSON.parse(process.argv[3]));
report({ port: server.port });

let client;
const commands = {
  async connect({ address, options }) {
    client = await game.connect(address, {
      options: options ?? {},
      pushed: (number) => report({ push: number }),
      dropped: () => report({ dropped: "client" }),
      reconnected: () => report({ reconnected: true }),
    });
    report({ connected: true });
  },
  call({ route }) {
    client.call(route, { item: 7 }).then(
      (reply) => report({ reply }),
      (error) => report({ error: error.message ?? error }),
    );
  },
  push: ({ number }) => server.push(number),
  // Purchases are made at once, but not answered until `thaw`.
  freeze: () => void (open = new Promise((resolve) => (reopen = resolve))),
  thaw: () => reopen(),
};

for await (const line of createInterface({ input: process.stdin })) {
  const { command, ...details } = JSON.parse(line);
  await commands[command](details);
}
process.exit();

// Runs one game's server and client for game.rs: commands in, events out, as lines of JSON.
//
// A module in games/ exports two functions:
//   serve(shop, options)     listens on loopback, and gives its `port`, a `push(number)` to all
//                            players, and a `kick()` that disconnects them;
//   connect(address, player) joins, and gives a `call(route, body)` that resolves to the shop's
//                            reply, a `notify(body)` that runs the shop's `note`, and a `leave()`.
// Only transcripts.rs uses `kick`, `notify` and `leave`.
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";

const game = await import(`./games/${process.argv[2]}.mjs`);

// The mark tells events from what the libraries print.
const report = (event) => process.stdout.write(`\nevent ${JSON.stringify(event)}\n`);

/** Frameworks report the end of a connection with a code or a reason, among other arguments. */
function reportDrop(side, details) {
  report({ dropped: side, why: details.filter((detail) => ["number", "string"].includes(typeof detail)) });
}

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
    note: async () => void purchases++,
    echo: async (body) => body,
    catalogue: async () => ({ text: "sword, ".repeat(30_000) }),
    fail: () => Promise.reject(new Error("sold out")),
  },
  left: (...details) => reportDrop("server", details),
};

const server = await game.serve(shop, JSON.parse(process.argv[3]));
report({ port: server.port });

let client;
const commands = {
  async connect({ address, options }) {
    client = await game.connect(address, {
      options: options ?? {},
      pushed: (number) => report({ push: number }),
      dropped: (...details) => reportDrop("client", details),
      reconnected: () => report({ reconnected: true }),
    });
    report({ connected: true });
  },
  call({ route, body }) {
    client.call(route, body).then(
      (reply) => report({ reply }),
      (error) => report({ error: error.message ?? error }),
    );
  },
  notify: () => void client.notify({ item: 7 }),
  leave: () => void client.leave(),
  kick: () => server.kick(),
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

// The shop of docs/tutorial.md: its JSON-RPC server, its page, and a network between them that can be cut.
// Usage: node serve.mjs PORT-OF-THE-SERVER
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { WebSocketServer } from "ws";
import { Network } from "../network.mjs";

const HOST = "127.0.0.1";
const PAGE_PORT = 8080;
/** The page dials the first port, and the network leads from there to the second. */
const [NETWORK_PORT, GAME_PORT] = [8000, 7000];
/** A purchase takes longer than the client waits for it. */
const PAYMENT_MS = 3000;

/** @type {string[]} */
const inventory = [];

const server = new WebSocketServer({ host: HOST, port: Number(process.argv[2] ?? GAME_PORT) });
server.on("connection", (socket) => {
  socket.on("error", console.error);
  socket.on("message", async (data) => {
    const { id, params } = JSON.parse(String(data));
    const result = { inventory: [...inventory, params.item] };
    inventory.push(params.item);
    await sleep(PAYMENT_MS);
    socket.send(JSON.stringify({ jsonrpc: "2.0", id, result }));
  });
});
await once(server, "listening");

const network = await new Network(HOST).listen(NETWORK_PORT);
network.tcpTarget = network.udpTarget = GAME_PORT;

/** The player loses the network, and comes back with another address. */
function cut() {
  network.cut();
  network.move();
}

function restore() {
  network.reset();
  network.restore();
}

/** @type {Map<string | undefined, () => void>} */
const actions = new Map([
  ["/cut", cut],
  ["/restore", restore],
]);

/** @type {Map<string | undefined, [type: string, path: string]>} */
const files = new Map([
  ["/", ["text/html", "index.html"]],
  ["/game.js", ["text/javascript", "game.js"]],
  ["/tideover.js", ["text/javascript", "../../dist/tideover.js"]],
]);

const site = createServer(async ({ method, url }, response) => {
  const [file, action] = [files.get(url), actions.get(url)];
  if (file) {
    // The tutorial edits the page, so it is read for each request.
    const content = await readFile(new URL(file[1], import.meta.url));
    response.writeHead(200, { "Content-Type": file[0] }).end(content);
  } else if (action && method === "POST") {
    action();
    response.writeHead(204).end();
  } else {
    response.writeHead(404).end();
  }
});
await once(site.listen(PAGE_PORT, HOST), "listening");
console.log(`Open http://${HOST}:${PAGE_PORT}/ and press Ctrl-C to stop.`);

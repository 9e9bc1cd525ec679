// Serves one game twice, with and without tideover, each behind a network that buttons cut.
// Usage: node serve.mjs PATH-OF-TIDEOVER
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { runArena } from "./arena.mjs";
import { Network } from "./network.mjs";

const HOST = "127.0.0.1";
const THE_LINE = `<script src="tideover.js"></script><script>Tideover.install({ hosts: ["${HOST}"] })</script>`;

/** @param {string} name */
const read = (name) => readFileSync(new URL(name, import.meta.url));

/** @param {import("node:http").Server} server */
async function listen(server) {
  await once(server.listen(0, HOST), "listening");
  return /** @type {import("node:net").AddressInfo} */ (server.address()).port;
}

/**
 * Starts tideover in front of the game's server, and leads `network` to it.
 * @param {number} game
 * @param {Network} network
 */
async function startOrigin(game, network) {
  const spare = createServer();
  const port = await listen(spare);
  await once(spare.close(), "close");
  const cwd = mkdtempSync(join(tmpdir(), "tideover-example-"));
  // `edges = true` would do, if UDP did not have to take a detour through `network`.
  const config = `
    [[proxy]]
    listen = "ws://${HOST}:${port}"
    upstream = "ws://${HOST}:${game}"
    edges = { udp = "${HOST}:${network.udpPort}", listen = "${HOST}:${port}" }`;
  writeFileSync(join(cwd, "tideover.toml"), config);
  const origin = spawn(process.argv[2], ["run"], { cwd, stdio: ["ignore", "inherit", "pipe"] });
  origin.stderr.pipe(process.stderr);
  origin.on("exit", () => process.exit(1));
  process.on("exit", () => {
    origin.kill("SIGKILL");
    rmSync(cwd, { recursive: true });
  });
  network.tcpTarget = network.udpTarget = port;
  await once(origin.stderr, "data");
}

const arena = createServer();
runArena(arena);
const [plain, tided] = [await new Network(HOST).listen(), await new Network(HOST).listen()];
plain.tcpTarget = await listen(arena);
await startOrigin(plain.tcpTarget, tided);

/** @type {(name: string, network: Network) => string} */
const gamePage = (name, network) =>
  String(read("game.html")).replace("{server}", `ws://${HOST}:${network.tcpPort}/play?name=${name}`);

/** @type {Map<string | undefined, [type: string, content: string | Buffer]>} */
const files = new Map([
  ["/", ["text/html", read("index.html")]],
  ["/plain", ["text/html", gamePage("plain", plain)]],
  ["/tideover", ["text/html", gamePage("tideover", tided).replace("<!-- tideover -->", THE_LINE)]],
  ["/game.js", ["text/javascript", read("game.js")]],
  ["/tideover.js", ["text/javascript", read("../dist/tideover.js")]],
]);

/** @param {Network} network */
async function changeAddress(network) {
  network.move();
  await sleep(1000);
  network.reset();
}

/** @type {Map<string | undefined, (network: Network) => Promise<void>>} What happens during a cut. */
const cuts = new Map([
  ["/switch", changeAddress],
  ["/tunnel", () => sleep(6000)],
  ["/long-tunnel", () => sleep(20_000)],
]);

const site = createServer(async ({ method, url }, response) => {
  const [file, during] = [files.get(url), cuts.get(url)];
  if (file) return void response.writeHead(200, { "Content-Type": file[0] }).end(file[1]);
  if (!during || method !== "POST") return void response.writeHead(404).end();
  await Promise.all(
    [plain, tided].map(async (network) => {
      network.cut();
      await during(network);
      network.restore();
    }),
  );
  response.end();
});

for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit());
console.log(`\nOpen http://${HOST}:${await listen(site)}/ and press Ctrl-C to stop.\n`);

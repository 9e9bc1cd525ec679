// The game's server, which knows nothing of tideover. Players steer towards coins, and one who
// stops answering pings is dropped and loses them.
import { WebSocketServer } from "ws";

/** @typedef {{ x: number, y: number }} Point */
/** @typedef {Point & { name: string, coins: number }} Player */
/** @typedef {{ you: string, players: Player[], coins: Point[] }} State */

const TICK_MS = 33;
const PING_MS = 500;
const PING_TIMEOUT_MS = 5000;
/** The arena is one unit wide and high. */
const STEP = 0.012;
const REACH = 0.04;

const anywhere = () => ({ x: 0.07 + Math.random() * 0.86, y: 0.24 + Math.random() * 0.69 });
/** @type {(a: Point, b: Point) => number} */
const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

/** @param {import("node:http").Server} server */
export function runArena(server) {
  const coins = Array.from({ length: 9 }, anywhere);
  /** @type {Map<import("ws").WebSocket, { player: Player, goal: Point }>} */
  const seats = new Map();

  new WebSocketServer({ server }).on("connection", (socket, request) => {
    const name = new URL(request.url ?? "", "http://arena").searchParams.get("name") ?? "";
    const seat = { player: { name, coins: 0, ...anywhere() }, goal: anywhere() };
    const pings = setInterval(() => socket.ping(), PING_MS);
    const timeout = setTimeout(() => socket.terminate(), PING_TIMEOUT_MS);
    seats.set(socket, seat);
    socket.on("pong", () => timeout.refresh());
    socket.on("message", (data) => {
      const [x, y] = String(data).split(",").map(Number);
      if (Number.isFinite(x + y)) seat.goal = { x, y };
    });
    socket.on("error", console.error);
    socket.on("close", () => {
      clearInterval(pings);
      clearTimeout(timeout);
      seats.delete(socket);
    });
  });

  setInterval(() => {
    for (const { player, goal } of seats.values()) {
      const part = Math.min(1, STEP / distance(player, goal));
      player.x += (goal.x - player.x) * part;
      player.y += (goal.y - player.y) * part;
      for (const coin of coins.filter((coin) => distance(player, coin) < REACH)) {
        Object.assign(coin, anywhere());
        player.coins++;
      }
    }
    const players = [...seats.values()].map(({ player }) => player);
    seats.forEach(({ player }, socket) => socket.send(JSON.stringify({ you: player.name, players, coins })));
  }, TICK_MS);
}

// The game's client, which uses a plain WebSocket. It plays by itself while the pointer is elsewhere.

/** @typedef {import("./arena.mjs").State} State */
/** @typedef {import("./arena.mjs").Point} Point */

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const canvas = /** @type {HTMLCanvasElement} */ (element("arena"));
const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));

/** @type {Point | null} */
let pointer = null;
let drops = 0;

canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
  pointer = { x: offsetX / canvas.clientWidth, y: offsetY / canvas.clientHeight };
});
canvas.addEventListener("pointerleave", () => (pointer = null));

/** @param {string} text */
function announce(text) {
  element("notice").textContent = text;
}

/** @type {(at: Point, radius: number, colour: string) => void} */
function disc({ x, y }, radius, colour) {
  pen.fillStyle = colour;
  pen.beginPath();
  pen.arc(x * canvas.width, y * canvas.height, radius, 0, 2 * Math.PI);
  pen.fill();
}

/** @param {State} state */
function draw({ you, players, coins }) {
  pen.clearRect(0, 0, canvas.width, canvas.height);
  Object.assign(pen, { font: "26px sans-serif", textAlign: "center" });
  coins.forEach((coin) => disc(coin, 12, "#f5c242"));
  for (const player of players) {
    disc(player, 24, player.name === you ? "#5ad1e6" : "#66748c");
    pen.fillText(player.name, player.x * canvas.width, player.y * canvas.height - 34);
    if (player.name === you) element("coins").textContent = String(player.coins);
  }
}

/**
 * The nearest coin in the player's own half, so that two players who are left alone stay apart.
 * @param {State} state
 */
function nearestCoin({ you, players, coins }) {
  const { x, y } = players.findLast(({ name }) => name === you) ?? coins[0];
  /** @param {Point} coin */
  const cost = (coin) => Math.hypot(coin.x - x, coin.y - y) + (coin.x < 0.5 === (you === "plain") ? 0 : 1);
  return coins.toSorted((a, b) => cost(a) - cost(b))[0];
}

function join() {
  const socket = new WebSocket(document.body.dataset.server ?? "");
  let lastGoal = "";
  socket.onopen = () => announce("");
  socket.onmessage = ({ data }) => {
    const state = JSON.parse(data);
    const { x, y } = pointer ?? nearestCoin(state);
    if (lastGoal !== `${x},${y}`) socket.send((lastGoal = `${x},${y}`));
    draw(state);
  };
  socket.onclose = () => {
    element("drops").textContent = String(++drops);
    element("coins").textContent = "0";
    announce("Disconnected. Your coins are gone.");
    setTimeout(join, 2000);
  };
}

// This is optional, and the event never comes without tideover.
addEventListener("tideover", (event) => {
  announce(/** @type {CustomEvent} */ (event).detail.up ? "" : "Waiting for the network…");
});

join();

// The shop's client. Like many real ones, it sends a request again under a new id if the reply is late.

const RETRY_MS = 2000;

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} line */
const log = (line) => element("log").append(`${line}\n`);
/** @param {string} state */
const show = (state) => (element("state").textContent = `The game is ${state}.`);

const socket = new WebSocket("ws://127.0.0.1:8000/shop?token=ann-secret");
/** @type {Map<number, ReturnType<typeof setTimeout>>} By the request's id. */
const retries = new Map();
let lastId = 0;

/** @param {string} item */
function send(item) {
  const id = ++lastId;
  socket.send(JSON.stringify({ jsonrpc: "2.0", id, method: "buy", params: { item } }));
  return id;
}

/** @param {string} item */
function buy(item) {
  const id = send(item);
  log(`request ${id}: buy a ${item}`);
  const retry = () => log(`request ${send(item)}: buy a ${item}, since ${id} is late`);
  retries.set(id, setTimeout(retry, RETRY_MS));
}

socket.addEventListener("open", () => show("connected"));
socket.addEventListener("close", () => show("disconnected"));
socket.addEventListener("message", ({ data }) => {
  const { id, result, error } = JSON.parse(data);
  clearTimeout(retries.get(id));
  log(`reply ${id}: ${error ? error.message : `you own ${result.inventory.join(", ")}`}`);
});

// This is optional, and the event never comes without an edge.
addEventListener("tideover", (event) => {
  show(/** @type {CustomEvent} */ (event).detail.up ? "connected" : "waiting for the network");
});

for (const button of document.querySelectorAll("button")) {
  const { name, value } = button;
  button.onclick = () => (name === "buy" ? buy(value) : fetch(value, { method: "POST" }));
}

// The page's half of browser.rs, which calls the functions of `commands`.

/** @typedef {[due: number, text: string]} Send */
/** @typedef {{ socket: WebSocket, sends: Send[], expected: number }} Player */

const query = new URLSearchParams(location.search);
const game = query.get("game");
const hasEdge = query.get("edge") === "true";

/** @type {Player[]} */
const players = [];

/** @type {(target: EventTarget, type: string) => Promise<Event>} */
const next = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

/** @type {(time: number) => Promise<void>} */
const sleepUntil = (time) => new Promise((resolve) => setTimeout(resolve, Math.ceil(time - performance.now())));

/**
 * Gives the `WebSocket` of a window, after the package's plain script if this trial has an edge.
 * @param {any} scope
 * @returns {Promise<typeof WebSocket>}
 */
async function prepare(scope) {
  if (hasEdge) {
    const script = Object.assign(scope.document.createElement("script"), { src: "/tideover.js" });
    await next(scope.document.head.appendChild(script), "load");
    scope.Tideover.install({ hosts: [game] });
  }
  return scope.WebSocket;
}

/** @param {typeof WebSocket} Socket */
async function open(Socket) {
  /** @type {WebSocket & { link?: { state: string } }} */
  const socket = new Socket(`ws://${game}/`);
  const { type } = await Promise.race([next(socket, "open"), next(socket, "close")]);
  if (type === "close") throw new Error("a player could not join");
  if (socket.link?.state === "direct") throw new Error("a player got no link");
  return socket;
}

/**
 * @param {Player} player
 * @param {number} start
 * @param {number} deadline
 */
async function play({ socket, sends, expected }, start, deadline) {
  /** @type {{ replies: [number, number][], lateness: number[], dropped: boolean }} */
  const seen = { replies: [], lateness: [], dropped: socket.readyState !== socket.OPEN };
  const ended = new Promise((resolve) => {
    socket.onclose = () => resolve((seen.dropped = true));
    socket.onmessage = ({ data }) => {
      const now = performance.now();
      if (seen.replies.push([JSON.parse(data).id, now]) === expected) resolve(null);
    };
  });
  for (const [due, text] of sends) {
    if (start + due > performance.now()) await sleepUntil(start + due);
    if (seen.dropped) return seen;
    seen.lateness.push(Math.max(0, performance.now() - start - due));
    socket.send(text);
  }
  await Promise.race([ended, sleepUntil(deadline)]);
  return seen;
}

const Socket = await prepare(window);

/** @type {Record<string, (...args: any[]) => unknown>} */
const commands = {
  now: () => performance.now(),

  async join(/** @type {Send[]} */ sends, /** @type {number} */ expected) {
    players.push({ socket: await open(Socket), sends, expected });
  },

  play: (start, deadline) => Promise.all(players.map((player) => play(player, start, deadline))),

  // A new frame has to load and start the package again, as a new page does.
  async connect(/** @type {string} */ request) {
    const frame = Object.assign(document.createElement("iframe"), { srcdoc: "" });
    await next(document.body.appendChild(frame), "load");
    const Socket = await prepare(frame.contentWindow);
    const began = performance.now();
    const socket = await open(Socket);
    socket.send(request);
    await next(socket, "message");
    const taken = performance.now() - began;
    socket.close();
    await next(socket, "close");
    frame.remove();
    return taken;
  },
};

const control = new WebSocket(`ws://${query.get("control")}/`);
control.addEventListener("message", async ({ data }) => {
  const [name, args] = JSON.parse(data);
  try {
    control.send(JSON.stringify({ Ok: (await commands[name](...args)) ?? null }));
  } catch (error) {
    control.send(JSON.stringify({ Err: String(error) }));
  }
});

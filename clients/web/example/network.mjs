// A network that can be cut: a relay for TCP and UDP between a page and its server.
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { connect, createServer } from "node:net";

/** @typedef {import("node:net").Socket} Socket */
/** @typedef {{ back: import("node:dgram").Socket, isLost: boolean }} Flow */

export class Network {
  /** The port on `host` to which TCP connections are relayed. */
  tcpTarget = 0;
  /** The same for datagrams. With none, UDP is blocked. */
  udpTarget = 0;

  #host;
  #isCut = false;
  #tcp = createServer({ noDelay: true, pauseOnConnect: true }, (socket) => this.#accept(socket));
  #udp = createSocket("udp4").on("message", (data, from) => this.#forward(data, from));
  /** @type {Set<Socket>} */
  #sockets = new Set();
  /** @type {WeakSet<Socket>} */
  #lost = new WeakSet();
  /** @type {Map<number, Flow>} By the page's port. */
  #flows = new Map();
  /** @type {(() => void)[]} What TCP will deliver once the network is back. */
  #delayed = [];

  /** @param {string} host */
  constructor(host) {
    this.#host = host;
  }

  /** With no `port`, TCP and UDP each take a free one. */
  async listen(port = 0) {
    await once(this.#tcp.listen(port, this.#host), "listening");
    await once(this.#udp.bind(port, this.#host), "listening");
    return this;
  }

  get tcpPort() {
    return /** @type {import("node:net").AddressInfo} */ (this.#tcp.address()).port;
  }

  get udpPort() {
    return this.#udp.address().port;
  }

  /** Starts a blackout, in which datagrams vanish and TCP waits. */
  cut() {
    this.#isCut = true;
  }

  restore() {
    this.#isCut = false;
    this.#delayed.splice(0).forEach((deliver) => deliver());
  }

  /** Gives the page a new address: what it had open is never heard from again. */
  move() {
    this.#sockets.forEach((socket) => this.#lost.add(socket));
    this.#flows.forEach((flow) => (flow.isLost = true));
  }

  /** Breaks every TCP connection so that both ends notice. */
  reset() {
    this.#sockets.forEach((socket) => socket.destroy());
  }

  close() {
    this.reset();
    this.#flows.forEach((flow) => flow.back.close());
    this.#tcp.close();
    this.#udp.close();
  }

  /** @param {() => void} deliver */
  #whenUp(deliver) {
    if (this.#isCut) this.#delayed.push(deliver);
    else deliver();
  }

  /** @param {Socket} front */
  #accept(front) {
    this.#whenUp(() => {
      const back = connect({ host: this.#host, port: this.tcpTarget, noDelay: true });
      this.#pipe(front, back);
      this.#pipe(back, front);
    });
  }

  /**
   * @param {Socket} from
   * @param {Socket} to
   */
  #pipe(from, to) {
    /** @param {() => void} deliver */
    const pass = (deliver) => this.#whenUp(() => this.#lost.has(from) || deliver());
    this.#sockets.add(from);
    from.on("data", (data) => pass(() => to.write(data)));
    // An error is followed by `close`.
    from.on("error", () => {});
    from.on("close", () => {
      this.#sockets.delete(from);
      pass(() => to.end());
    });
    from.resume();
  }

  /**
   * @param {Buffer} data
   * @param {import("node:dgram").RemoteInfo} from
   */
  #forward(data, from) {
    if (this.#isCut || !this.udpTarget) return;
    const flow = this.#flows.get(from.port) ?? this.#openFlow(from);
    if (!flow.isLost) flow.back.send(data, this.udpTarget, this.#host);
  }

  /** @param {import("node:dgram").RemoteInfo} page */
  #openFlow(page) {
    const flow = { back: createSocket("udp4").bind(0, this.#host), isLost: false };
    flow.back.on("message", (data) => {
      if (!this.#isCut && !flow.isLost) this.#udp.send(data, page.port, page.address);
    });
    this.#flows.set(page.port, flow);
    return flow;
  }
}

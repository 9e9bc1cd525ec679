/** Runs the Rust edge for one socket. It moves packets and time, and decides nothing of the link. */

import type { Edge } from "../generated/edge.js";
import { type Carrier, type CarrierEvents, WebSocketCarrier, WebTransportCarrier } from "./carriers.js";
import { type WebSocketDial, WebSocketDials, WebTransportDial } from "./dials.js";
import { queueTask } from "./native.js";
import { ABNORMAL, type LinkStatus, type Transport, type TransportEvents } from "./transport.js";
import type { Wasm } from "./wasm.js";

/** A server that is no origin may leave the first carrier unanswered, so after this long it is asked. */
const PROBE_AFTER_MS = 1000;
/** If it answers neither, the socket connects directly after this much longer. */
const FIRST_CARRIER_MS = 9000;
/** How an origin answers that question. */
const ORIGIN_STATUS = 202;
/** A longer timer would overflow, and fire at once. */
const MAX_TIMER_MS = 3_600_000;

const encoder = new TextEncoder();
let loading: Promise<Wasm> | undefined;

/** Starts to load the code. The promise is rejected where WebAssembly is missing or forbidden. */
export function preload(): Promise<Wasm> {
  if (!loading) {
    loading = import("./wasm.js").then(({ load }) => load());
    // The next socket tries again, since it may have been the network that failed.
    loading.catch(() => (loading = undefined));
  }
  return loading;
}

/** Called in place of any event if there can be no link. `wasTurnedAway` says that the server answered so. */
type FallBack = (wasTurnedAway: boolean) => void;

export class LinkTransport implements Transport {
  readonly #url: URL;
  readonly #events: TransportEvents;
  readonly #fallBack: FallBack;
  readonly #listening = new AbortController();
  #carrierUrl: URL;
  #subprotocol = "";
  #edge: Edge | undefined;
  #carrier: Carrier | undefined;
  /** A carrier that has just opened, until the edge takes it or has no use for it. */
  #candidate: Carrier | undefined;
  readonly #udpDial = new WebTransportDial(() => this.#openWebTransport());
  readonly #tcpDials: WebSocketDials;
  readonly #tcpDial: WebSocketDial = {
    probeUrl: () => this.#httpUrl,
    roundTrip: () => this.#lastRoundTrip,
    open: () => new WebSocketCarrier(this.#carrierUrl, [this.#subprotocol], this.#carrierEvents),
  };
  #lastRoundTrip = 0;
  /** The edge cannot be asked for the UDP address while it is calling, so dials wait for its return. */
  #wantedDials = new Set<Carrier["kind"]>();
  #timer: ReturnType<typeof setTimeout> | undefined;
  #isTurnQueued = false;
  #isTaskQueued = false;
  #state: "connecting" | "up" | "down" = "connecting";

  constructor(url: URL, protocols: string[], events: TransportEvents, fallBack: FallBack) {
    this.#url = this.#carrierUrl = url;
    this.#tcpDials = WebSocketDials.to(url.host);
    this.#events = events;
    this.#fallBack = fallBack;
    preload()
      .then((wasm) => this.#connect(wasm, protocols.join(", ")))
      .catch(() => this.#giveUp(false));
  }

  get status(): LinkStatus {
    const carrier = this.#carrier?.kind ?? null;
    return { state: this.#state, carrier, rtt: this.#edge?.roundTrip ?? null };
  }

  get bufferedAmount(): number {
    return this.#edge?.bufferedAmount ?? 0;
  }

  send(data: string | Uint8Array): void {
    const isText = typeof data === "string";
    this.#edge?.send(isText ? encoder.encode(data) : data, isText);
    this.#queueTurn();
  }

  close(code: number | undefined, reason: string): void {
    this.#edge?.close(code, reason);
    this.#queueTurn();
  }

  abort(): void {
    if (!this.#edge) return this.#stop();
    this.#edge.abort();
    this.#queueTurn();
  }

  #connect({ CarrierRequest, Edge }: Wasm, protocols: string): void {
    if (this.#listening.signal.aborted) return;
    const url = this.#url;
    const query = url.search || (url.href.endsWith("?") ? "?" : "");
    const request = new CarrierRequest(url.pathname, query, protocols);
    this.#carrierUrl = new URL(url);
    this.#carrierUrl.pathname = request.path;
    this.#carrierUrl.search = "";
    this.#subprotocol = request.subprotocol;
    const offered = [request.opening, request.subprotocol];
    request.free();

    this.#carrier = new WebSocketCarrier(this.#carrierUrl, offered, {
      ...this.#carrierEvents,
      opened: () => {
        this.#edge = new Edge(this.#runtime, protocols, crypto.getRandomValues(new Uint32Array(1))[0]);
        this.#watchNetwork();
        this.#turn();
      },
      closed: (carrier) => (this.#edge ? this.#carrierEvents.closed(carrier) : this.#giveUp(true)),
    });
    this.#timer = setTimeout(() => this.#probe(), PROBE_AFTER_MS);
  }

  /** On a slow network this answer is as slow as the carrier's, so only a clear "no" ends the wait. */
  async #probe(): Promise<void> {
    this.#timer = setTimeout(() => this.#giveUp(false), FIRST_CARRIER_MS);
    const { signal } = this.#listening;
    const ask = (mode: RequestMode) => fetch(this.#httpUrl, { mode, signal }).catch(() => undefined);
    let answer = await ask("cors");
    if (!answer) {
      // No answer at all says nothing, but one that the page may not read is not an origin's.
      if (!(await ask("no-cors"))) return;
      answer = await ask("cors");
    }
    if (this.#edge) return;
    if (answer?.status === ORIGIN_STATUS) clearTimeout(this.#timer);
    else this.#giveUp(true);
  }

  get #httpUrl(): string {
    const { protocol, host, pathname } = this.#carrierUrl;
    return `${protocol.replace("ws", "http")}//${host}${pathname}`;
  }

  #giveUp(wasTurnedAway: boolean): void {
    if (this.#listening.signal.aborted) return;
    this.#stop();
    this.#fallBack(wasTurnedAway);
  }

  #watchNetwork(): void {
    const options = { signal: this.#listening.signal };
    const check = () => {
      this.#udpDial.forgetFailures();
      this.#tcpDials.redial();
      this.#edge?.handleNetworkChange();
      this.#queueTurn();
    };
    globalThis.addEventListener?.("online", check, options);
  }

  /** The game's own `pagehide` listeners may still send, so each packet moves this one behind them. */
  #listenForLeaving(): void {
    globalThis.removeEventListener?.("pagehide", this.#leave);
    if (this.#edge) globalThis.addEventListener?.("pagehide", this.#leave);
  }

  /** A browser drops a closing page's connections with what they hold, but still sends its beacons. */
  readonly #leave = (): void => {
    const body = this.#edge?.leave();
    if (body) navigator.sendBeacon(this.#httpUrl, body.slice());
    this.#fail();
  };

  readonly #carrierEvents: CarrierEvents = {
    opened: (carrier) => {
      this.#cancelDial(carrier.kind, carrier);
      if (carrier.kind === "udp" || this.#state === "down") this.#udpDial.forgetFailures();
      this.#candidate = carrier;
      this.#edge?.handleDial(carrier.kind === "udp", true);
      this.#turn();
      this.#candidate?.close();
      this.#candidate = undefined;
    },
    received: (carrier, packet) => {
      if (carrier !== this.#carrier) return;
      this.#listenForLeaving();
      this.#edge?.handlePacket(packet);
      // The edge measures the path by the gaps between packets, which a turn for each would widen.
      this.#queueTurnAsTask();
    },
    drained: () => this.#turn(),
    closed: (carrier) => {
      if (carrier === this.#carrier) {
        this.#edge?.handleHangup();
      } else {
        this.#edge?.handleDial(carrier.kind === "udp", false);
      }
      this.#turn();
    },
  };

  /** The edge calls these during a turn. `src/web/runtime.rs` describes them. */
  readonly #runtime = {
    dial: (isUdp: boolean) => this.#wantedDials.add(isUdp ? "udp" : "tcp"),
    cancelDial: (isUdp: boolean) => this.#cancelDial(isUdp ? "udp" : "tcp"),
    attach: () => {
      this.#carrier?.close();
      [this.#carrier, this.#candidate] = [this.#candidate, undefined];
    },
    hangUp: () => {
      this.#carrier?.close();
      this.#carrier = undefined;
    },
    sendPacket: (packet: Uint8Array<ArrayBuffer>) => this.#carrier?.send(packet),
    isBlocked: () => this.#carrier?.isBlocked ?? false,
    datagramSize: () => this.#carrier?.datagramSize,
    opened: (protocol: string, extensions: string) => {
      this.#state = "up";
      this.#events.opened(protocol, extensions);
    },
    receiveText: (text: string) => this.#events.received(text),
    receiveBinary: (bytes: Uint8Array<ArrayBuffer>) => this.#events.received(bytes.slice().buffer),
    closed: (code: number, reason: string) => {
      if (this.#state === "connecting") this.#events.failed();
      this.#events.closed(code, reason, code !== ABNORMAL);
    },
    failed: () => {
      this.#events.failed();
      this.#events.closed(ABNORMAL, "", false);
    },
  };

  /** Messages that a game sends in one go then share a packet. */
  #queueTurn(): void {
    if (this.#isTurnQueued) return;
    this.#isTurnQueued = true;
    queueMicrotask(() => {
      this.#isTurnQueued = false;
      this.#turn();
    });
  }

  /** Packets that have already arrived are then read first. */
  #queueTurnAsTask(): void {
    if (this.#isTaskQueued) return;
    this.#isTaskQueued = true;
    queueTask(() => {
      this.#isTaskQueued = false;
      this.#turn();
    });
  }

  #turn(): void {
    const edge = this.#edge;
    if (!edge) return;
    clearTimeout(this.#timer);
    let wait;
    try {
      wait = edge.turn();
    } catch (error) {
      // After a panic nothing of this edge can be used, not even to free it.
      this.#edge = undefined;
      this.#fail();
      throw error;
    }
    if (wait === undefined) return this.#stop();
    if (this.#wantedDials.size > 0) this.#dial(edge);
    if (this.#state === (edge.isAway ? "up" : "down")) {
      this.#state = edge.isAway ? "down" : "up";
      this.#events.linkChanged(!edge.isAway);
    }
    // A timer that is set from a timer's own task is held to at least 4 ms.
    const next = () => this.#queueTurnAsTask();
    if (wait === 0) next();
    else this.#timer = setTimeout(next, Math.min(Math.ceil(wait), MAX_TIMER_MS));
  }

  #dial(edge: Edge): void {
    this.#lastRoundTrip = edge.roundTrip ?? this.#lastRoundTrip;
    if (this.#wantedDials.delete("udp")) this.#udpDial.start(edge.isAway);
    if (this.#wantedDials.delete("tcp")) this.#tcpDials.add(this.#tcpDial);
  }

  #openWebTransport(): Carrier | undefined {
    const url = this.#edge?.udpUrl(this.#url.hostname);
    try {
      return new WebTransportCarrier(url ?? "", this.#edge?.udpHashes() ?? new Uint8Array(), this.#carrierEvents);
    } catch {
      // This browser or this page has no WebTransport, so the link stays on its WebSocket.
      return undefined;
    }
  }

  #cancelDial(kind: Carrier["kind"], keep?: Carrier): void {
    this.#wantedDials.delete(kind);
    if (kind === "udp") this.#udpDial.cancel(keep);
    else this.#tcpDials.remove(this.#tcpDial, keep);
  }

  #fail(): void {
    this.#stop();
    this.#events.closed(ABNORMAL, "", false);
  }

  #stop(): void {
    this.#listening.abort();
    clearTimeout(this.#timer);
    this.#cancelDial("udp");
    this.#cancelDial("tcp");
    this.#runtime.hangUp();
    this.#edge?.free();
    this.#edge = undefined;
    this.#listenForLeaving();
  }
}

/**
 * When the dials that the edge asks for are really made. Browsers punish a page for failed and
 * abandoned connections, and would otherwise delay the first dial after an outage by seconds.
 */

import type { Carrier } from "./carriers.js";

/** Linux, Android and Apple's systems repeat a connection's first packet each second for this long. */
const STEADY_SYNS_MS = 5150;
/** Firefox goes on trying abandoned connections, and makes no new one while it has six of those. */
const FIREFOX_REDIAL_MS = 12_000;
const MIN_HANDSHAKE_MS = 700;
/** TCP, TLS and the upgrade take up to this many round trips. */
const HANDSHAKE_ROUND_TRIPS = 4;

/** Firefox ends an aborted `fetch`. Chromium goes on with it, and makes the page's own wait behind it. */
const canProbe = /\bFirefox\//.test(globalThis.navigator?.userAgent);

export interface WebSocketDial {
  /** A URL on the same server that is cheap to fetch. */
  readonly probeUrl: () => string;
  readonly roundTrip: () => number;
  readonly open: () => Carrier;
}

/**
 * The links that want a WebSocket to one host. They take turns, as a browser connects one at a time
 * anyway. Chromium allows about a dozen failures, so each turn lasts as long as it is of use.
 */
export class WebSocketDials {
  static readonly #byHost = new Map<string, WebSocketDials>();

  readonly #waiting = new Set<WebSocketDial>();
  #turn: { dial: WebSocketDial; carrier: Carrier; ended: AbortController } | undefined;

  static to(host: string): WebSocketDials {
    const dials = this.#byHost.get(host) ?? new WebSocketDials();
    this.#byHost.set(host, dials);
    return dials;
  }

  /** Dials again and again, until `remove` is called. */
  add(dial: WebSocketDial): void {
    this.#waiting.add(dial);
    if (!this.#turn) this.redial();
  }

  /** The dial's connection is closed, unless it is the one to `keep`. */
  remove(dial: WebSocketDial, keep?: Carrier): void {
    this.#waiting.delete(dial);
    if (this.#turn?.dial === dial) this.redial(keep);
  }

  /** Ends the present turn, and starts the next. */
  redial(keep?: Carrier): void {
    this.#turn?.ended.abort();
    if (this.#turn?.carrier !== keep) this.#turn?.carrier.close();
    this.#turn = undefined;
    const [dial] = this.#waiting;
    if (!dial) return;
    this.#waiting.delete(dial);
    this.#waiting.add(dial);
    const ended = new AbortController();
    this.#turn = { dial, carrier: dial.open(), ended };

    const handshake = Math.max(MIN_HANDSHAKE_MS, HANDSHAKE_ROUND_TRIPS * dial.roundTrip());
    const next = () => ended.signal.aborted || this.redial();
    setTimeout(next, canProbe ? FIREFOX_REDIAL_MS : STEADY_SYNS_MS + handshake);
    if (canProbe) {
      // Until then the dial's own packets find the network as soon as a probe would.
      setTimeout(() => untilAnswered(dial.probeUrl(), handshake, ended.signal).then(next), STEADY_SYNS_MS);
    }
  }
}

/** Fetches `url` anew every `patience` milliseconds, until there is a response or `signal` is aborted. */
async function untilAnswered(url: string, patience: number, signal: AbortSignal): Promise<void> {
  while (!signal.aborted) {
    const timeout = AbortSignal.timeout(patience);
    const timedOut = new Promise((resolve) => timeout.addEventListener("abort", resolve));
    const options = { mode: "no-cors", credentials: "omit", cache: "no-store", signal: timeout } as const;
    if (await fetch(url, options).catch(() => undefined)) return;
    await timedOut;
  }
}

/** Chromium gives a handshake this long. Firefox waits for longer, but hardly sends any more. */
const WEB_TRANSPORT_HANDSHAKE_MS = 4000;
const MAX_WEB_TRANSPORT_GAP_MS = 120_000;

/**
 * One link's WebTransport dial. In Chromium, each failure doubles the delay of all the page's dials
 * for five minutes. So the gaps grow, and an outage gets one dial and leaves the rest to WebSockets.
 */
export class WebTransportDial {
  readonly #open: () => Carrier | undefined;
  #carrier: Carrier | undefined;
  #notBefore = 0;
  #gap = WEB_TRANSPORT_HANDSHAKE_MS;
  #hasTriedInOutage = false;

  constructor(open: () => Carrier | undefined) {
    this.#open = open;
  }

  start(isInOutage: boolean): void {
    const now = performance.now();
    if (now < this.#notBefore || (isInOutage && this.#hasTriedInOutage)) return;
    this.cancel();
    this.#carrier = this.#open();
    this.#hasTriedInOutage = isInOutage;
    this.#notBefore = now + this.#gap;
    this.#gap = Math.min(2 * this.#gap, MAX_WEB_TRANSPORT_GAP_MS);
  }

  /** The dial's connection is closed, unless it is the one to `keep`. */
  cancel(keep?: Carrier): void {
    if (this.#carrier !== keep) this.#carrier?.close();
    this.#carrier = undefined;
  }

  /** Failures so far say nothing of the next dial, as after a success or on another network. */
  forgetFailures(): void {
    [this.#notBefore, this.#gap, this.#hasTriedInOutage] = [0, WEB_TRANSPORT_HANDSHAKE_MS, false];
  }
}

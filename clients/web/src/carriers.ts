/** The two kinds of connection that carry a link's packets. */

import { openNative } from "./native.js";

/** A WebSocket that holds this much is not keeping up, and the link keeps its packets back. */
const MAX_BUFFERED = 64 * 1024;
/** Browsers queue a single datagram each way by default, which spaces out bursts or drops them. */
const MAX_RECEIVED = 1024;
/** With this many waiting, the browser's own congestion control is holding them back. */
const MAX_UNSENT = 16;
const HASH_BYTES = 32;

export interface Carrier {
  readonly kind: "udp" | "tcp";
  /** The largest packet, for a carrier of datagrams. */
  readonly datagramSize: number | undefined;
  readonly isBlocked: boolean;
  /** The packet is valid only during the call. */
  send(packet: Uint8Array<ArrayBuffer>): void;
  /** No event follows. */
  close(): void;
}

export interface CarrierEvents {
  opened(carrier: Carrier): void;
  received(carrier: Carrier, packet: Uint8Array): void;
  /** The carrier is no longer blocked. */
  drained(): void;
  /** The carrier has failed to open, or has ended. */
  closed(carrier: Carrier): void;
}

export class WebSocketCarrier implements Carrier {
  readonly kind = "tcp";
  readonly datagramSize = undefined;
  readonly #socket: WebSocket;
  readonly #listening = new AbortController();

  /** Only an origin accepts the last of the subprotocols. */
  constructor(url: URL, subprotocols: string[], events: CarrierEvents) {
    const socket = (this.#socket = openNative(url, subprotocols));
    const options = { signal: this.#listening.signal };
    const end = () => {
      this.close();
      events.closed(this);
    };
    const isOrigin = () => socket.protocol === subprotocols[subprotocols.length - 1];
    socket.addEventListener("open", () => (isOrigin() ? events.opened(this) : end()), options);
    socket.addEventListener("message", ({ data }) => events.received(this, new Uint8Array(data)), options);
    socket.addEventListener("close", end, options);
  }

  get isBlocked(): boolean {
    return this.#socket.bufferedAmount > MAX_BUFFERED;
  }

  send(packet: Uint8Array<ArrayBuffer>): void {
    if (this.#socket.readyState === this.#socket.OPEN) this.#socket.send(packet);
  }

  close(): void {
    this.#listening.abort();
    this.#socket.close();
  }
}

/** Safari has `createWritable`, and Chromium only `writable`. */
type Datagrams = WebTransportDatagramDuplexStream & { createWritable?(): WritableStream };

export class WebTransportCarrier implements Carrier {
  readonly kind = "udp";
  readonly #events: CarrierEvents;
  readonly #transport: WebTransport;
  #writer: WritableStreamDefaultWriter | undefined;
  #isClosed = false;
  #isDraining = false;

  constructor(url: string, hashes: Uint8Array, events: CarrierEvents) {
    this.#events = events;
    const serverCertificateHashes = [];
    for (let start = 0; start < hashes.length; start += HASH_BYTES) {
      const value = hashes.slice(start, start + HASH_BYTES);
      serverCertificateHashes.push({ algorithm: "sha-256", value });
    }
    this.#transport = new WebTransport(url, { serverCertificateHashes, requireUnreliable: true });
    const end = () => {
      if (this.#isClosed) return;
      this.close();
      events.closed(this);
    };
    this.#transport.closed.then(end, end);
    this.#run(events).then(end, end);
  }

  async #run(events: CarrierEvents): Promise<void> {
    await this.#transport.ready;
    if (this.#isClosed) return;
    const datagrams: Datagrams = this.#transport.datagrams;
    datagrams.incomingHighWaterMark = MAX_RECEIVED;
    datagrams.outgoingHighWaterMark = MAX_UNSENT;
    this.#writer = (datagrams.createWritable?.() ?? datagrams.writable).getWriter();
    const reader = datagrams.readable.getReader();
    events.opened(this);
    for (;;) {
      const { done, value } = await reader.read();
      if (done || this.#isClosed) return;
      events.received(this, value);
    }
  }

  get isBlocked(): boolean {
    if (!this.#isDraining && (this.#writer?.desiredSize ?? 1) <= 0) {
      this.#isDraining = true;
      const drained = () => {
        this.#isDraining = false;
        if (!this.#isClosed) this.#events.drained();
      };
      this.#writer?.ready.then(drained, () => {});
    }
    return this.#isDraining;
  }

  get datagramSize(): number {
    return this.#transport.datagrams.maxDatagramSize;
  }

  send(packet: Uint8Array<ArrayBuffer>): void {
    // A datagram that cannot be sent is as good as lost.
    this.#writer?.write(packet.slice()).catch(() => {});
  }

  close(): void {
    this.#isClosed = true;
    try {
      this.#transport.close();
    } catch {
      // Firefox throws if the session has failed already.
    }
  }
}

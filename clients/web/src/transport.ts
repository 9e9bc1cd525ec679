/** What stands behind a `TideoverWebSocket`: a link, or the browser's own socket. */

import { openNative } from "./native.js";

export interface LinkStatus {
  /** "direct" means that the socket is the browser's own, with no edge. */
  state: "connecting" | "up" | "down" | "direct";
  carrier: "udp" | "tcp" | null;
  /** The round trip to the origin, in milliseconds. */
  rtt: number | null;
}

/** The close code for a connection that has ended with no close frame. */
export const ABNORMAL = 1006;

export interface TransportEvents {
  opened(protocol: string, extensions: string): void;
  received(data: string | ArrayBuffer): void;
  /** An `error` event is due. `closed` follows. */
  failed(): void;
  closed(code: number, reason: string, wasClean: boolean): void;
  linkChanged(up: boolean): void;
}

export interface Transport {
  readonly status: LinkStatus;
  readonly bufferedAmount: number;
  send(data: string | Uint8Array<ArrayBuffer>): void;
  close(code: number | undefined, reason: string): void;
  /** Gives up on connecting. No event needs to follow. */
  abort(): void;
}

export class DirectTransport implements Transport {
  readonly status: LinkStatus = { state: "direct", carrier: null, rtt: null };
  readonly #socket: WebSocket;

  constructor(url: URL, protocols: string[], events: TransportEvents) {
    const socket = (this.#socket = openNative(url, protocols));
    socket.addEventListener("open", () => events.opened(socket.protocol, socket.extensions));
    socket.addEventListener("message", ({ data }) => events.received(data));
    socket.addEventListener("error", () => events.failed());
    socket.addEventListener("close", (it) => events.closed(it.code, it.reason, it.wasClean));
  }

  get bufferedAmount(): number {
    return this.#socket.bufferedAmount;
  }

  send(data: string | Uint8Array<ArrayBuffer>): void {
    this.#socket.send(data);
  }

  close(code: number | undefined, reason: string): void {
    if (code === undefined) this.#socket.close();
    else this.#socket.close(code, reason);
  }

  abort(): void {
    this.#socket.close();
  }
}

/** The `WebSocket` interface of the WHATWG standard, over a link where there can be one. */

import { LinkTransport } from "./link.js";
import { NativeWebSocket, queueTask } from "./native.js";
import {
  ABNORMAL,
  DirectTransport,
  type LinkStatus,
  type Transport,
  type TransportEvents,
} from "./transport.js";

export type { LinkStatus };

/** Fired as "tideover" on a socket, and on the global object, when its link goes down or comes back. */
export type LinkEvent = CustomEvent<{ up: boolean; socket: TideoverWebSocket }>;

declare global {
  interface WindowEventMap {
    tideover: LinkEvent;
  }
  interface WebSocketEventMap {
    tideover: LinkEvent;
  }
}

/** @internal A third argument of the constructor, for a socket that is to have no link. */
export const DIRECT = Symbol("direct");

const [CONNECTING, OPEN, CLOSING, CLOSED] = [0, 1, 2, 3] as const;
const MAX_REASON = 123;
const TOKEN = /^[\w!#$%&'*+.^`|~-]+$/;
/** Where no origin was found, sockets do not look for one again for this long. */
const NO_ORIGIN_MS = 30_000;

const encoder = new TextEncoder();
const withNoOrigin = new Set<string>();

type Handler<E> = ((this: WebSocket, event: E) => unknown) | null;
type Outgoing = string | Uint8Array<ArrayBuffer>;

// oxlint-disable no-unsafe-declaration-merging
// Browsers have these as accessors and constants on the prototype, where they are defined below.
export interface TideoverWebSocket extends Pick<WebSocket, "CONNECTING" | "OPEN" | "CLOSING" | "CLOSED"> {
  onopen: Handler<Event>;
  onmessage: Handler<MessageEvent>;
  onerror: Handler<Event>;
  onclose: Handler<CloseEvent>;
  addEventListener: WebSocket["addEventListener"];
  removeEventListener: WebSocket["removeEventListener"];
}

export class TideoverWebSocket extends EventTarget {
  static readonly CONNECTING = CONNECTING;
  static readonly OPEN = OPEN;
  static readonly CLOSING = CLOSING;
  static readonly CLOSED = CLOSED;

  readonly #url: URL;
  readonly #handlers = new Map<string, { handler: unknown; listener: EventListener }>();
  #transport: Transport;
  #readyState: 0 | 1 | 2 | 3 = CONNECTING;
  #protocol = "";
  #extensions = "";
  #binaryType: BinaryType = "blob";
  /** The bytes that `bufferedAmount` counts besides the transport's own. */
  #held = 0;
  /** While a Blob is being read, this is the end of the sends that wait behind it. */
  #behindBlob: Promise<void> | undefined;
  #hasEnded = false;

  constructor(url: string | URL, protocols?: string | string[]);
  /** @internal */
  constructor(url: string | URL, protocols?: string | string[], mode?: typeof DIRECT);
  constructor(url: string | URL, protocols?: string | string[], mode?: typeof DIRECT) {
    super();
    if (url === undefined) throw new TypeError("A WebSocket needs a URL.");
    const target = (this.#url = resolveUrl(url));
    const offered = listProtocols(protocols);
    const key = `${target.host}${target.pathname}`;
    if (mode === DIRECT || isMixedContent(target) || withNoOrigin.has(key)) {
      this.#transport = new DirectTransport(target, offered, this.#events);
      return;
    }
    this.#transport = new LinkTransport(target, offered, this.#events, (wasTurnedAway) => {
      // If this fails too, it was the network that was missing and not the origin.
      if (wasTurnedAway) this.addEventListener("open", () => noteNoOrigin(key));
      try {
        this.#transport = new DirectTransport(target, offered, this.#events);
      } catch {
        this.#fail();
      }
    });
  }

  static [Symbol.hasInstance](value: unknown): boolean {
    const isOurs = this.prototype === TideoverWebSocket.prototype;
    const base = isOurs && NativeWebSocket ? NativeWebSocket : this;
    return Object.prototype.isPrototypeOf.call(base.prototype, value as object);
  }

  /** The state of the link behind this socket. */
  get link(): LinkStatus {
    return this.#transport.status;
  }

  get url(): string {
    return this.#url.href;
  }

  get readyState(): 0 | 1 | 2 | 3 {
    return this.#readyState;
  }

  get protocol(): string {
    return this.#protocol;
  }

  get extensions(): string {
    return this.#extensions;
  }

  get bufferedAmount(): number {
    return this.#held + this.#transport.bufferedAmount;
  }

  get binaryType(): BinaryType {
    return this.#binaryType;
  }

  set binaryType(type: BinaryType) {
    if (type === "blob" || type === "arraybuffer") this.#binaryType = type;
  }

  send(data: string | ArrayBufferLike | Blob | ArrayBufferView): void {
    if (arguments.length === 0) throw new TypeError("`send` needs the data.");
    if (this.#readyState === CONNECTING) {
      throw new DOMException("The socket is still connecting.", "InvalidStateError");
    }
    const message = toOutgoing(data);
    if (this.#readyState !== OPEN) {
      this.#held += sizeOf(message);
    } else if (!(message instanceof Blob) && !this.#behindBlob) {
      this.#transport.send(message);
    } else {
      // The game may reuse its buffer as soon as this returns.
      const copy = message instanceof Uint8Array ? message.slice() : message;
      const size = sizeOf(copy);
      this.#held += size;
      this.#inOrder(async () => {
        this.#transport.send(copy instanceof Blob ? new Uint8Array(await copy.arrayBuffer()) : copy);
        this.#held -= size;
      });
    }
  }

  close(code?: number, reason?: string): void {
    const status = code === undefined ? undefined : Math.round(Number(code));
    if (status !== undefined && status !== 1000 && !(status >= 3000 && status <= 4999)) {
      throw new DOMException("A close code is 1000, or from 3000 to 4999.", "InvalidAccessError");
    }
    const text = reason === undefined ? "" : String(reason);
    if (sizeOf(text) > MAX_REASON) {
      throw new DOMException(`A close reason has at most ${MAX_REASON} bytes.`, "SyntaxError");
    }
    const before = this.#readyState;
    if (before === CLOSING || before === CLOSED) return;
    this.#readyState = CLOSING;
    const close = () => this.#transport.close(status ?? (text ? 1000 : undefined), text);
    if (before === CONNECTING) {
      this.#transport.abort();
      this.#fail();
    } else if (this.#behindBlob) {
      this.#inOrder(close);
    } else {
      close();
    }
  }

  #inOrder(step: () => void | Promise<void>): void {
    const done: Promise<void> = Promise.resolve(this.#behindBlob)
      .then(step)
      .catch(() => {
        this.#transport.abort();
        this.#fail();
      })
      .then(() => {
        if (this.#behindBlob === done) this.#behindBlob = undefined;
      });
    this.#behindBlob = done;
  }

  #fail(): void {
    this.#events.failed();
    this.#events.closed(ABNORMAL, "", false);
  }

  /** Each event has a task of its own, so that promises settle between events as they do natively. */
  #queue(dispatch: () => void): void {
    if (!this.#hasEnded) queueTask(dispatch);
  }

  readonly #events: TransportEvents = {
    opened: (protocol, extensions) =>
      this.#queue(() => {
        if (this.#readyState !== CONNECTING) return;
        [this.#readyState, this.#protocol, this.#extensions] = [OPEN, protocol, extensions];
        this.dispatchEvent(new Event("open"));
      }),
    received: (message) =>
      this.#queue(() => {
        if (this.#readyState !== OPEN) return;
        const isBlob = typeof message !== "string" && this.#binaryType === "blob";
        const data = isBlob ? new Blob([message]) : message;
        this.dispatchEvent(new MessageEvent("message", { data, origin: this.#url.origin }));
      }),
    failed: () =>
      this.#queue(() => {
        this.#readyState = CLOSED;
        this.dispatchEvent(new Event("error"));
      }),
    closed: (code, reason, wasClean) => {
      this.#queue(() => {
        this.#readyState = CLOSED;
        this.dispatchEvent(new CloseEvent("close", { code, reason, wasClean }));
      });
      this.#hasEnded = true;
    },
    linkChanged: (up) =>
      this.#queue(() => {
        for (const target of [this, globalThis]) {
          target.dispatchEvent(new CustomEvent("tideover", { detail: { up, socket: this } }));
        }
      }),
  };

  static {
    for (const [name, value] of Object.entries({ CONNECTING, OPEN, CLOSING, CLOSED })) {
      Object.defineProperty(this.prototype, name, { value, enumerable: true });
    }
    for (const type of ["open", "message", "error", "close"]) {
      Object.defineProperty(this.prototype, `on${type}`, {
        configurable: true,
        enumerable: true,
        get(this: TideoverWebSocket) {
          return this.#handlers.get(type)?.handler ?? null;
        },
        set(this: TideoverWebSocket, handler: unknown) {
          this.#setHandler(type, handler);
        },
      });
    }
    // This makes each socket an instance of the browser's own class too.
    if (NativeWebSocket) Object.setPrototypeOf(this.prototype, NativeWebSocket.prototype);
  }

  /** A handler keeps its place among the listeners until it is cleared. */
  #setHandler(type: string, handler: unknown): void {
    const entry = this.#handlers.get(type);
    if (Object(handler) !== handler) {
      if (entry) this.removeEventListener(type, entry.listener);
      this.#handlers.delete(type);
    } else if (entry) {
      entry.handler = handler;
    } else {
      const listener = (event: Event) => {
        const current = this.#handlers.get(type)?.handler;
        if (typeof current === "function") current.call(this, event);
      };
      this.#handlers.set(type, { handler, listener });
      this.addEventListener(type, listener);
    }
  }
}

/** @internal Reads a URL as the browser's own constructor does. */
export function resolveUrl(text: string | URL): URL {
  let url;
  try {
    url = new URL(text, globalThis.document?.baseURI ?? globalThis.location?.href);
  } catch {
    throw new DOMException("The URL is invalid.", "SyntaxError");
  }
  url.protocol = url.protocol.replace(/^http/, "ws");
  if (!/^wss?:$/.test(url.protocol) || url.href.includes("#")) {
    throw new DOMException("A WebSocket's URL is ws or wss, and has no fragment.", "SyntaxError");
  }
  return url;
}

function noteNoOrigin(key: string): void {
  withNoOrigin.add(key);
  setTimeout(() => withNoOrigin.delete(key), NO_ORIGIN_MS);
}

function listProtocols(protocols: unknown): string[] {
  if (protocols === undefined) return [];
  const isList = typeof protocols === "object" && protocols !== null && Symbol.iterator in protocols;
  const list = isList ? Array.from(protocols as Iterable<unknown>, String) : [String(protocols)];
  if (new Set(list).size < list.length || !list.every((name) => TOKEN.test(name))) {
    throw new DOMException("A subprotocol is invalid, or is given twice.", "SyntaxError");
  }
  return list;
}

/** The browser's own constructor throws for these, which a link could not do in time. */
function isMixedContent(url: URL): boolean {
  const isLoopback = /^(localhost|.+\.localhost|127(\.\d+){3}|\[::1\])$/.test(url.hostname);
  return url.protocol === "ws:" && globalThis.location?.protocol === "https:" && !isLoopback;
}

function toOutgoing(data: unknown): Outgoing | Blob {
  if (ArrayBuffer.isView(data)) {
    return new Uint8Array(data.buffer as ArrayBuffer, data.byteOffset, data.byteLength);
  }
  // An object from another frame is no instance of this one's classes.
  switch (Object.prototype.toString.call(data)) {
    case "[object ArrayBuffer]":
      return new Uint8Array(data as ArrayBuffer);
    case "[object Blob]":
    case "[object File]":
      return new Blob([data as Blob]);
    default:
      return String(data);
  }
}

function sizeOf(message: Outgoing | Blob): number {
  if (message instanceof Blob) return message.size;
  return typeof message === "string" ? encoder.encode(message).length : message.length;
}

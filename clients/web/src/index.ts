/** The package's interface. Importing it puts a `WebSocket` in place that changes nothing yet. */

import { preload } from "./link.js";
import { NativeWebSocket } from "./native.js";
import { DIRECT, TideoverWebSocket, resolveUrl } from "./socket.js";

export type { LinkEvent, LinkStatus } from "./socket.js";
export { TideoverWebSocket, TideoverWebSocket as WebSocket };

export interface Options {
  /** The game's servers, each as "name" or "name:port". Sockets to other hosts connect directly. */
  hosts: readonly string[];
}

/** A server that renders the page keeps its own `WebSocket`, if it has one. */
const isInBrowser = NativeWebSocket !== undefined && "location" in globalThis;

const hosts = new Set<string>();

/** From here on, `new WebSocket(...)` to one of the hosts goes through the edge. */
export function install(options: Options): void {
  if (!Array.isArray(options?.hosts)) {
    throw new TypeError('tideover: install needs its hosts, as in { hosts: ["game.example.com"] }');
  }
  for (const host of options.hosts) {
    hosts.add(normalize(host));
  }
  if (isInBrowser) preload();
}

function normalize(host: string): string {
  const [, name, port] = /^(\[.+\]|[^\s:/?#@*]+)(?::(\d+))?$/.exec(String(host).trim()) ?? [];
  if (name === undefined) {
    throw new TypeError(`tideover: "${host}" is not a host, such as "game.example.com"`);
  }
  const { hostname } = new URL(`ws://${name}`);
  return port === undefined ? hostname : `${hostname}:${Number(port)}`;
}

function isListed(url: URL): boolean {
  const port = url.port || (url.protocol === "wss:" ? "443" : "80");
  return hosts.has(url.hostname) || hosts.has(`${url.hostname}:${port}`);
}

// Libraries such as Socket.IO copy the global class as they are imported, which is before the
// importing module can call `install`.
if (isInBrowser) {
  globalThis.WebSocket = new Proxy(TideoverWebSocket, {
    construct(target, [url, protocols], newTarget): object {
      const mode = url !== undefined && isListed(resolveUrl(url)) ? undefined : DIRECT;
      return Reflect.construct(target, [url, protocols, mode], newTarget);
    },
  });
}

/** The package's interface. Importing it puts a `WebSocket` in place that changes nothing yet. */

import { preload } from "./link.js";
import { NativeWebSocket } from "./native.js";
import { DIRECT, TideoverWebSocket, resolveUrl } from "./socket.js";

export type { LinkEvent, LinkStatus } from "./socket.js";
export { TideoverWebSocket, TideoverWebSocket as WebSocket };

export interface Options {
  /** The game's servers, each as "name" or "name:port". Sockets to other hosts stay as they are. */
  hosts: readonly string[];
}

const hosts = new Set<string>();

/** From here on, `new WebSocket(...)` to one of the hosts goes through the edge. */
export function install(options: Options): void {
  if (!Array.isArray(options?.hosts)) {
    throw new TypeError('tideover: install needs its hosts, as in { hosts: ["game.example.com"] }');
  }
  for (const host of options.hosts) {
    hosts.add(normalize(host));
  }
  // A page that is rendered on a server has no sockets to carry.
  if (NativeWebSocket) preload();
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
if (NativeWebSocket) {
  const Native = NativeWebSocket;
  const Installed: typeof TideoverWebSocket = new Proxy(TideoverWebSocket, {
    construct(target, [url, protocols, ...rest], newTarget): object {
      if (url !== undefined && hosts.size > 0 && isListed(resolveUrl(url))) {
        return Reflect.construct(target, [url, protocols], newTarget);
      }
      if (newTarget !== Installed) {
        return Reflect.construct(target, [url, protocols, DIRECT], newTarget);
      }
      return Reflect.construct(Native, url === undefined ? [] : [url, protocols, ...rest]);
    },
  });
  globalThis.WebSocket = Installed;
}

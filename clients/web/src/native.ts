/** What the package takes from its surroundings before it replaces any of it. */

/** The browser's own class. A server that renders the page may have none. */
export const NativeWebSocket: typeof WebSocket | undefined = globalThis.WebSocket;

/** Opens one of the browser's own sockets, which delivers binary messages without a delay. */
export function openNative(url: URL | string, protocols: string[]): WebSocket {
  if (!NativeWebSocket) throw new ReferenceError("WebSocket is not defined");
  const socket = new NativeWebSocket(url, protocols);
  socket.binaryType = "arraybuffer";
  return socket;
}

const tasks: (() => void)[] = [];
let port: MessagePort | undefined;

/** Runs `task` in a task of its own. Unlike a timer, this is not slowed down in a hidden tab. */
export function queueTask(task: () => void): void {
  if (!port) {
    const channel = new MessageChannel();
    channel.port2.addEventListener("message", () => tasks.shift()?.());
    channel.port2.start();
    port = channel.port1;
  }
  tasks.push(task);
  port.postMessage(null);
}

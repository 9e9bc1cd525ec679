// A game server that echoes, and notes what it sees. The query of a socket's URL sets how it is
// greeted, and a message that starts with "!" is a command.
import { once } from "node:events";
import { createServer } from "node:http";
import { WebSocketServer } from "ws";

const queryOf = (request) => new URL(request.url, "http://game").searchParams;

const commands = {
  close: (socket, code, reason) => socket.close(code && Number(code), reason),
  terminate: (socket) => socket.terminate(),
  ping: (socket) => socket.once("pong", (data) => socket.send(`pong ${data}`)).ping("abc"),
  fragments(socket) {
    socket.send("one, ", { fin: false });
    socket.send("two", { fin: true });
  },
};

/** With `intercept`, a test answers some upgrades itself, and returns true for those. */
export async function echoServer(t, host, intercept = () => false) {
  const sessions = [];
  const handleProtocols = (offered, request) => {
    const wanted = queryOf(request).get("protocol") ?? [...offered][0];
    return wanted === "none" ? false : wanted;
  };
  const plain = new WebSocketServer({ noServer: true, handleProtocols });
  const deflating = new WebSocketServer({ noServer: true, perMessageDeflate: { threshold: 0 } });
  plain.on("headers", (headers, request) => {
    headers.push(...queryOf(request).getAll("cookie").map((cookie) => `Set-Cookie: ${cookie}`));
  });

  function welcome(socket, request) {
    const session = { socket, url: request.url, headers: request.headers, received: [], closed: null };
    sessions.push(session);
    queryOf(request).getAll("greet").forEach((text) => socket.send(text));
    if (queryOf(request).has("dismiss")) socket.close(4003, "dismissed");
    socket.on("error", () => {});
    socket.on("close", (code, reason) => (session.closed = { code, reason: String(reason) }));
    socket.on("message", (data, binary) => {
      session.received.push(binary ? data.toString("hex") : String(data));
      if (binary || data[0] !== "!".charCodeAt(0)) return socket.send(data, { binary });
      const [name, ...args] = String(data).slice(1).split(" ");
      commands[name](socket, ...args);
    });
  }

  const http = createServer((_, response) => response.writeHead(404).end());
  http.on("connection", (stream) => t.after(() => stream.destroy()));
  http.on("upgrade", (request, stream, head) => {
    const query = queryOf(request);
    stream.on("error", () => {});
    if (intercept(request, stream) || query.has("hang")) return;
    if (query.has("refuse")) return refuse(stream, query.get("refuse"));
    const server = query.has("deflate") ? deflating : plain;
    server.handleUpgrade(request, stream, head, (socket) => welcome(socket, request));
  });
  await once(http.listen(0, host), "listening");
  t.after(() => http.close());
  const { port } = http.address();
  return { port, address: `${host}:${port}`, sessions };
}

export const refuse = (stream, status) => stream.end(`HTTP/1.1 ${status} No\r\nContent-Length: 0\r\n\r\n`);

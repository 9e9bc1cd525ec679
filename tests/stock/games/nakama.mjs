import { createHmac } from "node:crypto";
import { createRequire } from "node:module";
import { json } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import WebSocket from "ws";
import { demand, serveSockets } from "./mock.mjs";
import { tuned } from "./tuning.mjs";

Object.assign(globalThis, { WebSocket, window: globalThis, self: globalThis });
const require = createRequire(import.meta.url);
const { Client } = require("@heroiclabs/nakama-js");
const { WebSocketAdapterPb } = require("@heroiclabs/nakama-js-protobuf");

const RUNTIME_FUNCTION_EXCEPTION = 7;

/** The package does not export its envelope's codec, so the mock borrows an adapter's. */
function protobufEnd(socket, receive) {
  const adapter = Object.assign(new WebSocketAdapterPb(), { _socket: socket });
  socket.binaryType = "arraybuffer";
  adapter.onMessage = receive;
  return (envelope) => adapter.send(envelope);
}

function jsonEnd(socket, receive) {
  socket.on("message", (data) => receive(JSON.parse(data)));
  return (envelope) => socket.send(JSON.stringify(envelope));
}

export function serve(shop) {
  // The RPC `crash` makes a purchase and drops the connection.
  const answerRpc = async (request, response) => {
    const id = new URL(request.url, "http://game").pathname.replace("/v2/rpc/", "");
    const body = JSON.parse(await json(request));
    if (id === "crash") return shop.routes.note().then(() => response.destroy());
    response.end(JSON.stringify({ payload: JSON.stringify(await shop.routes[id](body)) }));
  };
  const welcome = (socket, request) => {
    const end = request.url.includes("format=protobuf") ? protobufEnd : jsonEnd;
    const send = end(socket, async ({ cid, rpc, match_data_send }) => {
      if (match_data_send) return shop.routes.note();
      if (!rpc) return send({ cid, pong: {} });
      try {
        const reply = await shop.routes[rpc.id](JSON.parse(rpc.payload));
        send({ cid, rpc: { id: rpc.id, payload: JSON.stringify(reply) } });
      } catch ({ message }) {
        send({ cid, error: { code: RUNTIME_FUNCTION_EXCEPTION, message } });
      }
    });
    setInterval(() => socket.ping(), tuned(1000, 15_000));
    demand(socket, "pong", tuned(4000, 25_000));
    return (number) => send({ stream_data: { data: String(number) } });
  };
  return serveSockets(shop, welcome, answerRpc);
}

function sessionToken() {
  const parts = [{ alg: "HS256", typ: "JWT" }, { uid: "ann", exp: 2 ** 32 }];
  const signed = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${createHmac("sha256", "session-key").update(signed).digest("base64url")}`;
}

/** The .NET client's defaults: after one of four statuses, it tries up to four more times. */
async function withRetries(send) {
  for (let retries = 0; ; retries++) {
    try {
      return await send();
    } catch (response) {
      const isRetried = [500, 502, 503, 504].includes(response.status) && retries < 4;
      if (!isRetried) throw new Error(`${response.status} ${(await response.json()).reason}`);
      await setTimeout(250 * 2 ** retries);
    }
  }
}

/** With the option `http`, calls are HTTP requests and there is no socket. */
export async function connect(address, player) {
  const client = new Client("key", ...address.split(":"));
  const session = { token: sessionToken() };
  if (player.options.http) {
    return { call: async (route, body) => (await withRetries(() => client.rpc(session, route, body))).payload };
  }
  const adapter = player.options.protobuf ? new WebSocketAdapterPb() : undefined;
  const socket = client.createSocket(false, false, adapter, tuned(60000));
  socket.setHeartbeatTimeoutMs(tuned(3000, socket.getHeartbeatTimeoutMs()));
  socket.onstreamdata = ({ data }) => player.pushed(Number(data));
  socket.ondisconnect = ({ code }) => player.dropped(code);
  socket.onheartbeattimeout = player.dropped;
  await socket.connect(session);
  return {
    call: async (route, body) => JSON.parse((await socket.rpc(route, JSON.stringify(body))).payload),
    notify: (body) => socket.sendMatchState("match", 1, JSON.stringify(body)),
    leave: () => socket.disconnect(false),
  };
}

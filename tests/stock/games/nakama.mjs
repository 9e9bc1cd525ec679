import { createRequire } from "node:module";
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
  return serveSockets(shop, (socket, request) => {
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
  });
}

export async function connect(address, player) {
  const [host, port] = address.split(":");
  const adapter = player.options.protobuf ? new WebSocketAdapterPb() : undefined;
  const socket = new Client("key", host, port).createSocket(false, false, adapter, tuned(60000));
  socket.setHeartbeatTimeoutMs(tuned(3000, socket.getHeartbeatTimeoutMs()));
  socket.onstreamdata = ({ data }) => player.pushed(Number(data));
  socket.ondisconnect = ({ code }) => player.dropped(code);
  socket.onheartbeattimeout = player.dropped;
  await socket.connect({ token: "ann-secret" });
  return {
    call: async (route, body) => JSON.parse((await socket.rpc(route, JSON.stringify(body))).payload),
    notify: (body) => socket.sendMatchState("match", 1, JSON.stringify(body)),
    leave: () => socket.disconnect(false),
  };
}

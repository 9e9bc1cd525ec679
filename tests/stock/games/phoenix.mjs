import { Socket } from "phoenix";
import WebSocket from "ws";
import { demand, serveSockets } from "./mock.mjs";

const TOPIC = "shop:1";

export function serve(shop) {
  return serveSockets(shop, (socket) => {
    const send = (...message) => socket.send(JSON.stringify(message));
    socket.on("message", async (data) => {
      const [joinRef, ref, topic, event] = JSON.parse(data);
      const response = (await shop.routes[event]?.()) ?? {};
      send(joinRef, ref, topic, "phx_reply", { status: "ok", response });
    });
    demand(socket, "message", 6000);
    return (number) => send(null, null, TOPIC, "tick", { number });
  });
}

const outcome = (push) =>
  new Promise((resolve, reject) => {
    push.receive("ok", resolve).receive("error", ({ reason }) => reject(new Error(reason)));
  });

export async function connect(address, player) {
  const options = { transport: WebSocket, heartbeatIntervalMs: 3000, timeout: 60000 };
  const socket = new Socket(`ws://${address}/socket`, options);
  socket.connect();
  const channel = socket.channel(TOPIC);
  channel.on("tick", ({ number }) => player.pushed(number));
  channel.onError(player.dropped);
  await outcome(channel.join());
  return { call: (route, body) => outcome(channel.push(route, body)) };
}

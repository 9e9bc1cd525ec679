import { Socket } from "phoenix";
import WebSocket from "ws";
import { demand, serveSockets } from "./mock.mjs";
import { tuned } from "./tuning.mjs";

const TOPIC = "shop:1";

export function serve(shop) {
  return serveSockets(shop, (socket) => {
    const send = (...message) => socket.send(JSON.stringify(message));
    socket.on("message", async (data) => {
      const [joinRef, ref, topic, event, payload] = JSON.parse(data);
      const reply = (status, response) => send(joinRef, ref, topic, "phx_reply", { status, response });
      try {
        const response = event in shop.routes ? await shop.routes[event](payload) : {};
        if (response) reply("ok", response);
      } catch ({ message }) {
        reply("error", { reason: message });
      }
    });
    demand(socket, "message", tuned(6000, 60_000));
    return (number) => send(null, null, TOPIC, "tick", { number });
  });
}

const outcome = (push) =>
  new Promise((resolve, reject) => {
    push.receive("ok", resolve).receive("error", ({ reason }) => reject(new Error(reason)));
    push.receive("timeout", () => reject(new Error("the client gave up")));
  });

export async function connect(address, player) {
  const options = { transport: WebSocket, ...tuned({ heartbeatIntervalMs: 3000, timeout: 60000 }) };
  const socket = new Socket(`ws://${address}/socket`, options);
  socket.connect();
  const channel = socket.channel(TOPIC);
  channel.on("tick", ({ number }) => player.pushed(number));
  socket.onClose(({ code }) => player.dropped(code));
  await outcome(channel.join());
  return {
    call: (route, body) => outcome(channel.push(route, body)),
    notify: (body) => channel.push("note", body),
    leave: () => socket.disconnect(),
  };
}

import { HubConnectionBuilder, LogLevel } from "@microsoft/signalr";
import { demand, serveSockets } from "./mock.mjs";

const END = "\x1e";

export function serve(shop) {
  const negotiate = ({ headers }, response) => {
    response.setHeader("Access-Control-Allow-Origin", headers.origin ?? "*");
    response.setHeader("Access-Control-Allow-Headers", headers["access-control-request-headers"] ?? "");
    response.setHeader("Access-Control-Allow-Credentials", "true");
    const availableTransports = [{ transport: "WebSockets", transferFormats: ["Text"] }];
    const ids = { connectionId: "c", connectionToken: "t" };
    response.end(JSON.stringify({ negotiateVersion: 1, ...ids, availableTransports }));
  };
  const welcome = (socket) => {
    const send = (record) => socket.send(JSON.stringify(record) + END);
    const answer = async ({ protocol, type, target, invocationId }) => {
      if (protocol) {
        send({});
        setInterval(() => send({ type: 6 }), 1000);
      } else if (type === 1) {
        send({ type: 3, invocationId, result: await shop.routes[target.toLowerCase()]() });
      }
    };
    socket.on("message", (data) => {
      const records = data.toString().split(END).slice(0, -1);
      records.forEach((record) => answer(JSON.parse(record)));
    });
    demand(socket, "message", 4000);
    return (number) => send({ type: 1, target: "Tick", arguments: [number] });
  };
  return serveSockets(shop, welcome, negotiate);
}

export async function connect(address, player) {
  const hub = new HubConnectionBuilder()
    .withUrl(`http://${address}/hub`)
    .withKeepAliveInterval(1000)
    .withServerTimeout(4000)
    .configureLogging(LogLevel.Warning)
    .build();
  hub.on("Tick", (number) => void player.pushed(number));
  hub.onclose(player.dropped);
  await hub.start();
  return { call: (route, body) => hub.invoke(route.toUpperCase(), body) };
}

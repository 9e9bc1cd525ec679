// The stock client, and a mock hub that uses the client's own codecs. aspnet.mjs has the real hub.
import { HubConnectionBuilder, JsonHubProtocol, LogLevel, MessageType, NullLogger } from "@microsoft/signalr";
import { MessagePackHubProtocol } from "@microsoft/signalr-protocol-msgpack";
import { demand, serveSockets } from "./mock.mjs";
import { tuned } from "./tuning.mjs";

const END = "\x1e";

export function serve(shop) {
  const negotiate = ({ headers }, response) => {
    response.setHeader("Access-Control-Allow-Origin", headers.origin ?? "*");
    response.setHeader("Access-Control-Allow-Headers", headers["access-control-request-headers"] ?? "");
    response.setHeader("Access-Control-Allow-Credentials", "true");
    const availableTransports = [{ transport: "WebSockets", transferFormats: ["Text", "Binary"] }];
    const ids = { connectionId: "c", connectionToken: "t" };
    response.end(JSON.stringify({ negotiateVersion: 1, ...ids, availableTransports }));
  };
  const welcome = (socket) => {
    let codec;
    const send = (message) => socket.send(codec.writeMessage(message));
    const answer = async ({ type, target, invocationId, arguments: [body] = [] }) => {
      if (type !== MessageType.Invocation) return;
      const outcome = await shop.routes[target.toLowerCase()](body).then(
        (result) => ({ result }),
        (error) => ({ error: error.message }),
      );
      if (invocationId) send({ type: MessageType.Completion, invocationId, ...outcome });
    };
    socket.once("message", (handshake) => {
      const binary = JSON.parse(handshake.toString().slice(0, -END.length)).protocol === "messagepack";
      codec = binary ? new MessagePackHubProtocol() : new JsonHubProtocol();
      socket.send(`{}${END}`, { binary });
      setInterval(() => send({ type: MessageType.Ping }), tuned(1000, 15_000));
      socket.on("message", (data) => {
        const input = binary ? new Uint8Array(data).buffer : data.toString();
        codec.parseMessages(input, NullLogger.instance).forEach(answer);
      });
    });
    demand(socket, "message", tuned(4000, 30_000));
    return (number) => send({ type: MessageType.Invocation, target: "Tick", arguments: [number] });
  };
  return serveSockets(shop, welcome, negotiate);
}

export async function connect(address, player) {
  const builder = new HubConnectionBuilder().withUrl(`http://${address}/hub`).configureLogging(LogLevel.Warning);
  if (tuned(true, false)) builder.withKeepAliveInterval(1000).withServerTimeout(4000);
  if (player.options.messagepack) builder.withHubProtocol(new MessagePackHubProtocol());
  const hub = builder.build();
  hub.on("Tick", (number) => void player.pushed(number));
  hub.onclose((error) => player.dropped(error?.message));
  await hub.start();
  return {
    call: (route, body) => hub.invoke(route.toUpperCase(), body),
    notify: (body) => hub.send("Note", body),
    leave: () => hub.stop(),
  };
}

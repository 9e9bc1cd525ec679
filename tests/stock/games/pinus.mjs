import { once } from "node:events";
import { createRequire } from "node:module";
import { fileURLToPath } from "node:url";
import { tuned } from "./tuning.mjs";

const require = createRequire(import.meta.url);
require("reflect-metadata");
const { pinus } = require("pinus");
const { PinusWSClient } = require("pinus-robot-plugin/dist/PinusWSClient");

/** One connector with no master: the cluster's monitor is left out, and all else is stock. */
export async function serve(shop) {
  process.env.POMELO_LOGGER = "off";
  process.argv.splice(2, Infinity, "serverType=connector", "id=c", "frontend=true", "clientPort=0", "host=127.0.0.1");
  pinus.components.monitor = class {
    name = "__monitor__";
  };
  const app = pinus.createApp({ base: fileURLToPath(new URL("pinus", import.meta.url)) });
  const connector = pinus.connectors.hybridconnector;
  // Heartbeats are off unless they are set, and the project template sets 3 s.
  app.set("connectorConfig", { connector, heartbeat: tuned(2, 3), useDict: true, distinctHost: true });
  app.set("shop", shop);
  app.event.on(pinus.events.CLOSE_SESSION, shop.left);
  const started = once(app.event, pinus.events.START_SERVER);
  app.start();
  await started;
  const listener = app.components.__connector__.connector.listeningServer;
  if (!listener.listening) await once(listener, "listening");
  const sessions = () => Object.keys(app.get("sessionService").sessions).map(Number);
  const push = (number) => app.components.__connector__.send(null, "tick", { number }, sessions(), {}, () => {});
  const kick = () => sessions().forEach((id) => app.get("sessionService").kickBySessionId(id, "kicked", () => {}));
  return { port: listener.address().port, push, kick };
}

export async function connect(address, player) {
  const [host, port] = address.split(":");
  const client = new PinusWSClient();
  client.on("tick", ({ number }) => player.pushed(number));
  await new Promise((resolve) => client.init({ host, port, user: player.options }, resolve));
  client.socket.on("close", player.dropped);
  return {
    async call(route, body) {
      const reply = await new Promise((resolve) => client.request(`connector.shop.${route}`, body, resolve));
      if (reply.code === 500) throw new Error(reply.reason ?? "500");
      return reply;
    },
    notify: (body) => client.notify("connector.shop.note", body),
    leave: () => client.disconnect(),
  };
}

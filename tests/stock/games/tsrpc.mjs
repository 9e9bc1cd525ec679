import { createRequire } from "node:module";
import { tuned } from "./tuning.mjs";

// Node cannot load the package's ES module.
const { WsClient, WsServer } = createRequire(import.meta.url)("tsrpc");

const APIS = ["buy", "slowbuy", "count", "hang", "echo", "catalogue", "fail"];
const FIELDS = { item: "Number", number: "Number", text: "String", purchases: "Number" };

/** What tsrpc-cli would generate. A service's id from 128 on takes two bytes. */
const serviceProto = {
  services: [
    ...APIS.map((name, position) => ({ id: position * 50, name, type: "api" })),
    { id: 1, name: "note", type: "msg" },
    { id: 2, name: "tick", type: "msg" },
  ],
  types: Object.fromEntries(
    [...APIS.flatMap((name) => [`Ptl${name}/Req${name}`, `Ptl${name}/Res${name}`]), "Msgnote/Msgnote", "Msgtick/Msgtick"].map((name) => [
      name,
      { type: "Interface", properties: Object.entries(FIELDS).map(([name, type], id) => ({ id, name, type: { type }, optional: true })) },
    ]),
  ),
};

export async function serve(shop) {
  const server = new WsServer(serviceProto, {
    // TSRPC hands `port` to Node's `listen`, and has no other way to name a host.
    port: { host: "127.0.0.1", port: 0 },
    json: true,
    logLevel: "none",
    heartbeatWaitTime: tuned(4000),
  });
  for (const name of APIS) {
    server.implementApi(name, (call) =>
      shop.routes[name](call.req).then(
        (reply) => call.succ(reply),
        (error) => call.error(error.message, { code: "SOLD_OUT", restock: { days: 3 } }),
      ),
    );
  }
  server.listenMsg("note", shop.routes.note);
  server.flows.postDisconnectFlow.push((event) => (shop.left(event.reason), event));
  await server.start();
  return {
    port: server._httpServer.address().port,
    push: (number) => server.broadcastMsg("tick", { number }),
    kick: () => server.connections.forEach((connection) => connection.close("kicked")),
  };
}

export async function connect(address, player) {
  const client = new WsClient(serviceProto, {
    server: `ws://${address}/?token=ann-secret`,
    ...tuned({ heartbeat: { interval: 1000, timeout: 4000 }, timeout: 120_000 }),
    ...player.options,
  });
  client.listenMsg("tick", ({ number }) => player.pushed(number));
  client.flows.postDisconnectFlow.push((event) => (player.dropped(event.reason), event));
  await client.connect();
  return {
    async call(route, body) {
      const { isSucc, res, err } = await client.callApi(route, body);
      if (isSucc) return res;
      throw new Error(err.outcome ? `tideover: ${err.code} (${err.outcome})` : `${err.type}: ${err.message}`);
    },
    notify: (body) => client.sendMsg("note", body),
    leave: () => client.disconnect(),
  };
}

// SignalR's stock client against the real ASP.NET Core hub in aspnet/, which scripts/test-aspnet builds.
// The hub hands each call to the shop, as lines of JSON on its standard output and input.
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { connect as connectToHub } from "./signalr.mjs";

export function serve(shop) {
  const hub = spawn("dotnet", [process.env.TIDEOVER_HUB], { stdio: ["pipe", "pipe", "inherit"] });
  const tell = (command) => hub.stdin.write(`${JSON.stringify(command)}\n`);
  return new Promise((resolve) => {
    createInterface({ input: hub.stdout }).on("line", (line) => {
      const { port, left, call, route } = JSON.parse(line);
      if (port) {
        resolve({ port, push: (push) => tell({ push }), kick: () => tell({ kick: true }) });
      } else if (route) {
        shop.routes[route]().then(
          (result) => tell({ call, result: JSON.stringify(result ?? null) }),
          (error) => tell({ call, error: error.message }),
        );
      } else {
        shop.left(left);
      }
    });
  });
}

/** The hub's MessagePack codec takes no objects, so each body travels as a string of JSON. */
export async function connect(address, player) {
  const client = await connectToHub(address, player);
  return {
    call: async (route, body) => JSON.parse(await client.call(route, JSON.stringify(body))),
    notify: (body) => client.notify(JSON.stringify(body)),
    leave: client.leave,
  };
}

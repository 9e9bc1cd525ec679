// Origins behind a balancer.
import assert from "node:assert/strict";
import { nginx, redis } from "../support/programs.mjs";
import { installedPage, joinOn, newHost, newNetwork, newOrigin } from "../support/rig.mjs";
import { echoServer } from "../support/server.mjs";
import { until } from "../support/wait.mjs";
import { playThrough } from "./outages.mjs";

async function parts(t, browser) {
  const host = newHost();
  const [server, network] = await Promise.all([echoServer(t, host), newNetwork(t, host)]);
  const page = await installedPage(t, browser, host, [host]);
  return { host, server, network, page, upstream: server.address, address: `${host}:${network.tcpPort}` };
}

export const cases = {
  async "behind nginx, which ends TLS and routes by path"(t, browser) {
    const rig = await parts(t, browser);
    const { host, server, network, page, address } = rig;
    const origin = await newOrigin(t, { ...rig, rules: "trusted = ['127.0.0.0/8']" });
    network.tcpTarget = await nginx(t, host, origin.port);
    network.udpTarget = origin.udpPort;
    await joinOn(page, `wss://${address}/play?room=7`, "udp");
    const [{ url, headers }] = server.sessions;
    assert.deepEqual([url, headers.host, headers["x-forwarded-proto"]], ["/play?room=7", address, "https"]);

    const loseUdp = () => {
      network.cut();
      network.move();
      network.udpTarget = 0;
    };
    await playThrough(rig, loseUdp, () => network.restore());
    assert.equal(await page.evaluate(() => socket.link.carrier), "tcp");
  },

  async "two replicas on Redis, where each dial reaches the other"(t, browser) {
    const rig = await parts(t, browser);
    const { host, server, network, page, address } = rig;
    const top = `state = "${await redis(t, host)}"`;
    const [first, second] = await Promise.all([newOrigin(t, { ...rig, top }), newOrigin(t, { ...rig, top })]);
    network.tcpTarget = first.port;
    network.udpTarget = first.udpPort;
    await joinOn(page, `ws://${address}/play`, "udp");

    const moveToSecond = () => {
      network.cut();
      network.move();
      network.tcpTarget = second.port;
      network.udpTarget = second.udpPort;
    };
    await playThrough(rig, moveToSecond, () => network.restore());
    await page.evaluate(() => reach(socket, "udp"));
    await page.reload();
    assert.equal((await until(() => server.sessions[0].closed)).code, 1001);
  },
};

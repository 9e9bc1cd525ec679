// The stock clients as a game bundles them: all imports first, and then the one line.
import { install } from "tideover";
import { Client as Colyseus } from "@colyseus/sdk";
import { Client as Nakama } from "@heroiclabs/nakama-js";
import { HubConnectionBuilder } from "@microsoft/signalr";
import { Socket as Phoenix } from "phoenix";
import { Client as JsonRpc } from "rpc-websockets";
import { io } from "socket.io-client";

install({ hosts: [location.hostname] });

const once = (emitter, event) => new Promise((resolve) => emitter.once(event, resolve));

/** Each joins a server of tests/stock, and gives the function that calls one of its routes. */
const games = {
  async "socket.io"(address, { pushed, dropped }) {
    const socket = io(`ws://${address}/shop`).on("tick", pushed).on("disconnect", dropped);
    await Promise.all([once(socket, "connect"), once(socket.io.engine, "upgrade")]);
    return (route) => socket.emitWithAck(route, {});
  },

  async colyseus(address, { pushed, dropped }) {
    const room = await new Colyseus(`ws://${address}`).joinOrCreate("shop");
    room.onMessage("tick", pushed);
    room.onDrop(dropped);
    room.onLeave(dropped);
    return (route) => room.request(route, {}, { timeout: 60_000 });
  },

  async signalr(address, { pushed, dropped }) {
    // The mock's heartbeats are faster than a real server's, so the client's must be too.
    const hub = new HubConnectionBuilder().withUrl(`http://${address}/hub`).withKeepAliveInterval(1000).withServerTimeout(4000).build();
    hub.on("Tick", (number) => void pushed(number));
    hub.onclose(dropped);
    await hub.start();
    return (route) => hub.invoke(route, {});
  },

  async phoenix(address, { pushed, dropped }) {
    const outcome = (push) => new Promise((resolve, reject) => push.receive("ok", resolve).receive("error", reject));
    const socket = new Phoenix(`ws://${address}/socket`, { heartbeatIntervalMs: 3000, timeout: 60_000 });
    socket.connect();
    const channel = socket.channel("shop:1");
    channel.on("tick", ({ number }) => pushed(number));
    channel.onError(dropped);
    await outcome(channel.join());
    return (route) => outcome(channel.push(route, {}));
  },

  async nakama(address, { pushed, dropped }) {
    const socket = new Nakama("key", ...address.split(":")).createSocket(false, false, undefined, 60_000);
    socket.setHeartbeatTimeoutMs(3000);
    socket.onstreamdata = ({ data }) => pushed(Number(data));
    socket.ondisconnect = socket.onheartbeattimeout = dropped;
    await socket.connect({ token: "token" });
    return async (route) => JSON.parse((await socket.rpc(route, "{}")).payload);
  },

  async "json-rpc"(address, { pushed, dropped }) {
    const client = new JsonRpc(`ws://${address}`).on("tick", pushed).on("close", dropped);
    await once(client, "open");
    await client.subscribe("tick");
    return (route) => client.call(route, {});
  },
};

const seen = { pushes: [], drops: 0, outages: [] };
addEventListener("tideover", ({ detail }) => detail.up || seen.outages.push(new URL(detail.socket.url).host));

async function play(game, address) {
  window.call = await games[game](address, { pushed: (number) => seen.pushes.push(number), dropped: () => seen.drops++ });
}

Object.assign(window, { play, seen });

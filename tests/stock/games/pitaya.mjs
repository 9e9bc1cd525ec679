// Pitaya is written in Go and its client in C and C#, and npm has neither. These mocks keep to what
// matters of both: compression of each body that shrinks by it, one packet to a WebSocket message,
// and the fields of an error that the Unity client reads.
import { once } from "node:events";
import { deflateSync, inflateSync } from "node:zlib";
import { WebSocket } from "ws";
import { demand, serveSockets } from "./mock.mjs";
import { tuned } from "./tuning.mjs";

const [HANDSHAKE, ACK, HEARTBEAT, DATA, KICK] = [1, 2, 3, 4, 5];
const [REQUEST, NOTIFY, RESPONSE, PUSH] = [0, 1, 2, 3];
const [COMPRESSED, ERROR] = [0x10, 0x20];
const HEARTBEAT_SECONDS = tuned(2, 30);

const varint = (number) => (number < 128 ? [number] : [(number & 127) | 128, ...varint(number >> 7)]);

function readVarint(bytes) {
  const width = bytes.findIndex((byte) => byte < 128) + 1;
  return [bytes.subarray(0, width).reduceRight((sum, byte) => sum * 128 + (byte & 127), 0), bytes.subarray(width)];
}

/** A protobuf message of strings and messages, as pairs of a field's number and its bytes. */
function* protobufFields(bytes) {
  while (bytes.length > 0) {
    const [length, rest] = readVarint(bytes.subarray(1));
    yield [bytes[0] >> 3, rest.subarray(0, length)];
    bytes = rest.subarray(length);
  }
}

function protobufStrings(...strings) {
  const field = (text, position) => [Buffer.from([((position + 1) << 3) | 2, ...varint(Buffer.byteLength(text))]), Buffer.from(text)];
  return Buffer.concat(strings.flatMap(field));
}

const SERIALIZERS = {
  json: {
    encode: (body) => Buffer.from(JSON.stringify(body)),
    decode: JSON.parse,
    encodeError: (code, msg) => Buffer.from(JSON.stringify({ code, msg })),
    decodeError: JSON.parse,
  },
  // Every message of this game has its JSON in field 1.
  protobuf: {
    encode: (body) => protobufStrings(JSON.stringify(body)),
    decode: (bytes) => JSON.parse(new Map(protobufFields(bytes)).get(1)),
    encodeError: protobufStrings,
    decodeError(bytes) {
      const fields = [...protobufFields(bytes)];
      const entry = ([, pair]) => [...protobufFields(pair)].map(([, text]) => text.toString());
      const metadata = Object.fromEntries(fields.filter(([number]) => number === 3).map(entry));
      return { code: new Map(fields).get(1)?.toString(), msg: new Map(fields).get(2)?.toString(), metadata };
    },
  },
};

function shrink(body) {
  const compressed = deflateSync(body);
  return compressed.length < body.length ? compressed : body;
}

function sendPacket(socket, type, body = Buffer.alloc(0)) {
  const header = Buffer.alloc(4);
  header.writeUInt32BE((type << 24) | body.length);
  socket.send(Buffer.concat([header, body]));
}

function sendMessage(socket, { type, id, route, body, flags = 0 }) {
  const sent = shrink(body);
  const head = [(type << 1) | flags | (sent === body ? 0 : COMPRESSED)];
  if (id) head.push(...varint(id));
  if (route) head.push(route.length, ...Buffer.from(route));
  sendPacket(socket, DATA, Buffer.concat([Buffer.from(head), sent]));
}

function parseMessage(data) {
  const [flags, type] = [data[0], (data[0] >> 1) & 7];
  const [id, rest] = type === REQUEST || type === RESPONSE ? readVarint(data.subarray(1)) : [0, data.subarray(1)];
  const start = type === RESPONSE ? 0 : 1 + rest[0];
  const body = rest.subarray(start);
  return { type, id, flags, route: rest.toString("utf8", 1, start), body: flags & COMPRESSED ? inflateSync(body) : body };
}

function onPacket(socket, handlers) {
  socket.on("message", (packet) => {
    if (packet.readUIntBE(1, 3) !== packet.length - 4) throw new Error("expected exactly one packet");
    handlers[packet[0]]?.(packet.subarray(4));
  });
}

/** A real server has one serializer. This one lets each client choose, so that it can serve both. */
export async function serve(shop) {
  const sockets = [];
  const server = await serveSockets(shop, (socket) => {
    let serializer;
    sockets.push(socket);
    onPacket(socket, {
      [HANDSHAKE](data) {
        const name = JSON.parse(data).user.serializer ?? "json";
        const sys = { dict: {}, heartbeat: HEARTBEAT_SECONDS, serializer: name };
        serializer = SERIALIZERS[name];
        sendPacket(socket, HANDSHAKE, deflateSync(JSON.stringify({ code: 200, sys })));
        setInterval(() => sendPacket(socket, HEARTBEAT), HEARTBEAT_SECONDS * 1000);
      },
      async [DATA](data) {
        const { id, route, body } = parseMessage(data);
        const reply = await shop.routes[route.split(".").pop()](serializer.decode(body)).then(
          (result) => ({ body: serializer.encode(result ?? null) }),
          (error) => ({ body: serializer.encodeError("PIT-000", error.message), flags: ERROR }),
        );
        if (id) sendMessage(socket, { type: RESPONSE, id, ...reply });
      },
    });
    demand(socket, "message", HEARTBEAT_SECONDS * 2000);
    return (number) => sendMessage(socket, { type: PUSH, route: "tick", body: serializer.encode({ number }) });
  });
  function kick() {
    sockets.forEach((socket) => sendPacket(socket, KICK));
    server.kick();
  }
  return { ...server, kick };
}

export async function connect(address, player) {
  const socket = new WebSocket(`ws://${address}`);
  const pending = new Map();
  let serializer, wasKicked;
  let lastId = 0;
  socket.on("close", (code) => player.dropped(code, wasKicked && "kicked"));
  await once(socket, "open");
  sendPacket(socket, HANDSHAKE, Buffer.from(JSON.stringify({ sys: { platform: "linux" }, user: player.options })));
  await new Promise((resolve) =>
    onPacket(socket, {
      [HANDSHAKE](data) {
        const { sys } = JSON.parse(inflateSync(data));
        serializer = SERIALIZERS[sys.serializer];
        sendPacket(socket, ACK);
        setInterval(() => sendPacket(socket, HEARTBEAT), sys.heartbeat * 1000);
        resolve();
      },
      [DATA](data) {
        const message = parseMessage(data);
        if (message.type === PUSH) player.pushed(serializer.decode(message.body).number);
        else pending.get(message.id)(message);
      },
      [KICK]: () => (wasKicked = true),
    }),
  );
  const send = (type, id, route, body) => sendMessage(socket, { type, id, route: `connector.shop.${route}`, body: serializer.encode(body) });
  return {
    async call(route, request) {
      send(REQUEST, ++lastId, route, request);
      const { flags, body } = await new Promise((resolve) => pending.set(lastId, resolve));
      if (!(flags & ERROR)) return serializer.decode(body);
      const { code, msg, metadata } = serializer.decodeError(body);
      if (typeof code !== "string" || typeof msg !== "string") throw new Error("the Unity client cannot read this error");
      throw new Error(metadata?.outcome ? `tideover: ${metadata.reason} (${metadata.outcome})` : `${code}: ${msg}`);
    },
    notify: (body) => send(NOTIFY, 0, "note", body),
    leave: () => socket.close(),
  };
}

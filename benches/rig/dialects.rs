//! A request and its reply in each protocol preset, around a JSON payload.

use serde_json::json;
use tideover::message::Message;

/// Makes a message of an id and a payload.
pub type Wrap = fn(u32, &str) -> Message;

pub struct Dialect {
    pub name: &'static str,
    pub preset: &'static str,
    pub request: Wrap,
    pub reply: Wrap,
}

pub const DIALECTS: [Dialect; 11] = [
    Dialect {
        name: "json-rpc",
        preset: "json-rpc",
        request: |id, it| {
            Message::text(format!(r#"{{"jsonrpc":"2.0","method":"buy","params":{it},"id":{id}}}"#))
        },
        reply: |id, it| Message::text(format!(r#"{{"jsonrpc":"2.0","result":{it},"id":{id}}}"#)),
    },
    Dialect {
        name: "socket.io",
        preset: "socket.io",
        request: |id, it| Message::text(format!(r#"42/game,{id}["buy",{it}]"#)),
        reply: |id, it| Message::text(format!("43/game,{id}[{it}]")),
    },
    Dialect {
        name: "pomelo",
        preset: "pomelo",
        request: |id, it| pomelo([b"\0", &varint(id), b"\x12connector.shop.buy", it.as_bytes()]),
        reply: |id, it| pomelo([b"\x04", &varint(id), b"", it.as_bytes()]),
    },
    Dialect { name: "nakama", preset: "nakama", request: nakama_json, reply: nakama_json },
    Dialect {
        name: "nakama-protobuf",
        preset: "nakama",
        request: nakama_protobuf,
        reply: nakama_protobuf,
    },
    Dialect {
        name: "signalr",
        preset: "signalr",
        request: |id, it| signalr(id, 1, &format!(r#""target":"Buy","arguments":[{it}]"#)),
        reply: |id, it| signalr(id, 3, &format!(r#""result":{it}"#)),
    },
    Dialect {
        name: "phoenix",
        preset: "phoenix",
        request: |id, it| Message::text(format!(r#"["3","{id}","room:1","buy",{it}]"#)),
        reply: |id, it| Message::text(format!(r#"["3","{id}","room:1","phx_reply",{it}]"#)),
    },
    // Its body is not read, so any bytes stand for the MessagePack.
    Dialect {
        name: "colyseus",
        preset: "colyseus",
        request: |id, it| binary([b"\x15\xce", &id.to_le_bytes(), b"\xa3buy", it.as_bytes()]),
        reply: |id, it| binary([b"\x16\xce", &id.to_le_bytes(), b"\0", it.as_bytes()]),
    },
    // Its client compresses a request, but nothing inflates that until a rule asks for a field.
    Dialect {
        name: "pitaya",
        preset: "pitaya",
        request: |id, it| pomelo([b"\x10", &varint(id), b"\x08shop.buy", it.as_bytes()]),
        reply: |id, it| pomelo([b"\x04", &varint(id), b"", it.as_bytes()]),
    },
    Dialect {
        name: "tsrpc",
        preset: "tsrpc",
        request: |id, it| Message::text(format!(r#"["Buy",{it},{id}]"#)),
        reply: |id, it| Message::text(format!(r#"["Buy",{{"isSucc":true,"res":{it}}},{id}]"#)),
    },
    Dialect {
        name: "tsrpc-binary",
        preset: "tsrpc",
        request: |id, it| binary([b"\x03\x29\0\x2c", &delimited(it), b"\x31", &varint(id)]),
        reply: |id, it| binary([b"\x03\x28", &delimited(it), b"\x31\0\x35", &varint(id)]),
    },
];

fn binary(parts: [&[u8]; 4]) -> Message {
    Message::binary(parts.concat())
}

fn pomelo(parts: [&[u8]; 4]) -> Message {
    let data = parts.concat();
    Message::binary([&(4 << 24 | data.len() as u32).to_be_bytes()[..], &data].concat())
}

fn signalr(id: u32, kind: u8, members: &str) -> Message {
    Message::text(format!("{{{members},\"invocationId\":\"{id}\",\"type\":{kind}}}\x1e"))
}

fn nakama_json(id: u32, payload: &str) -> Message {
    let rpc = json!({ "id": "buy", "payload": payload });
    Message::text(json!({ "rpc": rpc, "cid": id.to_string() }).to_string())
}

fn nakama_protobuf(id: u32, payload: &str) -> Message {
    let field = |tag: &[u8], data: &[u8]| [tag, &varint(data.len() as u32), data].concat();
    let rpc = [field(b"\x0a", b"buy"), field(b"\x12", payload.as_bytes())].concat();
    Message::binary([field(b"\x0a", id.to_string().as_bytes()), field(b"\xc2\x01", &rpc)].concat())
}

fn delimited(data: &str) -> Vec<u8> {
    [&varint(data.len() as u32), data.as_bytes()].concat()
}

pub fn varint(mut number: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

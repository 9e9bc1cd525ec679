//! The time that each preset takes to read one request: to cut it out and find its kind, route and id.
//!
//! `cargo bench --bench protocols`. Each figure is the best of several rounds.

use std::{
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{json, value::RawValue};
use tideover::{
    message::{Message, Opening, Side, Upgrade},
    protocol::{Kind, Piece, Protocol},
};

const ROUNDS: usize = 25;
const ROUND: Duration = Duration::from_millis(4);

/// Makes a request around a JSON payload.
type Wrap = fn(&str) -> Message;

const CASES: [(&str, &str, Wrap); 8] = [
    ("json-rpc", "", json_rpc),
    ("socket.io", "", |payload| Message::text(format!(r#"42/game,1234["shop.buy",{payload}]"#))),
    ("pomelo", "", pomelo),
    ("nakama", ", JSON", |payload| {
        Message::text(
            json!({ "rpc": { "id": "buy", "payload": payload }, "cid": "1234" }).to_string(),
        )
    }),
    ("nakama", ", protobuf", nakama_protobuf),
    ("signalr", "", |payload| {
        let record =
            format!(r#"{{"target":"Buy","arguments":[{payload}],"invocationId":"1234","type":1}}"#);
        Message::text(record + "\x1e")
    }),
    ("phoenix", "", |payload| Message::text(format!(r#"["3","1234","room:1","buy",{payload}]"#))),
    // Its body is not read, so any bytes stand for the MessagePack.
    ("colyseus", "", |payload| {
        Message::binary([b"\x15\xcd\xd2\x04\xa3buy", payload.as_bytes()].concat())
    }),
];

fn main() {
    println!("| nanoseconds | 200 B | 16 KiB, one string | 16 KiB, small objects |");
    println!("|---|--:|--:|--:|");
    for (preset, variant, wrap) in CASES {
        let upgrade = Upgrade { target: "/".parse().unwrap(), headers: Default::default() };
        let protocol = Arc::new(Protocol::preset(preset).unwrap());
        let mut codec = protocol.codec(&Opening::WebSocket(upgrade), 1 << 20);
        row(&format!("`{preset}`{variant}"), wrap, |message| {
            codec.feed(Side::Client, message.clone());
            let piece = codec.next(Side::Client);
            assert!(matches!(&piece, Ok(Some(Piece::One(packet))) if packet.kind == Kind::Request));
            assert!(matches!(codec.next(Side::Client), Ok(None)));
        });
    }
    row("for scale: serde_json's `RawValue`", json_rpc, |message| {
        black_box(serde_json::from_slice::<&RawValue>(&message.bytes).unwrap());
    });
    row("for scale: `memchr`", json_rpc, |message| {
        _ = black_box(memchr::memchr(0, &message.bytes))
    });
}

fn row(name: &str, wrap: Wrap, mut read: impl FnMut(&Message)) {
    let messages =
        [sized(200, objects, wrap), sized(16 << 10, string, wrap), sized(16 << 10, objects, wrap)];
    let [small, string, objects] =
        messages.map(|message| nanoseconds(|| read(black_box(&message))));
    println!("| {name} | {small:.0} | {string:.0} | {objects:.0} |");
}

fn nanoseconds(mut work: impl FnMut()) -> f64 {
    let round = |_| {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < ROUND {
            (0..100).for_each(|_| work());
            count += 100;
        }
        start.elapsed().as_secs_f64() * 1e9 / f64::from(count)
    };
    (0..ROUNDS).map(round).fold(f64::MAX, f64::min)
}

/// The first message of at least `size` bytes.
fn sized(size: usize, payload: fn(usize) -> String, wrap: Wrap) -> Message {
    (0..).map(|count| wrap(&payload(count))).find(|message| message.bytes.len() >= size).unwrap()
}

fn string(count: usize) -> String {
    format!(r#"{{"data":"{}"}}"#, "abcdefghijklmnop".repeat(count))
}

fn objects(count: usize) -> String {
    let items: Vec<_> =
        (0..count).map(|item| format!(r#"{{"item":{item},"tag":"gem"}}"#)).collect();
    format!(r#"{{"cart":[{}]}}"#, items.join(","))
}

fn json_rpc(payload: &str) -> Message {
    Message::text(format!(
        r#"{{"jsonrpc":"2.0","method":"shop.buy","params":{payload},"id":1234}}"#
    ))
}

fn pomelo(payload: &str) -> Message {
    let data = [b"\x00\xd2\x09\x12connector.shop.buy", payload.as_bytes()].concat();
    Message::binary([&(4 << 24 | data.len() as u32).to_be_bytes()[..], &data].concat())
}

fn nakama_protobuf(payload: &str) -> Message {
    let delimited = |tag: &[u8], data: &[u8]| {
        let length = [0, 7, 14].map(|shift| (data.len() >> shift) as u8 & 0x7f);
        [tag, &[length[0] | 0x80, length[1] | 0x80, length[2]], data].concat()
    };
    let rpc = [b"\x0a\x03buy", &delimited(b"\x12", payload.as_bytes())[..]].concat();
    Message::binary([b"\x0a\x041234", &delimited(b"\xc2\x01", &rpc)[..]].concat())
}

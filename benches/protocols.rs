//! The time that each preset takes to read one request: to cut it out and find its kind, route and id.
//!
//! `cargo bench --bench protocols`. Each figure is the best of several rounds.

#[path = "rig/dialects.rs"]
#[expect(dead_code, reason = "replies are not timed")]
mod dialects;

use std::{
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use dialects::{DIALECTS, Dialect, Wrap, varint};
use serde_json::{Value, json, value::RawValue};
use tideover::{
    message::{Message, Opening, Side, Upgrade},
    protocol::{Codec, Kind, Piece, Protocol},
};

const ROUNDS: usize = 25;
const ROUND: Duration = Duration::from_millis(4);

fn main() {
    println!("| nanoseconds | 200 B | 16 KiB, one string | 16 KiB, small objects |");
    println!("|---|--:|--:|--:|");
    for Dialect { name, preset, request, .. } in DIALECTS {
        let mut codec = codec(preset);
        row(name, request, |message| read(&mut codec, message, Kind::Request));
    }
    let mut signalr = codec("signalr");
    read(&mut signalr, &Message::text("{\"protocol\":\"messagepack\"}\x1e"), Kind::Handshake);
    row("signalr-messagepack", signalr_messagepack, |message| {
        read(&mut signalr, message, Kind::Request);
    });
    let json_rpc = DIALECTS[0].request;
    row("for scale: serde_json's `RawValue`", json_rpc, |message| {
        black_box(serde_json::from_slice::<&RawValue>(&message.bytes).unwrap());
    });
    row("for scale: `memchr`", json_rpc, |message| {
        _ = black_box(memchr::memchr(0, &message.bytes))
    });
}

fn codec(preset: &str) -> Codec {
    let upgrade = Upgrade { target: "/".parse().unwrap(), headers: Default::default() };
    Codec::new(Arc::new(Protocol::preset(preset).unwrap()), &Opening::WebSocket(upgrade), 1 << 20)
}

fn read(codec: &mut Codec, message: &Message, kind: Kind) {
    codec.feed(Side::Client, message.clone());
    let piece = codec.next(Side::Client);
    assert!(matches!(&piece, Ok(Some(Piece::One(packet))) if packet.kind == kind));
    assert!(matches!(codec.next(Side::Client), Ok(None)));
}

/// It is not among the dialects, since a connection needs a handshake to speak it.
fn signalr_messagepack(id: u32, payload: &str) -> Message {
    fn write(value: &Value, out: &mut Vec<u8>) {
        match value {
            Value::String(text) => rmp::encode::write_str(out, text).unwrap(),
            Value::Array(items) => {
                rmp::encode::write_array_len(out, items.len() as u32).unwrap();
                items.iter().for_each(|item| write(item, out));
            }
            Value::Object(members) => {
                rmp::encode::write_map_len(out, members.len() as u32).unwrap();
                for (key, member) in members {
                    rmp::encode::write_str(out, key).unwrap();
                    write(member, out);
                }
            }
            number => _ = rmp::encode::write_uint(out, number.as_u64().unwrap()).unwrap(),
        }
    }
    let mut body = Vec::new();
    let argument: Value = payload.parse().unwrap();
    write(&json!([1, {}, id.to_string(), "Buy", [argument]]), &mut body);
    Message::binary([varint(body.len() as u32), body].concat())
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
    (0..)
        .map(|count| wrap(1234, &payload(count)))
        .find(|message| message.bytes.len() >= size)
        .unwrap()
}

fn string(count: usize) -> String {
    format!(r#"{{"data":"{}"}}"#, "abcdefghijklmnop".repeat(count))
}

fn objects(count: usize) -> String {
    let items: Vec<_> =
        (0..count).map(|item| format!(r#"{{"item":{item},"tag":"gem"}}"#)).collect();
    format!(r#"{{"cart":[{}]}}"#, items.join(","))
}

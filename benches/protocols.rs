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

use dialects::{DIALECTS, Dialect, Wrap};
use serde_json::value::RawValue;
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
        let upgrade = Upgrade { target: "/".parse().unwrap(), headers: Default::default() };
        let protocol = Arc::new(Protocol::preset(preset).unwrap());
        let mut codec = Codec::new(protocol.clone(), &Opening::WebSocket(upgrade), 1 << 20);
        row(name, request, |message| {
            codec.feed(Side::Client, message.clone());
            let piece = codec.next(Side::Client);
            assert!(matches!(&piece, Ok(Some(Piece::One(packet))) if packet.kind == Kind::Request));
            assert!(matches!(codec.next(Side::Client), Ok(None)));
        });
    }
    let json_rpc = DIALECTS[0].request;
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

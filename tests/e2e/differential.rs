//! Plays the same seeded traffic directly and through sidecars with no rules, and compares what
//! both ends saw. `DIFFERENTIAL_SEEDS=1000` tries more seeds.

mod http;
mod sockets;

use std::net::SocketAddr;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::support::*;

every_mode!(http_looks_the_same, websockets_look_the_same, raw_tcp_looks_the_same);

/// Lists what the two ends saw, one observation to a line.
type Transcript = Vec<String>;

async fn http_looks_the_same(mode: Mode) {
    compare(mode, Setup::HTTP, 150, http::play).await;
}

async fn websockets_look_the_same(mode: Mode) {
    compare(mode, Setup::WS, 25, sockets::play_websocket).await;
}

async fn raw_tcp_looks_the_same(mode: Mode) {
    compare(mode, Setup::TCP, 25, sockets::play_tcp).await;
}

async fn compare(
    mode: Mode,
    setup: Setup<'_>,
    seeds: u64,
    play: impl AsyncFn(StdRng, SocketAddr, &Server) -> Transcript,
) {
    let seeds = std::env::var("DIFFERENTIAL_SEEDS").map_or(seeds, |count| count.parse().unwrap());
    let (direct, rig) = (Server::start(), Rig::with(mode, setup).await);
    // The rig's network would add differences of its own to a plain client's connection.
    let entrance = rig.edge.as_ref().unwrap_or(&rig.sidecar).address(setup.listen);
    let mut differences = Vec::new();
    for seed in 0..seeds {
        let expected = soon(play(StdRng::seed_from_u64(seed), direct.address(), &direct)).await;
        eprintln!("seed {seed}");
        let seen = soon(play(StdRng::seed_from_u64(seed), entrance, &rig.server)).await;
        assert!(!expected.is_empty());
        let lines = 0..expected.len().max(seen.len());
        if let Some(line) = lines.into_iter().find(|&line| expected.get(line) != seen.get(line)) {
            let (expected, seen) = (expected.get(line), seen.get(line));
            differences.push(format!("seed {seed}: directly {expected:?}, but here {seen:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(..choices.len())]
}

/// Returns bytes whose length is at or near the boundary of some buffer or length field.
fn payload(rng: &mut StdRng) -> Vec<u8> {
    let lengths = [0, 1, 2, 125, 126, 127, 1000, 1200, 8192, 16_385, 65_535, 65_536, 150_000];
    let mut bytes = noise(pick(rng, &lengths));
    let salt: u8 = rng.random();
    for byte in &mut bytes {
        *byte ^= salt;
    }
    bytes
}

fn summary(bytes: &[u8]) -> String {
    format!("{} bytes, {}", bytes.len(), tideover::message::Digest::of([bytes]))
}

/// Writes `bytes` in two pieces, with a pause between them unless the first is empty.
async fn write_split(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8], split: usize) {
    let (first, second) = bytes.split_at(split.min(bytes.len()));
    if !first.is_empty() {
        stream.write_all(first).await.unwrap();
        pause(1).await;
    }
    stream.write_all(second).await.unwrap();
}

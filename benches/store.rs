//! Keyed HTTP requests through the real binary on each store: how many a second, and how much
//! latency at 1,000 a second, with a hundred thousand records stored and with a million.
//!
//! `cargo bench --bench store [-- sqlite|redis]`. The load and the server share this process.

#[path = "rig/mod.rs"]
mod rig;
#[macro_use]
#[path = "../tests/e2e/support.rs"]
mod support;

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use rig::{
    alarm::Alarm,
    figures::Samples,
    table::{markdown, number},
};
use support::{Server, Sidecar, dial, redis::Redis};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const CONNECTIONS: usize = 256;
const FEW: usize = 100_000;
const MANY: usize = 1_000_000;
/// Measuring adds records, so the small store is made anew for each pass.
const PASSES: usize = 4;
const ROUNDS_PER_PASS: usize = 4;
const REQUESTS_PER_ROUND: usize = 25_000;
const PACED_REQUESTS: u32 = 3000;
const PACE: Duration = Duration::from_millis(1);

/// Both bodies end in their only `}`, which is how each end finds the end of a message.
const PURCHASE: &str = r#"{"item":"sword","price":100}"#;
const RECEIPT: &str =
    r#"{"item":"sword","balance":900,"receipt":"0123456789abcdef0123456789abcdef"}"#;

/// A sidecar on a store of its own.
struct Trial {
    sidecar: Sidecar,
    _redis: Option<Redis>,
}

impl Trial {
    async fn fill(store: &str, shop: SocketAddr, records: usize) -> Self {
        let redis =
            if store == "redis" { Some(Redis::start("appendonly yes").await) } else { None };
        let state = redis.as_ref().map_or("records".into(), Redis::url);
        let proxy = format!("listen = 'http://127.0.0.1:0'\nupstream = 'http://{shop}'");
        let sidecar = Sidecar::start(&format!("state = '{state}'\n[[proxy]]\n{proxy}")).await;
        flat_out(sidecar.address("http"), records).await;
        Self { sidecar, _redis: redis }
    }

    fn address(&self) -> SocketAddr {
        self.sidecar.address("http")
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let server = Server::start();
    let shop = server.address();
    tokio::spawn(async move {
        loop {
            tokio::spawn(sell(server.accept_whenever().await));
        }
    });
    let heading = [
        "store",
        "records",
        "requests a second",
        "standard error",
        "ms added at the median",
        "p99 ms",
    ];
    let mut rows = vec![heading.map(String::from).to_vec()];
    for store in ["sqlite", "redis"] {
        if wanted.is_empty() || wanted.iter().any(|name| name == store) {
            rows.extend(compare(store, shop).await);
        }
    }
    print!("{}", markdown(&rows));
}

/// A row for each size.
async fn compare(store: &str, shop: SocketAddr) -> Vec<Vec<String>> {
    eprintln!("{store}: storing records");
    let large = Trial::fill(store, shop, MANY).await;
    let mut small = Vec::new();
    for _ in 0..PASSES {
        small.push(Trial::fill(store, shop, FEW).await);
    }
    eprintln!("{store}: measuring");
    let mut rates = [Vec::new(), Vec::new()];
    for small in &small {
        // In turns, and each first as often as the other, so that both meet the same noise.
        for size in [0, 1, 1, 0].into_iter().cycle().take(2 * ROUNDS_PER_PASS) {
            rates[size].push(flat_out([small, &large][size].address(), REQUESTS_PER_ROUND).await);
        }
    }
    let direct = paced(shop).await.quantile(0.5).unwrap();
    let mut rows = Vec::new();
    for ((trial, records), rates) in [(&small[0], FEW), (&large, MANY)].into_iter().zip(rates) {
        let mut latency = paced(trial.address()).await;
        let [median, p99] = [0.5, 0.99].map(|share| latency.quantile(share).unwrap());
        let (rate, error) = overall(&rates);
        let figures = [records as f64, rate, error, median - direct, p99];
        rows.push([store.into()].into_iter().chain(figures.map(number)).collect());
    }
    rows
}

/// The rate over all rounds, and its standard error. A median would hide a checkpoint's stall.
fn overall(rates: &[f64]) -> (f64, f64) {
    let rounds = rates.len() as f64;
    let rate = rounds / rates.iter().map(|rate| rate.recip()).sum::<f64>();
    let variance = rates.iter().map(|round| (round - rate).powi(2)).sum::<f64>() / (rounds - 1.0);
    (rate, (variance / rounds).sqrt())
}

/// Requests a second, with each connection sending its next as soon as it has an answer.
async fn flat_out(address: SocketAddr, requests: usize) -> f64 {
    let each = requests.div_ceil(CONNECTIONS);
    let streams = join_all((0..CONNECTIONS).map(|_| dial(address))).await;
    let began = Instant::now();
    let players = streams.into_iter().map(|mut stream| {
        tokio::spawn(async move {
            for _ in 0..each {
                buy(&mut stream).await;
            }
        })
    });
    join_all(players).await.into_iter().for_each(Result::unwrap);
    (each * CONNECTIONS) as f64 / began.elapsed().as_secs_f64()
}

/// Latencies from the scheduled send, so that a stall counts against every request it delays.
async fn paced(address: SocketAddr) -> Samples {
    const PLAYERS: u32 = 50;
    let began = Instant::now() + Duration::from_millis(200);
    let players = (0..PLAYERS).map(async |player| {
        let (mut stream, mut alarm, mut samples) =
            (dial(address).await, Alarm::new().unwrap(), Samples::default());
        for turn in (player..PACED_REQUESTS).step_by(PLAYERS as usize) {
            let due = began + PACE * turn;
            alarm.wait(due).await.unwrap();
            buy(&mut stream).await;
            samples.push(due.elapsed());
        }
        samples.0
    });
    Samples(join_all(players).await.concat())
}

async fn buy(stream: &mut TcpStream) {
    let (key, length) = (rand::random::<u128>(), PURCHASE.len());
    let request = format!(
        "POST /buy HTTP/1.1\r\nHost: shop\r\nAuthorization: Bearer player\r\n\
         Idempotency-Key: {key:032x}\r\nContent-Length: {length}\r\n\r\n{PURCHASE}"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let response = receive(stream).await.expect("the connection ended");
    assert!(response.ends_with(RECEIPT.as_bytes()), "{}", String::from_utf8_lossy(&response));
}

async fn sell(mut stream: TcpStream) {
    let response = format!(
        "HTTP/1.1 201 Created\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{RECEIPT}",
        RECEIPT.len()
    );
    while receive(&mut stream).await.is_some()
        && stream.write_all(response.as_bytes()).await.is_ok()
    {}
}

async fn receive(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut message = Vec::with_capacity(512);
    while !message.ends_with(b"}") {
        stream.read_buf(&mut message).await.ok().filter(|&count| count > 0)?;
    }
    Some(message)
}

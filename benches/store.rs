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
    figures::{Samples, median},
    table::{markdown, number},
};
use support::{Server, Sidecar, dial, redis::Redis};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const CONNECTIONS: usize = 256;
const STORED: [usize; 2] = [100_000, 1_000_000];
const ROUNDS: usize = 5;
const REQUESTS_PER_ROUND: usize = 20_000;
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
    rates: Vec<f64>,
}

impl Trial {
    async fn fill(store: &str, shop: SocketAddr, records: usize) -> Self {
        let redis =
            if store == "redis" { Some(Redis::start("appendonly yes").await) } else { None };
        let state = redis.as_ref().map_or("records".into(), Redis::url);
        let proxy = format!("listen = 'http://127.0.0.1:0'\nupstream = 'http://{shop}'");
        let sidecar = Sidecar::start(&format!("state = '{state}'\n[[proxy]]\n{proxy}")).await;
        flat_out(sidecar.address("http"), records).await;
        Self { sidecar, _redis: redis, rates: Vec::new() }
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
    let direct = paced(shop).await.quantile(0.5).unwrap();

    let heading = ["store", "records", "requests a second", "ms added at the median", "p99 ms"];
    let mut rows = vec![heading.map(String::from).to_vec()];
    for store in ["sqlite", "redis"] {
        if !wanted.is_empty() && !wanted.iter().any(|name| name == store) {
            continue;
        }
        let mut trials = Vec::new();
        for records in STORED {
            eprintln!("{store}: storing {records} records");
            trials.push(Trial::fill(store, shop, records).await);
        }
        // In turns, so that both sizes meet the same noise.
        for _ in 0..ROUNDS {
            for trial in &mut trials {
                trial.rates.push(flat_out(trial.sidecar.address("http"), REQUESTS_PER_ROUND).await);
            }
        }
        for (trial, records) in trials.into_iter().zip(STORED) {
            let mut latency = paced(trial.sidecar.address("http")).await;
            let added = latency.quantile(0.5).map(|ms| ms - direct);
            let figures =
                [Some(records as f64), median(trial.rates), added, latency.quantile(0.99)];
            rows.push(
                [store.into()]
                    .into_iter()
                    .chain(figures.map(|figure| number(figure.unwrap())))
                    .collect(),
            );
        }
    }
    print!("{}", markdown(&rows));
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

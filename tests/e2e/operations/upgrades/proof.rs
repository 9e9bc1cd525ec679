//! Players keep buying while the sidecar is upgraded again and again. None of them ever retries, so
//! any disconnect, refusal or error fails the test.
//!
//! `PLAYERS=500 UPGRADES=10 cargo test --test e2e keep_buying` is the long form.

use std::{
    collections::HashMap,
    io::Write,
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tideover::{
    app,
    config::{Config, Endpoint, Scheme},
};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{crashes::shop::Shop, support::*};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    WebSocket,
    Tls,
    Http,
    LinkOverUdp,
    LinkOverTcp,
    LinkByUrl,
}

const WAYS: [Way; 6] =
    [Way::WebSocket, Way::Tls, Way::Http, Way::LinkOverUdp, Way::LinkOverTcp, Way::LinkByUrl];

struct Player {
    number: usize,
    way: Way,
    address: SocketAddr,
    certificate: PathBuf,
    /// The longest pause between two requests, in milliseconds.
    pace: u64,
    bought: Arc<AtomicUsize>,
}

enum Connection {
    Socket(Box<Socket>),
    Http(Option<http::Client>),
}

fn size(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |count| count.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn players_keep_buying_through_upgrades() {
    let (count, upgrades) = (size("PLAYERS", 24), size("UPGRADES", 3));
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let shop = Shop::open();
    let mut sidecar = Sidecar::start_in(Identity::generate().await.folder, &config(&shop)).await;
    let (first, certificate) = (sidecar.pid(), sidecar.path("cert.pem"));
    let tcp_only = Relay::start(sidecar.address("link")).await.unwrap();
    tcp_only.block_udp(true);
    let link_to = |origin: SocketAddr| {
        let config = format!(
            "state = 'memory'\n[[proxy]]\nlisten = 'ws://127.0.0.1:0'\n\
             upstream = 'link://{origin}'\nlink.trust = {certificate:?}"
        );
        Config::parse(&config, "edge.toml").unwrap()
    };

    let (closing, mut players) = (CancellationToken::new(), JoinSet::new());
    let (mut edges, mut counts, mut ways) = (Vec::new(), Vec::new(), HashMap::new());
    for (number, way) in (0..count).zip(WAYS.into_iter().cycle()) {
        let mut edge = async |config| {
            let edge = app::start(config).await.unwrap();
            let address = SocketAddr::from(([127, 0, 0, 1], edge.addresses()[0].port));
            edges.push(edge);
            address
        };
        let address = match way {
            Way::WebSocket => sidecar.address("ws"),
            Way::Tls => sidecar.address("wss"),
            Way::Http => sidecar.address("http"),
            Way::LinkOverUdp => edge(link_to(sidecar.address("link"))).await,
            Way::LinkOverTcp => edge(link_to(tcp_only.address())).await,
            Way::LinkByUrl => {
                let game = Endpoint::at(Scheme::Ws, sidecar.address("ws"));
                edge(Config::edge(&game, "ws://127.0.0.1:0".parse().unwrap())).await
            }
        };
        let (bought, pace) = (Arc::<AtomicUsize>::default(), 12 * count as u64);
        counts.push(bought.clone());
        let player =
            Player { number, way, address, certificate: certificate.clone(), pace, bought };
        ways.insert(players.spawn(player.play(closing.clone())).id(), way);
    }

    // Every player buys before, between and after the upgrades, however slow the machine.
    for round in 0..=upgrades {
        if round > 0 {
            sidecar.upgrade().await;
        }
        let before: Vec<_> = counts.iter().map(|count| count.load(Relaxed)).collect();
        eventually(async || {
            if let Some(ended) = players.try_join_next_with_id() {
                panic!("{:?} has failed", ways[&ended.unwrap_err().id()]);
            }
            counts.iter().zip(&before).all(|(count, before)| count.load(Relaxed) > *before)
        })
        .await;
    }
    closing.cancel();
    let slowest = soon(players.join_all()).await.into_iter().max().unwrap();

    let ledger = shop.ledger();
    assert!(ledger.values().all(|receipts| receipts.len() == 1), "something was sold twice");
    assert_eq!(ledger.len(), counts.iter().map(|count| count.load(Relaxed)).sum::<usize>());
    assert!(sidecar.exit().await.success());
    let replaced = [&[first], &sidecar.successors()[..upgrades - 1]].concat();
    eventually(async || replaced.iter().all(|&pid| !sidecar.runs(pid))).await;
    // Past the harness, which shows what is printed only on failure.
    let summary = format!(
        "{count} players, {upgrades} upgrades, {} sales, none twice; the slowest took {slowest:.2?}\n",
        shop.sales()
    );
    std::io::stdout().write_all(summary.as_bytes()).unwrap();
}

fn config(shop: &Shop) -> String {
    format!(
        r#"
        [[proxy]]
        listen = "http://127.0.0.1:0"
        upstream = "http://{}"
        player = {{ query = "token" }}

        [[proxy]]
        listen = ["ws://127.0.0.1:0", "wss://127.0.0.1:0", "link://127.0.0.1:0"]
        upstream = "ws://{}"
        edges = true
        tls = {{ cert = "cert.pem", key = "key.pem" }}
        link = {{ cert = "cert.pem", key = "key.pem" }}
        protocol = "json-rpc"
        player = {{ query = "token" }}
        route = [{{ match = "buy", dedup = {{ by = "field", field = "/params/key", window = "1h" }} }}]
        "#,
        shop.http, shop.websocket
    )
}

impl Player {
    /// Repeats its last purchase before each new one. Every other player of each kind does that on
    /// a new connection, which may be to another process. Returns the longest wait for a purchase.
    async fn play(self, closing: CancellationToken) -> Duration {
        let reconnects = self.number / WAYS.len() % 2 == 1;
        pause(rand::random_range(0..self.pace)).await;
        let (mut connection, mut slowest) = (self.connect().await, Duration::ZERO);
        for purchase in (0..).take_while(|_| !closing.is_cancelled()) {
            let started = Instant::now();
            let receipt = self.buy(&mut connection, purchase, 2 * purchase).await;
            slowest = slowest.max(started.elapsed());
            self.bought.fetch_add(1, Relaxed);
            pause(rand::random_range(0..self.pace)).await;
            if reconnects {
                connection.close().await;
                pause(rand::random_range(0..50)).await;
                connection = self.connect().await;
            }
            assert_eq!(self.buy(&mut connection, purchase, 2 * purchase + 1).await, receipt);
            pause(rand::random_range(0..self.pace)).await;
        }
        connection.close().await;
        slowest
    }

    async fn connect(&self) -> Connection {
        let stream: Box<dyn Io> = match self.way {
            Way::Http => return Connection::Http(None),
            Way::Tls => {
                Box::new(connect_tls(&self.certificate, dial(self.address).await).await.unwrap())
            }
            _ => Box::new(dial(self.address).await),
        };
        let url = format!("ws://{}/?token=player-{}", self.address, self.number);
        match Socket::connect(stream, url).await {
            Ok((socket, _)) => Connection::Socket(Box::new(socket)),
            Err(error) => panic!("{:?} was refused: {error:?}", self.way),
        }
    }

    async fn buy(&self, connection: &mut Connection, purchase: u32, id: u32) -> u64 {
        let key = format!("{}-{purchase}", self.number);
        let answer: Value = match connection {
            Connection::Socket(socket) => {
                socket.send(request_with(id, "buy", json!({ "key": key }))).await;
                socket.recv().await
            }
            Connection::Http(pooled) => {
                let mut client = match pooled.take() {
                    Some(client) => client,
                    None => http::Client::connect(self.address).await,
                };
                let target = format!("/buy?token=player-{}", self.number);
                let mut request = http::post(&target, http::body(key.clone()));
                request.headers_mut().insert("idempotency-key", key.parse().unwrap());
                let mut response = client.send(request).await;
                let body = http::read(response.body_mut()).await;
                *pooled = (!response.headers().contains_key("connection")).then_some(client);
                serde_json::from_slice(&body).unwrap()
            }
        };
        answer["result"].as_u64().unwrap_or_else(|| panic!("{:?} heard {answer}", self.way))
    }
}

impl Connection {
    async fn close(self) {
        if let Self::Socket(mut socket) = self {
            socket.close(1000, "").await;
            socket.recv_frame().await;
        }
    }
}

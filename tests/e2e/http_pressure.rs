//! Slow and large HTTP under a cap on memory, beside players who must not notice.

use std::time::Duration;

use futures_util::future::{join_all, select_all};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
    time::timeout,
};

use crate::{
    pressure::is_refused,
    support::{http::*, *},
};

every_mode!(large_bodies_wait_for_a_slow_reader);

const MIB: usize = 1 << 20;

/// A sidecar with 4 MiB, a player on a WebSocket and another on a kept HTTP connection.
struct Crowded {
    rig: Rig,
    socket: (Socket, Socket),
    client: Client,
}

impl Crowded {
    async fn start(rules: &str) -> Self {
        let rules = &format!("limits.handshake = '1h'\n{rules}");
        let rig = Rig::with(Mode::Solo, Setup { top: "memory = '4MiB'", rules, ..Setup::WS }).await;
        let (socket, client) = (rig.connect().await, Client::connect(rig.address()).await);
        let mut crowded = Self { rig, socket, client };
        crowded.assert_unharmed().await;
        crowded
    }

    async fn assert_unharmed(&mut self) {
        assert_quiet(&mut self.socket.0, &mut self.socket.1).await;
        let answer = self.client.start(get("/move")).await;
        let mut server = Connection::serve(self.rig.server.accept().await);
        let mut moved = response(204, body(""));
        moved.headers_mut().insert("connection", "close".parse().unwrap());
        server.next().await.unwrap().respond(moved);
        assert_eq!(answer.await.unwrap().status(), 204);
    }

    /// 400 clients each send this much and no more. Most must be turned away.
    async fn assert_sheds(&mut self, start: &str) {
        let (baseline, mut crowd) = (self.rig.sidecar.memory(), Vec::new());
        for _ in 0..400 {
            let mut client = dial(self.rig.sidecar.address("ws")).await;
            // A refusal may come as a reset.
            let _ = client.write_all(start.as_bytes()).await;
            crowd.push(Box::pin(async move { client.read_to_end(&mut Vec::new()).await }));
        }
        while crowd.len() > 100 {
            crowd = soon(select_all(crowd)).await.2;
        }
        // While it is being turned away, a crowd can fill the budget for a moment.
        let _ = timeout(Duration::from_secs(2), join_all(&mut crowd)).await;
        let growth = self.rig.sidecar.memory().saturating_sub(baseline);
        assert!(growth < 16 * MIB, "the sidecar grew by {growth} bytes");
        self.assert_unharmed().await;
    }
}

#[tokio::test]
async fn heads_that_never_end_are_shed() {
    let start = format!("GET / HTTP/1.1\r\nCookie: {}", "x".repeat(60_000));
    Crowded::start("").await.assert_sheds(&start).await;
}

#[tokio::test]
async fn keyed_bodies_that_never_end_are_shed() {
    let head =
        "POST / HTTP/1.1\r\nCookie: a\r\nIdempotency-Key: k\r\nContent-Length: 300000\r\n\r\n";
    let start = format!("{head}{}", "x".repeat(200_000));
    Crowded::start("").await.assert_sheds(&start).await;
}

#[tokio::test]
async fn readers_that_lag_are_shed() {
    let mut crowded = Crowded::start("").await;
    let (address, mut crowd) = (crowded.rig.sidecar.address("ws"), Vec::new());
    for _ in 0..40 {
        let mut client = dial(address).await;
        client.write_all(b"GET /atlas HTTP/1.1\r\n\r\n").await.unwrap();
        let mut server = crowded.rig.server.accept().await;
        soon(server.read_u8()).await.unwrap();
        crowd.push((client, server));
    }
    let mut downloads = JoinSet::new();
    for (client, mut server) in crowd {
        downloads.spawn(async move {
            let mut endless = b"HTTP/1.1 200 OK\r\n\r\n".chain(tokio::io::repeat(0));
            tokio::io::copy(&mut endless, &mut server).await.unwrap_err();
            client
        });
    }
    soon(downloads.join_next()).await.unwrap().unwrap();
    eventually(async || !is_refused(&crowded.rig, get("/")).await).await;
    crowded.assert_unharmed().await;
}

#[tokio::test]
async fn a_body_that_stalls_ends_at_the_timeout() {
    let mut crowded = Crowded::start("route = [{ match = 'POST /up', timeout = '1s' }]").await;
    let mut client = dial(crowded.rig.address()).await;
    client.write_all(b"POST /up HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf").await.unwrap();
    let mut server = crowded.rig.server.accept().await;
    let (mut answer, mut request) = (String::new(), String::new());
    soon(client.read_to_string(&mut answer)).await.unwrap();
    soon(server.read_to_string(&mut request)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 504") && request.ends_with("half"), "{answer}{request}");
    crowded.assert_unharmed().await;
}

#[tokio::test]
async fn an_idle_connection_keeps_less_than_one_buffer_and_a_session_none() {
    const COUNT: usize = 300;
    let rig = Rig::start(Mode::Solo, "").await;
    let (address, cookie) = (rig.sidecar.address("ws"), "x".repeat(50_000));
    let mut open = Vec::new();
    let mut baseline = 0;
    for number in 0..=COUNT {
        let mut client = Client::connect(address).await;
        let mut request = post("/save", body(noise(100_000)));
        request.headers_mut().insert("cookie", cookie.parse().unwrap());
        let answer = client.start(request).await;
        let mut server = Connection::serve(rig.server.accept().await);
        let mut exchange = server.next().await.unwrap();
        let mut echo = response(200, body(read(exchange.request.body_mut()).await));
        echo.headers_mut().insert("connection", "close".parse().unwrap());
        exchange.respond(echo);
        read(answer.await.unwrap().body_mut()).await;
        open.push((client, rig.connect_at(address, &format!("/?{cookie}")).await));
        if number == 0 {
            baseline = rig.sidecar.memory();
        }
    }
    let each = rig.sidecar.memory().saturating_sub(baseline) / COUNT;
    assert!(each < 48 * 1024, "a connection and a session take {each} bytes");
}

async fn large_bodies_wait_for_a_slow_reader(mode: Mode) {
    let rig = Rig::with(mode, Setup::HTTP).await;
    let memory = || rig.sidecars().map(Sidecar::memory).sum::<usize>();
    let (baseline, length) = (memory(), format!("Content-Length: {}\r\n\r\n", 1u64 << 40));
    let mut client = dial(rig.address()).await;
    client.write_all(format!("POST / HTTP/1.1\r\n{length}").as_bytes()).await.unwrap();
    let mut server = rig.server.accept().await;
    soon(server.read_u8()).await.unwrap();
    server.write_all(format!("HTTP/1.1 200 OK\r\n{length}").as_bytes()).await.unwrap();
    let (up, down) = tokio::join!(flood(&mut client), flood(&mut server));
    let growth = memory().saturating_sub(baseline);
    assert!(growth < 24 * MIB, "the sidecars grew by {growth} bytes");
    for (reader, sent) in [(server, up), (client, down)].iter_mut() {
        soon(reader.read_exact(&mut vec![0; *sent])).await.unwrap();
    }
}

/// Writes until nothing more is taken, and says how much was.
async fn flood(stream: &mut TcpStream) -> usize {
    let (piece, mut sent) = (noise(50_000), 0);
    while let Ok(written) = timeout(Duration::from_secs(2), stream.write(&piece)).await {
        sent += written.unwrap();
        assert!(sent < 200 * MIB, "all 200 MB were taken");
    }
    sent
}

//! Engine.IO's long-polling, request by request. `tests/stock` has the same with the stock client.

use std::net::SocketAddr;

use hyper::{Request, header::ACCESS_CONTROL_ALLOW_ORIGIN as ALLOW};

use crate::support::{http::*, *};

every_mode!(
    the_server_gets_a_websocket_and_the_client_its_own_id,
    rules_apply_from_the_first_request,
    an_upgrade_loses_and_reorders_nothing,
    a_failed_upgrade_leaves_polling_as_it_was,
    either_side_may_close,
    a_client_that_hangs_up_or_vanishes_ends_its_session,
    a_bad_post_ends_its_session,
    a_client_that_polls_slowly_loses_nothing,
    cors_is_the_servers_decision,
    a_refusal_reaches_the_client,
    with_no_rules_what_cannot_end_here_goes_to_the_server,
);

const RULES: &str = r#"
    protocol = "socket.io"
    error = '[{"error":"{reason}"}]'
    limits = { message = "64KiB" }
    route = [{ match = "buy", dedup = { by = "content", window = "1h" } }]"#;
const START: &str = "/socket.io/?EIO=4&transport=polling&room=a%20b";

struct Poller {
    address: SocketAddr,
    open: Value,
    headers: hyper::HeaderMap,
}

impl Poller {
    async fn start(rig: &Rig) -> (Self, Socket) {
        Self::start_with(rig, 60_000).await
    }

    async fn start_with(rig: &Rig, ping_timeout: u32) -> (Self, Socket) {
        let mut client = Client::connect(rig.address()).await;
        let answer = client.start(get(START)).await;
        let server = open(rig.server.accept().await, ping_timeout).await;
        let (head, mut body) = answer.await.unwrap().into_parts();
        let open = serde_json::from_slice(&read(&mut body).await[1..]).unwrap();
        (Self { address: rig.address(), open, headers: head.headers }, server)
    }

    fn target(&self) -> String {
        format!("{START}&sid={}", self.open["sid"].as_str().unwrap())
    }

    async fn poll(&self) -> String {
        let (status, text) = fetch(self.address, get(&self.target())).await;
        assert_eq!(status, 200, "{text}");
        text
    }

    /// Polls until this many packets have come.
    async fn packets(&self, count: usize) -> Vec<String> {
        let mut packets = Vec::new();
        while packets.len() < count {
            packets.extend(self.poll().await.split('\x1e').map(String::from));
        }
        packets
    }

    async fn post(&self, payload: impl Into<bytes::Bytes>) -> u16 {
        fetch(self.address, post(&self.target(), body(payload))).await.0
    }

    async fn probe(&self) -> Socket {
        let url = format!("ws://game.test{}", self.target().replace("polling", "websocket"));
        let mut socket = Socket::connect(dial(self.address).await, url).await.unwrap().0;
        socket.send("2probe").await;
        assert_eq!(socket.recv_text().await, "3probe");
        socket
    }

    async fn assert_forgotten(&self) {
        let unknown = (400, r#"{"code":1,"message":"Session ID unknown"}"#.to_owned());
        assert_eq!(fetch(self.address, get(&self.target())).await, unknown);
    }
}

async fn open(stream: impl Io, ping_timeout: u32) -> Socket {
    let mut server = Socket::accept_with(stream, |request, response| {
        assert_eq!(request.uri(), "/socket.io/?EIO=4&transport=websocket&room=a%20b");
        response.headers_mut().insert("set-cookie", "io=1".parse().unwrap());
    })
    .await;
    let open = json!({
        "sid": "1", "upgrades": [], "maxPayload": 1_000_000,
        "pingInterval": 600_000, "pingTimeout": ping_timeout,
    });
    server.send(format!("0{open}")).await;
    server
}

async fn fetch(address: SocketAddr, request: Request<Body>) -> (u16, String) {
    let mut client = Client::connect(address).await;
    let mut answer = client.send(request).await;
    (answer.status().as_u16(), String::from_utf8(read(answer.body_mut()).await.into()).unwrap())
}

async fn the_server_gets_a_websocket_and_the_client_its_own_id(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (first, second) = (Poller::start(&rig).await, Poller::start(&rig).await);
    let (mut client, mut server) = first;
    assert_eq!(client.open["sid"].as_str().unwrap().len(), 32);
    assert_ne!(client.open["sid"], second.0.open["sid"]);
    assert_eq!(client.open["upgrades"], json!(["websocket"]));
    assert_eq!(client.open["maxPayload"], 65_536);
    assert_eq!(client.headers["set-cookie"], "io=1");

    let event = r#"451-["save",{"_placeholder":true,"num":0}]"#;
    assert_eq!(client.post(format!("40\x1e{event}\x1ebAQID")).await, 200);
    assert_eq!([server.recv_text().await, server.recv_text().await], ["40", event]);
    assert_eq!(server.recv_message().await, Some(Message::binary(vec![1, 2, 3])));
    server.send(event).await;
    server.send_frame(Message::binary(vec![4, 5])).await;
    assert_eq!(client.packets(2).await, [event, "bBAU="]);

    server.send_frame(Message::Ping("there?".into())).await;
    assert_eq!(server.recv_frame().await, Some(Message::Pong("there?".into())));

    client.open["sid"] = json!("1");
    client.assert_forgotten().await;
    rig.server.assert_no_new_connection();
}

async fn rules_apply_from_the_first_request(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (client, mut server) = Poller::start(&rig).await;
    client.post("420[\"buy\"]\x1e421[\"buy\"]\x1e42[\"marker\"]").await;
    assert_eq!(server.recv_text().await, r#"420["buy"]"#);
    assert_eq!(server.recv_text().await, r#"42["marker"]"#);
    server.send(r#"430["sword"]"#).await;
    assert_eq!(client.packets(2).await, [r#"430["sword"]"#, r#"431["sword"]"#]);

    // No spelling of a polling request gets past the rules to the server.
    for query in ["EIO=3&transport=polling", "EIO=4&transport=x&tr%61nsport=p%6Flling&sid=1"] {
        assert_eq!(fetch(rig.address(), get(&format!("/socket.io/?{query}"))).await.0, 400);
    }
    rig.server.assert_no_new_connection();
}

async fn an_upgrade_loses_and_reorders_nothing(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (client, mut server) = Poller::start(&rig).await;
    let (noop, mut socket) = tokio::join!(client.poll(), client.probe());
    assert_eq!(noop, "6");

    server.send("42[\"first\"]").await;
    client.post("42[\"one\"]").await;
    assert_eq!(server.recv_text().await, "42[\"one\"]");
    socket.send("5").await;
    socket.send("42[\"two\"]").await;
    assert_eq!(server.recv_text().await, "42[\"two\"]");
    server.send("42[\"second\"]").await;
    assert_eq!(socket.recv_text().await, "42[\"first\"]");
    assert_eq!(socket.recv_text().await, "42[\"second\"]");
    assert_eq!(fetch(rig.address(), get(&client.target())).await.0, 400);

    server.close(4400, "kicked").await;
    assert_eq!(socket.recv_close().await, (4400, "kicked".into()));
    drop((socket, server));
    let poll = async || fetch(rig.address(), get(&client.target())).await.1;
    eventually(async || poll().await.contains("Session ID unknown")).await;
}

#[tokio::test]
async fn a_polling_session_outlives_an_upgrade_of_the_sidecar() {
    let rig = Rig::start(Mode::Solo, RULES).await;
    let (client, mut server) = Poller::start(&rig).await;
    let second = rig.sidecar.upgrade().await;
    assert_eq!(client.post("42[\"one\"]").await, 200);
    assert_eq!(server.recv_text().await, "42[\"one\"]");
    let (noop, mut socket) = tokio::join!(client.poll(), client.probe());
    assert_eq!(noop, "6");
    socket.send("5").await;

    // The second process has no session of its own, and has to stay for this one's socket.
    rig.sidecar.upgrade().await;
    pause(300).await;
    server.send("42[\"two\"]").await;
    assert_eq!(socket.recv_text().await, "42[\"two\"]");
    drop((socket, server));
    eventually(async || !rig.sidecar.runs(second)).await;
}

async fn a_failed_upgrade_leaves_polling_as_it_was(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (client, mut server) = Poller::start(&rig).await;
    let mut socket = client.probe().await;
    socket.send("42[\"out of turn\"]").await;
    assert_eq!(socket.recv_message().await, Some(Message::Close(None)));

    client.post("42[\"up\"]").await;
    assert_eq!(server.recv_text().await, "42[\"up\"]");
    server.send("42[\"down\"]").await;
    assert_eq!(client.poll().await, "42[\"down\"]");
}

async fn either_side_may_close(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (client, mut server) = Poller::start(&rig).await;
    assert_eq!(client.post("41\x1e1").await, 200);
    assert_eq!(server.recv_text().await, "41");
    assert_eq!(server.recv_message().await, Some(Message::Close(None)));
    client.assert_forgotten().await;

    let (client, mut server) = Poller::start(&rig).await;
    client.post("420[\"buy\"]").await;
    server.recv_text().await;
    drop(server);
    assert_eq!(client.packets(2).await, [r#"430[{"error":"upstream_unavailable"}]"#, "1"]);
    client.assert_forgotten().await;
}

async fn a_client_that_hangs_up_or_vanishes_ends_its_session(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (_vanished, mut server) = Poller::start_with(&rig, 200).await;
    assert_eq!(server.recv_message().await, None);

    let (client, mut server) = Poller::start_with(&rig, 3_600_000).await;
    let mut connection = Client::connect(rig.address()).await;
    let poll = connection.start(get(&client.target())).await;
    pause(1000).await;
    drop((poll, connection));
    assert_eq!(server.recv_message().await, None);
}

async fn a_bad_post_ends_its_session(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let bad = [
        (b"4\xff".into(), 400, 1002),
        (b"b!".into(), 400, 1002),
        (b"abc".into(), 400, 1002),
        (vec![b'4'; 70_000], 413, 1009),
    ];
    for (payload, status, code) in bad {
        let (client, mut server) = Poller::start(&rig).await;
        assert_eq!(client.post(payload).await, status);
        assert_eq!(server.recv_close().await.0, code);
        client.assert_forgotten().await;
    }

    let (client, mut server) = Poller::start(&rig).await;
    let poll = || fetch(rig.address(), get(&client.target()));
    tokio::join!(poll(), poll());
    assert_eq!(server.recv_close().await.0, 1002);
}

async fn a_client_that_polls_slowly_loses_nothing(mode: Mode) {
    let push = |n| format!("42[\"push\",{n},\"{}\"]", "x".repeat(50_000));
    let rig = Rig::start(mode, RULES).await;
    let (client, mut server) = Poller::start(&rig).await;
    let pushing = async {
        for n in 0..100 {
            server.send(push(n)).await;
        }
    };
    let polling = async {
        pause(500).await;
        let mut next = 0;
        while next < 100 {
            let payload = client.poll().await;
            assert!(payload.len() < 400_000, "{} bytes waited for one poll", payload.len());
            for packet in payload.split('\x1e') {
                assert!(packet == push(next), "push {next} differs");
                next += 1;
            }
        }
    };
    tokio::join!(pushing, polling);
}

async fn cors_is_the_servers_decision(mode: Mode) {
    for allowed in [Some("https://game.test"), None] {
        let rig = Rig::start(mode, RULES).await;
        let mut request = get(START);
        request.headers_mut().insert("origin", "https://game.test".parse().unwrap());
        let mut client = Client::connect(rig.address()).await;
        let answer = client.start(request).await;

        let (mut sockets, mut preflights) = (Vec::new(), Vec::new());
        for _ in 0..2 {
            let (stream, mut first) = (rig.server.accept().await, [0]);
            soon(stream.peek(&mut first)).await.unwrap();
            if &first == b"G" {
                sockets.push(open(stream, 60_000).await);
                continue;
            }
            let mut connection = Connection::serve(stream);
            let preflight = connection.next().await.unwrap();
            assert_eq!(preflight.request.method(), "OPTIONS");
            let mut verdict = response(204, body(""));
            verdict.headers_mut().extend(allowed.map(|page| (ALLOW, page.parse().unwrap())));
            preflight.respond(verdict);
            preflights.push(connection);
        }

        let (head, mut open) = answer.await.unwrap().into_parts();
        let open: Value = serde_json::from_slice(&read(&mut open).await[1..]).unwrap();
        let target = format!("{START}&sid={}", open["sid"].as_str().unwrap());
        let later = client.send(post(&target, body("40"))).await;
        for headers in [&head.headers, later.headers()] {
            assert_eq!(headers.get(ALLOW).map(|page| page.to_str().unwrap()), allowed);
        }
    }
}

async fn a_refusal_reaches_the_client(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    for (status, text) in [(403, "Forbidden"), (400, "Transport unknown")] {
        tokio::select! {
            answer = fetch(rig.address(), get(START)) => assert_eq!(answer, (status, text.into())),
            () = serve(&rig, |_| response(status, body(text))) => {}
        }
    }
    rig.sidecar.wait_for_log("allow WebSockets").await;
}

/// Answers each request on a connection of its own, for ever.
async fn serve(rig: &Rig, answer: impl Fn(&Exchange) -> hyper::Response<Body>) {
    loop {
        let mut connection = Connection::serve(rig.server.accept().await);
        let exchange = connection.next().await.unwrap();
        let mut response = answer(&exchange);
        response.headers_mut().insert("connection", "close".parse().unwrap());
        exchange.respond(response);
        assert!(connection.next().await.is_none());
    }
}

async fn with_no_rules_what_cannot_end_here_goes_to_the_server(mode: Mode) {
    let rig = Rig::start(mode, "protocol = 'socket.io'\nerror = '[]'").await;
    let polling_only = |Exchange { request, .. }: &Exchange| match request.headers().get("upgrade")
    {
        Some(_) => response(400, body("Transport unknown")),
        None => response(200, body(request.uri().to_string())),
    };
    let older = START.replace("EIO=4", "EIO=3");
    for target in [&older, &format!("{older}&sid=1"), START, &format!("{START}&sid=1")] {
        tokio::select! {
            answer = fetch(rig.address(), get(target)) => assert_eq!(answer, (200, target.into())),
            () = serve(&rig, polling_only) => {}
        }
    }
    let upgrade = "/socket.io/?EIO=3&transport=websocket&sid=1";
    let (mut client, mut server) = rig.connect_to(upgrade).await;
    client.send("2probe").await;
    assert_eq!(server.recv_text().await, "2probe");
    server.send("3probe").await;
    assert_eq!(client.recv_text().await, "3probe");
}

//! What no rule touches comes through a WebSocket session unchanged.

use std::net::Ipv4Addr;

use futures_util::SinkExt;
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::tungstenite::{
    ClientRequestBuilder,
    protocol::frame::{
        Frame,
        coding::{Data, OpCode},
    },
};

use crate::support::{http::*, *};

every_mode!(
    messages_keep_their_bytes_and_type,
    a_fragmented_message_arrives_whole,
    a_ping_gets_one_pong_from_the_far_end,
    a_last_message_and_the_close_code_arrive,
    a_close_with_no_code_stays_so,
    a_dead_connection_is_not_dressed_up_as_a_close,
    the_server_picks_the_subprotocol,
    the_server_may_pick_no_subprotocol,
    a_refused_upgrade_reaches_the_client,
    the_server_is_offered_only_extensions_that_rules_can_read,
    the_target_and_headers_come_through,
    the_server_learns_the_clients_address,
);

fn upgrade(rig: &Rig, target: &str) -> ClientRequestBuilder {
    ClientRequestBuilder::new(rig.url(target).parse().unwrap())
}

async fn messages_keep_their_bytes_and_type(mode: Mode) {
    let messages = [
        Message::text(""),
        Message::binary(vec![]),
        Message::text("not JSON, 而且不是英文"),
        Message::text(" {\"method\" :\"m\\u006fve\",\r\n \"jsonrpc\":\"2.0\", \"x\":1.50 } "),
        Message::text(r#"{"jsonrpc":"2.0","id":7,"method":"cut short"#),
        Message::text("[]"),
        Message::text("[".repeat(200_000) + &"]".repeat(200_000)),
        Message::binary(notification("move", json!([])).to_string()),
        Message::binary(noise(3 << 20)),
    ];
    for protocol in ["opaque", "json-rpc"] {
        let rig = Rig::start(mode, &format!("protocol = '{protocol}'")).await;
        let (mut client, mut server) = rig.connect().await;
        for (index, message) in messages.iter().enumerate() {
            let (_, up) = tokio::join!(client.send_frame(message.clone()), server.recv_message());
            let (_, down) = tokio::join!(server.send_frame(message.clone()), client.recv_message());
            assert!(up.as_ref() == Some(message), "{protocol} changed message {index} going up");
            assert!(down == up, "{protocol} changed message {index} going down");
        }
    }
}

async fn a_fragmented_message_arrives_whole(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let (mut client, mut server) = rig.connect().await;
    let (head, tail) = "é!".as_bytes().split_at(1);
    for frame in [
        Frame::message(head, OpCode::Data(Data::Text), false),
        Frame::ping(&b"between"[..]),
        Frame::message(tail, OpCode::Data(Data::Continue), true),
    ] {
        client.send_frame(Message::Frame(frame)).await;
    }
    assert_eq!(server.recv_text().await, "é!");
}

async fn a_ping_gets_one_pong_from_the_far_end(mode: Mode) {
    async fn ping(from: &mut Socket, to: &mut Socket) {
        from.send_frame(Message::Ping("there?".into())).await;
        assert_eq!(to.recv_frame().await, Some(Message::Ping("there?".into())));
        to.stream.flush().await.unwrap();
        assert_eq!(from.recv_frame().await, Some(Message::Pong("there?".into())));
        to.send("next").await;
        assert_eq!(from.recv_frame().await, Some(Message::text("next")));
    }

    let rig = Rig::start(mode, "").await;
    let (mut client, mut server) = rig.connect().await;
    ping(&mut client, &mut server).await;
    ping(&mut server, &mut client).await;
}

async fn a_last_message_and_the_close_code_arrive(mode: Mode) {
    let rig = Rig::start(mode, "protocol = 'json-rpc'\nhold = '1h'").await;
    let (first, second) = (rig.connect().await, rig.connect().await);
    for (mut leaver, mut other) in [(first.1, first.0), second] {
        leaver.send(notification("bye", json!([]))).await;
        leaver.close(4400, "kicked").await;
        assert_eq!(other.recv().await, notification("bye", json!([])));
        assert_eq!(other.recv_close().await, (4400, "kicked".into()));
        assert_eq!(other.recv_message().await, None);
        assert_eq!(leaver.recv_close().await.0, 4400);
    }
}

async fn a_close_with_no_code_stays_so(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let (mut client, mut server) = rig.connect().await;
    client.send_frame(Message::Close(None)).await;
    assert_eq!(server.recv_message().await, Some(Message::Close(None)));
}

async fn a_dead_connection_is_not_dressed_up_as_a_close(mode: Mode) {
    let rig = Rig::start(mode, "hold = '1h'").await;
    let (first, second) = (rig.connect().await, rig.connect().await);
    for (mut dying, mut other) in [(first.1, first.0), second] {
        dying.send("last words").await;
        dying.stream.get_mut().shutdown().await.unwrap();
        assert_eq!(other.recv_text().await, "last words");
        assert_eq!(other.recv_message().await, None);
    }
}

async fn the_server_picks_the_subprotocol(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let offer = upgrade(&rig, "/").with_sub_protocol("a").with_sub_protocol("b");
    let server = async {
        Socket::accept_with(rig.server.accept().await, |request, response| {
            assert_eq!(request.headers()["sec-websocket-protocol"], "a, b");
            response.headers_mut().insert("sec-websocket-protocol", "b".parse().unwrap());
        })
        .await
    };
    let (client, _server) = tokio::join!(Socket::connect(dial(rig.address()).await, offer), server);
    assert_eq!(client.unwrap().1.headers()["sec-websocket-protocol"], "b");
}

/// Browsers allow this and tungstenite's client does not, so the client here is plain HTTP.
async fn the_server_may_pick_no_subprotocol(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let mut offer = get_upgrade("/");
    offer.headers_mut().insert("sec-websocket-protocol", "a".parse().unwrap());
    let mut client = Client::connect(rig.address()).await;
    let response = client.start(offer).await;
    let _server = Socket::accept(rig.server.accept().await).await;
    let response = response.await.unwrap();
    assert_eq!(response.status(), 101);
    assert_eq!(response.headers().get("sec-websocket-protocol"), None);
}

async fn a_refused_upgrade_reaches_the_client(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    for status in [401, 302, 503] {
        let mut client = Client::connect(rig.address()).await;
        let answer = client.start(get_upgrade("/")).await;

        let mut server = Connection::serve(rig.server.accept().await);
        let mut refusal = response(status, body("log in first"));
        refusal.headers_mut().insert("www-authenticate", "Bearer".parse().unwrap());
        server.next().await.unwrap().respond(refusal);

        let mut answer = answer.await.unwrap();
        assert_eq!(answer.status(), status);
        assert_eq!(answer.headers()["www-authenticate"], "Bearer");
        assert_eq!(read(answer.body_mut()).await, "log in first");
    }
}

async fn the_server_is_offered_only_extensions_that_rules_can_read(mode: Mode) {
    const EXTENSIONS: &str = "sec-websocket-extensions";
    let rules = "protocol = 'json-rpc'\nroute = [{ match = 'save', rate = '1/h' }]";
    let rig = Rig::start(mode, rules).await;
    let offer = upgrade(&rig, "/").with_header(EXTENSIONS, "x-secret-code, permessage-deflate");
    let server = async {
        Socket::accept_with(rig.server.accept().await, |request, _| {
            assert_eq!(request.headers()[EXTENSIONS], "permessage-deflate");
        })
        .await
    };
    let (client, mut server) =
        tokio::join!(Socket::connect(dial(rig.address()).await, offer), server);
    let (mut client, response) = client.unwrap();
    assert_eq!(response.headers().get(EXTENSIONS), None);

    let save = |id| request_with(id, "save", json!(["x".repeat(10_000)]));
    client.send(save(1)).await;
    client.send(save(2)).await;
    assert_eq!(server.recv().await, save(1));
    assert_failure(&client.recv().await, 2, "rate_limited", "not_executed");
}

async fn the_target_and_headers_come_through(mode: Mode) {
    const TARGET: &str = "/game/%E4%B8%80//room?a=1&a=2&b=%20+";
    let headers = [
        ("cookie", "a=1; b=2"),
        ("authorization", "Bearer secret"),
        ("origin", "https://game.test"),
        ("x-build", "42"),
    ];
    let rig = Rig::start(mode, "").await;
    let request = headers
        .iter()
        .fold(upgrade(&rig, TARGET), |request, (name, value)| request.with_header(*name, *value));
    let server = async {
        Socket::accept_with(rig.server.accept().await, |request, response| {
            assert_eq!(request.uri(), TARGET);
            assert_eq!(request.headers()["host"], rig.address().to_string());
            for (name, value) in headers {
                assert_eq!(request.headers()[name], value);
            }
            for cookie in ["a=3", "b=4; HttpOnly"] {
                response.headers_mut().append("set-cookie", cookie.parse().unwrap());
            }
        })
        .await
    };
    let (client, _server) =
        tokio::join!(Socket::connect(dial(rig.address()).await, request), server);
    let response = client.unwrap().1;
    let cookies: Vec<_> = response.headers().get_all("set-cookie").iter().collect();
    assert_eq!(cookies, ["a=3", "b=4; HttpOnly"]);
}

async fn the_server_learns_the_clients_address(mode: Mode) {
    let mut rig = Rig::start(mode, "").await;
    rig.network.resume_from(Ipv4Addr::new(127, 0, 0, 7));
    if let Some(edge) = &mut rig.edge {
        edge.restart().await;
    }
    let request = upgrade(&rig, "/").with_header("x-forwarded-for", "203.0.113.9");
    let server = async {
        Socket::accept_with(rig.server.accept().await, |request, _| {
            let lines = request.headers().get_all("x-forwarded-for").iter();
            let lines: Vec<_> = lines.map(|line| line.to_str().unwrap()).collect();
            assert_eq!(lines.join(", "), "203.0.113.9, 127.0.0.7");
        })
        .await
    };
    let (client, _server) =
        tokio::join!(Socket::connect(dial(rig.address()).await, request), server);
    client.unwrap();
}

//! `compress = true`, judged by the bytes that an eavesdropper on the link would count.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

paired_modes!(a_byte_stream_arrives_whole);

/// Long enough that its size on the link tells whether it was compressed.
const PADDING: usize = 50_000;

fn padded() -> Value {
    json!({ "token": "secret", "padding": "x".repeat(PADDING) })
}

/// Sends a message, and says whether it took far less than its size. The rig must be on TCP, where
/// nothing is sent twice.
async fn is_compressed(rig: &Rig, from: &mut Socket, to: &mut Socket, message: Value) -> bool {
    let before = rig.network.traffic().tcp;
    from.send(&message).await;
    assert_eq!(to.recv().await, message);
    rig.network.traffic().tcp - before < PADDING as u64 / 4
}

#[tokio::test]
async fn a_link_compresses_only_where_its_origin_says_so() {
    for (rules, expected) in [("", false), ("compress = true", true)] {
        let rig = Rig::start(Mode::Fallback, rules).await;
        let (mut client, mut server) = rig.connect().await;
        assert_eq!(is_compressed(&rig, &mut client, &mut server, padded()).await, expected);
        assert_eq!(is_compressed(&rig, &mut server, &mut client, padded()).await, expected);
    }
}

#[tokio::test]
async fn a_login_and_its_answer_are_not_compressed() {
    let rules = r#"
        protocol = "json-rpc"
        compress = true
        player = { field = "/params/token" }
        route = [{ match = "auth.*", login = true, accepted = { '/result' = { present = true } } }]
    "#;
    let rig = Rig::with(Mode::Fallback, Setup { rules, ..Setup::WS }).await;
    let (mut client, mut server) = rig.connect().await;
    for (id, method, expected) in
        [(1, "auth.in", false), (2, "save", true), (3, "auth.renew", false)]
    {
        let (request, reply) = (request_with(id, method, padded()), reply(id, padded()));
        assert_eq!(is_compressed(&rig, &mut client, &mut server, request).await, expected);
        assert_eq!(is_compressed(&rig, &mut server, &mut client, reply).await, expected);
    }
    let batch = json!([request(4, "look"), request_with(5, "auth.in", padded())]);
    assert!(!is_compressed(&rig, &mut client, &mut server, batch).await);

    // An edge that cannot read the messages takes the first few for logins.
    let setup = Setup { rules, edge: "protocol = 'opaque'", ..Setup::WS };
    let rig = Rig::with(Mode::Fallback, setup).await;
    let (mut client, mut server) = rig.connect().await;
    assert!(
        !is_compressed(&rig, &mut client, &mut server, request_with(1, "auth.in", padded())).await
    );
}

#[tokio::test]
async fn http_is_not_compressed_since_its_headers_hold_credentials() {
    let rig = Rig::with(Mode::Fallback, Setup { rules: "compress = true", ..Setup::HTTP }).await;
    let head = format!("POST / HTTP/1.1\r\nHost: game\r\nContent-Length: {PADDING}\r\n\r\n");
    let mut client = dial(rig.address()).await;
    client.write_all((head + &"x".repeat(PADDING)).as_bytes()).await.unwrap();
    soon(rig.server.accept().await.read_exact(&mut [0; PADDING])).await.unwrap();
    assert!(rig.network.traffic().tcp > PADDING as u64);
}

async fn a_byte_stream_arrives_whole(mode: Mode) {
    let rig = Rig::with(mode, Setup { rules: "compress = true", ..Setup::TCP }).await;
    let bytes = "move north; ".repeat(100_000).into_bytes();
    let mut client = dial(rig.address()).await;
    let (mut server, mut received) = (rig.server.accept().await, vec![0; bytes.len()]);
    soon(async { tokio::try_join!(client.write_all(&bytes), server.read_exact(&mut received)) })
        .await
        .unwrap();
    let traffic = rig.network.traffic();
    assert!(received == bytes && traffic.tcp + traffic.udp < bytes.len() as u64 / 4);
}

//! HTTP and upgrades byte for byte, as hand-written clients and servers see them.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::support::*;

every_mode!(
    trailers_and_header_case_come_through,
    an_old_client_gets_its_body_unchunked,
    a_handshake_is_spelled_as_in_the_rfc,
);

async fn ask(rig: &Rig, request: &str) -> TcpStream {
    let mut client = dial(rig.address()).await;
    client.write_all(request.as_bytes()).await.unwrap();
    client
}

async fn read_until(stream: &mut TcpStream, end: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(end.as_bytes()) {
        bytes.push(soon(stream.read_u8()).await.unwrap());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[track_caller]
fn assert_lines(text: &str, lines: &[&str]) {
    for line in lines {
        assert!(text.lines().any(|found| found == *line), "no {line:?} in {text:?}");
    }
}

async fn trailers_and_header_case_come_through(mode: Mode) {
    let rig = Rig::with(mode, Setup::HTTP).await;
    let chunked =
        "Transfer-Encoding: chunked\r\nTrailer: Sum\r\n\r\n2\r\nhi\r\n0\r\nSum: 7\r\n\r\n";
    let head = "GET /save HTTP/1.1\r\nHost: g\r\nx-oDD: 1\r\nTE: trailers\r\nKeep-Alive: 5\r\n";
    let mut client = ask(&rig, &format!("{head}{chunked}")).await;
    let mut server = rig.server.accept().await;
    let request = read_until(&mut server, "7\r\n\r\n").await;
    assert_lines(&request, &["x-oDD: 1", "TE: trailers", "hi", "Sum: 7"]);
    assert!(!request.contains("Keep-Alive"));

    let response = format!("HTTP/1.1 200 Fine\r\nETAG: 2\r\n{chunked}");
    server.write_all(response.as_bytes()).await.unwrap();
    let response = read_until(&mut client, "7\r\n\r\n").await;
    assert_lines(&response, &["HTTP/1.1 200 Fine", "ETAG: 2", "hi", "Sum: 7"]);
}

async fn an_old_client_gets_its_body_unchunked(mode: Mode) {
    let rig = Rig::with(mode, Setup::HTTP).await;
    let mut client = ask(&rig, "GET /motd HTTP/1.0\r\n\r\n").await;
    let mut server = rig.server.accept().await;
    assert!(read_until(&mut server, "\r\n\r\n").await.contains("\r\nHost: 127.0.0.1:"));
    let response = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    server.write_all(response).await.unwrap();
    let mut response = String::new();
    soon(client.read_to_string(&mut response)).await.unwrap();
    assert_eq!(response, "HTTP/1.0 200 OK\r\n\r\nhi");
}

/// The first frames come in the same packets as the handshake.
async fn a_handshake_is_spelled_as_in_the_rfc(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let request = "GET / HTTP/1.1\r\nHost: g\r\nConnection: keep-alive, Upgrade\r\n\
        Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: a\r\n\
        Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n";
    let mut client = dial(rig.address()).await;
    client.write_all(&[request.as_bytes(), b"\x81\x82\0\0\0\0up"].concat()).await.unwrap();
    let mut server = rig.server.accept().await;
    let request = read_until(&mut server, "\r\n\r\n").await;
    assert_lines(&request, &["Sec-WebSocket-Version: 13", "Sec-WebSocket-Protocol: a"]);

    let key = request.lines().find_map(|line| line.strip_prefix("Sec-WebSocket-Key: ")).unwrap();
    let response = format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Accept: {}\r\n\r\n",
        derive_accept_key(key.as_bytes())
    );
    server.write_all(&[response.as_bytes(), b"\x81\x04down"].concat()).await.unwrap();
    let response = read_until(&mut client, "down").await;
    assert_lines(&response, &["Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo="]);
    assert_eq!(soon(server.read_u16()).await.unwrap(), 0x8182);
}

#[tokio::test]
async fn a_body_that_servers_could_frame_differently_is_refused() {
    let rig = Rig::with(Mode::Solo, Setup::HTTP).await;
    for coding in ["identity\r\nTransfer-Encoding: chunked", "chunked, chunked", ",\tchunked"] {
        let request = format!("POST / HTTP/1.1\r\nTransfer-Encoding: {coding}\r\n\r\n0\r\n\r\n");
        let response = read_until(&mut ask(&rig, &request).await, "}").await;
        assert_lines(&response, &["HTTP/1.1 501 Not Implemented", "Connection: close"]);
    }
    rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn a_chunked_body_goes_on_plainly_framed() {
    let rig = Rig::with(Mode::Solo, Setup::HTTP).await;
    let mut open = Vec::new();
    for (headers, framing) in [
        ("Content-Length: 3", "Transfer-Encoding: chunked"),
        ("Cookie: ann\r\nIdempotency-Key: k", "Content-Length: 0"),
    ] {
        let head = format!("POST / HTTP/1.1\r\nTransfer-Encoding: CHUNKED\r\n{headers}\r\n\r\n");
        open.push(ask(&rig, &format!("{head}0\r\n\r\n")).await);
        let mut server = rig.server.accept().await;
        let request = read_until(&mut server, "\r\n\r\n").await;
        assert_lines(&request, &[framing]);
        assert_ne!(request.contains("Content-Length"), request.contains("Transfer-Encoding"));
        open.push(server);
    }
}

#[tokio::test]
async fn a_refusal_reaches_a_client_that_is_still_uploading() {
    let rules = "route = [{ match = 'POST /*', idempotency_key = 'required' }]";
    let rig = Rig::with(Mode::Solo, Setup { rules, ..Setup::HTTP }).await;
    let mut client = dial(rig.sidecar.address("http")).await;
    client.write_all(b"POST /up HTTP/1.1\r\nContent-Length: 20000000\r\n\r\n").await.unwrap();
    soon(client.write_all(&vec![0; 20_000_000])).await.unwrap();
    assert_lines(&read_until(&mut client, "}").await, &["HTTP/1.1 400 Bad Request"]);
}

#[tokio::test]
async fn an_upload_may_take_longer_than_the_timeout() {
    let rig = Rig::with(Mode::Solo, Setup { rules: "timeout = '3s'", ..Setup::HTTP }).await;
    let mut client = ask(&rig, "POST /up HTTP/1.1\r\nContent-Length: 40\r\n\r\n").await;
    let mut server = rig.server.accept().await;
    for _ in 0..40 {
        pause(100).await;
        client.write_all(b"!").await.unwrap();
        read_until(&mut server, "!").await;
    }
    server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    assert_lines(&read_until(&mut client, "\r\n\r\n").await, &["HTTP/1.1 204 No Content"]);
}

#[tokio::test]
async fn an_edge_cannot_tunnel_raw_bytes_to_a_web_server() {
    let rig = Rig::start(Mode::Quic, "").await;
    let edge = rig.start_edge(Setup::TCP, rig.network.address()).await;
    let mut client = dial(edge.address("tcp")).await;
    assert_eq!(soon(client.read(&mut [0])).await.unwrap_or(0), 0);
    rig.server.assert_no_new_connection();
}

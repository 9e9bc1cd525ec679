//! HTTP and upgrades byte for byte, as hand-written clients and servers see them.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::support::*;

every_mode!(
    trailers_and_header_case_come_through,
    an_old_client_gets_its_body_unchunked,
    a_handshake_is_spelled_as_in_the_rfc,
    interim_responses_come_through,
    a_target_that_a_browser_would_escape_passes,
    requests_may_come_in_pieces_or_pipelined,
    a_replay_has_the_reason_and_headers_of_the_reply,
);

const OFFER: &str = "GET / HTTP/1.1\r\nHost: g\r\nConnection: keep-alive\r\nConnection: Upgrade\r\n\
    Upgrade: h2c, WebSocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: a\r\n\
    Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n";

fn acceptance(offer: &str) -> String {
    let key = offer.lines().find_map(|line| line.strip_prefix("Sec-WebSocket-Key: ")).unwrap();
    format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Accept: {}\r\n\r\n",
        derive_accept_key(key.as_bytes())
    )
}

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

async fn read_head(stream: &mut TcpStream) -> String {
    read_until(stream, "\r\n\r\n").await
}

/// Answers the next request with `body`, and returns its head.
async fn serve_one(server: &mut TcpStream, body: &str) -> String {
    let request = read_head(server).await;
    let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    server.write_all(response.as_bytes()).await.unwrap();
    request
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
    assert!(read_head(&mut server).await.contains("\r\nHost: 127.0.0.1:"));
    let response = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    server.write_all(response).await.unwrap();
    let mut response = String::new();
    soon(client.read_to_string(&mut response)).await.unwrap();
    assert_eq!(response, "HTTP/1.0 200 OK\r\n\r\nhi");
}

/// The first frames come in the same packets as the handshake.
async fn a_handshake_is_spelled_as_in_the_rfc(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let mut client = dial(rig.address()).await;
    client.write_all(&[OFFER.as_bytes(), b"\x81\x82\0\0\0\0up"].concat()).await.unwrap();
    let mut server = rig.server.accept().await;
    let request = read_head(&mut server).await;
    assert_lines(&request, &["Sec-WebSocket-Version: 13", "Sec-WebSocket-Protocol: a"]);

    let response = acceptance(&request);
    server.write_all(&[response.as_bytes(), b"\x81\x04down"].concat()).await.unwrap();
    let response = read_until(&mut client, "down").await;
    assert_lines(&response, &["Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo="]);
    assert_eq!(soon(server.read_u16()).await.unwrap(), 0x8182);
}

async fn interim_responses_come_through(mode: Mode) {
    let rig = Rig::with(mode, Setup::HTTP).await;
    let mut open = Vec::new();
    for key in ["", "Cookie: ann\r\nIdempotency-Key: k\r\n"] {
        let head = "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n";
        let mut client = ask(&rig, &format!("{head}{key}\r\n")).await;
        assert_eq!(read_head(&mut client).await, "HTTP/1.1 100 Continue\r\n\r\n");
        client.write_all(b"!").await.unwrap();
        let mut server = rig.server.accept().await;
        read_until(&mut server, "!").await;
        let hints = "HTTP/1.1 103 Early Hints\r\nlink: </map>\r\n\r\n";
        server.write_all(format!("HTTP/1.1 100 Continue\r\n\r\n{hints}").as_bytes()).await.unwrap();
        assert_eq!(read_head(&mut client).await, hints);
        server.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").await.unwrap();
        assert_lines(&read_head(&mut client).await, &["HTTP/1.1 204 No Content"]);
        open.push(server);
    }
}

async fn a_target_that_a_browser_would_escape_passes(mode: Mode) {
    let rig = Rig::with(mode, Setup::HTTP).await;
    let (mut client, mut server) = (dial(rig.address()).await, None);
    for (sent, seen) in [
        (r#"/é"?q={'a':[1]}|%zz"#, r#"/é"?q={'a':[1]}|%zz"#),
        (r#"/top?q={"name":"<b>"}"#, "/top?q={%22name%22:%22%3Cb%3E%22}"),
    ] {
        client.write_all(format!("GET {sent} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
        if server.is_none() {
            server = Some(rig.server.accept().await);
        }
        let request = serve_one(server.as_mut().unwrap(), "").await;
        assert_lines(&request, &[&format!("GET {seen} HTTP/1.1")]);
        assert_lines(&read_head(&mut client).await, &["HTTP/1.1 200 OK"]);
    }
}

async fn requests_may_come_in_pieces_or_pipelined(mode: Mode) {
    let rig = Rig::with(mode, Setup::HTTP).await;
    let mut client = dial(rig.address()).await;
    for byte in b"\r\n\r\nGET /1 HTTP/1.1\r\n\r" {
        client.write_all(&[*byte]).await.unwrap();
        pause(2).await;
    }
    client.write_all(b"\nGET /2 HTTP/1.1\n\nGET /3 HT").await.unwrap();
    let mut server = rig.server.accept().await;
    for (path, rest) in [("/1", ""), ("/2", "TP/1.1\r\n\r\n"), ("/3", "")] {
        assert_lines(&serve_one(&mut server, path).await, &[&format!("GET {path} HTTP/1.1")]);
        read_until(&mut client, &format!("\r\n\r\n{path}")).await;
        client.write_all(rest.as_bytes()).await.unwrap();
    }
}

async fn a_replay_has_the_reason_and_headers_of_the_reply(mode: Mode) {
    let rig = Rig::with(mode, Setup::HTTP).await;
    let request = "POST /buy HTTP/1.1\r\nCookie: ann\r\nIdempotency-Key: k\r\n\r\n";
    let mut client = ask(&rig, request).await;
    let mut server = rig.server.accept().await;
    read_head(&mut server).await;
    let head = "HTTP/1.1 201 Bought\r\nx-ORDER: 7\r\ncontent-length: 2\r\n";
    server.write_all(format!("{head}\r\nok").as_bytes()).await.unwrap();
    assert_eq!(read_until(&mut client, "ok").await, format!("{head}\r\nok"));
    let replay = read_until(&mut ask(&rig, request).await, "ok").await;
    let head = "HTTP/1.1 201 Bought\r\nX-Order: 7\r\nContent-Length: 2\r\n";
    assert_eq!(replay, format!("{head}Idempotent-Replayed: true\r\n\r\nok"));
}

#[tokio::test]
async fn an_old_client_learns_that_its_body_broke_off() {
    let rig = Rig::with(Mode::Solo, Setup::HTTP).await;
    let mut client = dial(rig.sidecar.address("http")).await;
    client.write_all(b"GET /save HTTP/1.0\r\n\r\n").await.unwrap();
    let mut server = rig.server.accept().await;
    read_head(&mut server).await;
    let response = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n";
    server.write_all(response).await.unwrap();
    read_until(&mut client, "half").await;
    drop(server);
    assert!(soon(client.read(&mut [0])).await.is_err());
}

#[tokio::test]
async fn a_response_that_breaks_off_leaves_the_one_before_it_whole() {
    let rig = Rig::with(Mode::Solo, Setup::HTTP).await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut client = socket.connect(rig.sidecar.address("http")).await.unwrap();
    client.write_all(b"GET /1 HTTP/1.1\r\n\r\nGET /2 HTTP/1.1\r\n\r\n").await.unwrap();
    let (mut server, body) = (rig.server.accept().await, "x".repeat(30_000));
    serve_one(&mut server, &body).await;
    read_head(&mut server).await;
    server.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf").await.unwrap();
    drop(server);
    pause(300).await;
    let mut responses = String::new();
    soon(client.read_to_string(&mut responses)).await.unwrap();
    assert!(responses.contains(&body));
}

#[tokio::test]
async fn a_request_names_one_host() {
    let rig = Rig::with(Mode::Solo, Setup::HTTP).await;
    for request in [
        "GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
        "GET a:80 HTTP/1.1\r\n\r\n",
        "GET http://b@a/ HTTP/1.1\r\n\r\n",
        "\x16\x03\x01",
        "{\"cmd\":\"login\"}\n",
    ] {
        let response = read_head(&mut ask(&rig, request).await).await;
        assert_lines(&response, &["HTTP/1.1 400 Bad Request"]);
    }
    let _client = ask(&rig, "GET http://a/b?c HTTP/1.1\r\nHost: other\r\n\r\n").await;
    let request = read_head(&mut rig.server.accept().await).await;
    assert_lines(&request, &["GET /b?c HTTP/1.1", "Host: a"]);
}

#[tokio::test]
async fn an_odd_response_is_mended_or_refused() {
    let rig = Rig::with(Mode::Solo, Setup::HTTP).await;
    for (response, expected) in [
        ("204 No Content\r\nConnection: close\r\nA : 1\r\nB: 2\r\n 3", &["A: 1", "B: 2 3"][..]),
        ("101 Switching Protocols\r\nUpgrade: h2c", &["HTTP/1.1 502 Bad Gateway"]),
    ] {
        let mut client = ask(&rig, "GET / HTTP/1.1\r\n\r\n").await;
        let mut server = rig.server.accept().await;
        read_head(&mut server).await;
        server.write_all(format!("HTTP/1.1 {response}\r\n\r\n").as_bytes()).await.unwrap();
        assert_lines(&read_head(&mut client).await, expected);
    }
}

#[tokio::test]
async fn what_a_server_writes_unasked_reaches_no_other_player() {
    let rig = Rig::with(Mode::Solo, Setup::HTTP).await;
    let mut open = Vec::new();
    for player in ["ann", "bob"] {
        let mut client = ask(&rig, "GET / HTTP/1.1\r\n\r\n").await;
        let mut server = rig.server.accept().await;
        read_head(&mut server).await;
        let response = format!("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n{player}");
        server.write_all(response.repeat(2).as_bytes()).await.unwrap();
        assert_eq!(read_until(&mut client, player).await, response);
        open.push(server);
    }
}

#[tokio::test]
async fn a_faulty_handshake_is_refused_on_either_side() {
    let rig = Rig::start(Mode::Solo, "").await;
    for (good, bad) in [
        ("GET", "POST"),
        ("HTTP/1.1", "HTTP/1.0"),
        ("Version: 13", "Version: 8"),
        ("jZQ==", "jZQ"),
        ("Connection: Upgrade", "Connection: close"),
        ("Host: g", "Content-Length: 6"),
        ("Host: g", "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=="),
    ] {
        let response = read_head(&mut ask(&rig, &OFFER.replace(good, bad)).await).await;
        assert!(response.contains(" 400 Bad Request"), "{bad}: {response}");
    }
    rig.server.assert_no_new_connection();

    for (good, bad) in [
        ("Accept: ", "Accept: x"),
        ("Upgrade: websocket", "Upgrade: h2c"),
        ("Connection: ", "Sec-WebSocket-Extensions: permessage-deflate\r\nConnection: "),
    ] {
        let mut client = ask(&rig, OFFER).await;
        let mut server = rig.server.accept().await;
        let response = acceptance(&read_head(&mut server).await).replace(good, bad);
        server.write_all(response.as_bytes()).await.unwrap();
        assert_lines(&read_head(&mut client).await, &["HTTP/1.1 502 Bad Gateway"]);
    }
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
        let request = read_head(&mut server).await;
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
    assert_lines(&read_head(&mut client).await, &["HTTP/1.1 204 No Content"]);
}

#[tokio::test]
async fn an_edge_cannot_tunnel_raw_bytes_to_a_web_server() {
    let rig = Rig::start(Mode::Quic, "").await;
    let edge = rig.start_edge(Setup::TCP, rig.network.address()).await;
    let mut client = dial(edge.address("tcp")).await;
    assert_eq!(soon(client.read(&mut [0])).await.unwrap_or(0), 0);
    rig.server.assert_no_new_connection();
}

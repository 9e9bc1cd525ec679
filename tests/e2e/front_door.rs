//! Whose word on a client's address is taken, and how many connections get in.

use std::net::SocketAddr;

use hyper::HeaderMap;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};
use tokio_tungstenite::tungstenite::{Error, client::IntoClientRequest};

use crate::support::{http::*, *};

paired_modes!(
    only_an_edge_with_a_certificate_speaks_for_its_clients,
    a_trusted_network_does_not_vouch_for_a_link
);

const V1: &[u8] = b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 443\r\n";
const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\xc0\0\x02\x01\x0f\xa0\x01\xbb";

/// A sidecar that is dialled with no relay before it.
async fn start(scheme: &str, rules: &str) -> (Sidecar, Server) {
    let server = Server::start();
    let ends =
        format!("listen = '{scheme}://127.0.0.1:0'\nupstream = '{scheme}://{}'", server.address());
    (Sidecar::start(&format!("[[proxy]]\n{ends}\n{rules}")).await, server)
}

/// Connects from 127.0.0.`host`.
async fn dial_from(host: u8, address: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, host], 0).into()).unwrap();
    socket.connect(address).await.unwrap()
}

async fn assert_reads(stream: &mut TcpStream, expected: &[u8]) {
    let mut bytes = vec![0; expected.len()];
    soon(stream.read_exact(&mut bytes)).await.unwrap();
    assert_eq!(bytes.escape_ascii().to_string(), expected.escape_ascii().to_string());
}

async fn assert_closed(mut stream: TcpStream) {
    assert_eq!(soon(stream.read(&mut [0])).await.unwrap_or(0), 0);
}

/// What the server sees of a request with these headers.
async fn seen(stream: TcpStream, server: &Server, headers: &[(&'static str, &str)]) -> HeaderMap {
    let mut request = get("/");
    request.headers_mut().extend(
        headers
            .iter()
            .map(|(n, v)| (n.parse().unwrap(), v.parse().unwrap()))
            .collect::<HeaderMap>(),
    );
    let mut client = Client::over(stream).await;
    let _answer = client.start(request).await;
    let mut connection = Connection::serve(server.accept().await);
    connection.next().await.unwrap().request.headers().clone()
}

#[tokio::test]
async fn a_proxy_header_comes_in_as_either_version_and_goes_out_as_the_one_set() {
    for (version, sent) in [("v1", V1), ("v2", V2)] {
        let rules = format!(
            "trusted = '127.0.0.1'\nproxy_protocol = {{ accept = true, send = '{version}' }}"
        );
        let (sidecar, server) = start("tcp", &rules).await;
        for header in [V1, V2] {
            let mut client = dial(sidecar.address("tcp")).await;
            client.write_all(&header[..9]).await.unwrap();
            pause(20).await;
            client.write_all(&[&header[9..], b"hello"].concat()).await.unwrap();
            assert_reads(&mut server.accept().await, &[sent, b"hello"].concat()).await;
        }
    }
}

#[tokio::test]
async fn a_proxy_header_is_owed_by_the_trusted_and_believed_of_no_other() {
    let rules = "trusted = '127.0.0.1'\nproxy_protocol = { accept = true, send = 'v1' }";
    let (sidecar, server) = start("tcp", rules).await;
    let address = sidecar.address("tcp");
    let mut balancer = dial(address).await;
    balancer.write_all(b"hello, with no header").await.unwrap();
    assert_closed(balancer).await;
    server.assert_no_new_connection();

    let mut stranger = dial_from(2, address).await;
    stranger.write_all(V1).await.unwrap();
    let port = stranger.local_addr().unwrap().port();
    let truth = format!("PROXY TCP4 127.0.0.2 127.0.0.1 {port} {}\r\n", address.port());
    assert_reads(&mut server.accept().await, &[truth.as_bytes(), V1].concat()).await;
}

#[tokio::test]
async fn a_proxy_header_names_the_client_to_an_http_server() {
    let (sidecar, server) =
        start("http", "trusted = '127.0.0.0/8'\nproxy_protocol.accept = true").await;
    for (header, client) in [
        (&b"PROXY TCP6 2001:db8::7 2001:db8::1 4000 443\r\n"[..], "2001:db8::7"),
        (b"PROXY UNKNOWN\r\n", "127.0.0.1"),
    ] {
        let mut stream = dial(sidecar.address("http")).await;
        stream.write_all(header).await.unwrap();
        assert_eq!(seen(stream, &server, &[]).await["x-forwarded-for"], client);
    }
}

#[tokio::test]
async fn forwarded_headers_pass_only_from_trusted_networks() {
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let claims =
        [("x-forwarded-for", "192.0.2.7"), ("x-real-ip", "192.0.2.7"), ("traceparent", trace)];
    let (sidecar, server) = start("http", "trusted = ['127.0.0.1/32']").await;
    let address = sidecar.address("http");
    let believed = seen(dial(address).await, &server, &claims).await;
    assert_eq!(believed["x-forwarded-for"], "192.0.2.7, 127.0.0.1");
    assert_eq!(believed["x-real-ip"], "192.0.2.7");

    let doubted = seen(dial_from(2, address).await, &server, &claims).await;
    assert_eq!(doubted["x-forwarded-for"], "127.0.0.2");
    assert!(!doubted.contains_key("x-real-ip"));
    assert_eq!(doubted["traceparent"], trace);
}

#[tokio::test]
async fn connections_are_capped_for_each_address_and_in_total() {
    let (sidecar, server) =
        start("tcp", "limits = { connections = 3, connections_per_address = 2 }").await;
    let address = sidecar.address("tcp");
    let connect = async |host| (dial_from(host, address).await, server.accept().await);
    let (first, _second) = (connect(1).await, connect(1).await);
    assert_closed(dial_from(1, address).await).await;
    let (mut client, mut upstream) = connect(2).await;
    assert_closed(dial_from(3, address).await).await;
    client.write_all(b"still here").await.unwrap();
    assert_reads(&mut upstream, b"still here").await;

    drop(first);
    eventually(async || {
        tokio::select! {
            () = assert_closed(dial_from(1, address).await) => false,
            _ = server.accept() => true,
        }
    })
    .await;
}

#[tokio::test]
async fn behind_a_balancer_the_cap_is_for_each_forwarded_address() {
    let (sidecar, server) =
        start("ws", "trusted = '127.0.0.1'\nlimits.connections_per_address = 1").await;
    let connect = async |hops: &str| {
        let mut request = "ws://game.test/".into_client_request().unwrap();
        request.headers_mut().insert("x-forwarded-for", hops.parse().unwrap());
        Socket::connect(dial(sidecar.address("ws")).await, request).await
    };
    let mut open = Vec::new();
    for player in ["192.0.2.7", "192.0.2.8"] {
        let accept = async { Socket::accept(server.accept().await).await };
        let (client, upstream) = tokio::join!(connect(player), accept);
        open.push((client.unwrap(), upstream));
    }
    let refused = connect("192.0.2.9, 192.0.2.7").await;
    assert!(matches!(refused, Err(Error::Http(answer)) if answer.status() == 503));
}

#[tokio::test]
async fn ipv6_works_on_both_sides() {
    let server = tokio::net::TcpListener::bind("[::1]:0").await.unwrap();
    let upstream = format!("upstream = 'tcp://{}'", server.local_addr().unwrap());
    let config =
        format!("[[proxy]]\nlisten = 'tcp://[::1]:0'\n{upstream}\nproxy_protocol.send = 'v1'");
    let sidecar = Sidecar::start(&config).await;
    let _client = dial(sidecar.address("tcp")).await;
    assert_reads(&mut soon(server.accept()).await.unwrap().0, b"PROXY TCP6 ::1 ::1 ").await;
}

async fn only_an_edge_with_a_certificate_speaks_for_its_clients(mode: Mode) {
    let (origin, known, unknown) =
        tokio::join!(Identity::generate(), Identity::generate(), Identity::generate());
    let link = |own: &Identity, other: &Identity| {
        let [cert, key] = ["cert.pem", "key.pem"].map(|name| own.quoted(name));
        format!("link = {{ cert = {cert}, key = {key}, trust = {} }}", other.quoted("cert.pem"))
    };
    let rules = &format!("{}\nlimits.sessions_per_link = 1", link(&origin, &known));
    let edge = &format!("link.trust = {}", origin.quoted("cert.pem"));
    let rig = Rig::with(mode, Setup { rules, edge, ..Setup::WS }).await;
    let forwarded_for = async |edge: SocketAddr, host| {
        let mut address = None;
        let client = async { Socket::connect(dial_from(host, edge).await, "ws://g/").await };
        let server = async {
            let note = |request: &hyper::Request<()>, _: &mut _| {
                address = request.headers().get("x-forwarded-for").cloned();
            };
            Socket::accept_with(rig.server.accept().await, note).await
        };
        let (client, server) = tokio::join!(client, server);
        (address.unwrap(), client.unwrap(), server)
    };
    assert_eq!(forwarded_for(rig.address(), 2).await.0, "127.0.0.1");

    let edge = &link(&known, &origin);
    let presence = rig.start_edge(Setup { edge, ..Setup::WS }, rig.network.address()).await;
    let first = forwarded_for(presence.address("ws"), 2).await;
    assert_eq!(first.0, "127.0.0.2");
    assert_eq!(forwarded_for(presence.address("ws"), 3).await.0, "127.0.0.3");

    let edge = &link(&unknown, &origin);
    let impostor = rig.start_edge(Setup { edge, ..Setup::WS }, rig.network.address()).await;
    let mut client = Client::connect(impostor.address("ws")).await;
    assert_eq!(client.send(get_upgrade("/")).await.status(), 503);
    rig.server.assert_no_new_connection();
}

async fn a_trusted_network_does_not_vouch_for_a_link(mode: Mode) {
    let rig = Rig::with(mode, Setup { rules: "trusted = '127.0.0.1'", ..Setup::HTTP }).await;
    let claim = [("x-forwarded-for", "192.0.2.7")];
    let headers = seen(dial(rig.address()).await, &rig.server, &claim).await;
    assert_eq!(headers["x-forwarded-for"], "127.0.0.1");
}

//! Pairing by URL: `edges` on a web proxy, and `tideover edge`. `clients/web/test` has the browsers.

mod balancer;

use std::{net::SocketAddr, process::Stdio, time::Instant};

use tideover::{
    link::{Announcement, BrowserRequest, Carrier, EdgeLink, End, Limits, SUBPROTOCOL},
    message::{Acceptance, Opening, Refusal, Upgrade},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use crate::support::{http::*, *};

/// A running `tideover edge`.
struct Edge {
    address: SocketAddr,
    url: String,
    _child: Child,
}

impl Edge {
    async fn start(arguments: &[&str]) -> Self {
        let mut command = tideover(&std::env::temp_dir());
        let mut child = command.arg("edge").args(arguments).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let url = soon(lines.next_line()).await.unwrap().expect("the edge exited");
        let address = url.split('/').nth(2).unwrap().parse().unwrap();
        Self { address, url, _child: child }
    }

    async fn connect(&self, server: &Server) -> (Socket, Socket) {
        let client =
            async { Socket::connect(dial(self.address).await, &self.url).await.unwrap().0 };
        tokio::join!(client, async { Socket::accept(server.accept().await).await })
    }
}

/// An origin whose UDP, like its TCP, is reached through a network that can fail.
struct Origin {
    server: Server,
    sidecar: Sidecar,
    network: Relay,
}

impl Origin {
    async fn start(rules: &str) -> Self {
        let server = Server::start();
        let network = Relay::start(server.address()).await.unwrap();
        let (_reserved, port) = redis::reserve_port();
        let sidecar = Sidecar::start(&format!(
            "admin = {{ listen = '127.0.0.1:0' }}\n[[proxy]]\nlisten = 'ws://127.0.0.1:{port}'\n\
             upstream = 'ws://{}'\nedges = {{ udp = '{}', listen = '127.0.0.1:{port}' }}\n{rules}",
            server.address(),
            network.address(),
        ))
        .await;
        network.retarget(sidecar.address("ws"));
        Self { server, sidecar, network }
    }

    async fn edge(&self, path: &str) -> Edge {
        Edge::start(&[&format!("ws://{}{path}", self.network.address())]).await
    }
}

async fn wait_for_carriers(origin: &Sidecar, carrier: &str, count: usize) {
    let admin = origin.admin_address().await;
    let line = format!("tideover_link_connections{{carrier=\"{carrier}\"}} {count}\n");
    eventually(async || {
        let mut response = Client::connect(admin).await.send(get("/metrics")).await;
        String::from_utf8_lossy(&read(response.body_mut()).await).contains(&line)
    })
    .await;
}

#[tokio::test]
async fn a_session_outlives_an_outage_on_either_carrier() {
    for carrier in ["udp", "tcp"] {
        let origin = Origin::start("protocol = 'json-rpc'").await;
        origin.network.block_udp(carrier == "tcp");
        let edge = origin.edge("/").await;
        let (mut client, mut server) = edge.connect(&origin.server).await;
        wait_for_carriers(&origin.sidecar, carrier, 1).await;
        origin.network.cut();
        client.send(request(1, "buy")).await;
        server.send(notification("tick", json!([]))).await;
        pause(1000).await;
        origin.network.resume_from([127, 0, 0, 2].into());
        assert_eq!(server.recv().await, request(1, "buy"));
        assert_eq!(client.recv().await, notification("tick", json!([])));
        origin.server.assert_no_new_connection();
    }
}

#[tokio::test]
async fn edges_true_is_all_that_a_tls_listener_needs() {
    let (server, identity) = (Server::start(), Identity::generate().await);
    let sidecar = Sidecar::start(&format!(
        "admin = {{ listen = '127.0.0.1:0' }}\n[[proxy]]\nlisten = 'wss://127.0.0.1:0'\n\
         upstream = 'ws://{}'\nedges = true\ntls = {{ cert = {}, key = {} }}",
        server.address(),
        identity.quoted("cert.pem"),
        identity.quoted("key.pem"),
    ))
    .await;
    let host = format!("localhost:{}", sidecar.address("wss").port());
    let (url, trust) = (format!("wss://{host}/play?room=1"), identity.certificate());
    let edge = Edge::start(&[&url, "--trust", trust.to_str().unwrap()]).await;
    let accept = async {
        Socket::accept_with(server.accept().await, |request, _| {
            assert_eq!(request.uri(), "/play?room=1");
            assert_eq!(request.headers()["host"], host);
            assert_eq!(request.headers()["x-forwarded-proto"], "https");
        })
        .await
    };
    let (client, mut server) =
        tokio::join!(Socket::connect(dial(edge.address).await, &edge.url), accept);
    wait_for_carriers(&sidecar, "udp", 1).await;
    assert_runs(&mut client.unwrap().0, &mut server, request(1, "buy"), "sword").await;
}

#[tokio::test]
async fn an_edge_answers_in_the_origins_format_while_the_link_is_down() {
    let origin = Origin::start(
        r#"protocol = "socket.io"
        timeout = "200ms"
        error = '[{"error":"{reason}"}]'
        route = [{ match = "buy", error = '["no sale: {reason}"]' }]"#,
    )
    .await;
    let edge = origin.edge("/").await;
    let (mut client, _server) = edge.connect(&origin.server).await;
    origin.network.cut();
    client.send(r#"421["buy"]"#).await;
    assert_eq!(client.recv_text().await, r#"431["no sale: timeout"]"#);
    client.send(r#"422["move"]"#).await;
    assert_eq!(client.recv_text().await, r#"432[{"error":"timeout"}]"#);
}

#[tokio::test]
async fn an_edge_has_a_link_only_while_it_has_a_session() {
    let origin = Origin::start("").await;
    let edge = origin.edge("/").await;
    pause(500).await;
    assert_eq!(origin.network.traffic().tcp + origin.network.traffic().udp, 0);
    for _ in 0..2 {
        let (mut client, mut server) = edge.connect(&origin.server).await;
        wait_for_carriers(&origin.sidecar, "udp", 1).await;
        assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;
        drop((client, server));
        wait_for_carriers(&origin.sidecar, "udp", 0).await;
    }
}

#[tokio::test]
async fn with_no_origin_an_edge_connects_directly() {
    for answer in ["404", "a WebSocket", "a hang-up", "none"] {
        let server = Server::start();
        let edge = Edge::start(&[&format!("ws://{}/play", server.address())]).await;
        let serve = async {
            let carrier = server.accept().await;
            let _kept: Box<dyn Send> = match answer {
                "404" => {
                    let mut connection = Connection::serve(carrier);
                    connection.next().await.unwrap().respond(response(404, body("")));
                    Box::new(connection)
                }
                "a WebSocket" => Box::new(Socket::accept(carrier).await),
                "a hang-up" => {
                    drop(carrier);
                    Box::new(())
                }
                _ => Box::new(carrier),
            };
            Socket::accept_with(server.accept().await, |request, _| {
                assert_eq!(request.uri(), "/play", "{answer}");
                assert!(request.headers().keys().all(|name| !name.as_str().starts_with("x-")));
            })
            .await
        };
        let (client, mut game) =
            tokio::join!(Socket::connect(dial(edge.address).await, &edge.url), serve);
        assert_runs(&mut client.unwrap().0, &mut game, request(1, "buy"), "sword").await;

        let mut client = Client::connect(edge.address).await;
        let answer = client.start(get("/shop")).await;
        let mut connection = Connection::serve(server.accept().await);
        connection.next().await.unwrap().respond(response(200, body("swords")));
        assert_eq!(read(answer.await.unwrap().body_mut()).await, "swords");

        // A connection that the server drops is dropped for the game too, which may then try again.
        let answer = client.start(get("/shop")).await;
        drop(connection.next().await.unwrap());
        assert!(answer.await.is_err());
    }
}

#[tokio::test]
async fn a_link_that_the_origin_has_lost_begins_again_over_tcp() {
    let mut origin = Origin::start("").await;
    let edge = origin.edge("/").await;
    let (mut client, _server) = edge.connect(&origin.server).await;
    wait_for_carriers(&origin.sidecar, "udp", 1).await;
    origin.sidecar.restart().await;
    assert_eq!(client.recv_close().await, (1012, "tideover: session_lost".into()));
    let (mut client, mut server) = edge.connect(&origin.server).await;
    assert_quiet(&mut client, &mut server).await;
}

#[tokio::test]
async fn a_page_cannot_open_a_session_with_headers_of_its_own() {
    let origin = Origin::start("").await;
    let page = [("origin", "https://evil.test"), ("sec-websocket-protocol", SUBPROTOCOL)];
    for headers in [&page[..], &[page[0], page[1], ("tideover-edge", "1")]] {
        let refusal = RawEdge::dial(&origin, headers).await.open().await.unwrap_err();
        assert_eq!(refusal.status, 403);
    }
    origin.server.assert_no_new_connection();
}

#[tokio::test]
async fn a_pages_first_carrier_is_the_games_request() {
    let origin = Origin::start("").await;
    let (path, page) = BrowserRequest::new("/rooms/7/", "?token=abc", "v2, v1");
    let mut request = format!("ws://game.test{path}").into_client_request().unwrap();
    let offered = format!("{}, {SUBPROTOCOL}", page.to_subprotocol());
    for (name, value) in [("sec-websocket-protocol", &*offered), ("cookie", "id=1")] {
        request.headers_mut().insert(name, value.parse().unwrap());
    }
    let accept = async {
        Socket::accept_with(origin.server.accept().await, |request, response| {
            assert_eq!(request.uri(), "/rooms/7/?token=abc");
            assert_eq!(request.headers()["sec-websocket-protocol"], "v2, v1");
            assert_eq!(request.headers()["cookie"], "id=1");
            response.headers_mut().insert("set-cookie", "id=secret; HttpOnly".parse().unwrap());
        })
        .await
    };
    let (page, _server) =
        tokio::join!(Socket::connect(dial(origin.network.address()).await, request), accept);
    let (mut carrier, response) = page.unwrap();
    assert_eq!(response.headers()["set-cookie"], "id=secret; Path=/rooms/7; HttpOnly");
    let mut packets = Vec::new();
    for _ in ["announcement", "welcome", "accept"] {
        packets.push(carrier.recv_message().await.unwrap().into_data());
    }
    assert_eq!(Announcement::decode(&packets[0]).unwrap().port, origin.network.address().port());
    assert!(!String::from_utf8_lossy(&packets.concat()).contains("secret"));
}

/// An edge whose carrier has headers that the test chooses.
struct RawEdge {
    carrier: Socket,
    link: EdgeLink,
}

impl RawEdge {
    async fn dial(origin: &Origin, headers: &[(&'static str, &str)]) -> Self {
        let mut request = "ws://game.test/.tideover/link".into_client_request().unwrap();
        for &(name, value) in headers {
            request.headers_mut().insert(name, value.parse().unwrap());
        }
        let carrier =
            Socket::connect(dial(origin.network.address()).await, request).await.unwrap().0;
        let now = Instant::now();
        let mut link = EdgeLink::new(now, Limits { message: 1 << 20, sessions: 1 }, None, 0);
        assert!(link.handle_connected(now, Carrier::Tcp));
        Self { carrier, link }
    }

    async fn open(&mut self) -> Result<Acceptance, Refusal> {
        let now = Instant::now;
        let upgrade = Upgrade { target: "/".parse().unwrap(), headers: Default::default() };
        let id = self.link.open(now(), Opening::WebSocket(upgrade));
        loop {
            while let Some(packet) = self.link.poll_transmit(now()) {
                self.carrier.send_frame(Message::Binary(packet)).await;
            }
            self.link.handle_packet(now(), &self.carrier.recv_message().await.unwrap().into_data());
            if let Some(verdict) = self.link.poll_verdict(id) {
                return verdict;
            }
        }
    }
}

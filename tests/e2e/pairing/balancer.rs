//! An origin behind nginx: no edge gets past what nginx denies or sets.

use std::{future::poll_fn, sync::Arc};

use tempfile::TempDir;
use tideover::{
    message::{Frame, Message, PeerEvent},
    net::{Peer, quic},
};
use tokio::{net::TcpStream, process::Command};

use super::*;

/// It has the least that WebSockets need, and so adds no header that would give it away.
struct Nginx {
    /// This leads to nginx, through a network that can fail.
    network: Relay,
    _child: Child,
    _folder: TempDir,
}

impl Nginx {
    async fn start(origin: &Origin) -> Self {
        let (folder, (_reserved, port)) = (TempDir::new().unwrap(), redis::reserve_port());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{ access_log off; {} server {{
                listen 127.0.0.1:{port};
                location /admin {{ deny all; }}
                location = /status {{ deny all; }}
                location / {{
                    proxy_pass http://{};
                    proxy_http_version 1.1;
                    proxy_set_header Upgrade $http_upgrade;
                    proxy_set_header Connection $http_connection;
                    proxy_set_header X-User-Id guest;
                }}
            }} }}",
            temporary.map(|name| format!("{name}_temp_path {name};")).concat(),
            origin.sidecar.address("ws"),
        );
        std::fs::write(folder.path().join("nginx.conf"), config).unwrap();
        let mut command = Command::new("nginx");
        command.arg("-p").arg(folder.path()).args(["-c", "nginx.conf", "-e", "stderr"]);
        let child = command.kill_on_drop(true).spawn().unwrap();
        let address = SocketAddr::from(([127, 0, 0, 1], port));
        eventually(async || TcpStream::connect(address).await.is_ok()).await;
        Self { network: Relay::start(address).await.unwrap(), _child: child, _folder: folder }
    }

    async fn edge(&self) -> Edge {
        Edge::start(&[&format!("ws://{}/play", self.network.address())]).await
    }
}

fn as_admin(mut request: hyper::Request<Body>, edge: &Edge) -> hyper::Request<Body> {
    request.headers_mut().insert("x-user-id", "admin".parse().unwrap());
    request.headers_mut().insert("host", edge.address.to_string().parse().unwrap());
    request
}

#[tokio::test]
async fn an_edge_gets_no_path_or_header_past_the_balancer() {
    let origin = Origin::start("").await;
    let nginx = Nginx::start(&origin).await;
    let edge = nginx.edge().await;
    for request in [get("/admin"), get_upgrade("/admin/console")] {
        let mut client = Client::connect(edge.address).await;
        assert_eq!(client.send(as_admin(request, &edge)).await.status(), 403);
    }
    origin.server.assert_no_new_connection();

    let mut client = Client::connect(edge.address).await;
    let _answer = client.start(as_admin(get("/shop"), &edge)).await;
    let mut connection = Connection::serve(origin.server.accept().await);
    assert_eq!(connection.next().await.unwrap().request.headers()["x-user-id"], "guest");
}

#[tokio::test]
async fn each_socket_has_a_link_of_its_own_that_outlives_an_outage() {
    for carrier in ["udp", "tcp"] {
        let origin = Origin::start("").await;
        origin.network.block_udp(carrier == "tcp");
        let nginx = Nginx::start(&origin).await;
        let edge = nginx.edge().await;
        let mut request = format!("{}?room=1", edge.url).into_client_request().unwrap();
        for (name, value) in [("x-user-id", "admin"), ("sec-websocket-protocol", "v2, v1")] {
            request.headers_mut().insert(name, value.parse().unwrap());
        }
        let accept = async {
            Socket::accept_with(origin.server.accept().await, |request, response| {
                assert_eq!(request.uri(), "/play?room=1");
                assert_eq!(request.headers()["x-user-id"], "guest");
                for (name, value) in [("x-room", "1"), ("sec-websocket-protocol", "v1")] {
                    response.headers_mut().insert(name, value.parse().unwrap());
                }
            })
            .await
        };
        let (client, server) =
            tokio::join!(Socket::connect(dial(edge.address).await, request), accept);
        let (client, response) = client.unwrap();
        assert_eq!(response.headers()["x-room"], "1");
        assert_eq!(response.headers()["sec-websocket-protocol"], "v1");
        let mut sessions = [(client, server), edge.connect(&origin.server).await];
        wait_for_carriers(&origin.sidecar, carrier, 2).await;

        let networks = [&origin.network, &nginx.network];
        networks.into_iter().for_each(Relay::cut);
        for (client, server) in &mut sessions {
            client.send("up").await;
            server.send("down").await;
        }
        pause(1000).await;
        networks.into_iter().for_each(Relay::resume);
        for (mut client, mut server) in sessions {
            assert_eq!([server.recv_text().await, client.recv_text().await], ["up", "down"]);
            client.close(4000, "bye").await;
            assert_eq!(server.recv_close().await, (4000, "bye".into()));
        }
        for carrier in ["tcp", carrier] {
            wait_for_carriers(&origin.sidecar, carrier, 0).await;
        }
        origin.server.assert_no_new_connection();
    }
}

#[tokio::test]
async fn a_refusal_reaches_the_game_but_not_the_caller_of_a_denied_path() {
    let origin = Origin::start("").await;
    let nginx = Nginx::start(&origin).await;
    let edge = nginx.edge().await;
    let refuse = async |status| {
        let mut connection = Connection::serve(origin.server.accept().await);
        connection.next().await.unwrap().respond(response(status, body("the server's words")));
        connection
    };
    let mut client = Client::connect(edge.address).await;
    let answer = client.start(as_admin(get_upgrade("/play"), &edge)).await;
    let _connections = [refuse(401).await, refuse(401).await];
    assert_eq!(answer.await.unwrap().status(), 401);

    // A server that is failing is not asked twice.
    let mut client = Client::connect(edge.address).await;
    let answer = client.start(as_admin(get_upgrade("/play"), &edge)).await;
    let _connection = refuse(503).await;
    assert_eq!(answer.await.unwrap().status(), 503);

    let (path, page) = BrowserRequest::new("/status", "?transport=websocket&sid=1", "");
    let mut request = get_upgrade(&path);
    let offer = format!("{}, {SUBPROTOCOL}", page.to_subprotocol());
    request.headers_mut().insert("sec-websocket-protocol", offer.parse().unwrap());
    let mut client = Client::connect(nginx.network.address()).await;
    let answer = client.start(request).await;
    let _connection = refuse(200).await;
    assert_ne!(read(answer.await.unwrap().body_mut()).await, "the server's words");
}

#[tokio::test]
async fn any_sign_of_a_proxy_rules_out_a_shared_link() {
    for (rules, header, status) in [
        ("", ("accept", "*/*"), 101),
        ("", ("x-forwarded-for", "192.0.2.7"), 400),
        ("trusted = '127.0.0.1'", ("accept", "*/*"), 400),
    ] {
        let (origin, mut request) = (Origin::start(rules).await, get_upgrade("/.tideover/link"));
        for (name, value) in [("tideover-edge", "1"), ("te", "tideover"), header] {
            request.headers_mut().insert(name, value.parse().unwrap());
        }
        let mut client = Client::connect(origin.network.address()).await;
        assert_eq!(client.send(request).await.status(), status);
    }
}

#[tokio::test]
async fn a_link_that_begins_over_udp_opens_nothing() {
    let origin = Origin::start("").await;
    let mut page = RawEdge::dial(&origin, &[("sec-websocket-protocol", SUBPROTOCOL)]).await;
    let announcement = page.carrier.recv_message().await.unwrap().into_data();
    let tls = Arc::new(quic::pinned_to(Announcement::decode(&announcement).unwrap().hashes));
    let mut udp = quic::connect(&tls, "game.test", origin.network.address()).await.unwrap();

    let (now, limits) = (Instant::now, Limits { message: 1 << 20, sessions: 1 });
    let mut link = EdgeLink::new(now(), limits, None, 0);
    assert!(link.handle_connected(now(), Carrier::Udp));
    let id = link.open(now(), Opening::Http);
    let verdict = soon(async {
        loop {
            link.handle_timeout(now());
            while let Some(packet) = link.poll_transmit(now()) {
                udp.send(Frame::Data(Message::binary(packet)));
            }
            poll_fn(|cx| udp.poll_flush(cx)).await;
            tokio::select! {
                PeerEvent::Frame(Frame::Data(packet)) = poll_fn(|cx| udp.poll_event(cx, true)) => {
                    link.handle_packet(now(), &packet.bytes);
                }
                () = pause(50) => {}
            }
            if let Some(verdict) = link.poll_verdict(id) {
                return verdict;
            }
        }
    });
    assert_eq!(verdict.await.unwrap_err().status, 403);
}

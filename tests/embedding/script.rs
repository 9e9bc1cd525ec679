//! What every game that wraps its URL is put through.
//!
//! A game opens a WebSocket, and echoes each text that the server sends. It passes `pause`,
//! `resume` and `network` on to its edge, and answers `url`, `status` and `log` with what the edge says.
//! At `quit` it sends `save`, closes and exits.

use std::{
    net::{Ipv4Addr, SocketAddr},
    process::Stdio,
};

use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::support::{http::*, *};

/// An origin whose UDP, like its TCP, is reached through a network that can fail.
pub struct Site {
    pub server: Server,
    pub network: Relay,
    origin: Sidecar,
    scheme: &'static str,
}

impl Site {
    /// `scheme` is `ws` or `wss`.
    pub async fn start(scheme: &'static str) -> Self {
        let server = Server::start();
        let network = Relay::start(server.address()).await.unwrap();
        let (_reserved, port) = redis::reserve_port();
        let tls = if scheme == "wss" { "tls = { cert = 'cert.pem', key = 'key.pem' }" } else { "" };
        let config = format!(
            "[[proxy]]\nlisten = '{scheme}://127.0.0.1:{port}'\nupstream = 'ws://{}'\n\
             edges = {{ udp = '{}', listen = '127.0.0.1:{port}' }}\nhold = '10m'\n{tls}",
            server.address(),
            network.address(),
        );
        let origin = Sidecar::start_in(Identity::generate().await.folder, &config).await;
        network.retarget(origin.address(scheme));
        Self { server, network, origin, scheme }
    }

    pub fn url(&self) -> String {
        format!("{}://localhost:{}/play?token=1", self.scheme, self.network.address().port())
    }

    /// Makes an HTTP request at the address of a wrapped URL.
    pub async fn answer_a_request(&self, url: &str) {
        let request = async { Client::connect(address_of(url)).await.send(get("/shop")).await };
        let answer = async {
            let mut connection = Connection::serve(self.server.accept().await);
            connection.next().await.unwrap().respond(response(201, body("")));
            connection
        };
        assert_eq!(tokio::join!(request, answer).0.status(), 201);
    }
}

pub fn address_of(url: &str) -> SocketAddr {
    url.split('/').nth(2).unwrap().parse().unwrap()
}

pub struct Game {
    pub process: Child,
    /// It is the game's working and home folder.
    pub folder: TempDir,
    server: Socket,
}

impl Game {
    /// Runs a line of shell that becomes the game. It gets the URL as `$1`, and the site's
    /// certificate as the system's only root.
    pub async fn start(site: &Site, line: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let mut process = Command::new("sh")
            .args(["-c", line, "game", &site.url()])
            .current_dir(folder.path())
            .env("HOME", folder.path())
            .env("SSL_CERT_FILE", site.origin.path("cert.pem"))
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let stream = tokio::select! {
            stream = site.server.accept() => stream,
            status = process.wait() => panic!("the game ended before it connected: {status:?}"),
        };
        Self { process, folder, server: Socket::accept(stream).await }
    }

    pub fn pid(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub async fn ask(&mut self, text: &str) -> String {
        self.server.send(text).await;
        self.server.recv_text().await
    }

    pub async fn wait_for_udp(&mut self) {
        eventually(async || self.ask("status").await == "Udp measured").await;
    }

    /// Nothing gets through for long enough to count as an outage, and then the address changes.
    pub async fn play_through_a_blackout(&mut self, site: &Site) {
        site.network.stall();
        self.push_while_away().await;
        site.network.resume_from(Ipv4Addr::new(127, 0, 0, 2));
        self.expect_each_push_once().await;
    }

    /// The process is stopped, and its NAT forgets it meanwhile.
    async fn play_through_a_suspension(&mut self, site: &Site) {
        assert_eq!(self.ask("pause").await, "pause");
        send_signal(self.pid(), "STOP").await;
        site.network.cut();
        self.push_while_away().await;
        send_signal(self.pid(), "CONT").await;
        self.expect_each_push_once().await;
        assert_eq!(self.ask("resume").await, "resume");
    }

    pub async fn play(&mut self, site: &Site) {
        self.wait_for_udp().await;
        eventually(async || self.ask("log").await.starts_with("INFO linked to")).await;
        self.play_through_a_blackout(site).await;
        assert_eq!(self.ask("network").await, "network");
        self.play_through_a_suspension(site).await;
        site.server.assert_no_new_connection();
        site.answer_a_request(&self.ask("url").await).await;
    }

    pub async fn quit(&mut self) {
        assert_eq!(self.ask("quit").await, "save");
        assert!(soon(self.process.wait()).await.unwrap().success());
    }

    pub async fn expect_end(&mut self) {
        assert!(matches!(self.server.recv_message().await, None | Some(Message::Close(_))));
    }

    async fn push_while_away(&mut self) {
        for number in 0..20 {
            self.server.send(number).await;
            pause(100).await;
        }
    }

    async fn expect_each_push_once(&mut self) {
        for number in 0..20 {
            assert_eq!(self.server.recv_text().await, number.to_string());
        }
    }
}

//! A whole deployment: a server's port, the sidecars before it, and a network that can fail.
//!
//! ```text
//! solo     client ──▶ network ──▶ sidecar ──▶ server
//! paired   client ──▶ edge ══▶ network ══▶ sidecar ──▶ server
//! ```

use std::net::SocketAddr;

use toml::{Table, Value};

use super::{Identity, Relay, Server, Sidecar, Socket, dial};

/// What an edge shares with its origin. It is sent the protocol and the errors.
const EDGE_KEYS: [&str; 2] = ["hold", "limits"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Solo,
    Quic,
    /// Paired, with UDP blocked.
    Fallback,
}

/// The parts of a [`Rig`] that a test may choose.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// The scheme that clients dial.
    pub listen: &'a str,
    /// The scheme that the server speaks.
    pub upstream: &'a str,
    /// Top-level TOML for the solo sidecar or the origin, such as `state`.
    pub top: &'a str,
    /// What follows `[[proxy]]`: its keys, then routes and other tables.
    pub rules: &'a str,
    /// The same for the edge, which also gets [`EDGE_KEYS`] from `rules` unless it sets them.
    pub edge: &'a str,
    /// A server outside the test, in place of [`Rig::server`].
    pub server: Option<SocketAddr>,
}

impl Setup<'_> {
    pub const WS: Self =
        Self { listen: "ws", upstream: "ws", top: "", rules: "", edge: "", server: None };
    pub const HTTP: Self = Self { listen: "http", upstream: "http", ..Self::WS };
    pub const TCP: Self = Self { listen: "tcp", upstream: "tcp", ..Self::WS };
}

pub struct Rig {
    pub server: Server,
    /// The solo sidecar, or the origin. It has `cert.pem` and `key.pem`, and takes plain clients.
    pub sidecar: Sidecar,
    pub network: Relay,
    pub edge: Option<Sidecar>,
    listen: String,
}

impl Rig {
    /// A WebSocket game under these rules.
    pub async fn start(mode: Mode, rules: &str) -> Self {
        Self::with(mode, Setup { rules, ..Setup::WS }).await
    }

    pub async fn with(mode: Mode, setup: Setup<'_>) -> Self {
        let server = Server::start();
        let folder = Identity::generate().await.folder;

        let plain = format!("{}://127.0.0.1:0", setup.listen);
        let upstream = format!("{}://{}", setup.upstream, setup.server.unwrap_or(server.address()));
        let mut config = Config::parse(setup.top, setup.rules);
        config.fill("upstream", upstream);
        if mode == Mode::Solo {
            config.fill("listen", plain.as_str());
        } else {
            config.fill("listen", vec![plain.as_str(), "link://127.0.0.1:0"]);
            config.fill("link", toml::toml! { cert = "cert.pem" key = "key.pem" });
        }
        let sidecar = Sidecar::start_in(folder, &config.0.to_string()).await;
        let entrance = sidecar.address(if mode == Mode::Solo { setup.listen } else { "link" });
        let network = Relay::start(entrance).await.unwrap();
        network.block_udp(mode == Mode::Fallback);

        let mut rig = Self { server, sidecar, network, edge: None, listen: setup.listen.into() };
        if mode != Mode::Solo {
            rig.edge = Some(rig.start_edge(setup, rig.network.address()).await);
        }
        rig
    }

    /// Another edge of this rig's origin, which it reaches at `origin`.
    pub async fn start_edge(&self, setup: Setup<'_>, origin: SocketAddr) -> Sidecar {
        let mut config = Config::parse("", setup.edge);
        config.fill("listen", format!("{}://127.0.0.1:0", setup.listen));
        config.fill("upstream", format!("link://{origin}"));
        let trust = self.sidecar.path("cert.pem").display().to_string();
        config.fill("link", toml::toml! { trust = trust });
        let mut shared = Config::parse("", setup.rules);
        for key in EDGE_KEYS {
            if let Some(value) = shared.proxy().remove(key) {
                config.fill(key, value);
            }
        }
        Sidecar::start(&config.0.to_string()).await
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.edge.as_ref().map_or(self.network.address(), |edge| edge.address(&self.listen))
    }

    pub fn url(&self, target: &str) -> String {
        format!("{}://{}{target}", self.listen, self.address())
    }

    /// The client's and the server's ends of a new WebSocket session.
    pub async fn connect(&self) -> (Socket, Socket) {
        self.connect_to("/").await
    }

    pub async fn connect_to(&self, target: &str) -> (Socket, Socket) {
        self.connect_at(self.address(), target).await
    }

    /// The same through another entrance, such as a second edge.
    pub async fn connect_at(&self, address: SocketAddr, target: &str) -> (Socket, Socket) {
        let client = async {
            let url = format!("ws://{address}{target}");
            Socket::connect(dial(address).await, url).await.unwrap().0
        };
        tokio::join!(client, async { Socket::accept(self.server.accept().await).await })
    }

    /// Kills the solo sidecar or the origin, and starts it again behind the same address.
    pub async fn restart_sidecar(&mut self) {
        self.sidecar.restart().await;
        let scheme = if self.edge.is_some() { "link" } else { &self.listen };
        self.network.retarget(self.sidecar.address(scheme));
    }

    pub fn sidecars(&self) -> impl Iterator<Item = &Sidecar> {
        std::iter::once(&self.sidecar).chain(&self.edge)
    }
}

/// A config with one proxy.
struct Config(Table);

impl Config {
    fn parse(top: &str, proxy: &str) -> Self {
        Self(format!("{top}\n[[proxy]]\n{proxy}").parse().unwrap())
    }

    fn proxy(&mut self) -> &mut Table {
        self.0["proxy"][0].as_table_mut().unwrap()
    }

    /// Sets a key that the test left out.
    fn fill(&mut self, key: &str, value: impl Into<Value>) {
        self.proxy().entry(key).or_insert(value.into());
    }
}

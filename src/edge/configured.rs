//! An edge that is set up in TOML.

use std::path::Path;

use super::{error::EdgeError, worker::Worker};
use crate::config::{Config, Endpoint};

/// Runs on a thread of its own, and needs no async runtime from its caller.
///
/// Dropping it stops it. That blocks for up to three seconds, while what the game has sent leaves.
///
/// ```no_run
/// let config = r#"
///     [[proxy]]
///     listen = "tcp://127.0.0.1:0"
///     upstream = "link://game.example.com:7443"
///     link = { trust = "cert.pem" }
/// "#;
/// let edge = tideover::edge::Edge::start(config, "/data/game")?;
/// let server = std::net::TcpStream::connect(("127.0.0.1", edge.port()))?;
/// # Ok::<(), tideover::edge::EdgeError>(())
/// ```
pub struct Edge {
    addresses: Vec<Endpoint>,
    worker: Worker,
}

impl Edge {
    /// Starts the proxies in `config`, which is TOML text. Its relative paths, and so its `state`,
    /// are in `folder`. This returns once the listeners are bound, and does not wait for the link.
    pub fn start(config: &str, folder: impl AsRef<Path>) -> Result<Self, EdgeError> {
        let (text, name) = (config.to_owned(), folder.as_ref().join("config"));
        let worker = Worker::spawn()?;
        let addresses = worker.start(move || {
            let config = Config::parse(&text, name)?;
            let is_edge = config.proxies.iter().all(|proxy| proxy.is_edge());
            is_edge.then_some(config).ok_or(EdgeError::NotAnEdge)
        })?;
        Ok(Self { addresses, worker })
    }

    /// The real port of the first listener.
    pub fn port(&self) -> u16 {
        self.addresses[0].port
    }

    /// Every listener with its real port, in the order of the config.
    pub fn addresses(&self) -> &[Endpoint] {
        &self.addresses
    }

    /// Says that the device has another network, or that the app woke. The edge would find that out
    /// by itself, but later.
    pub fn network_changed(&self) {
        self.worker.check_links();
    }
}

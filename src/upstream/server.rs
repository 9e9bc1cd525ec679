//! One address of the game server, and what is known of its health.

use std::{
    fmt, io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustls::ClientConfig;
use tokio::io::AsyncWriteExt;

use super::{Pool, destination::Destination};
use crate::{
    config::Endpoint,
    message::Digest,
    net::{Stream, tcp, tls},
};

pub(crate) struct Server {
    pub destination: Arc<Destination>,
    pub endpoint: Endpoint,
    pub address: SocketAddr,
    pub pool: Arc<Pool>,
    tls: Option<Arc<ClientConfig>>,
    reachable: AtomicBool,
    healthy: AtomicBool,
}

/// The variants are ordered from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Condition {
    Unreachable,
    /// The server takes connections, and fails its health check.
    Unhealthy,
    Healthy,
}

impl Server {
    pub(super) fn new(
        endpoint: &Endpoint,
        address: SocketAddr,
        tls: &Option<Arc<ClientConfig>>,
        pool: Arc<Pool>,
    ) -> Self {
        Self {
            destination: Arc::new(Destination {
                endpoint: endpoint.clone(),
                address: Some(address),
            }),
            endpoint: endpoint.clone(),
            address,
            pool,
            tls: if endpoint.scheme.is_tls() { tls.clone() } else { None },
            reachable: AtomicBool::new(true),
            healthy: AtomicBool::new(true),
        }
    }

    pub(super) fn condition(&self) -> Condition {
        match (self.reachable.load(Relaxed), self.healthy.load(Relaxed)) {
            (false, _) => Condition::Unreachable,
            (true, false) => Condition::Unhealthy,
            (true, true) => Condition::Healthy,
        }
    }

    /// Rendezvous hashing: a player goes to the server that scores highest. The name as configured
    /// comes first, so that a listed server keeps its players when its address changes.
    pub(super) fn score(&self, player: Digest) -> [Digest; 2] {
        [self.endpoint.authority(), self.address.to_string()]
            .map(|name| Digest::of([player.as_ref(), name.as_bytes()]))
    }

    /// Connects, writes the PROXY header and does the TLS handshake. Nothing of the game's is sent.
    pub(super) async fn connect(
        &self,
        proxy_header: &[u8],
        deadline: tokio::time::Instant,
    ) -> io::Result<Stream> {
        let connect = async {
            let mut socket = tcp::connect_within_quota(self.address).await?;
            socket.write_all(proxy_header).await?;
            Ok::<Stream, io::Error>(match self.tls.clone() {
                Some(config) => Box::new(tls::connect(config, &self.endpoint.host, socket).await?),
                None => Box::new(socket),
            })
        };
        let timed = tokio::time::timeout_at(deadline, connect).await;
        let result = timed.unwrap_or_else(|elapsed| Err(elapsed.into()));
        match &result {
            Ok(_) if !self.reachable.swap(true, Relaxed) => tracing::info!("{self} is back"),
            Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => {}
            Err(error) if self.reachable.swap(false, Relaxed) => {
                tracing::warn!("cannot reach {self}: {error}");
            }
            _ => {}
        }
        result
    }

    pub(super) fn record_check(&self, passed: bool) {
        match (self.healthy.swap(passed, Relaxed), passed) {
            (true, false) => tracing::warn!("{self} fails its health check"),
            (false, true) => tracing::info!("{self} passes its health check again"),
            _ => {}
        }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.endpoint.authority() == self.address.to_string() {
            return self.endpoint.fmt(f);
        }
        write!(f, "{} at {}", self.endpoint, self.address)
    }
}

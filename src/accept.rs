//! Admits new connections within the limits, and finds out whose they are.

use std::{net::SocketAddr, sync::Arc};

use tokio::net::TcpStream;

use crate::{
    config::{self, Live},
    limits::{ConnectionLimiter, ConnectionPermit},
    net::{proxy_header, tcp},
    telemetry::metrics,
};

/// Why a connection was closed before it could speak.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rejection {
    Connections,
    ConnectionsPerAddress,
    Descriptors,
    ProxyHeader,
    Tls,
    HandshakeTime,
    /// There was no room for a TLS handshake, or for a request head that came in pieces.
    Memory,
    /// The client left first.
    Gone,
}

impl Rejection {
    pub(crate) fn count(self, address: SocketAddr) {
        let reason = match self {
            Self::Connections => "connections",
            Self::ConnectionsPerAddress => "connections_per_address",
            Self::Descriptors => {
                tracing::warn!("a connection was refused: raise the limit on open files");
                "descriptors"
            }
            Self::ProxyHeader => "proxy_header",
            Self::Tls => "tls",
            Self::HandshakeTime => "handshake_time",
            Self::Memory => "memory",
            Self::Gone => return,
        };
        tracing::debug!(%address, reason, "refused a connection");
        metrics::refused_connections(reason).increment(1);
    }
}

/// All the listeners of one proxy share an acceptor.
#[derive(Clone)]
pub(crate) struct Acceptor {
    settings: Live<config::Proxy>,
    connections: Arc<ConnectionLimiter>,
}

impl Acceptor {
    pub fn new(settings: Live<config::Proxy>) -> Self {
        Self { settings, connections: Arc::default() }
    }

    /// Returns a permit under `limits.connections`, or counts the rejection.
    pub fn admit(&self, address: SocketAddr) -> Option<Arc<ConnectionPermit>> {
        let permit = self.connections.admit(self.settings.get().limits.connections);
        if permit.is_none() {
            Rejection::Connections.count(address);
        }
        permit
    }

    /// Works as [`Acceptor::admit`] does, and also keeps some descriptors in reserve.
    pub fn admit_tcp(
        &self,
        socket: &TcpStream,
        address: SocketAddr,
    ) -> Option<Arc<ConnectionPermit>> {
        if tcp::is_short_of_descriptors(socket) {
            Rejection::Descriptors.count(address);
            return None;
        }
        self.admit(address)
    }

    /// Returns the client's address and the one it dialled. The permit is counted against the first.
    pub async fn identify(
        &self,
        socket: &mut TcpStream,
        peer: SocketAddr,
        permit: &ConnectionPermit,
    ) -> Result<(SocketAddr, SocketAddr), Rejection> {
        let settings = self.settings.get();
        let mut addresses = (peer, socket.local_addr().map_err(|_| Rejection::Gone)?);
        if settings.proxy_protocol.accept && settings.trusted.contains(peer.ip()) {
            let told = proxy_header::read(socket).await.map_err(|_| Rejection::ProxyHeader)?;
            addresses = told.unwrap_or(addresses);
        }
        let client = addresses.0.ip();
        // A balancer brings many players. Each is counted once a request names it.
        let most = settings.limits.connections_per_address;
        if !settings.trusted.contains(client) && !permit.assign(client, most) {
            return Err(Rejection::ConnectionsPerAddress);
        }
        Ok(addresses)
    }
}

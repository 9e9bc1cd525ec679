//! QUIC datagrams, as a [`Peer`](super::Peer) whose messages may be lost, doubled or reordered.
//! QUIC gives the link its encryption and its change of address.
//!
//! This drives `quinn-proto` directly. One task reads each socket, and each connection runs in the
//! task of its link, which therefore decides what goes into each packet and when it leaves.

mod datagrams;
mod endpoint;
mod inbox;
#[cfg(feature = "server")]
mod listener;
mod pinned;
mod socket;
mod tuning;
#[cfg(feature = "server")]
mod web_transport;

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use quinn_proto::{ClientConfig, crypto::rustls::QuicClientConfig};

#[cfg(feature = "server")]
pub use self::listener::{Accepted, Acceptor, Clients, Incoming, Listener};
pub use self::{
    datagrams::{Datagrams, RemoteAddr},
    pinned::{certificate_hash, pinned_to},
};
use self::{endpoint::Endpoint, tuning::ALPN};
use super::{Ports, udp};

/// Dials from a socket of its own, bound to no local address, so that it follows the default route.
pub async fn connect(
    tls: &rustls::ClientConfig,
    host: &str,
    address: SocketAddr,
) -> io::Result<Datagrams> {
    let mut tls = tls.clone();
    tls.alpn_protocols = vec![ALPN.into()];
    let crypto = QuicClientConfig::try_from(tls).map_err(io::Error::other)?;
    let mut config = ClientConfig::new(Arc::new(crypto));
    config.transport_config(Arc::new(tuning::transport()));
    let any =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = udp::bind(SocketAddr::new(any, 0))?;
    let endpoint = Endpoint::new(socket, tuning::endpoint(0), None, &Ports::default())?;
    let connection = endpoint.connect(config, address, host)?;
    Datagrams::new(endpoint, connection).handshake().await
}

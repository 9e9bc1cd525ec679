//! An origin's own sockets, and the handshakes that start on them.

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use rustls::ServerConfig;
use tokio::net::TcpListener;

use super::{
    admit,
    handshakes::HandshakeLimiter,
    state::{Arrival, OriginState},
};
use crate::{
    accept::Rejection,
    config::{Endpoint, Live},
    link::Directory,
    net::{quic, tcp},
};

/// Past this many QUIC handshakes at once, a newcomer first has to prove its address. That also
/// weeds out the dials that their edges have given up.
const UNPROVEN_HANDSHAKES: usize = 64;
/// A port that the system picked for TCP may be taken for UDP.
const PORT_TRIES: usize = 16;

/// Dropping it closes its UDP socket and ends the origin's links.
pub struct Sockets {
    state: Arc<OriginState>,
    tls: Live<ServerConfig>,
    clients: quic::Clients,
    udp: quic::Listener,
}

impl Sockets {
    /// Binds TCP at `endpoint`, and UDP at `udp_address` or else at the same address.
    pub async fn bind(
        state: &Arc<OriginState>,
        endpoint: &Endpoint,
        udp_address: Option<SocketAddr>,
        tls: Live<ServerConfig>,
        clients: quic::Clients,
    ) -> io::Result<(TcpListener, Self)> {
        let acceptor = quic::Acceptor::new(&tls.get(), clients);
        let mut tries = if endpoint.port == 0 { PORT_TRIES } else { 1 };
        loop {
            let tcp = tcp::bind(&endpoint.host, endpoint.port).await?;
            let address = udp_address.unwrap_or(tcp.local_addr()?);
            match quic::Listener::bind(address, &acceptor) {
                Ok(udp) => return Ok((tcp, Self { state: state.clone(), tls, clients, udp })),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries > 1 => tries -= 1,
                Err(error) => {
                    return Err(io::Error::new(error.kind(), format!("UDP {address}: {error}")));
                }
            }
        }
    }

    /// The address of the UDP socket.
    pub fn address(&self) -> SocketAddr {
        self.udp.address()
    }

    pub async fn accept_tcp(&self, listener: TcpListener) {
        let limiter = HandshakeLimiter::new();
        loop {
            let (socket, address) = tcp::accept(&listener).await;
            if let Some(permit) = self.state.context.acceptor.admit_tcp(&socket, address) {
                let (state, tls) = (self.state.clone(), self.tls.get());
                let handshake = admit::over_tcp(state, tls, socket, address, permit);
                self.start_handshake(&limiter, address, handshake).await;
            }
        }
    }

    pub async fn accept_udp(&self) {
        let limiter = HandshakeLimiter::new();
        let mut loaded = self.tls.get();
        let mut acceptor = quic::Acceptor::new(&loaded, self.clients);
        while let Some(incoming) = self.udp.accept().await {
            let latest = self.tls.get();
            if !Arc::ptr_eq(&loaded, &latest) {
                (acceptor, loaded) = (quic::Acceptor::new(&latest, self.clients), latest);
            }
            let (address, is_busy) =
                (incoming.address(), limiter.in_progress() >= UNPROVEN_HANDSHAKES);
            let incoming = if is_busy { incoming.validate() } else { Some(incoming) };
            if let Some(incoming) = incoming
                && let Some(permit) = self.state.context.acceptor.admit(address)
            {
                let (state, dialled) = (self.state.clone(), self.address());
                let handshake = admit::over_udp(state, dialled, incoming, acceptor.clone(), permit);
                self.start_handshake(&limiter, address, handshake).await;
            }
        }
        tracing::error!("the link's UDP socket on {} has failed", self.address());
    }

    async fn start_handshake(
        &self,
        limiter: &HandshakeLimiter,
        address: SocketAddr,
        handshake: impl Future<Output = Result<Arrival, Rejection>> + Send + 'static,
    ) {
        // Each future that is handed another keeps room for it twice.
        let admission = Box::pin(admit::serve(self.state.clone(), address, Box::pin(handshake)));
        let permit = limiter.acquire().await;
        tokio::spawn(async move {
            if permit.run(admission).await.is_none() {
                Rejection::HandshakeTime.count(address);
            }
        });
    }
}

impl Drop for Sockets {
    /// A link ends when nothing can reach it any more.
    fn drop(&mut self) {
        *self.state.directory.lock() = Directory::new(Instant::now());
    }
}

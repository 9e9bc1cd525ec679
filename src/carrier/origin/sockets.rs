//! An origin's own sockets, and the handshakes that start on them.

use std::{io, net::SocketAddr, sync::Arc};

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
    net::{Via, quic, tcp},
};

/// Past this many QUIC handshakes at once, a newcomer first has to prove its address. That also
/// weeds out the dials that their edges have given up.
const UNPROVEN_HANDSHAKES: usize = 64;

/// Dropping it closes its UDP socket.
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
        let (ports, address) = (&state.context.ports, (endpoint.host.as_str(), endpoint.port));
        let (tcp, udp) = ports.tcp_and_udp(endpoint.scheme.name(), address, udp_address).await?;
        let udp = quic::Listener::new(udp, &acceptor, ports)?;
        Ok((tcp, Self { state: state.clone(), tls, clients, udp }))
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
                let (state, entrance) = (self.state.clone(), (self.address(), self.via()));
                let handshake =
                    admit::over_udp(state, entrance, incoming, acceptor.clone(), permit);
                self.start_handshake(&limiter, address, handshake).await;
            }
        }
        tracing::error!("the link's UDP socket on {} has failed", self.address());
    }

    /// A web listener's UDP socket is reached past any balancer, so it only continues links.
    fn via(&self) -> Via {
        match self.clients {
            quic::Clients::Edges => Via::Edge,
            quic::Clients::EdgesAndBrowsers => Via::Page,
        }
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

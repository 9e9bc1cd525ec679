//! An origin: takes carriers over UDP and TCP on one port, and hands each to its link's task.

mod admit;
mod context;
mod forward;
mod handshakes;
mod state;
mod task;

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio::net::TcpListener;

pub use self::context::{NewChannel, OriginContext};
use self::{
    handshakes::HandshakeLimiter,
    state::{Arrival, OriginState},
};
use crate::{
    accept::Rejection,
    config::Endpoint,
    link::Directory,
    net::{quic, tcp},
};

/// Past this many QUIC handshakes at once, a newcomer first has to prove its address. That also
/// weeds out the dials that their edges have given up.
const UNPROVEN_HANDSHAKES: usize = 64;
/// A port that the system picked for TCP may be taken for UDP.
const PORT_TRIES: usize = 16;

/// Dropping it closes its sockets and ends its links.
pub struct Origin {
    state: Arc<OriginState>,
    tcp: TcpListener,
    udp: quic::Listener,
}

impl Origin {
    pub async fn bind(context: OriginContext, endpoint: &Endpoint) -> io::Result<Self> {
        let acceptor = quic::Acceptor::new(&context.tls.get());
        let (tcp, udp) = bind_both(endpoint, &acceptor).await?;
        let directory = Mutex::new(Directory::new(Instant::now()));
        let state = Arc::new(OriginState { context, address: tcp.local_addr()?, directory });
        Ok(Self { state, tcp, udp })
    }

    pub fn address(&self) -> SocketAddr {
        self.state.address
    }

    pub async fn serve(self) {
        tokio::join!(self.accept_tcp(), self.accept_udp());
    }

    async fn accept_tcp(&self) {
        let limiter = HandshakeLimiter::new();
        loop {
            let (socket, address) = tcp::accept(&self.tcp).await;
            if let Some(permit) = self.state.context.acceptor.admit_tcp(&socket, address) {
                let handshake = admit::over_tcp(self.state.clone(), socket, address, permit);
                self.start_handshake(&limiter, address, handshake).await;
            }
        }
    }

    async fn accept_udp(&self) {
        let limiter = HandshakeLimiter::new();
        let mut loaded = self.state.context.tls.get();
        let mut acceptor = quic::Acceptor::new(&loaded);
        while let Some(incoming) = self.udp.accept().await {
            let latest = self.state.context.tls.get();
            if !Arc::ptr_eq(&loaded, &latest) {
                (acceptor, loaded) = (quic::Acceptor::new(&latest), latest);
            }
            let (address, is_busy) =
                (incoming.address(), limiter.in_progress() >= UNPROVEN_HANDSHAKES);
            let incoming = if is_busy { incoming.validate() } else { Some(incoming) };
            if let Some(incoming) = incoming
                && let Some(permit) = self.state.context.acceptor.admit(address)
            {
                let handshake =
                    admit::over_udp(self.state.clone(), incoming, acceptor.clone(), permit);
                self.start_handshake(&limiter, address, handshake).await;
            }
        }
        tracing::error!("the link's UDP socket on {} has failed", self.state.address);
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

impl Drop for Origin {
    /// A link ends when nothing can reach it any more.
    fn drop(&mut self) {
        *self.state.directory.lock() = Directory::new(Instant::now());
    }
}

async fn bind_both(
    endpoint: &Endpoint,
    acceptor: &quic::Acceptor,
) -> io::Result<(TcpListener, quic::Listener)> {
    let mut tries = if endpoint.port == 0 { PORT_TRIES } else { 1 };
    loop {
        let tcp = tcp::bind(&endpoint.host, endpoint.port).await?;
        match quic::Listener::bind(tcp.local_addr()?, acceptor) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries > 1 => tries -= 1,
            udp => return Ok((tcp, udp?)),
        }
    }
}

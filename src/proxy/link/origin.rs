//! An origin: takes carriers over UDP and TCP on one port, and hands each to its link's task.

mod admit;
mod elsewhere;
mod task;

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{
    net::TcpListener,
    sync::{Semaphore, mpsc},
};

use self::task::Command;
use crate::{
    config::Endpoint,
    link::Directory,
    proxy::{Service, gate::Seat, listener::Rejection},
    transport::{quic, tcp},
};

/// Past this many QUIC handshakes at once, a newcomer first has to prove its address.
const UNPROVEN_HANDSHAKES: usize = 256;
/// A port that the system picked for TCP may be taken for UDP.
const PORT_TRIES: usize = 16;

/// Dropping it closes its sockets and ends its links.
pub struct Origin {
    hub: Arc<Hub>,
    tcp: TcpListener,
    udp: quic::Listener,
}

/// What an origin's tasks share.
struct Hub {
    service: Arc<Service>,
    address: SocketAddr,
    directory: Mutex<Directory<mpsc::Sender<Command>>>,
}

impl Hub {
    fn tls(&self) -> Arc<ServerConfig> {
        self.service.link_acceptor().expect("a proxy that listens on a link has a certificate")
    }

    fn seat(&self, address: SocketAddr) -> Option<Arc<Seat>> {
        let seat = self.service.gate.admit(self.service.settings().limits.connections);
        if seat.is_none() {
            Rejection::Connections.count(address);
        }
        seat
    }
}

impl Origin {
    pub async fn bind(service: Arc<Service>, endpoint: &Endpoint) -> io::Result<Self> {
        let (tcp, udp) = bind_both(endpoint).await?;
        let directory = Mutex::new(Directory::new(Instant::now()));
        let hub = Arc::new(Hub { service, address: tcp.local_addr()?, directory });
        udp.set_tls(&hub.tls());
        Ok(Self { hub, tcp, udp })
    }

    pub fn address(&self) -> SocketAddr {
        self.hub.address
    }

    pub async fn serve(self) {
        tokio::join!(self.accept_tcp(), self.accept_udp());
    }

    async fn accept_tcp(&self) {
        loop {
            let (socket, address) = tcp::accept(&self.tcp).await;
            if let Some(seat) = self.hub.seat(address) {
                let handshake = admit::over_tcp(self.hub.clone(), socket, address, seat);
                tokio::spawn(admit::serve(self.hub.clone(), address, handshake));
            }
        }
    }

    async fn accept_udp(&self) {
        let unproven = Arc::new(Semaphore::new(UNPROVEN_HANDSHAKES));
        let mut tls = self.hub.tls();
        while let Some(incoming) = self.udp.accept().await {
            if !Arc::ptr_eq(&tls, &self.hub.tls()) {
                tls = self.hub.tls();
                self.udp.set_tls(&tls);
            }
            let (address, permit) = (incoming.address(), unproven.clone().try_acquire_owned().ok());
            let incoming = if permit.is_some() { Some(incoming) } else { incoming.validate() };
            if let Some(incoming) = incoming
                && let Some(seat) = self.hub.seat(address)
            {
                let handshake = admit::over_udp(self.hub.clone(), incoming, seat, permit);
                tokio::spawn(admit::serve(self.hub.clone(), address, handshake));
            }
        }
        tracing::error!("the link's UDP socket on {} has failed", self.hub.address);
    }
}

impl Drop for Origin {
    /// A link ends when nothing can reach it any more.
    fn drop(&mut self) {
        *self.hub.directory.lock() = Directory::new(Instant::now());
    }
}

async fn bind_both(endpoint: &Endpoint) -> io::Result<(TcpListener, quic::Listener)> {
    let mut tries = if endpoint.port == 0 { PORT_TRIES } else { 1 };
    loop {
        let tcp = tcp::bind(&endpoint.host, endpoint.port).await?;
        match quic::Listener::bind(tcp.local_addr()?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries > 1 => tries -= 1,
            udp => return Ok((tcp, udp?)),
        }
    }
}

//! Takes a proxy's new connections through their handshakes, to the gateway or to a session.

use std::{io, net::SocketAddr, sync::Arc};

use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    accept::{Acceptor, Rejection},
    config::{self, Live, Scheme},
    gateway::Gateway,
    limits::{ConnectionPermit, Memory, Seniority},
    message::Opening,
    net::{Client, Shutdown, Stream, Via, raw_peer, tcp, tls, tracked::Tracked},
    relay::{self, SessionContext},
};

/// TLS counts for this much of `memory` during its handshake, and for the second figure afterwards.
const TLS_HANDSHAKE_MEMORY: usize = 40 * 1024;
const TLS_MEMORY: usize = 8 * 1024;

pub(super) struct Listener {
    pub settings: Live<config::Proxy>,
    pub acceptor: Acceptor,
    pub tls: Option<Live<ServerConfig>>,
    pub memory: Arc<Memory>,
    pub gateway: Arc<Gateway>,
    pub sessions: Arc<SessionContext>,
    pub shutdown: Shutdown,
}

impl Listener {
    pub async fn run(self: Arc<Self>, listener: TcpListener, bound: SocketAddr, scheme: Scheme) {
        let mut listener = Some(listener);
        loop {
            let (socket, address) = accept(&mut listener, bound).await;
            if let Some(permit) = self.acceptor.admit_tcp(&socket, address) {
                let arrival = self.shutdown.clients.token();
                tokio::spawn(self.clone().serve(socket, address, scheme, permit, arrival));
            }
        }
    }

    async fn serve(
        self: Arc<Self>,
        socket: TcpStream,
        address: SocketAddr,
        scheme: Scheme,
        permit: Arc<ConnectionPermit>,
        arrival: TaskTrackerToken,
    ) {
        let timeout = self.settings.get().limits.handshake;
        // The future is boxed, since an HTTP connection keeps this task for as long as it is open.
        let handshake = Box::pin(self.handshake(socket, address, scheme, permit.clone()));
        let result = tokio::time::timeout(timeout, handshake).await;
        match result.unwrap_or(Err(Rejection::HandshakeTime)) {
            Ok((stream, client)) if scheme.is_web() => {
                // The gateway keeps its own count.
                drop(arrival);
                self.gateway.clone().serve(stream, client, Some(permit)).await;
            }
            Ok((stream, client)) => {
                let peer = raw_peer(stream);
                let opening = Box::pin(relay::open(&self.sessions, Opening::Stream, client));
                if let Ok((_, opened)) = opening.await {
                    self.shutdown.tasks.spawn(opened.run(peer));
                }
            }
            Err(rejection) => rejection.count(address),
        }
    }

    async fn handshake(
        &self,
        mut socket: TcpStream,
        address: SocketAddr,
        scheme: Scheme,
        permit: Arc<ConnectionPermit>,
    ) -> Result<(Stream, Client), Rejection> {
        let (address, dialled) = self.acceptor.identify(&mut socket, address, &permit).await?;
        let client =
            Client { secure: scheme.is_tls(), ..Client::new(address, dialled, Via::Socket) };
        // Inside a game no listener has TLS, which leaves the server's half of rustls out.
        if !(cfg!(feature = "server") && scheme.is_tls()) {
            return Ok((permit.attach(socket, None), client));
        }
        let config = self.tls.as_ref().ok_or(Rejection::Tls)?.get();
        // It may be a held player's return, which is not known until after the handshake.
        if !self.memory.make_room(address.ip(), Seniority::Playing) {
            return Err(Rejection::Memory);
        }
        let mut charge = self.memory.charge(address.ip(), TLS_HANDSHAKE_MEMORY);
        let stream = tls::accept(config, socket).await.map_err(|_| Rejection::Tls)?;
        charge.set(TLS_MEMORY);
        Ok((permit.attach(stream, Some(charge)), client))
    }
}

/// iOS takes the sockets of a suspended app, and the game still dials the old port. So a listener
/// that is lost is bound again.
async fn accept(listener: &mut Option<TcpListener>, bound: SocketAddr) -> (TcpStream, SocketAddr) {
    loop {
        match listener {
            Some(socket) => match try_accept(socket).await {
                Ok(accepted) => return accepted,
                Err(error) => {
                    tracing::warn!("the listener on {bound} is lost, and is bound again: {error}");
                    *listener = None;
                }
            },
            None => match tcp::bind(&bound.ip().to_string(), bound.port()).await {
                Ok(socket) => *listener = Some(socket),
                Err(error) => tcp::back_off(&error).await,
            },
        }
    }
}

async fn try_accept(listener: &TcpListener) -> io::Result<(TcpStream, SocketAddr)> {
    let _tracked = Tracked::new(listener);
    tcp::try_accept(listener).await
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_listener_that_the_system_takes_is_bound_again() {
        let socket = tcp::bind("127.0.0.1", 0).await.unwrap();
        let bound = socket.local_addr().unwrap();
        // Linux stops listening on a socket that is shut down, as iOS does on one that it takes.
        socket2::SockRef::from(&socket).shutdown(std::net::Shutdown::Read).unwrap();
        assert!(tcp::connect(bound).await.is_err());
        let dial = async {
            while tcp::connect(bound).await.is_err() {
                tokio::task::yield_now().await;
            }
        };
        let mut socket = Some(socket);
        tokio::join!(accept(&mut socket, bound), dial);
    }
}

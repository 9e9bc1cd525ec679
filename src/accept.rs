//! The front door: takes connections within the limits, and through PROXY and TLS handshakes.

use std::{net::SocketAddr, sync::Arc};

use tokio::net::{TcpListener, TcpStream};

use crate::{
    app::Service,
    config::{self, Scheme},
    gateway,
    limits::{ConnectionPermit, Seniority},
    message::Opening,
    net::{Client, Stream, proxy_header, raw_peer, tcp, tls},
    relay,
    telemetry::metrics,
};

/// What TLS counts for against `memory`, during its handshake and afterwards.
const TLS_HANDSHAKE_MEMORY: usize = 40 * 1024;
const TLS_MEMORY: usize = 8 * 1024;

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

pub(crate) async fn run(
    service: Arc<Service>,
    listener: TcpListener,
    bound: SocketAddr,
    scheme: Scheme,
) {
    let mut listener = Some(listener);
    loop {
        let (socket, address) = accept(&mut listener, bound).await;
        if tcp::is_short_of_descriptors(&socket) {
            Rejection::Descriptors.count(address);
            continue;
        }
        match service.connection_limiter.admit(service.settings().limits.connections) {
            Some(permit) => {
                drop(tokio::spawn(serve(service.clone(), socket, address, scheme, permit)))
            }
            None => Rejection::Connections.count(address),
        }
    }
}

/// iOS takes the sockets of a suspended app, and the game still dials the old port. So a listener
/// that is lost is bound again.
async fn accept(listener: &mut Option<TcpListener>, bound: SocketAddr) -> (TcpStream, SocketAddr) {
    loop {
        match listener {
            Some(socket) => match tcp::try_accept(socket).await {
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

async fn serve(
    service: Arc<Service>,
    socket: TcpStream,
    address: SocketAddr,
    scheme: Scheme,
    permit: Arc<ConnectionPermit>,
) {
    let patience = service.settings().limits.handshake;
    // Boxed, since an HTTP connection keeps this task for as long as it is open.
    let handshake = Box::pin(handshake(&service, socket, address, scheme, permit.clone()));
    let greeted = tokio::time::timeout(patience, handshake).await;
    match greeted.unwrap_or(Err(Rejection::HandshakeTime)) {
        Ok((stream, client)) if scheme.is_web() => {
            gateway::serve_counted(service, stream, client, Some(permit)).await;
        }
        Ok((stream, client)) => {
            let peer = raw_peer(stream);
            let opening = Box::pin(relay::open(&service, Opening::Stream, client));
            if let Ok((_, opened)) = opening.await {
                service.tasks.spawn(opened.run(peer));
            }
        }
        Err(rejection) => rejection.count(address),
    }
}

async fn handshake(
    service: &Service,
    mut socket: TcpStream,
    address: SocketAddr,
    scheme: Scheme,
    permit: Arc<ConnectionPermit>,
) -> Result<(Stream, Client), Rejection> {
    let (address, dialled) = identify(&service.settings(), &mut socket, address, &permit).await?;
    let client =
        Client { address, dialled, secure: scheme.is_tls(), linked: false, first_address: None };
    if !scheme.is_tls() {
        return Ok((permit.attach(socket, None), client));
    }
    let acceptor = service.acceptor().ok_or(Rejection::Tls)?;
    // It may be a held player's return, which is not known until after the handshake.
    if !service.memory.make_room(address.ip(), Seniority::Playing) {
        return Err(Rejection::Memory);
    }
    let mut charge = service.memory.charge(address.ip(), TLS_HANDSHAKE_MEMORY);
    let stream = tls::accept(acceptor, socket).await.map_err(|_| Rejection::Tls)?;
    charge.set(TLS_MEMORY);
    Ok((permit.attach(stream, Some(charge)), client))
}

/// The client's address and the one it dialled. The permit is counted against the first.
pub(crate) async fn identify(
    settings: &config::Proxy,
    socket: &mut TcpStream,
    peer: SocketAddr,
    permit: &ConnectionPermit,
) -> Result<(SocketAddr, SocketAddr), Rejection> {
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

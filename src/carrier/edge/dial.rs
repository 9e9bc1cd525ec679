//! Makes one carrier to the origin, or a direct connection where there is no origin.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{TryFutureExt, future::select_ok};
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL, TE},
    uri::PathAndQuery,
};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::{
    carrier::{limits::PACKET_LIMIT, shared::Shared},
    config::{Endpoint, Scheme},
    host::Dial,
    link::{BrowserRequest, Carrier, EDGE_HEADER, EdgeLink, LINK_PATH, ONE_HOP_TOKEN, SUBPROTOCOL},
    message::{Cause, Failure, Problem, Refusal, Upgrade},
    net::{
        Peer, Stream, X_FORWARDED_PROTO,
        http::{has_token, tokens},
        quic, tcp, tls,
        websocket::{self, UpgradeError},
    },
};

/// Enough for TCP, TLS and the upgrade over a round trip of two seconds.
const DIAL_TIME: Duration = Duration::from_secs(8);
/// A server that is no origin may leave an upgrade to an unknown path unanswered. It is taken for
/// one after this long plus a few round trips, or after three times as long if an origin was there.
const UPGRADE_TIME: Duration = Duration::from_secs(2);
/// Between the addresses of one name, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// The origins that an edge may use.
pub struct Origins {
    pub endpoints: Vec<Endpoint>,
    /// A game's URL without TLS has none. A reload replaces it.
    pub tls: Mutex<Option<Arc<ClientConfig>>>,
    /// This is the request of each TCP carrier.
    request: Upgrade,
    /// The origin has said that an HTTP proxy stands in front of it.
    is_proxied: AtomicBool,
}

/// The first carrier of a link for one WebSocket. Its request has opened that session.
pub struct FirstCarrier {
    pub peer: Box<dyn Peer>,
    /// These are the server's headers, but for its subprotocol and extensions.
    pub headers: HeaderMap,
    /// This makes the link's later carriers.
    pub origins: Origins,
}

pub type Dialled = io::Result<(SocketAddr, Box<dyn Peer>)>;

impl Origins {
    pub fn new(endpoints: Vec<Endpoint>, tls: Option<Arc<ClientConfig>>) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(EDGE_HEADER, HeaderValue::from_static("1"));
        let request = Upgrade { target: PathAndQuery::from_static(LINK_PATH), headers };
        Self { endpoints, tls: Mutex::new(tls), request, is_proxied: false.into() }
    }

    pub fn is_proxied(&self) -> bool {
        self.is_proxied.load(Relaxed)
    }

    /// Sends a game's request as a browser's edge does, so that a proxy sees its path and headers.
    pub async fn dial_for_socket(&self, game: &Upgrade) -> io::Result<FirstCarrier> {
        let query = game.target.query().map(|query| format!("?{query}")).unwrap_or_default();
        let subprotocols = Vec::from_iter(tokens(&game.headers, SEC_WEBSOCKET_PROTOCOL)).join(", ");
        let (path, rest) = BrowserRequest::new(game.target.path(), &query, &subprotocols);
        let target = path.parse().map_err(io::Error::other)?;
        let mut request = Upgrade { target, headers: game.headers.clone() };
        // The edge has set this for an origin that reads it from a link.
        request.headers.remove(X_FORWARDED_PROTO);
        let offer = format!("{}, {SUBPROTOCOL}", rest.to_subprotocol());
        request.headers.insert(SEC_WEBSOCKET_PROTOCOL, offer.try_into().map_err(io::Error::other)?);

        let stream = self.dial_directly().await?;
        let upgraded = self.upgrade(stream, &self.endpoints[0], request.clone()).await;
        let (mut headers, peer) = upgraded.inspect_err(|error| {
            if error.kind() == io::ErrorKind::Unsupported {
                self.is_proxied.store(false, Relaxed);
            }
        })?;
        headers.remove(SEC_WEBSOCKET_PROTOCOL);
        request.headers.insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(SUBPROTOCOL));
        request.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        let origins =
            Self { request, ..Self::new(self.endpoints.clone(), self.tls.lock().clone()) };
        Ok(FirstCarrier { peer, headers, origins })
    }

    pub async fn dial(&self, dial: Dial, link: &Shared<EdgeLink>) -> Dialled {
        let endpoint = &self.endpoints[dial.origin];
        let dialling = async {
            match dial.carrier {
                Carrier::Udp => self.over_udp(endpoint, dial.preferred, link).await,
                Carrier::Tcp => self.over_tcp(endpoint, dial.preferred, link).await,
            }
        };
        timeout(DIAL_TIME, dialling).await?
    }

    /// Connects to the game's URL as the game itself would.
    pub async fn dial_directly(&self) -> io::Result<Stream> {
        let endpoint = &self.endpoints[0];
        let (_, socket) = race((&endpoint.host, endpoint.port), None, tcp::connect).await?;
        self.secure(endpoint, socket).await
    }

    async fn over_udp(
        &self,
        endpoint: &Endpoint,
        preferred: Option<SocketAddr>,
        link: &Shared<EdgeLink>,
    ) -> Dialled {
        let (host, port, tls) = match link.update(|end| end.announcement().cloned()) {
            Some(udp) => {
                let host = if udp.host.is_empty() { endpoint.host.clone() } else { udp.host };
                (host, udp.port, Arc::new(quic::pinned_to(udp.hashes)))
            }
            None => {
                let tls = self.tls.lock().clone().ok_or(io::ErrorKind::AddrNotAvailable)?;
                (endpoint.host.clone(), endpoint.port, tls)
            }
        };
        let connect = |address| quic::connect(&tls, &host, address);
        let (address, datagrams) = race((&host, port), preferred, connect).await?;
        Ok((address, Box::new(datagrams)))
    }

    async fn over_tcp(
        &self,
        endpoint: &Endpoint,
        preferred: Option<SocketAddr>,
        link: &Shared<EdgeLink>,
    ) -> Dialled {
        let connect = |address| async move {
            let started = Instant::now();
            let socket = tcp::connect(address).await?;
            let round_trip = started.elapsed();
            link.update(|end| end.handle_tcp_answered(Instant::now()));
            let stream = self.secure(endpoint, socket).await?;
            let upgrade = self.upgrade(stream, endpoint, self.request.clone()).map_ok(|it| it.1);
            let (is_bound, has_met_origin) =
                link.update(|end| (end.is_bound(), end.announcement().is_some()));
            if endpoint.scheme == Scheme::Link || is_bound {
                return upgrade.await;
            }
            let limit =
                if has_met_origin { 3 * UPGRADE_TIME } else { UPGRADE_TIME + 4 * round_trip };
            match timeout(limit, upgrade).await {
                Err(_) => Err(no_origin("the upgrade got no answer")),
                // Socket.IO, for one, hangs up on an upgrade to an unknown path.
                Ok(Err(error)) if !has_met_origin && error.kind() != io::ErrorKind::Unsupported => {
                    Err(no_origin(&error.to_string()))
                }
                Ok(result) => result,
            }
        };
        race((&endpoint.host, endpoint.port), preferred, connect).await
    }

    /// Returns the headers of the 101, and the carrier.
    async fn upgrade(
        &self,
        stream: Stream,
        endpoint: &Endpoint,
        request: Upgrade,
    ) -> io::Result<(HeaderMap, Box<dyn Peer>)> {
        let hop = HeaderMap::from_iter([(TE, HeaderValue::from_static(ONE_HOP_TOKEN))]);
        let host = endpoint.host_header();
        let is_from_origin = |headers: &HeaderMap| {
            endpoint.scheme == Scheme::Link
                || headers.contains_key(EDGE_HEADER)
                || has_token(headers, SEC_WEBSOCKET_PROTOCOL, SUBPROTOCOL)
        };
        match websocket::connect_with(stream, &host, request, hop, PACKET_LIMIT).await {
            Ok((answer, peer)) if is_from_origin(&answer.headers) => Ok((answer.headers, peer)),
            Ok(_) => Err(no_origin("another server took the upgrade")),
            Err(UpgradeError::Refused(refusal)) if refusal.headers.contains_key(EDGE_HEADER) => {
                self.is_proxied.store(true, Relaxed);
                Err(no_origin("a proxy stands in front of it"))
            }
            Err(UpgradeError::Refused(refusal)) if !refusal.status.is_server_error() => {
                Err(no_origin(&format!("the upgrade got status {}", refusal.status)))
            }
            Err(error) => Err(io::Error::other(error)),
        }
    }

    async fn secure(&self, endpoint: &Endpoint, socket: TcpStream) -> io::Result<Stream> {
        let Some(tls) = self.tls.lock().clone() else { return Ok(Box::new(socket)) };
        match tls::connect(tls, &endpoint.host, socket).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) if endpoint.scheme == Scheme::Link => Err(explain(error)),
            Err(error) => Err(error),
        }
    }
}

/// Connects to each address of a name in turn, without waiting for the one before to fail.
async fn race<T, F: Future<Output = io::Result<T>>>(
    name: (&str, u16),
    preferred: Option<SocketAddr>,
    connect: impl Fn(SocketAddr) -> F,
) -> io::Result<(SocketAddr, T)> {
    let mut addresses: Vec<_> = tokio::net::lookup_host(name).await?.collect();
    addresses.sort_by_key(|address| Some(address.ip()) != preferred.map(|it| it.ip()));
    if addresses.is_empty() {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    let connect = &connect;
    let dials = addresses.into_iter().take(MAX_ADDRESSES).zip(0..).map(|(address, place)| {
        Box::pin(async move {
            if place > 0 {
                sleep(STAGGER * place).await;
            }
            io::Result::Ok((address, connect(address).await?))
        })
    });
    Ok(select_ok(dials).await?.0)
}

/// What the failed dial of a socket's own link amounts to. Unless no origin is there, its request
/// may have reached the server.
pub fn refusal_for(error: io::Error) -> Refusal {
    tracing::debug!("a socket gets no link: {error}");
    if error.kind() == io::ErrorKind::Unsupported {
        return Problem::refused(StatusCode::NOT_FOUND, "no_origin", "No origin answers.").into();
    }
    match error.downcast() {
        Ok(UpgradeError::Refused(refusal)) => *refusal,
        _ => Problem::from(Failure::unknown(Cause::UpstreamUnavailable)).into(),
    }
}

/// [`crate::host::EdgeHost`] knows this error by its kind.
fn no_origin(evidence: &str) -> io::Error {
    let cause = format!("there is no origin at {LINK_PATH} ({evidence}); is `edges = true` set?");
    io::Error::new(io::ErrorKind::Unsupported, cause)
}

fn explain(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            io::Error::other(format!("{error}; is `link.trust` the origin's certificate?"))
        }
        _ => error,
    }
}

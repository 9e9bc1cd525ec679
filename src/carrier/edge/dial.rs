//! Makes one carrier to the origin.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::select_ok;
use http::{HeaderMap, uri::PathAndQuery};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::time::{sleep, timeout};

use crate::{
    carrier::{PACKET_LIMIT, shared::Shared},
    config::Endpoint,
    link::{Carrier, EdgeLink},
    message::Upgrade,
    net::{Peer, quic, tcp, tls, websocket},
};

/// Enough for TCP, TLS and the upgrade over a round trip of two seconds.
const DIAL_TIME: Duration = Duration::from_secs(8);
/// Between the addresses of one name, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);
const MOST_ADDRESSES: usize = 8;

/// The origins that an edge may use. It keeps to one for as long as it can.
pub struct Origins {
    pub endpoints: Vec<Endpoint>,
    choice: Mutex<Choice>,
}

#[derive(Clone)]
struct Choice {
    tls: Arc<ClientConfig>,
    endpoint: usize,
    /// The one that answered last.
    address: Option<SocketAddr>,
}

impl Origins {
    pub fn new(endpoints: Vec<Endpoint>, tls: Arc<ClientConfig>) -> Self {
        Self { endpoints, choice: Mutex::new(Choice { tls, endpoint: 0, address: None }) }
    }

    pub fn set_tls(&self, tls: Arc<ClientConfig>) {
        self.choice.lock().tls = tls;
    }

    pub fn current(&self) -> &Endpoint {
        &self.endpoints[self.choice.lock().endpoint]
    }

    /// While an edge has sessions at its origin, silence is more likely its own network than the
    /// origin, so it moves on only if it is refused.
    pub async fn dial(
        self: Arc<Self>,
        carrier: Carrier,
        link: Arc<Shared<EdgeLink>>,
    ) -> io::Result<Box<dyn Peer>> {
        let is_bound = link.drive(|end| end.is_bound());
        let choice = self.choice.lock().clone();
        let dial = timeout(DIAL_TIME, self.race(carrier, &choice, &link)).await;
        match dial.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok((address, peer)) => {
                let mut kept = self.choice.lock();
                (kept.endpoint, kept.address) = (choice.endpoint, Some(address));
                Ok(peer)
            }
            Err(error) => {
                let is_refused = error.kind() == io::ErrorKind::ConnectionRefused;
                if carrier == Carrier::Tcp && (is_refused || !is_bound) {
                    self.choice.lock().endpoint = (choice.endpoint + 1) % self.endpoints.len();
                }
                Err(error)
            }
        }
    }

    async fn race(
        &self,
        carrier: Carrier,
        choice: &Choice,
        link: &Shared<EdgeLink>,
    ) -> io::Result<(SocketAddr, Box<dyn Peer>)> {
        let endpoint = &self.endpoints[choice.endpoint];
        let found = tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port)).await?;
        let mut addresses: Vec<_> = found.collect();
        addresses.sort_by_key(|&address| Some(address) != choice.address);
        if addresses.is_empty() {
            return Err(io::ErrorKind::AddrNotAvailable.into());
        }
        let dials = addresses.into_iter().take(MOST_ADDRESSES).zip(0..).map(|(address, place)| {
            Box::pin(async move {
                if place > 0 {
                    sleep(STAGGER * place).await;
                }
                let peer = connect(carrier, &choice.tls, endpoint, address, link).await?;
                io::Result::Ok((address, peer))
            })
        });
        Ok(select_ok(dials).await?.0)
    }
}

async fn connect(
    carrier: Carrier,
    tls: &Arc<ClientConfig>,
    endpoint: &Endpoint,
    address: SocketAddr,
    link: &Shared<EdgeLink>,
) -> io::Result<Box<dyn Peer>> {
    if carrier == Carrier::Udp {
        return Ok(Box::new(quic::connect(tls, &endpoint.host, address).await?));
    }
    let socket = tcp::connect(address).await?;
    link.prompt(|end| end.handle_tcp_answered(Instant::now()));
    let stream =
        Box::new(tls::connect(tls.clone(), &endpoint.host, socket).await.map_err(explain)?);
    let upgrade = Upgrade { target: PathAndQuery::from_static("/"), headers: HeaderMap::new() };
    let upgraded = websocket::connect(stream, &endpoint.authority(), upgrade, PACKET_LIMIT).await;
    Ok(upgraded.map_err(io::Error::other)?.1)
}

fn explain(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            io::Error::other(format!("{error}; is `link.trust` the origin's certificate?"))
        }
        _ => error,
    }
}

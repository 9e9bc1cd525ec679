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
    carrier::{limits::PACKET_LIMIT, shared::Shared},
    config::Endpoint,
    host::Dial,
    link::{Carrier, EdgeLink},
    message::Upgrade,
    net::{Peer, quic, tcp, tls, websocket},
};

/// Enough for TCP, TLS and the upgrade over a round trip of two seconds.
const DIAL_TIME: Duration = Duration::from_secs(8);
/// Between the addresses of one name, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// The origins that an edge may use.
pub struct Origins {
    pub endpoints: Vec<Endpoint>,
    /// A reload replaces it.
    pub tls: Mutex<Arc<ClientConfig>>,
}

pub type Dialled = io::Result<(SocketAddr, Box<dyn Peer>)>;

impl Origins {
    pub async fn dial(&self, dial: Dial, link: &Shared<EdgeLink>) -> Dialled {
        timeout(DIAL_TIME, self.race(dial, link)).await?
    }

    async fn race(&self, dial: Dial, link: &Shared<EdgeLink>) -> Dialled {
        let (endpoint, tls) = (&self.endpoints[dial.origin], &self.tls.lock().clone());
        let found = tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port)).await?;
        let mut addresses: Vec<_> = found.collect();
        addresses.sort_by_key(|&address| Some(address) != dial.preferred);
        if addresses.is_empty() {
            return Err(io::ErrorKind::AddrNotAvailable.into());
        }
        let dials = addresses.into_iter().take(MAX_ADDRESSES).zip(0..).map(|(address, place)| {
            Box::pin(async move {
                if place > 0 {
                    sleep(STAGGER * place).await;
                }
                let peer = connect(dial.carrier, tls, endpoint, address, link).await?;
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

//! An origin: takes carriers from its sockets and from the gateway, and hands each to its link's task.

mod admit;
mod certificates;
mod context;
mod forward;
mod handshakes;
mod sockets;
mod state;
mod task;

use std::{
    future::{pending, poll_fn},
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use rustls::ServerConfig;
use tokio::net::TcpListener;

pub use self::context::{FirstSession, NewChannel, OriginContext};
use self::{
    certificates::Certificates,
    sockets::Sockets,
    state::{Arrival, OriginState, Remote},
};
use crate::{
    config::{Edges, Endpoint, Live},
    limits::ConnectionPermit,
    link::{Announcement, Carrier, Directory},
    message::{Frame, Message},
    net::{Client, Peer, quic},
    store::Store,
};

const CERTIFICATE_REFRESH: Duration = Duration::from_secs(60);

/// The links of one proxy, whichever of its listeners their carriers come to.
#[derive(Clone)]
pub struct Origin(Arc<OriginState>);

/// Dropping it ends the links, since nothing can reach them any more.
struct Links(Arc<OriginState>);

impl Drop for Links {
    fn drop(&mut self) {
        *self.0.directory.lock() = Directory::new(Instant::now());
    }
}

impl Origin {
    pub fn new(context: OriginContext) -> Self {
        Self(Arc::new(OriginState::new(context)))
    }

    /// Binds a `link://` address. The future takes its carriers, and dropping it ends the links.
    pub async fn listen_on_link(
        &self,
        endpoint: &Endpoint,
        tls: Live<ServerConfig>,
    ) -> io::Result<(SocketAddr, impl Future<Output = ()> + use<>)> {
        let (tcp, sockets) =
            Sockets::bind(&self.0, endpoint, None, tls, quic::Clients::Edges).await?;
        let address = sockets.address();
        Ok((
            address,
            self.serve(async move {
                tokio::join!(sockets.accept_tcp(tcp), sockets.accept_udp());
            }),
        ))
    }

    /// Binds a web listener, which the caller serves, and the UDP socket that goes with it. The
    /// future takes that socket's carriers, and dropping it ends the links.
    pub async fn listen_on_web(
        &self,
        endpoint: &Endpoint,
        edges: &Edges,
        store: Store,
    ) -> io::Result<(TcpListener, impl Future<Output = ()> + use<>)> {
        let mut certificates = Certificates::new(store).await;
        let (tls, clients) =
            (Live::new(certificates.server_config()), quic::Clients::EdgesAndBrowsers);
        let (tcp, sockets) =
            Sockets::bind(&self.0, endpoint, edges.listen, tls.clone(), clients).await?;
        let (host, port) = edges.udp.clone().unwrap_or((String::new(), sockets.address().port()));
        let state = self.0.clone();
        let announce = move |certificates: &Certificates| {
            let announcement =
                Announcement { host: host.clone(), port, hashes: certificates.hashes() };
            *state.announcement.lock() = announcement.encode();
            tls.set(certificates.server_config());
        };
        announce(&certificates);
        let rotate = async move {
            loop {
                tokio::time::sleep(CERTIFICATE_REFRESH).await;
                certificates.refresh(std::time::SystemTime::now()).await;
                announce(&certificates);
            }
        };
        Ok((
            tcp,
            self.serve(async move {
                tokio::join!(sockets.accept_udp(), rotate);
            }),
        ))
    }

    /// Runs `accept` until an upgrade takes the ports. The links outlast that, since their edges then
    /// reach them through the new process.
    fn serve<F: Future>(&self, accept: F) -> impl Future<Output = ()> + use<F> {
        let (links, accept) = (Links(self.0.clone()), self.0.context.ports.serve(accept));
        async move {
            let _links = links;
            accept.await;
            pending().await
        }
    }

    /// Takes a carrier that has come to a web listener, and tells it where UDP is.
    pub fn admit(
        &self,
        mut peer: Box<dyn Peer>,
        client: Client,
        permit: Arc<ConnectionPermit>,
        first_session: Option<FirstSession>,
    ) {
        let announcement: Bytes = self.0.announcement.lock().clone();
        tokio::spawn(admit::serve(self.0.clone(), client.address, async move {
            peer.send(Frame::Data(Message::binary(announcement)));
            poll_fn(|cx| peer.poll_flush(cx)).await;
            let remote = Remote { client, is_certified: false, address: None };
            Ok(Arrival { carrier: Carrier::Tcp, peer, remote, permit, first_session })
        }));
    }
}

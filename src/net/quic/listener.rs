//! An origin's UDP socket, and the handshakes of the edges and browsers that come to it.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use quinn_proto::{
    ServerConfig,
    crypto::rustls::{HandshakeData, QuicServerConfig},
};
use tokio::sync::{Mutex, mpsc};

use super::{
    datagrams::{Datagrams, RemoteAddr, canonical},
    endpoint::Endpoint,
    tuning::{self, ALPN},
    web_transport::WebTransport,
};
use crate::net::{Peer, Ports};

const HTTP3_ALPN: &[u8] = b"h3";
/// Enough to tell an origin's connections apart. An edge has a socket for each, and needs none.
const CONNECTION_ID: usize = 4;
/// Handshakes that have not been looked at yet.
const BACKLOG: usize = 4096;
/// What one of those may send meanwhile: the rest of a long TLS hello, or a repeat of a short one.
const BACKLOG_BYTES: u64 = 2400;

/// Whom a listener shakes hands with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clients {
    Edges,
    /// Browsers speak WebTransport.
    EdgesAndBrowsers,
}

/// A connection that has shaken hands.
pub struct Accepted {
    pub peer: Box<dyn Peer>,
    /// The peer presented a certificate, which TLS has then verified.
    pub is_certified: bool,
    pub remote_addr: RemoteAddr,
}

pub struct Listener {
    address: SocketAddr,
    endpoint: Arc<Endpoint>,
    backlog: Mutex<mpsc::Receiver<Box<quinn_proto::Incoming>>>,
}

/// What a listener shakes hands with.
#[derive(Clone)]
pub struct Acceptor(Arc<ServerConfig>);

/// A connection that has not shaken hands yet. Dropping it refuses it.
pub struct Incoming {
    endpoint: Arc<Endpoint>,
    address: SocketAddr,
    /// Taken when it is answered.
    request: Option<Box<quinn_proto::Incoming>>,
}

impl Listener {
    /// When `ports` are handed over its connections are closed, and their edges dial again.
    pub fn new(socket: UdpSocket, acceptor: &Acceptor, ports: &Ports) -> io::Result<Self> {
        let (sender, backlog) = mpsc::channel(BACKLOG);
        let server = Some((acceptor.0.clone(), sender));
        let endpoint = Endpoint::new(socket, tuning::endpoint(CONNECTION_ID), server, ports)?;
        Ok(Self { address: endpoint.socket().address()?, endpoint, backlog: Mutex::new(backlog) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// `None` if the socket has failed.
    pub async fn accept(&self) -> Option<Incoming> {
        let request = self.backlog.lock().await.recv().await?;
        let (endpoint, address) = (self.endpoint.clone(), canonical(request.remote_address()));
        Some(Incoming { endpoint, address, request: Some(request) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let backlog = self.backlog.get_mut();
        backlog.close();
        while let Ok(request) = backlog.try_recv() {
            self.endpoint.refuse(*request);
        }
    }
}

impl Acceptor {
    pub fn new(tls: &rustls::ServerConfig, clients: Clients) -> Self {
        let (protocols, transport) = match clients {
            Clients::Edges => (vec![ALPN.into()], Arc::new(tuning::transport())),
            Clients::EdgesAndBrowsers => {
                (vec![ALPN.into(), HTTP3_ALPN.into()], tuning::transport_with_streams())
            }
        };
        let mut tls = tls.clone();
        tls.alpn_protocols = protocols;
        // A session outlives its connections by other means, so tickets would be wasted bytes.
        tls.send_tls13_tickets = 0;
        let crypto = QuicServerConfig::try_from(tls).expect("ring has QUIC's initial cipher suite");
        let mut config = ServerConfig::with_crypto(Arc::new(crypto));
        config.transport_config(transport);
        config.max_incoming(BACKLOG).incoming_buffer_size(BACKLOG_BYTES);
        Self(Arc::new(config))
    }
}

impl Incoming {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Lets through only a peer that has shown that it receives at its address. Any other is asked
    /// to, which costs it a round trip and this end no memory.
    pub fn validate(mut self) -> Option<Self> {
        let Some(unproven) = self.request.take_if(|it| !it.remote_address_validated()) else {
            return Some(self);
        };
        self.endpoint.retry(*unproven);
        None
    }

    /// The acceptor need not be the one that the listener was bound with.
    pub async fn accept(mut self, acceptor: Acceptor) -> io::Result<Accepted> {
        let request = self.request.take().expect("it has not been answered");
        let connection = self.endpoint.accept(*request, acceptor.0)?;
        let mut datagrams = Datagrams::new(self.endpoint.clone(), connection);
        let remote_addr = datagrams.remote_addr();
        let hello = datagrams.wait_for(|it| it.crypto_session().handshake_data()).await?;
        let protocol = hello.downcast::<HandshakeData>().ok().and_then(|hello| hello.protocol);
        if protocol.as_deref() == Some(HTTP3_ALPN) {
            let peer = Box::new(WebTransport::accept(datagrams).await?);
            return Ok(Accepted { peer, is_certified: false, remote_addr });
        }
        let peer = Box::new(datagrams.handshake().await?);
        Ok(Accepted { is_certified: peer.is_certified(), peer, remote_addr })
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            self.endpoint.refuse(*request);
        }
    }
}

//! QUIC datagrams, as a [`Peer`] whose messages may be lost, doubled or reordered.
//! QUIC gives the link its encryption and its change of address.

mod runtime;
mod socket;
mod tuning;

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use quinn::{
    Connection, Endpoint, TokioRuntime,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use tokio_util::{sync::ReusableBoxFuture, task::AbortOnDropHandle};

use super::Peer;
use crate::message::{Close, Frame, Message, PeerEvent};

const ALPN: &[u8] = b"tideover";
/// Enough to tell an origin's connections apart. An edge has a socket for each, and needs none.
const CONNECTION_ID: usize = 4;
/// Handshakes that have not been looked at yet.
const BACKLOG: usize = 4096;
/// What one of those may send meanwhile: the rest of a long TLS hello, or a repeat of a short one.
const BACKLOG_BYTES: u64 = 2400;
/// How many turns [`Datagrams::poll_ready`] gives QUIC's task to send what it has.
const PATIENCE: u8 = 32;

pub struct Listener(Endpoint);

/// What a listener shakes hands with.
#[derive(Clone)]
pub struct Acceptor(Arc<quinn::ServerConfig>);

/// A connection that has not shaken hands yet.
pub struct Incoming(quinn::Incoming);

impl Listener {
    pub fn bind(address: SocketAddr, acceptor: &Acceptor) -> io::Result<Self> {
        let (config, server) = (tuning::endpoint(CONNECTION_ID), Some((*acceptor.0).clone()));
        let (socket, runtime) = (socket::bind(address)?, Arc::new(runtime::ReadFirst::default()));
        Endpoint::new_with_abstract_socket(config, server, socket, runtime).map(Self)
    }

    /// `None` if the socket has failed.
    pub async fn accept(&self) -> Option<Incoming> {
        self.0.accept().await.map(Incoming)
    }
}

impl Acceptor {
    pub fn new(tls: &rustls::ServerConfig) -> Self {
        let mut tls = tls.clone();
        tls.alpn_protocols = vec![ALPN.into()];
        // A session outlives its connections by other means, so tickets would be wasted bytes.
        tls.send_tls13_tickets = 0;
        let crypto = QuicServerConfig::try_from(tls).expect("ring has QUIC's initial cipher suite");
        let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
        config.transport_config(tuning::transport());
        config.max_incoming(BACKLOG).incoming_buffer_size(BACKLOG_BYTES);
        Self(Arc::new(config))
    }
}

impl Incoming {
    pub fn address(&self) -> SocketAddr {
        canonical(self.0.remote_address())
    }

    /// Lets through only a peer that has shown that it receives at its address. Any other is asked
    /// to, which costs it a round trip and this end no memory.
    pub fn validate(self) -> Option<Self> {
        if self.0.remote_address_validated() {
            return Some(self);
        }
        // It fails only for a peer that has been asked before.
        let _ = self.0.retry();
        None
    }

    /// The acceptor need not be the one that the listener was bound with.
    pub async fn accept(self, acceptor: Acceptor) -> io::Result<Datagrams> {
        let connecting = self.0.accept_with(acceptor.0)?;
        // A connection whose first packet already closes it gets no timer but the idle one, which
        // is off. So quinn would keep it for ever, unless its task is ended.
        let task = runtime::take_last_connection().map(AbortOnDropHandle::new);
        let connection = connecting.await?;
        drop(task.map(AbortOnDropHandle::detach));
        Ok(Datagrams::new(connection))
    }
}

/// Dials from a socket of its own, bound to no local address, so that it follows the default route.
pub async fn connect(
    tls: &rustls::ClientConfig,
    host: &str,
    address: SocketAddr,
) -> io::Result<Datagrams> {
    let mut tls = tls.clone();
    tls.alpn_protocols = vec![ALPN.into()];
    let crypto = QuicClientConfig::try_from(tls).map_err(io::Error::other)?;
    let mut config = quinn::ClientConfig::new(Arc::new(crypto));
    config.transport_config(tuning::transport());
    let any =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = Arc::new(socket::Lean(socket::bind(SocketAddr::new(any, 0))?));
    let runtime = Arc::new(TokioRuntime);
    let endpoint = Endpoint::new_with_abstract_socket(tuning::endpoint(0), None, socket, runtime)?;
    let connecting = endpoint.connect_with(config, address, host).map_err(io::Error::other)?;
    Ok(Datagrams::new(connecting.await?))
}

/// An open connection. Dropping it closes it.
pub struct Datagrams {
    connection: Connection,
    reading: ReusableBoxFuture<'static, (Option<Bytes>, Connection)>,
    /// The room in QUIC's queue when it is empty.
    whole_room: usize,
    yielded: u8,
}

/// Tells where a connection's peer is now.
pub struct RemoteAddr(Connection);

impl Datagrams {
    fn new(connection: Connection) -> Self {
        Self {
            reading: ReusableBoxFuture::new(read(connection.clone())),
            whole_room: connection.datagram_send_buffer_space(),
            yielded: 0,
            connection,
        }
    }

    /// Whether the peer presented a certificate, which TLS has then verified.
    pub fn is_certified(&self) -> bool {
        self.connection.peer_identity().is_some()
    }

    pub fn remote_addr(&self) -> RemoteAddr {
        RemoteAddr(self.connection.clone())
    }
}

impl RemoteAddr {
    /// For a moment after a change this may be forged, until QUIC has checked it.
    pub fn address(&self) -> SocketAddr {
        canonical(self.0.remote_address())
    }
}

impl Peer for Datagrams {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        if !reading {
            return Poll::Pending;
        }
        let (datagram, connection) = ready!(self.reading.poll(cx));
        self.reading.set(read(connection));
        let message = datagram.map(Message::binary);
        Poll::Ready(PeerEvent::Frame(message.map_or(Frame::Close(Close::Abrupt), Frame::Data)))
    }

    /// Datagrams that are queued together share a packet and so a fate, which defeats a copy. QUIC
    /// does not say when its queue is empty, but its task empties it as soon as it gets to run.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.yielded < PATIENCE && self.connection.datagram_send_buffer_space() < self.whole_room
        {
            self.yielded += 1;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.yielded = 0;
        Poll::Ready(())
    }

    fn send(&mut self, frame: Frame) {
        if let Frame::Data(message) = frame {
            // One that cannot be sent is as good as lost.
            let _ = self.connection.send_datagram(message.bytes);
        }
    }

    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn datagram_size(&self) -> Option<usize> {
        self.connection.max_datagram_size()
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        self.connection.close(0u8.into(), &[]);
    }
}

async fn read(connection: Connection) -> (Option<Bytes>, Connection) {
    (connection.read_datagram().await.ok(), connection)
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

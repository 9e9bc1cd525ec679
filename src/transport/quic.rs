//! QUIC datagrams, as a [`Peer`] whose messages may be lost, doubled or reordered.
//!
//! QUIC gives the link its encryption and its change of address. Resends, congestion control and
//! liveness are the link's own, so QUIC's are switched off or made as quiet as they can be.

use std::{
    any::Any,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use quinn::{
    AckFrequencyConfig, Connection, Endpoint, EndpointConfig, TokioRuntime, TransportConfig,
    congestion::{Controller, ControllerFactory},
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use quinn_proto::RandomConnectionIdGenerator;
use socket2::{Domain, Socket, Type};
use tokio_util::sync::ReusableBoxFuture;

use super::Peer;
use crate::message::{Close, Frame, Message, PeerEvent};

const ALPN: &[u8] = b"tideover";
/// Enough to tell an origin's connections apart. An edge has a socket for each, and needs none.
const CONNECTION_ID: usize = 4;
/// Asked of the kernel, which may grant less.
const SOCKET_BUFFER: usize = 4 << 20;
/// Handshakes that have not been looked at yet.
const BACKLOG: usize = 8192;
/// Twice the link's own largest window, so that only a peer that withholds QUIC's acks reaches it.
const WINDOW: u64 = 8 << 20;
/// How many turns [`Datagrams::poll_ready`] gives QUIC's task to send what it has.
const PATIENCE: u8 = 32;

pub struct Listener(Endpoint);

/// A connection that has not shaken hands yet.
pub struct Incoming(quinn::Incoming);

impl Listener {
    /// It accepts nothing until [`Listener::set_tls`].
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        endpoint(address, CONNECTION_ID).map(Self)
    }

    /// Applies to connections from now on.
    pub fn set_tls(&self, tls: &rustls::ServerConfig) {
        let mut tls = tls.clone();
        tls.alpn_protocols = vec![ALPN.into()];
        // A session outlives its connections by other means, so tickets would be wasted bytes.
        tls.send_tls13_tickets = 0;
        let crypto = QuicServerConfig::try_from(tls).expect("ring has QUIC's initial cipher suite");
        let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
        config.transport_config(transport()).max_incoming(BACKLOG);
        self.0.set_server_config(Some(config));
    }

    /// `None` if the socket has failed.
    pub async fn accept(&self) -> Option<Incoming> {
        self.0.accept().await.map(Incoming)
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

    pub async fn accept(self) -> io::Result<Datagrams> {
        Ok(Datagrams::new(self.0.await?))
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
    config.transport_config(transport());
    let any =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let endpoint = endpoint(SocketAddr::new(any, 0), 0)?;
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
pub struct Whereabouts(Connection);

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

    pub fn whereabouts(&self) -> Whereabouts {
        Whereabouts(self.connection.clone())
    }
}

impl Whereabouts {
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
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        self.connection.close(0u8.into(), &[]);
    }
}

async fn read(connection: Connection) -> (Option<Bytes>, Connection) {
    (connection.read_datagram().await.ok(), connection)
}

fn endpoint(address: SocketAddr, id_length: usize) -> io::Result<Endpoint> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Some systems refuse a size that others would cap. Their default will do.
    let _ = socket.set_recv_buffer_size(SOCKET_BUFFER);
    let _ = socket.set_send_buffer_size(SOCKET_BUFFER);
    socket.bind(&address.into())?;
    let mut config = EndpointConfig::default();
    config.cid_generator(move || Box::new(RandomConnectionIdGenerator::new(id_length)));
    Endpoint::new(config, None, UdpSocket::from(socket), Arc::new(TokioRuntime))
}

fn transport() -> Arc<TransportConfig> {
    let mut lazy = AckFrequencyConfig::default();
    // QUIC cuts the delay down to the round trip. Most of its acks then ride on the link's packets.
    lazy.max_ack_delay(Some(Duration::from_secs(1)))
        .ack_eliciting_threshold(64u8.into())
        .reordering_threshold(0u8.into());
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(0u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .max_idle_timeout(None)
        .mtu_discovery_config(None)
        // A lost handshake packet is then resent after 150 ms, not after a second.
        .initial_rtt(Duration::from_millis(50))
        .ack_frequency_config(Some(lazy))
        .congestion_controller_factory(Arc::new(OpenWindow));
    Arc::new(config)
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// A window that does not bind. If one filled up in an outage, only QUIC's probe timer could send,
/// and that doubles without limit.
#[derive(Clone)]
struct OpenWindow;

impl Controller for OpenWindow {
    fn on_congestion_event(&mut self, _: Instant, _: Instant, _: bool, _: u64) {}

    fn on_mtu_update(&mut self, _: u16) {}

    fn window(&self) -> u64 {
        WINDOW
    }

    fn initial_window(&self) -> u64 {
        WINDOW
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self)
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

impl ControllerFactory for OpenWindow {
    fn build(self: Arc<Self>, _: Instant, _: u16) -> Box<dyn Controller> {
        Box::new(Self)
    }
}

//! One QUIC connection. It has no task of its own, and runs whenever its link polls it.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use quinn_proto::{Connection, ConnectionError, ConnectionHandle, EndpointEvent, Event};
use tokio::time::sleep;

use super::{
    endpoint::{Endpoint, Registered},
    inbox::Inbox,
    tuning::PACKET,
};
use crate::{
    message::{Close, Frame, Message, PeerEvent},
    net::{Peer, Timer},
};

/// The packets that are taken in without a datagram among them before other tasks get a turn.
const PACKETS_PER_TURN: usize = 256;
/// The packets in one system call. More would reach the path as too long a burst.
const MAX_SEGMENTS: usize = 10;
/// The milliseconds before each copy of a repeated close.
const CLOSE_PAUSES: [u64; 5] = [0, 10, 30, 200, 600];

thread_local! {
    /// Where every connection of this thread writes its packets.
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// An open connection. Dropping it closes it.
pub struct Datagrams {
    connection: Box<Connection>,
    endpoint: Arc<Endpoint>,
    /// `None` once the endpoint has forgotten the connection.
    handle: Option<ConnectionHandle>,
    inbox: Arc<Inbox>,
    timer: Timer,
    /// Whether anything has happened since the connection last had nothing to send.
    may_have_output: bool,
    /// The size of the last datagram that has not been put into a packet yet.
    queued: Option<usize>,
    /// Sends the packets that found the socket full.
    blocked: Option<BoxFuture<'static, ()>>,
    remote_addr: RemoteAddr,
}

/// Tells where a connection's peer is now.
#[derive(Clone)]
pub struct RemoteAddr(Arc<Mutex<SocketAddr>>);

impl RemoteAddr {
    /// For a moment after a change this may be forged, until QUIC has checked it.
    pub fn address(&self) -> SocketAddr {
        canonical(*self.0.lock())
    }
}

impl Datagrams {
    pub(super) fn new(endpoint: Arc<Endpoint>, new: Registered) -> Self {
        let Registered { connection, handle, inbox } = new;
        Self {
            remote_addr: RemoteAddr(Arc::new(Mutex::new(connection.remote_address()))),
            connection,
            endpoint,
            handle: Some(handle),
            inbox,
            timer: Timer::default(),
            may_have_output: true,
            queued: None,
            blocked: None,
        }
    }

    pub(super) async fn handshake(mut self) -> io::Result<Self> {
        self.wait_for(|connection| (!connection.is_handshaking()).then_some(())).await?;
        Ok(self)
    }

    /// Runs the connection until `find` has something.
    pub(super) async fn wait_for<T>(
        &mut self,
        mut find: impl FnMut(&mut Connection) -> Option<T>,
    ) -> io::Result<T> {
        poll_fn(|cx| self.poll_until(cx, &mut find)).await
    }

    /// Writes a few bytes at the start of a stream. It fails if the peer has no room for them.
    #[cfg(feature = "server")]
    pub(super) fn write(&mut self, stream: quinn_proto::StreamId, bytes: &[u8]) -> io::Result<()> {
        self.may_have_output = true;
        match self.connection.send_stream(stream).write(bytes) {
            Ok(written) if written == bytes.len() => Ok(()),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    /// Whether the peer presented a certificate, which TLS has then verified.
    pub fn is_certified(&self) -> bool {
        self.connection.crypto_session().peer_identity().is_some()
    }

    pub fn remote_addr(&self) -> RemoteAddr {
        self.remote_addr.clone()
    }

    /// Takes in packets and timeouts until `find` has something, or the connection is lost.
    fn poll_until<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut find: impl FnMut(&mut Connection) -> Option<T>,
    ) -> Poll<io::Result<T>> {
        for _ in 0..PACKETS_PER_TURN {
            self.take_events()?;
            if let Some(found) = find(&mut self.connection) {
                return Poll::Ready(Ok(found));
            }
            ready!(self.poll_input(cx))?;
            self.may_have_output = true;
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Takes in one packet or timeout. With neither, it sends what is due.
    fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Poll::Ready(packet) = self.inbox.poll_pop(cx) {
            self.connection.handle_event(packet.ok_or(io::ErrorKind::NotConnected)?);
            *self.remote_addr.0.lock() = self.connection.remote_address();
            return Poll::Ready(Ok(()));
        }
        if self.timer.has_fired() {
            let now = Instant::now();
            if self.connection.poll_timeout().is_some_and(|deadline| deadline <= now) {
                self.connection.handle_timeout(now);
                return Poll::Ready(Ok(()));
            }
        }
        let _ = self.poll_flush(cx);
        Poll::Pending
    }

    fn take_events(&mut self) -> io::Result<()> {
        while let Some(event) = self.connection.poll_endpoint_events() {
            self.tell_endpoint(event);
        }
        while let Some(event) = self.connection.poll() {
            if let Event::ConnectionLost { reason } = event {
                return Err(reason.into());
            }
        }
        if self.connection.is_closed() {
            Err(ConnectionError::LocallyClosed.into())
        } else {
            Ok(())
        }
    }

    fn tell_endpoint(&mut self, event: EndpointEvent) {
        let Some(handle) = self.handle else { return };
        if event.is_drained() {
            self.handle = None;
        }
        if let Some(answer) = self.endpoint.tell(handle, event) {
            self.connection.handle_event(answer);
        }
    }

    /// Sends packets until there are no more, or the socket is full.
    fn transmit(&mut self) {
        if self.blocked.is_some() || !self.may_have_output {
            return;
        }
        let (socket, now) = (self.endpoint.socket(), Instant::now());
        let segments = socket.segments().min(MAX_SEGMENTS);
        SCRATCH.with_borrow_mut(|buffer| {
            buffer.clear();
            while let Some(packets) = self.connection.poll_transmit(now, segments, buffer) {
                if socket.try_send(&packets, buffer).is_err() {
                    let (endpoint, buffer) = (self.endpoint.clone(), buffer.clone());
                    let send = async move { endpoint.socket().send(&packets, &buffer).await };
                    self.blocked = Some(send.boxed());
                    return;
                }
                buffer.clear();
            }
            (self.may_have_output, self.queued) = (false, None);
        });
    }

    /// For a socket that an upgrade has taken. An idle edge that missed the close would get no push
    /// until its next ping.
    fn repeat_close(&mut self) {
        let (endpoint, mut buffer) = (self.endpoint.clone(), Vec::new());
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Some(close) = self.connection.poll_transmit(Instant::now(), 1, &mut buffer)
        {
            runtime.spawn(async move {
                for pause in CLOSE_PAUSES {
                    sleep(Duration::from_millis(pause)).await;
                    endpoint.socket().send(&close, &buffer).await;
                }
            });
        }
    }
}

impl Peer for Datagrams {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        let next = |it: &mut Connection| if reading { it.datagrams().recv() } else { None };
        Poll::Ready(PeerEvent::Frame(match ready!(self.poll_until(cx, next)) {
            Ok(datagram) => Frame::Data(Message::binary(datagram)),
            Err(_) => Frame::Close(Close::Abrupt),
        }))
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.blocked.is_some() { self.poll_flush(cx) } else { Poll::Ready(()) }
    }

    /// Datagrams in one packet would share a fate, which defeats a copy. So only those that are too
    /// large to share one are queued together, and leave in one system call.
    fn send(&mut self, frame: Frame) {
        let Frame::Data(Message { bytes, .. }) = frame else { return };
        if self.queued.is_some_and(|queued| queued + bytes.len() < PACKET.into()) {
            self.transmit();
        }
        (self.may_have_output, self.queued) = (true, Some(bytes.len()));
        // One that cannot be sent is as good as lost.
        let _ = self.connection.datagrams().send(bytes, true);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.transmit();
        while let Some(blocked) = &mut self.blocked {
            ready!(blocked.poll_unpin(cx));
            self.blocked = None;
            self.transmit();
        }
        if let Some(deadline) = self.connection.poll_timeout() {
            self.timer.arm(cx, deadline);
        }
        Poll::Ready(())
    }

    fn datagram_size(&mut self) -> Option<usize> {
        self.connection.datagrams().max_size()
    }
}

/// The close is usually sent once. If it is lost, an origin answers its edge's next packet with a stateless
/// reset, and an origin's link finds by itself that its carrier is silent.
impl Drop for Datagrams {
    fn drop(&mut self) {
        self.connection.close(Instant::now(), 0u8.into(), Bytes::new());
        (self.may_have_output, self.blocked) = (true, None);
        if self.inbox.is_closed() {
            self.repeat_close();
        }
        self.transmit();
        self.tell_endpoint(EndpointEvent::drained());
    }
}

pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

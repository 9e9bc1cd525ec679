//! Watches a client's HTTP connection for evidence that its replies arrived.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{
    message::Claim,
    net::{Io, Stream},
    rules::{ConnectionEnd, Deliveries},
    store::Store,
};

/// A client that gives up on a reply closes its connection sooner than this, so one that has been
/// idle for longer has ended in order, however it ends.
const IDLE: Duration = Duration::from_secs(60);

/// The replies on one connection whose records must know whether the client saw them.
#[derive(Default)]
pub(super) struct Replies(Mutex<State>);

#[derive(Default)]
struct State {
    requests: u64,
    end: Option<ConnectionEnd>,
    followed: Option<Box<(Deliveries, Store)>>,
}

impl Replies {
    /// Notes a request, and gives it a number. An HTTP/1.1 client cannot give up on a reply and keep
    /// its connection, so the request confirms all earlier replies.
    pub fn request_came(&self) -> u64 {
        let mut state = self.0.lock();
        state.requests += 1;
        state.update(Deliveries::confirm_all);
        state.requests
    }

    /// Notes that the connection has taken the whole reply to the request with this number.
    pub fn sent(&self, store: &Store, claim: Claim, request: u64, asked: Instant) {
        let (mut state, now) = (self.0.lock(), Instant::now());
        let new = || Box::new((Deliveries::new(rand::random()), store.clone()));
        state.followed.get_or_insert_with(new);
        let (is_last, end) = (request == state.requests, state.end);
        state.update(|deliveries| {
            deliveries.reply_sent(claim, asked, now);
            // The client may have been quicker than the task that records its reply.
            match end {
                _ if !is_last => deliveries.confirm_all(),
                Some(end) => deliveries.connection_ended(end, now),
                None => {}
            }
        });
    }

    pub fn connection_ended(&self, end: ConnectionEnd) {
        let mut state = self.0.lock();
        state.end = Some(end);
        state.update(|deliveries| deliveries.connection_ended(end, Instant::now()));
    }
}

impl State {
    fn update(&mut self, event: impl FnOnce(&mut Deliveries)) {
        let Some((deliveries, store)) = self.followed.as_deref_mut() else { return };
        event(deliveries);
        while let Some((claim, delivery)) = deliveries.poll_update() {
            store.note_delivery(claim, delivery);
        }
    }
}

/// A stream that tells how its client ended it. hyper does not, and a close may come after hyper is
/// done with the stream. If the client stays silent to the end, nothing is told.
pub(super) struct Watched {
    stream: Stream,
    on_end: Option<Box<dyn FnOnce(ConnectionEnd) + Send>>,
    last_write: Instant,
    /// A TLS client that closes without reading our `close_notify` resets the connection.
    is_tls: bool,
    is_shut: bool,
}

impl Watched {
    pub fn new(
        stream: Stream,
        is_tls: bool,
        on_end: impl FnOnce(ConnectionEnd) + Send + 'static,
    ) -> Self {
        let on_end = Some(Box::new(on_end) as Box<_>);
        Self { stream, on_end, last_write: Instant::now(), is_tls, is_shut: false }
    }

    fn end(&mut self, end: ConnectionEnd) {
        if let Some(on_end) = self.on_end.take() {
            on_end(end);
        }
    }

    fn check<T>(&mut self, result: io::Result<T>) -> Poll<io::Result<T>> {
        if let Err(error) = &result {
            // Most clients end TLS with no `close_notify`, which rustls reports as this error.
            let is_orderly = error.kind() == io::ErrorKind::UnexpectedEof
                || (self.is_tls && self.is_shut)
                || self.last_write.elapsed() >= IDLE;
            self.end(if is_orderly { ConnectionEnd::Orderly } else { ConnectionEnd::Failed });
        }
        Poll::Ready(result)
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if self.last_write.elapsed() >= IDLE {
            self.end(ConnectionEnd::Orderly);
        }
    }
}

impl Io for Watched {
    fn reset_on_drop(&self) {
        self.stream.reset_on_drop();
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let result = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer));
        if result.is_ok() && room > 0 && buffer.remaining() == room {
            self.end(ConnectionEnd::Orderly);
        }
        self.check(result)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.last_write = Instant::now();
        let result = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, slices));
        self.check(result)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut = true;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

//! Finds out how a client has ended its HTTP connection.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::{
    net::{Io, Stream},
    rules::ConnectionEnd,
};

/// A client that gives up on a reply closes its connection sooner than this, so one that has been
/// idle for longer has ended in order, however it ends.
const IDLE: Duration = Duration::from_secs(60);

/// A stream that tells how its client ended it. hyper does not, and a close may come after hyper is
/// done with the stream. If the client stays silent to the end, nothing is told.
pub(super) struct ClientStream {
    stream: Stream,
    on_end: Option<Box<dyn FnOnce(ConnectionEnd) + Send>>,
    last_write: Instant,
    /// A TLS client that closes without reading our `close_notify` resets the connection.
    is_tls: bool,
    is_shut: bool,
}

impl ClientStream {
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

impl Drop for ClientStream {
    fn drop(&mut self) {
        if self.last_write.elapsed() >= IDLE {
            self.end(ConnectionEnd::Orderly);
        }
    }
}

impl Io for ClientStream {
    fn socket(&self) -> Option<&TcpStream> {
        self.stream.socket()
    }

    /// A client that asks for an upgrade has read every earlier reply.
    fn leave_http(&mut self) -> Option<Stream> {
        self.end(ConnectionEnd::Orderly);
        Some(std::mem::replace(&mut self.stream, Box::new(tokio::io::empty())))
    }
}

impl AsyncRead for ClientStream {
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

impl AsyncWrite for ClientStream {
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

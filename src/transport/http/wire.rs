//! The stream that hyper is lent. It shows when hyper has nothing left to do, and carries the 1xx
//! responses that its server cannot write.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use http::{HeaderMap, Request, StatusCode, Version};
use hyper::rt::{Sleep, Timer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::strip_hop_headers;
use crate::transport::Stream;

/// Past this backlog, a server's further 1xx responses are dropped. They are only hints.
const INTERIM_BACKLOG: usize = 16 * 1024;

/// How far hyper has come, as its stream, its timer and its handler see it.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// hyper has turned from a request that it answered to the next one.
    awaits_head: bool,
    /// Requests that have their final response.
    answered: u64,
    /// hyper has begun to write, and may have more in its buffer.
    is_writing: bool,
    /// The request is HTTP/1.0, so its response may end with the connection.
    is_old_client: bool,
    /// 1xx responses, which go out before hyper's next byte.
    interim: Vec<u8>,
    /// The connection's task, since a request may be forwarded by another.
    waker: Option<Waker>,
}

pub(super) enum Wait {
    /// For more of a request or its response.
    Exchange,
    /// For the client to take what has been written.
    Reader,
    /// All is answered and written.
    NextRequest,
}

impl Progress {
    pub(super) fn begin<B>(&self, request: &mut Request<B>) {
        let mut state = self.0.lock();
        state.awaits_head = false;
        let (progress, turn) = (self.clone(), state.answered);
        state.is_old_client = request.version() != Version::HTTP_11;
        // HTTP/1.0 has no 1xx.
        if !state.is_old_client {
            hyper::ext::on_informational(request, move |response| {
                progress.inform(turn, response.status(), response.headers().clone());
            });
        }
    }

    pub(super) fn answer(&self) {
        self.0.lock().answered += 1;
    }

    pub(super) fn is_writing(&self) -> bool {
        self.0.lock().is_writing
    }

    pub(super) fn is_old_client(&self) -> bool {
        self.0.lock().is_old_client
    }

    /// Why hyper is waiting.
    pub(super) fn wait(&self, cx: &Context<'_>) -> Wait {
        let mut state = self.0.lock();
        if state.awaits_head && !state.is_writing {
            return Wait::NextRequest;
        }
        state.waker = Some(cx.waker().clone());
        if state.is_writing { Wait::Reader } else { Wait::Exchange }
    }

    fn inform(&self, turn: u64, status: StatusCode, mut headers: HeaderMap) {
        let mut state = self.0.lock();
        let is_timely = state.answered == turn && !state.is_writing;
        // hyper has said 100 itself if the client asked for it.
        if !is_timely || status == StatusCode::CONTINUE || state.interim.len() > INTERIM_BACKLOG {
            return;
        }
        strip_hop_headers(&mut headers);
        let reason = status.canonical_reason().unwrap_or_default();
        state.interim.extend(format!("HTTP/1.1 {} {reason}\r\n", status.as_str()).bytes());
        for (name, value) in &headers {
            state.interim.extend([name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"].concat());
        }
        state.interim.extend(b"\r\n");
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
    }
}

/// hyper starts its `header_read_timeout` each time that it turns to the next request, and uses its
/// timer for nothing else. The wait itself is the business of whoever lent it the stream.
impl Timer for Progress {
    fn sleep(&self, _: Duration) -> Pin<Box<dyn Sleep>> {
        let mut state = self.0.lock();
        state.awaits_head = state.answered > 0;
        Box::pin(Never)
    }

    fn sleep_until(&self, _: Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(Duration::MAX)
    }
}

struct Never;

impl Sleep for Never {}

impl Future for Never {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

pub(super) struct Wire {
    stream: Stream,
    unread: Vec<u8>,
    progress: Progress,
}

impl Wire {
    pub(super) fn new(stream: Stream, unread: Vec<u8>, progress: Progress) -> Self {
        Self { stream, unread, progress }
    }

    /// The stream and all that has been read from it, given what hyper has left `unparsed`.
    pub(super) fn into_parts(self, unparsed: &[u8]) -> (Stream, Vec<u8>) {
        (self.stream, [unparsed, &self.unread].concat())
    }

    /// The stream, once the 1xx responses are out of the way.
    fn poll_writable(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Pin<&mut Stream>>> {
        let mut state = self.progress.0.lock();
        state.is_writing = true;
        while !state.interim.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &state.interim))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop(state.interim.drain(..count)),
            }
        }
        Poll::Ready(Ok(Pin::new(&mut self.stream)))
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let count = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..count]);
            self.unread = self.unread[count..].to_vec();
            return Poll::Ready(Ok(()));
        }
        if self.progress.0.lock().awaits_head {
            // No waker is needed: the stream is taken back as soon as its output is flushed.
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_writable(cx))?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_writable(cx))?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    /// hyper flushes each time that it is polled, but only once its own buffer is empty.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(ready!(self.poll_writable(cx))?.poll_flush(cx))?;
        self.progress.0.lock().is_writing = false;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_writable(cx))?.poll_shutdown(cx)
    }
}

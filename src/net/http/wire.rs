//! The stream under a hyper connection. It does five things that hyper has no option for:
//!
//! - It escapes a request target that hyper would refuse although servers take it.
//! - It writes 1xx responses.
//! - It spells the headers of a WebSocket handshake as the RFC does.
//! - It says `Connection: close` and yet leaves the connection open.
//! - It tells a client that shuts its side after its only request from one that hangs up.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use http::{HeaderMap, Request, StatusCode, Uri, Version, header::CONNECTION};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use memchr::{memchr, memmem, memrchr};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, percent_encode};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};

use super::{CONNECTION_MEMORY, has_token, head, strip_hop_headers};
use crate::net::Stream;

/// Past this backlog, a server's further 1xx responses are dropped. They are only hints.
const INTERIM_BACKLOG: usize = 16 * 1024;
/// One system call reads this much of a request's start. It is also hyper's first buffer.
const FIRST_READ: usize = 8 * 1024;
/// Browsers escape these in a URL, while some game engines do not. `Uri` cannot hold them.
const UNESCAPED: &AsciiSet = &AsciiSet::EMPTY.add(b'"').add(b'<').add(b'>').add(b'`');
/// A client that closes its side this soon after its only request has not given up on it.
const HALF_CLOSE_WINDOW: Duration = Duration::from_millis(100);
/// Such a client may be gone all the same, so its request gets only this long.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(60);

/// What a client's connection is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Every request is answered, and no byte of the next has come.
    Idle,
    /// A part of a request's head has come.
    PartialHead,
    /// A request or its response is on its way.
    InFlight,
    /// The client has yet to take what was written to it.
    Blocked,
}

/// The state that a connection's stream shares with the handler of its requests.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Counts the requests whose own body or whose response has not ended.
    in_flight: usize,
    /// Counts the requests that have their final response.
    answered: u64,
    /// Counts the bytes that have been read of the next request's head.
    head_bytes: usize,
    /// hyper's read buffer has grown to this size. It does not shrink while the client is silent.
    read_buffer: usize,
    /// hyper has begun to write, and may have more in its buffer.
    is_writing: bool,
    is_http_10: bool,
    /// The head that is being written belongs to a WebSocket handshake.
    is_handshake: bool,
    /// The head that hyper writes next gets `Connection: close`.
    asks_to_close: bool,
    /// Holds the time at which a request came that announced itself as the connection's last.
    last_request: Option<Instant>,
    /// Holds 1xx responses or an amended head, which go out ahead of hyper's next byte.
    interim: Vec<u8>,
    /// Wakes the connection's task, since another task may be forwarding the request.
    waker: Option<Waker>,
}

/// Marks one request as in flight until it is dropped.
pub(super) struct InFlight(Progress);

impl Progress {
    pub(super) fn begin<B>(&self, request: &mut Request<B>) -> Arc<InFlight> {
        let mut state = self.0.lock();
        state.in_flight += 1;
        state.head_bytes = 0;
        state.is_http_10 = request.version() != Version::HTTP_11;
        let is_last = state.is_http_10 || has_token(request.headers(), CONNECTION, "close");
        state.last_request = is_last.then(Instant::now);
        // HTTP/1.0 has no 1xx.
        if !state.is_http_10 {
            let (progress, turn) = (self.clone(), state.answered);
            hyper::ext::on_informational(request, move |response| {
                progress.inform(turn, response.status(), response.headers().clone());
            });
        }
        Arc::new(InFlight(self.clone()))
    }

    pub(super) fn register(&self, cx: &Context<'_>) {
        self.0.lock().waker.get_or_insert_with(|| cx.waker().clone());
    }

    pub(super) fn phase(&self) -> Phase {
        match *self.0.lock() {
            State { is_writing: true, .. } => Phase::Blocked,
            State { in_flight: 1.., .. } => Phase::InFlight,
            State { head_bytes: 1.., .. } => Phase::PartialHead,
            _ => Phase::Idle,
        }
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        let state = self.0.lock();
        CONNECTION_MEMORY + state.read_buffer.max(state.head_bytes).saturating_sub(FIRST_READ)
    }

    pub(super) fn is_http_10(&self) -> bool {
        self.0.lock().is_http_10
    }

    fn inform(&self, turn: u64, status: StatusCode, mut headers: HeaderMap) {
        let mut state = self.0.lock();
        let is_timely = state.answered == turn && !state.is_writing;
        // hyper has said 100 itself if the client asked for it.
        if !is_timely || status == StatusCode::CONTINUE || state.interim.len() > INTERIM_BACKLOG {
            return;
        }
        strip_hop_headers(&mut headers);
        state.interim.extend(head::serialize(status, None, &headers));
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
    }
}

impl InFlight {
    pub(super) fn ask_to_close(&self) {
        let mut state = self.0.0.lock();
        // With output under way, hyper's next bytes may belong to an earlier response.
        state.asks_to_close = !state.is_writing && state.last_request.is_none();
    }

    /// Notes that the final response's head is about to be written.
    pub(super) fn answer(&self, status: StatusCode) {
        let mut state = self.0.0.lock();
        state.answered += 1;
        state.is_handshake = status == StatusCode::SWITCHING_PROTOCOLS;
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.0.lock().in_flight -= 1;
    }
}

pub struct Wire {
    stream: Stream,
    progress: Progress,
    longest_head: usize,
    /// Holds the start of a request, which hyper gets once its first line is complete.
    unread: Vec<u8>,
    is_line_complete: bool,
    /// Runs while the end of the client's stream is kept from hyper.
    half_close: Option<Pin<Box<Sleep>>>,
}

impl Wire {
    /// Waits for the first bytes of a request.
    pub(super) async fn from_client(
        stream: Stream,
        progress: Progress,
        longest_head: usize,
    ) -> io::Result<Self> {
        let mut wire = Self::new(stream, progress, longest_head);
        poll_fn(|cx| wire.poll_request_line(cx)).await?;
        Ok(wire)
    }

    /// Wraps a stream on which a WebSocket is about to be requested.
    pub(in crate::net) fn for_handshake(stream: Stream) -> Self {
        let state = State { in_flight: 1, is_handshake: true, ..State::default() };
        Self::new(stream, Progress(Arc::new(Mutex::new(state))), 0)
    }

    fn new(stream: Stream, progress: Progress, longest_head: usize) -> Self {
        let (unread, is_line_complete) = (Vec::new(), false);
        Self { stream, progress, longest_head, unread, is_line_complete, half_close: None }
    }

    /// Returns the stream of a connection that has switched protocols, and the bytes that came
    /// early. None of hyper's buffers outlives this.
    pub fn take_back(upgraded: Upgraded) -> (Stream, Vec<u8>) {
        let parts = upgraded.downcast::<TokioIo<Self>>().expect("hyper was given a Wire");
        let wire = parts.io.into_inner();
        (wire.stream, [&parts.read_buf[..], &wire.unread].concat())
    }

    pub(super) fn into_stream(self) -> Stream {
        self.stream
    }

    /// Reads more of a request's first line into `unread`.
    fn poll_request_line(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut piece = [MaybeUninit::uninit(); FIRST_READ];
        let mut piece = ReadBuf::uninit(&mut piece);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut piece))?;
        self.unread.extend_from_slice(piece.filled());
        self.progress.0.lock().head_bytes = self.unread.len();
        // hyper is also the one to judge a line that breaks off, is too long or is not HTTP.
        self.is_line_complete = piece.filled().is_empty()
            || piece.filled().contains(&b'\n')
            || self.unread.len() >= self.longest_head
            || !self.unread[0].is_ascii_alphabetic();
        if self.is_line_complete {
            escape_target(&mut self.unread);
        }
        Poll::Ready(Ok(()))
    }

    /// Waits before hyper may learn that the stream has ended, which cancels its request.
    fn poll_half_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let state = self.progress.0.lock();
        if state.last_request.is_some_and(|came| came.elapsed() < HALF_CLOSE_WINDOW) {
            self.half_close.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSE_TIMEOUT)));
        }
        match &mut self.half_close {
            Some(timeout) if state.in_flight > 0 => timeout.poll_unpin(cx),
            _ => Poll::Ready(()),
        }
    }

    /// Writes the 1xx responses that are waiting, and notes that output is under way.
    fn poll_interim(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.progress.0.lock();
        state.is_writing = true;
        while !state.interim.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &state.interim))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop(state.interim.drain(..count)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let starts_request =
            matches!(*self.progress.0.lock(), State { in_flight: 0, head_bytes: 0, .. });
        if starts_request || !self.unread.is_empty() {
            while !self.is_line_complete {
                ready!(self.poll_request_line(cx))?;
            }
            let count = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..count]);
            self.unread = self.unread[count..].to_vec();
            self.is_line_complete = !self.unread.is_empty();
            return Poll::Ready(Ok(()));
        }
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let count = room - buffer.remaining();
        if count == 0 {
            return self.poll_half_close(cx).map(Ok);
        }
        let mut state = self.progress.0.lock();
        if state.in_flight == 0 {
            state.head_bytes += count;
        }
        // hyper doubles a buffer that a read has filled.
        state.read_buffer = state.read_buffer.max(2 * count).max(state.head_bytes + room);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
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
        ready!(self.poll_interim(cx))?;
        let mut state = self.progress.0.lock();
        // hyper keeps a head in a slice of its own.
        if std::mem::take(&mut state.asks_to_close)
            && let Some(head) = slices.first()
            && let Some(lines) = head.strip_suffix(b"\r\n\r\n")
        {
            state.interim = [lines, b"\r\nConnection: close\r\n\r\n"].concat();
            return Poll::Ready(Ok(head.len()));
        }
        let is_handshake = state.is_handshake;
        drop(state);
        let stream = Pin::new(&mut self.stream);
        match slices.first() {
            Some(head) if is_handshake => stream.poll_write(cx, &respell(head)),
            _ => stream.poll_write_vectored(cx, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_interim(cx))?;
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        let mut state = self.progress.0.lock();
        state.is_writing = false;
        if state.in_flight == 0 {
            state.is_handshake = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Header names have no case, but hand-written WebSocket code often looks for the RFC's spelling.
fn respell(head: &[u8]) -> Vec<u8> {
    const AS_IN_THE_RFC: &[u8] = b"\nSec-WebSocket-";
    let mut respelled = head.to_vec();
    for start in memmem::find_iter(head, b"\nSec-Websocket-") {
        respelled[start..][..AS_IN_THE_RFC.len()].copy_from_slice(AS_IN_THE_RFC);
    }
    respelled
}

/// Escapes a target that hyper would refuse as it is, and leaves any other alone.
fn escape_target(head: &mut Vec<u8>) {
    let line = head[..memchr(b'\n', head).unwrap_or(0)].trim_ascii_end();
    if let Some((first, last)) = memchr(b' ', line).zip(memrchr(b' ', line))
        && line[last..].starts_with(b" HTTP/1.")
        && let Some(target) = line.get(first + 1..last)
        && Uri::try_from(target).is_err()
    {
        let escaped = percent_encode(target, UNESCAPED).to_string();
        head.splice(first + 1..last, escaped.into_bytes());
    }
}

//! The peer for a socket of any framing. It holds no buffer while idle.

use std::{
    cell::Cell,
    future::poll_fn,
    io, mem,
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_util::task::TaskTracker;

use super::{Peer, Stream};
use crate::message::{Close, Frame, PeerEvent, Reason};

/// The most that one system call reads, and the output at which a batch is cut short.
const BATCH: usize = 64 * 1024;
/// How long a closed connection waits for the other end to hang up.
const LINGER: Duration = Duration::from_secs(30);

static LINGERING: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

thread_local! {
    /// Where every socket of this thread reads to.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Turns bytes into frames and back.
pub(super) trait Framing: Send + 'static {
    /// Whether the stream's own end is the goodbye. Otherwise a frame is.
    const ENDS_WITH_STREAM: bool;

    /// Consumes `input`, which is not empty, up to the end of the next frame. Without a whole frame
    /// it may leave a few bytes, which it is given again when there are more.
    fn decode(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Reason>;

    fn encode(&self, frame: Frame, output: &mut Vec<u8>);

    /// The part of a message that has arrived.
    fn buffered_bytes(&self) -> usize {
        0
    }
}

pub(super) struct Socket<F: Framing> {
    /// Taken only on drop.
    stream: Option<Stream>,
    framing: F,
    unread: Bytes,
    read_ended: bool,
    output: Output,
    /// How this side was told that the session is over.
    closed: Option<Ending>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Orderly,
    Abrupt,
}

impl<F: Framing> Socket<F> {
    /// `unread` is what a handshake read beyond its own end.
    pub(super) fn new(stream: Stream, unread: &[u8], framing: F) -> Self {
        Self {
            stream: Some(stream),
            framing,
            unread: Bytes::copy_from_slice(unread),
            read_ended: false,
            output: Output::default(),
            closed: None,
        }
    }

    fn decode_unread(&mut self) -> Result<Option<Frame>, Reason> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let mut rest = &self.unread[..];
        let decoded = self.framing.decode(&mut rest);
        match rest.len() {
            0 => self.unread = Bytes::new(),
            left => self.unread.advance(self.unread.len() - left),
        }
        decoded
    }

    /// Tokio takes a short read to mean that the socket is drained, so the next poll costs no
    /// system call.
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut [u8],
    ) -> Poll<Result<Option<Frame>, Reason>> {
        let mut buffer = ReadBuf::new(scratch);
        buffer.put_slice(&self.unread);
        let stream = self.stream.as_mut().expect("present until dropped");
        match ready!(Pin::new(stream).poll_read(cx, &mut buffer)) {
            Ok(()) if buffer.filled().len() > self.unread.len() => {
                let mut rest = buffer.filled();
                let decoded = self.framing.decode(&mut rest);
                self.unread = Bytes::copy_from_slice(rest);
                return Poll::Ready(decoded);
            }
            Ok(()) => {}
            // Many TLS clients hang up without a close_notify.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(_) => self.output.fail(),
        }
        self.read_ended = true;
        let orderly = F::ENDS_WITH_STREAM && self.output.state != Writing::Failed;
        Poll::Ready(Ok(Some(if orderly { Frame::HalfClose } else { Frame::Close(Close::Abrupt) })))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Reason>> {
        let mut frame = self.decode_unread()?;
        loop {
            if let Some(frame) = frame {
                return Poll::Ready(Ok(frame));
            }
            let mut scratch = SCRATCH.take();
            scratch.resize(BATCH, 0);
            let read = self.poll_read(cx, &mut scratch);
            SCRATCH.set(scratch);
            frame = ready!(read)?;
        }
    }
}

impl<F: Framing> Peer for Socket<F> {
    fn buffered_bytes(&self) -> usize {
        self.unread.len() + self.framing.buffered_bytes() + self.output.bytes.len()
    }

    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        if self.read_ended {
            return match self.output.state {
                Writing::Open | Writing::Ending => Poll::Pending,
                Writing::Ended | Writing::Failed => {
                    Poll::Ready(PeerEvent::Frame(Frame::Close(Close::Plain)))
                }
            };
        }
        if !reading {
            return Poll::Pending;
        }
        Poll::Ready(match ready!(self.poll_frame(cx)) {
            Ok(frame) => PeerEvent::Frame(frame),
            Err(reason) => {
                self.send(Frame::Close(reason.into()));
                let _ = self.poll_flush(cx);
                PeerEvent::Failed(reason)
            }
        })
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.output.blocked || self.output.bytes.len() >= BATCH {
            return self.poll_flush(cx);
        }
        Poll::Ready(())
    }

    fn send(&mut self, frame: Frame) {
        if self.closed.is_some() {
            return;
        }
        self.closed = match frame {
            Frame::Close(Close::Abrupt) => Some(Ending::Abrupt),
            Frame::Close(_) => Some(Ending::Orderly),
            _ => None,
        };
        if self.output.state != Writing::Open {
            return;
        }
        let last = frame == Frame::HalfClose || self.closed == Some(Ending::Orderly);
        if F::ENDS_WITH_STREAM && last {
            self.output.state = Writing::Ending;
        }
        self.framing.encode(frame, &mut self.output.bytes);
        self.output.due = true;
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.output.due {
            return Poll::Ready(());
        }
        ready!(self.output.poll_flush(cx, self.stream.as_mut().expect("present until dropped")));
        if self.read_ended && self.output.state != Writing::Open {
            // Both directions are over, which `poll_event` has to report.
            cx.waker().wake_by_ref();
        }
        Poll::Ready(())
    }
}

impl<F: Framing> Drop for Socket<F> {
    fn drop(&mut self) {
        let Some(stream) = self.stream.take() else { return };
        let ended = self.output.state == Writing::Ended && self.read_ended;
        let orderly = match self.closed {
            Some(ending) => ending == Ending::Orderly || !F::ENDS_WITH_STREAM,
            None => false,
        };
        if ended || self.output.state == Writing::Failed {
            return;
        }
        if orderly {
            finish_in_background(linger(stream, mem::take(&mut self.output)));
        } else if F::ENDS_WITH_STREAM {
            stream.reset_on_drop();
        }
    }
}

/// Drops a stream in such a way that what was written to it still arrives.
pub fn close_gently(stream: Stream) {
    finish_in_background(linger(stream, Output::default()));
}

/// Gives a closed connection a bounded time to deliver its last bytes.
pub(super) fn finish_in_background(finish: impl Future<Output: Send> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        LINGERING.spawn_on(tokio::time::timeout(LINGER, finish), &runtime);
    }
}

/// Waits until every closed connection has delivered its last bytes.
pub async fn lingering() {
    LINGERING.close();
    LINGERING.wait().await;
}

/// Closing a socket that has unread input resets it, which destroys what is still on its way out.
/// So this reads until the other end hangs up.
async fn linger(mut stream: Stream, mut output: Output) -> io::Result<u64> {
    poll_fn(|cx| output.poll_flush(cx, &mut stream)).await;
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}

#[derive(Default)]
struct Output {
    bytes: Vec<u8>,
    written: usize,
    /// Something is left to write, flush or shut.
    due: bool,
    /// The last flush found the socket full.
    blocked: bool,
    state: Writing,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Writing {
    #[default]
    Open,
    /// To be shut once the bytes are written.
    Ending,
    Ended,
    Failed,
}

impl Output {
    fn poll_flush(&mut self, cx: &mut Context<'_>, stream: &mut Stream) -> Poll<()> {
        self.blocked = true;
        match ready!(self.poll_write(cx, Pin::new(stream))) {
            Ok(()) => *self = Self { state: self.state, ..Self::default() },
            Err(_) => self.fail(),
        }
        Poll::Ready(())
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        mut stream: Pin<&mut Stream>,
    ) -> Poll<io::Result<()>> {
        while self.written < self.bytes.len() {
            match ready!(stream.as_mut().poll_write(cx, &self.bytes[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
        }
        ready!(stream.as_mut().poll_flush(cx))?;
        if self.state == Writing::Ending {
            ready!(stream.poll_shutdown(cx))?;
            self.state = Writing::Ended;
        }
        Poll::Ready(Ok(()))
    }

    fn fail(&mut self) {
        *self = Self { state: Writing::Failed, ..Self::default() };
    }
}

//! The peer for a socket of any framing. It holds no buffer while idle.

mod linger;
mod output;

use std::{
    cell::Cell,
    hint::cold_path,
    io, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncRead, ReadBuf},
    net::TcpStream,
};

pub(super) use self::linger::finish_in_background;
pub use self::linger::{close_gently, lingering};
use self::{
    linger::linger,
    output::{Output, Writing},
};
use super::{Peer, Stream};
use crate::message::{Close, Frame, PeerEvent, Reason};

/// The most that one system call reads, and the output at which a batch is cut short.
const BATCH: usize = 64 * 1024;
/// A large message is read in turns, so that the memory budget sees it grow. Otherwise many of
/// them would all be in memory before the first could be shed.
const READS_PER_TURN: usize = 4;
/// A dropped socket is outside the memory budget, so it may keep no more than its last frames.
const MAX_LINGERING_OUTPUT: usize = 2 * output::BUFFER;

thread_local! {
    /// Every socket of this thread reads into this buffer.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Turns bytes into frames and back.
pub(super) trait Framing: Send + 'static {
    /// Whether the stream's own end is the goodbye. Otherwise a frame is.
    const ENDS_WITH_STREAM: bool;

    /// Consumes `input`, which is not empty, up to the end of the next frame. Without a whole frame
    /// it may leave a few bytes, which it is given again when there are more.
    fn decode(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Reason>;

    fn encode(&mut self, frame: Frame, output: &mut Vec<u8>);

    /// Sets the size of the largest message, if the framing has messages.
    fn set_limit(&mut self, _limit: usize) {}

    /// The memory of the part of a message that has arrived, and of any compression.
    fn buffered_bytes(&self) -> usize {
        0
    }
}

pub(super) struct Socket<F: Framing> {
    /// It is taken only on drop.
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
        if !self.unread.is_empty() {
            buffer.put_slice(&self.unread);
        }
        let stream = self.stream.as_mut().expect("present until dropped");
        match ready!(Pin::new(stream).poll_read(cx, &mut buffer)) {
            Ok(()) if buffer.filled().len() > self.unread.len() => {
                let mut rest = buffer.filled();
                let decoded = self.framing.decode(&mut rest);
                if !(rest.is_empty() && self.unread.is_empty()) {
                    self.unread = Bytes::copy_from_slice(rest);
                }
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
        if let Some(frame) = self.decode_unread()? {
            return Poll::Ready(Ok(frame));
        }
        for _ in 0..READS_PER_TURN {
            let mut scratch = SCRATCH.take();
            scratch.resize(BATCH, 0);
            let read = self.poll_read(cx, &mut scratch);
            SCRATCH.set(scratch);
            if let Some(frame) = ready!(read)? {
                return Poll::Ready(Ok(frame));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl<F: Framing> Peer for Socket<F> {
    fn set_message_limit(&mut self, limit: usize) {
        self.framing.set_limit(limit);
    }

    fn socket(&self) -> Option<&TcpStream> {
        self.stream.as_ref()?.socket()
    }

    fn buffered_bytes(&self) -> usize {
        self.unread.len() + self.framing.buffered_bytes() + self.output.bytes.capacity()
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
                cold_path();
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
        self.framing.encode(frame, self.output.append());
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
        // A WebSocket shows an abrupt end by the lack of a close frame, and needs no reset.
        let orderly =
            self.closed.is_some_and(|ending| ending == Ending::Orderly || !F::ENDS_WITH_STREAM);
        if ended || self.output.state == Writing::Failed {
            return;
        }
        if orderly && self.output.bytes.capacity() <= MAX_LINGERING_OUTPUT {
            finish_in_background(linger(stream, mem::take(&mut self.output)));
        } else if F::ENDS_WITH_STREAM {
            stream.reset_on_drop();
        }
    }
}

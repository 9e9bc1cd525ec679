//! A client's HTTP connection. hyper keeps 16 KiB of buffers for as long as it has a connection,
//! so it is lent one only from a request's whole head to the end of the response.

use std::{
    convert::Infallible,
    future::poll_fn,
    io,
    mem::MaybeUninit,
    pin::Pin,
    task::{Poll, ready},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response, Uri};
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
    upgrade::Upgraded,
};
use hyper_util::rt::TokioIo;
use memchr::{memchr, memchr_iter, memrchr};
use percent_encoding::{AsciiSet, percent_encode};
use tokio::io::{AsyncRead, ReadBuf};

use super::{
    BUFFER, server,
    wire::{Progress, Wait, Wire},
};
use crate::transport::{Stream, close_gently};

/// What one system call reads of a head.
const PIECE: usize = 8 * 1024;
/// What browsers escape in a URL, while some game engines do not. `Uri` cannot hold them.
const UNESCAPED: &AsciiSet = &AsciiSet::EMPTY.add(b'"').add(b'<').add(b'>').add(b'`');

/// The connection between two requests.
pub struct Inbound {
    stream: Stream,
    unread: Vec<u8>,
    /// How much of `unread` has been searched for the end of a head.
    searched: usize,
    longest_head: usize,
}

enum Fate {
    Keep,
    /// Gently, since an early refusal leaves the rest of its request unread.
    Close,
    /// To an HTTP/1.0 client, a plain close would pass for the end of the body. This also destroys
    /// what is still on its way there.
    Reset,
}

impl Inbound {
    pub fn new(stream: Stream, longest_head: usize) -> Self {
        Self { stream, unread: Vec::new(), searched: 0, longest_head }
    }

    /// The stream of a connection that has switched protocols, and the bytes that came early.
    pub(in crate::transport) fn take_back(upgraded: Upgraded) -> (Stream, Vec<u8>) {
        let parts = upgraded.downcast::<TokioIo<Wire>>().expect("served by an Inbound");
        parts.io.into_inner().into_parts(&parts.read_buf)
    }

    pub fn buffered_bytes(&self) -> usize {
        self.unread.capacity()
    }

    /// Whether enough has come for hyper to take a request or to refuse it.
    pub fn has_head(&mut self) -> bool {
        let empty_lines = self.unread.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        self.unread.drain(..empty_lines);
        let fresh = &self.unread[self.searched.saturating_sub(2)..];
        let mut lines = memchr_iter(b'\n', fresh).map(|end| &fresh[end + 1..]);
        let has_head = lines.any(|line| line.starts_with(b"\r\n") || line.starts_with(b"\n"))
            || self.unread.len() >= self.longest_head
            || is_not_http(&self.unread);
        self.searched = if has_head { 0 } else { self.unread.len() };
        has_head
    }

    /// Waits for more bytes, with no buffer. The end of the stream is an error.
    pub async fn read(&mut self) -> io::Result<()> {
        poll_fn(|cx| {
            let mut piece = [MaybeUninit::uninit(); PIECE];
            let mut piece = ReadBuf::uninit(&mut piece);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut piece))?;
            if piece.filled().is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            self.unread.extend_from_slice(piece.filled());
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Serves the request whose head has come, and any that are pipelined behind it. Returns the
    /// connection if it is ready for more. While the client lags behind its response, `patience`
    /// runs, and if that ends, so does the connection.
    ///
    /// A request carries a hook by which hyper's client passes 1xx responses back to this one.
    pub async fn serve<B, F, P>(
        mut self,
        respond: impl Fn(Request<Incoming>) -> F,
        patience: impl Fn() -> P,
    ) -> Option<Self>
    where
        F: Future<Output = Response<B>>,
        P: Future<Output = ()>,
        B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + 'static,
    {
        escape_target(&mut self.unread);
        let (progress, longest_head) = (Progress::default(), self.longest_head);
        let handler = service_fn(|mut request| {
            progress.begin(&mut request);
            respond(request).inspect(|_| progress.answer()).map(Ok::<_, Infallible>)
        });
        let wire = Wire::new(self.stream, self.unread, progress.clone());
        let mut serving = server()
            .timer(progress.clone())
            .max_header_size(longest_head)
            .max_buf_size(longest_head.max(BUFFER))
            .serve_connection(TokioIo::new(wire), handler)
            .with_upgrades();
        let mut lag = None;
        let fate = poll_fn(|cx| match serving.poll_unpin(cx) {
            Poll::Ready(Err(error)) if !error.is_parse() && progress.is_old_client() => {
                Poll::Ready(Fate::Reset)
            }
            Poll::Ready(_) => Poll::Ready(Fate::Close),
            Poll::Pending => match progress.wait(cx) {
                Wait::NextRequest => Poll::Ready(Fate::Keep),
                Wait::Reader => {
                    let lag = lag.get_or_insert_with(|| Box::pin(patience()));
                    lag.poll_unpin(cx).map(|()| Fate::Reset)
                }
                Wait::Exchange => {
                    lag = None;
                    Poll::Pending
                }
            },
        })
        .await;
        let parts = serving.into_parts()?;
        let (stream, unread) = parts.io.into_inner().into_parts(&parts.read_buf);
        match fate {
            Fate::Keep => return Some(Self { stream, unread, searched: 0, longest_head }),
            Fate::Close => close_gently(stream),
            Fate::Reset => stream.reset_on_drop(),
        }
        None
    }

    pub fn close(self) {
        close_gently(self.stream);
    }
}

/// Whether the start of a head shows already that it is none.
fn is_not_http(start: &[u8]) -> bool {
    let first_line = memchr(b'\n', start).map(|end| start[..end].trim_ascii_end());
    start.first().is_some_and(|byte| !byte.is_ascii_graphic())
        || first_line.is_some_and(|line| !matches!(line.last_chunk(), Some(b"/1.1" | b"/1.0")))
}

/// Escapes a target that hyper would refuse as it is, and leaves any other alone.
fn escape_target(head: &mut Vec<u8>) {
    let line = &head[..memchr(b'\n', head).unwrap_or(0)];
    let Some((first, last)) = memchr(b' ', line).zip(memrchr(b' ', line)) else { return };
    if let Some(target) = line.get(first + 1..last).filter(|target| Uri::try_from(*target).is_err())
    {
        let escaped = percent_encode(target, UNESCAPED).to_string();
        head.splice(first + 1..last, escaped.into_bytes());
    }
}

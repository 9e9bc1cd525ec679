//! A peer as a byte stream, which is how plain HTTP crosses a link.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Io, Peer, socket::finish_in_background};
use crate::message::{Close, Frame, Message, PeerEvent, Terms};

/// The largest message that a write makes.
const CHUNK: usize = 16 * 1024;

/// Dropping it before a shutdown drops the peer abruptly, with whatever it has not sent.
pub struct PeerStream {
    /// Taken only on drop.
    peer: Option<Box<dyn Peer>>,
    unread: Bytes,
    remote: Remote,
    shut: bool,
    on_terms: Box<dyn Fn(Terms) + Send>,
}

#[derive(Clone, Copy, PartialEq)]
enum Remote {
    Open,
    HalfClosed,
    Closed,
    Lost,
}

impl PeerStream {
    pub fn new(peer: Box<dyn Peer>) -> Self {
        Self::with_terms(peer, drop)
    }

    /// Gives `on_terms` the terms that an origin sends between the bytes.
    pub fn with_terms(peer: Box<dyn Peer>, on_terms: impl Fn(Terms) + Send + 'static) -> Self {
        let on_terms = Box::new(on_terms);
        Self { peer: Some(peer), unread: Bytes::new(), remote: Remote::Open, shut: false, on_terms }
    }

    fn peer(&mut self) -> &mut dyn Peer {
        self.peer.as_deref_mut().expect("present until dropped")
    }
}

impl Io for PeerStream {}

impl AsyncRead for PeerStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && self.remote == Remote::Open {
            match ready!(self.peer().poll_event(cx, true)) {
                PeerEvent::Frame(Frame::Data(message)) => self.unread = message.bytes,
                PeerEvent::Frame(Frame::Terms(terms)) => (self.on_terms)(*terms),
                PeerEvent::Frame(Frame::HalfClose) => self.remote = Remote::HalfClosed,
                PeerEvent::Frame(Frame::Close(Close::Plain)) => self.remote = Remote::Closed,
                PeerEvent::Frame(Frame::Close(_)) | PeerEvent::Failed(_) => {
                    self.remote = Remote::Lost;
                }
                PeerEvent::Frame(_) | PeerEvent::Away | PeerEvent::Back | PeerEvent::Linked => {}
            }
        }
        if self.remote == Remote::Lost {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for PeerStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if matches!(self.remote, Remote::Closed | Remote::Lost) {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        ready!(self.peer().poll_ready(cx));
        let count = slices.iter().map(|slice| slice.len()).sum::<usize>().min(CHUNK);
        let mut chunk = Vec::with_capacity(count);
        for slice in slices {
            chunk.extend_from_slice(&slice[..slice.len().min(count - chunk.len())]);
        }
        self.peer().send(Frame::Data(Message::binary(chunk)));
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.peer().poll_flush(cx).map(Ok)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.shut, true) {
            self.peer().send(Frame::HalfClose);
        }
        self.poll_flush(cx)
    }
}

impl Drop for PeerStream {
    fn drop(&mut self) {
        if self.shut
            && let Some(mut peer) = self.peer.take()
        {
            peer.send(Frame::Close(Close::Plain));
            finish_in_background(poll_fn(move |cx| peer.poll_flush(cx)));
        }
    }
}

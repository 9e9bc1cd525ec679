//! One side of a session, as its task sees it.

use std::task::{Context, Poll};

use tokio::net::TcpStream;

use crate::message::{Frame, Message, PeerEvent};

/// A WebSocket, a byte stream or a session's channel on a link.
///
/// Every fault, a failed write included, comes out of [`Peer::poll_event`], after the frames that
/// arrived before it. Dropping a peer that was sent no `Close` drops its connection abruptly.
pub trait Peer: Send {
    /// The next event. With `reading` false the peer keeps its frames back, which slows its sender,
    /// but a link still reports `Away`, `Back` and `Failed`. Not called after `Close` or `Failed`.
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent>;

    /// Ready when a frame given to [`Peer::send`] would leave promptly. Until then the session keeps
    /// its frames, and can still withdraw a request as never sent. A dead peer is always ready.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Buffers a frame of any size. A dead peer discards it.
    fn send(&mut self, frame: Frame);

    /// Writes what is buffered, and is cheap when nothing is. After a `Close`, ready once the peer
    /// can be dropped with nothing lost.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Sets the size of the largest message that it accepts from now on.
    fn set_message_limit(&mut self, _limit: usize) {}

    /// Whether a link has taken messages that the other end has not confirmed.
    fn has_unconfirmed(&self) -> bool {
        false
    }

    /// The messages that a link took and the other end has not confirmed. It is called last.
    fn take_unconfirmed(&mut self) -> Vec<Message> {
        Vec::new()
    }

    /// The largest message that it takes at present, if its messages are datagrams.
    fn datagram_size(&mut self) -> Option<usize> {
        None
    }

    /// The TCP socket that it runs on, if it has one of its own.
    fn socket(&self) -> Option<&TcpStream> {
        None
    }

    /// Whether it is a session's channel on a link.
    fn is_channel(&self) -> bool {
        false
    }

    /// What it holds in both directions, for the memory budget.
    fn buffered_bytes(&self) -> usize {
        0
    }
}

//! The server's end of Engine.IO's HTTP long-polling, as one peer that speaks in WebSocket-style
//! messages before, during and after the client's upgrade.

mod handle;
pub mod payload;
mod requests;

use std::task::{Context, Poll};

use tokio::sync::{mpsc, oneshot};

pub use self::handle::{GONE, PollingHandle};
use self::requests::Polling;
use super::Peer;
use crate::message::{Frame, Message, PeerEvent};

/// A client has one poll, one post and one upgrade under way at most.
const MAX_REQUESTS: usize = 3;

/// Returns the session's peer, the handle by which the client's requests reach it, and a channel
/// that closes when the client is gone, upgraded or not.
pub fn open(
    id: String,
    largest_payload: usize,
) -> (Box<dyn Peer>, PollingHandle, oneshot::Receiver<()>) {
    let (handle, requests) = mpsc::channel(MAX_REQUESTS);
    let (alive, ended) = oneshot::channel();
    let polling = Polling::new(id, largest_payload, requests, alive);
    (Box::new(Transport::Polling(Box::new(polling))), PollingHandle::new(handle), ended)
}

enum Transport {
    Polling(Box<Polling>),
    WebSocket {
        socket: Box<dyn Peer>,
        /// What the session has yet to hear of the new transport.
        news: Option<PeerEvent>,
        _alive: Option<oneshot::Sender<()>>,
    },
}

impl Transport {
    /// Serves the client's requests, and returns the peer that now speaks for it.
    fn serve_requests(&mut self, cx: &mut Context<'_>) -> &mut dyn Peer {
        if let Self::Polling(polling) = self
            && let Some(socket) = polling.serve_requests(cx)
        {
            let news = socket.is_channel().then_some(PeerEvent::Linked);
            *self = Self::WebSocket { socket, news, _alive: polling.alive.take() };
            // Whatever the session was waiting for, it must now ask the socket.
            cx.waker().wake_by_ref();
        }
        self.current()
    }

    fn current(&mut self) -> &mut dyn Peer {
        match self {
            Self::Polling(polling) => &mut **polling,
            Self::WebSocket { socket, .. } => &mut **socket,
        }
    }
}

impl Peer for Transport {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        self.serve_requests(cx);
        if let Self::WebSocket { news, .. } = self
            && let Some(event) = news.take()
        {
            return Poll::Ready(event);
        }
        self.current().poll_event(cx, reading)
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.current().poll_ready(cx)
    }

    fn send(&mut self, frame: Frame) {
        self.current().send(frame);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.serve_requests(cx).poll_flush(cx)
    }

    fn set_message_limit(&mut self, limit: usize) {
        self.current().set_message_limit(limit);
    }

    fn take_unconfirmed(&mut self) -> Vec<Message> {
        self.current().take_unconfirmed()
    }

    fn buffered_bytes(&self) -> usize {
        match self {
            Self::Polling(polling) => polling.buffered_bytes(),
            Self::WebSocket { socket, .. } => socket.buffered_bytes(),
        }
    }
}

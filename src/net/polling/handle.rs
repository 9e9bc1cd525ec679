//! Takes a polling client's requests to its session. `None` means that the session has left polling.

use std::future::poll_fn;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use crate::{
    message::{Close, Frame, Message, PeerEvent},
    net::Peer,
};

/// A session gets this event when its client leaves without giving a reason.
pub const GONE: PeerEvent = PeerEvent::Frame(Frame::Close(Close::Abrupt));

pub(super) enum PollRequest {
    /// The client wants the next payload.
    Poll(oneshot::Sender<Bytes>),
    /// The client brings a payload, and is told when the session has taken all of it.
    Post(Bytes, oneshot::Sender<()>),
    /// The channel yields the WebSocket once the client has left polling, or closes if it stays.
    Upgrade(oneshot::Receiver<Box<dyn Peer>>),
    End(PeerEvent),
}

#[derive(Clone)]
pub struct PollingHandle(mpsc::Sender<PollRequest>);

impl PollingHandle {
    pub(super) fn new(requests: mpsc::Sender<PollRequest>) -> Self {
        Self(requests)
    }

    /// Dropping the future is how the session learns that the client has hung up.
    pub async fn poll(&self) -> Option<Bytes> {
        let (answer, payload) = oneshot::channel();
        self.0.send(PollRequest::Poll(answer)).await.ok()?;
        payload.await.ok()
    }

    pub async fn post(&self, payload: Bytes) -> Option<()> {
        let (answer, taken) = oneshot::channel();
        self.0.send(PollRequest::Post(payload, answer)).await.ok()?;
        taken.await.ok()
    }

    /// Ends the session, since a payload of the client's cannot be delivered.
    pub async fn end(&self, how: PeerEvent) {
        let _ = self.0.send(PollRequest::End(how)).await;
    }

    /// Answers the client's probe, and moves the session to the socket when the client says so.
    /// Gives the socket back if the client says anything else, or has left polling meanwhile.
    pub async fn upgrade(&self, mut socket: Box<dyn Peer>) -> Result<(), Box<dyn Peer>> {
        let (handover, upgrade) = oneshot::channel();
        let probe = async {
            expect(&mut *socket, "2probe").await?;
            self.0.send(PollRequest::Upgrade(upgrade)).await.ok()?;
            socket.send(Frame::Data(Message::text("3probe")));
            poll_fn(|cx| socket.poll_flush(cx)).await;
            expect(&mut *socket, "5").await
        };
        let confirmed = tokio::select! {
            confirmed = probe => confirmed,
            () = self.closed() => None,
        };
        if confirmed.is_some() { handover.send(socket) } else { Err(socket) }
    }

    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

async fn expect(socket: &mut dyn Peer, packet: &'static str) -> Option<()> {
    loop {
        match poll_fn(|cx| socket.poll_event(cx, true)).await {
            PeerEvent::Frame(Frame::Data(message)) if message == Message::text(packet) => {
                return Some(());
            }
            PeerEvent::Away | PeerEvent::Back | PeerEvent::Frame(Frame::Nudge) => {}
            _ => return None,
        }
    }
}

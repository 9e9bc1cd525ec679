//! A session's client while it polls: the requests that it has under way, and what awaits it.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Sleep, sleep},
};

use super::{
    handle::{GONE, PollRequest},
    payload::{self, CLOSE, NOOP, Open},
};
use crate::{
    message::{Close, Frame, Message, PeerEvent, Reason},
    net::Peer,
};

/// This many bytes may wait for the next poll. Beyond that the session keeps its frames, within its limits.
const BATCH: usize = 256 << 10;
/// This is Engine.IO's default `pingTimeout`, for a server that names none.
const PING_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Polling {
    /// Dropping it says that the session is over. After an upgrade, it lives on with the socket.
    pub alive: Option<oneshot::Sender<()>>,
    /// The session id is kept until the server's first packet, which is to carry it.
    id: Option<String>,
    largest_payload: usize,
    requests: mpsc::Receiver<PollRequest>,
    poll: Option<oneshot::Sender<Bytes>>,
    post: Option<(Bytes, oneshot::Sender<()>)>,
    upgrade: Option<oneshot::Receiver<Box<dyn Peer>>>,
    queue: Vec<Message>,
    queued_bytes: usize,
    /// The session's close goes out behind the queue.
    close: Option<Close>,
    /// Polling has no WebSocket pings, so the latest is answered here.
    pong: Option<Bytes>,
    /// This wakes the session for that answer.
    reader: Waker,
    ping_timeout: Duration,
    /// This timer runs while no poll is waiting.
    absence: Option<Pin<Box<Sleep>>>,
    /// This is set once the client is gone or has been told that it is over.
    end: Option<PeerEvent>,
}

impl Polling {
    pub fn new(
        id: String,
        largest_payload: usize,
        requests: mpsc::Receiver<PollRequest>,
        alive: oneshot::Sender<()>,
    ) -> Self {
        Self {
            alive: Some(alive),
            id: Some(id),
            largest_payload,
            requests,
            poll: None,
            post: None,
            upgrade: None,
            queue: Vec::new(),
            queued_bytes: 0,
            close: None,
            pong: None,
            reader: Waker::noop().clone(),
            ping_timeout: PING_TIMEOUT,
            absence: None,
            end: None,
        }
    }

    /// Takes in new requests and notices a client that is gone. When the client has upgraded,
    /// returns its socket, with all that no poll fetched.
    pub fn serve_requests(&mut self, cx: &mut Context<'_>) -> Option<Box<dyn Peer>> {
        while self.end.is_none()
            && let Poll::Ready(Some(request)) = self.requests.poll_recv(cx)
        {
            self.receive(request);
            cx.waker().wake_by_ref();
        }
        if self.end.is_none() && self.poll_gone(cx).is_ready() {
            self.finish(GONE);
            cx.waker().wake_by_ref();
        }
        if self.close.is_some()
            && let Some((_, taken)) = self.post.take()
        {
            // An error here would make the client leave before its last poll.
            let _ = taken.send(());
        }

        if self.post.is_some() {
            return None;
        }
        let Poll::Ready(socket) = self.upgrade.as_mut()?.poll_unpin(cx) else { return None };
        self.upgrade = None;
        let mut socket = socket.ok()?;
        for frame in
            self.queue.drain(..).map(Frame::Data).chain(self.close.take().map(Frame::Close))
        {
            socket.send(frame);
        }
        Some(socket)
    }

    fn receive(&mut self, request: PollRequest) {
        match request {
            PollRequest::Poll(poll) if self.poll.is_none() => {
                (self.poll, self.absence) = (Some(poll), None);
            }
            PollRequest::Post(payload, taken) if self.post.is_none() => {
                self.post = Some((payload, taken))
            }
            PollRequest::Upgrade(upgrade) => _ = self.upgrade.get_or_insert(upgrade),
            // Requests that overlap have no order.
            PollRequest::Poll(_) | PollRequest::Post(..) => {
                self.finish(PeerEvent::Failed(Reason::Malformed))
            }
            PollRequest::End(how) => self.finish(how),
        }
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(poll) = &mut self.poll {
            return poll.poll_closed(cx);
        }
        let absence = self.absence.get_or_insert_with(|| Box::pin(sleep(self.ping_timeout)));
        absence.poll_unpin(cx)
    }

    fn finish(&mut self, event: PeerEvent) {
        if let Some(poll) = self.poll.take() {
            let _ = poll.send(CLOSE.into());
        }
        self.alive = None;
        self.requests.close();
        while self.requests.try_recv().is_ok() {}
        (self.post, self.upgrade, self.end) = (None, None, Some(event));
    }

    fn has_output(&self) -> bool {
        !self.queue.is_empty() || self.close.is_some()
    }

    fn next_posted(&mut self) -> Option<Result<Message, Reason>> {
        let (payload, _) = self.post.as_mut()?;
        let message = payload::split_first(payload);
        if let Some((_, taken)) = self.post.take_if(|(rest, _)| rest.is_empty() && message.is_ok())
        {
            let _ = taken.send(());
        }
        Some(message)
    }

    fn enqueue(&mut self, mut message: Message) {
        if let Some(id) = self.id.take()
            && let Some(open) = Open::parse(&message)
        {
            self.ping_timeout = open.ping_timeout().unwrap_or(PING_TIMEOUT);
            message = open.for_polling(&id, self.largest_payload);
        }
        self.queued_bytes += size_of::<Message>() + message.bytes.len();
        self.queue.push(message);
    }
}

impl Peer for Polling {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        self.reader.clone_from(cx.waker());
        if reading {
            if let Some(payload) = self.pong.take() {
                return Poll::Ready(PeerEvent::Frame(Frame::Pong(payload)));
            }
            match self.next_posted() {
                Some(Ok(message)) if message == Message::text(CLOSE) => {
                    // A client that closes is not told so again.
                    if let Some(poll) = self.poll.take() {
                        let _ = poll.send(NOOP.into());
                    }
                    self.finish(PeerEvent::Frame(Frame::Close(Close::Plain)));
                }
                Some(Ok(message)) => return Poll::Ready(PeerEvent::Frame(Frame::Data(message))),
                Some(Err(reason)) => self.finish(PeerEvent::Failed(reason)),
                None => (),
            }
        }
        self.end.clone().map_or(Poll::Pending, Poll::Ready)
    }

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<()> {
        if self.queued_bytes < BATCH || self.end.is_some() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    fn send(&mut self, frame: Frame) {
        match frame {
            _ if self.end.is_some() => (),
            Frame::Data(message) => self.enqueue(message),
            Frame::Ping(payload) => {
                self.pong = Some(payload);
                self.reader.wake_by_ref();
            }
            Frame::Close(close) => self.close = Some(close),
            Frame::Pong(_) | Frame::Nudge | Frame::Terms(_) | Frame::HalfClose => (),
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let has_output = self.has_output();
        // A client finishes its upgrade only once its poll has returned.
        if (has_output || self.upgrade.is_some())
            && let Some(poll) = self.poll.take()
        {
            // Socket.IO's client drops the packets that share a poll with the close. If one of them
            // is a kick, it would even reconnect.
            let closes = self.close.is_some() && self.queue.is_empty();
            let last = if closes { Some(CLOSE) } else { (!has_output).then_some(NOOP) };
            let packets = mem::take(&mut self.queue).into_iter().chain(last.map(Message::text));
            self.queued_bytes = 0;
            if poll.send(payload::join(packets)).is_err() || closes {
                self.finish(GONE);
            }
            // There is room again, and the client's absence has to be timed.
            cx.waker().wake_by_ref();
        }
        if self.has_output() && self.end.is_none() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn buffered_bytes(&self) -> usize {
        self.queued_bytes + self.post.as_ref().map_or(0, |(body, _)| body.len())
    }
}

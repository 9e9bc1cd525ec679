//! An origin's end of the channel that carries one HTTP connection from an edge.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::sleep;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::{
    carrier::NewChannel,
    dead_letters::DeadLetters,
    gateway::{request::ExchangeContext, summary::LastReply},
    message::{Acceptance, Frame, PeerEvent, Reason, Terms},
    net::Peer,
};

/// A link announces no confirmation, so a drain looks for one this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Tells the edge of reloaded routes, and files a reply that the edge never confirms.
pub struct EdgeChannel {
    channel: Box<dyn Peer>,
    notices: BoxStream<'static, Notice>,
    last_reply: LastReply,
    dead_letters: Arc<DeadLetters>,
    tasks: TaskTracker,
    /// Once the connection is shut down, this makes a drain wait for its last reply to arrive.
    unconfirmed_work: Option<TaskTrackerToken>,
    is_away: bool,
}

enum Notice {
    Reloaded(Terms),
    /// It comes at each `CHECK_INTERVAL` of a drain.
    Draining,
    /// The drain has run out of time.
    Stopping,
}

impl EdgeChannel {
    pub fn accept(channel: NewChannel, context: &ExchangeContext, last_reply: LastReply) -> Self {
        let ExchangeContext { settings, shutdown, reporter, .. } = context;
        let reloads = settings.changes().map(|settings| Notice::Reloaded(settings.http.terms()));
        let checks = |()| stream::repeat(()).then(|()| sleep(CHECK_INTERVAL));
        let drain = stream::once(shutdown.draining.clone().cancelled_owned())
            .flat_map(checks)
            .map(|()| Notice::Draining)
            .take_until(shutdown.stopping.clone().cancelled_owned())
            .chain(stream::iter([Notice::Stopping]));
        let terms = Some(settings.get().http.terms());
        Self {
            channel: channel.accept(Acceptance { terms, ..Acceptance::default() }),
            notices: stream::select(reloads, drain).boxed(),
            last_reply,
            dead_letters: reporter.dead_letters.clone(),
            tasks: shutdown.tasks.clone(),
            unconfirmed_work: None,
            is_away: false,
        }
    }

    fn handle_notices(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some(notice)) = self.notices.poll_next_unpin(cx) {
            match notice {
                Notice::Reloaded(terms) => self.channel.send(Frame::Terms(Box::new(terms))),
                Notice::Draining if self.channel.has_unconfirmed() => {}
                Notice::Draining => self.unconfirmed_work = None,
                Notice::Stopping => self.give_up(Reason::ShuttingDown.label()),
            }
        }
    }

    fn give_up(&mut self, reason: &str) {
        if self.channel.has_unconfirmed()
            && let Some(request) = self.last_reply.lock().take()
        {
            request.file(&self.dead_letters, reason);
        }
        self.unconfirmed_work = None;
    }
}

impl Peer for EdgeChannel {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        self.handle_notices(cx);
        let event = ready!(self.channel.poll_event(cx, reading));
        match &event {
            PeerEvent::Away => self.is_away = true,
            PeerEvent::Back => self.is_away = false,
            PeerEvent::Failed(reason) => self.give_up(reason.label()),
            PeerEvent::Frame(_) | PeerEvent::Linked => {}
        }
        Poll::Ready(event)
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.handle_notices(cx);
        self.channel.poll_ready(cx)
    }

    fn send(&mut self, frame: Frame) {
        if frame == Frame::HalfClose {
            self.unconfirmed_work = Some(self.tasks.token());
        }
        self.channel.send(frame);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.handle_notices(cx);
        self.channel.poll_flush(cx)
    }
}

/// While the link is up, what is unconfirmed is still on its way, or the client has hung up on it.
impl Drop for EdgeChannel {
    fn drop(&mut self) {
        if self.is_away {
            self.give_up("client_gone");
        }
    }
}

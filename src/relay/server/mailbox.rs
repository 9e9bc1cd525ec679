//! How other tasks tell a session something.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Context,
};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{mpsc::UnboundedSender, oneshot};

use super::inspection::Snapshot;
use crate::{
    message::{Acceptance, Digest, Message, Reason},
    net::{Client, Peer},
    session::DurableMessage,
};

#[derive(Clone, Debug)]
pub enum Command {
    End(Reason),
    /// Refuse new requests, and end once none is pending.
    Drain,
    /// The drain is out of time: answer what is pending, and end.
    Stop,
    /// End at once, and drop what is queued: its memory is needed.
    Shed,
    /// Take up the proxy's current rules.
    Reload,
    /// Send a snapshot that lists up to so many pending requests.
    Describe {
        requests: usize,
        reply: UnboundedSender<Snapshot>,
    },
}

pub(super) enum Mail {
    Command(Command),
    /// Answered only if the session has no client.
    Probe(oneshot::Sender<ResumeSlot>),
    Return(Box<Returning>),
    /// What the store holds in this outbox, or `None` if it cannot tell yet.
    Outbox(Digest, Option<Vec<DurableMessage>>),
}

/// A session that is waiting for its client.
pub(super) struct ResumeSlot {
    pub mailbox: Arc<Mailbox>,
    /// What the client must be told, since the server agreed to it for the first connection.
    pub acceptance: Acceptance,
}

pub(super) struct Returning {
    pub peer: Box<dyn Peer>,
    pub client: Client,
    /// What it has sent from its login on, if it began on a session of its own.
    pub sent: Option<Message>,
}

impl ResumeSlot {
    /// If the session has ended meanwhile the client is dropped, and its next try starts afresh.
    pub fn fill(self, returning: Returning) {
        self.mailbox.post(Mail::Return(Box::new(returning)));
    }
}

/// Smaller than a channel, and every session has one.
#[derive(Default)]
pub(super) struct Mailbox {
    mail: Mutex<Vec<Mail>>,
    has_mail: AtomicBool,
    waker: AtomicWaker,
}

impl Mailbox {
    pub fn post(&self, mail: Mail) {
        self.mail.lock().push(mail);
        self.has_mail.store(true, Ordering::Release);
        self.waker.wake();
    }

    /// The mail that waits. Later mail wakes the task.
    pub fn collect(&self, cx: &Context<'_>) -> Vec<Mail> {
        self.waker.register(cx.waker());
        if !self.has_mail.load(Ordering::Acquire) {
            return Vec::new();
        }
        let mut mail = self.mail.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        std::mem::take(&mut mail)
    }
}

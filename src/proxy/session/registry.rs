//! A proxy's running sessions, and the way to tell them something.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::Context,
};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{mpsc::UnboundedSender, oneshot};

use super::{
    Snapshot,
    meters::Meters,
    seats::{Returning, Seats, Vacancy},
};
use crate::{
    message::{Digest, Reason},
    session::{Kept, Rules, Shared},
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
    /// Answered only if the session is vacant.
    Challenge(oneshot::Sender<Vacancy>),
    Return(Box<Returning>),
    /// What the store holds in this outbox, or `None` if it cannot tell yet.
    Outbox(Digest, Option<Vec<Kept>>),
}

pub struct Sessions {
    pub(super) seats: Seats,
    shared: Arc<Shared>,
    mailboxes: Mutex<BTreeMap<u64, Arc<Mailbox>>>,
    meters: Mutex<Option<Arc<Meters>>>,
}

/// Smaller than a channel, and every session has one.
#[derive(Default)]
pub(super) struct Mailbox {
    mail: Mutex<Vec<Mail>>,
    has_mail: AtomicBool,
    waker: AtomicWaker,
}

impl Sessions {
    /// `scope` keeps this proxy's records apart from those of others in the same store.
    pub fn new(scope: Digest) -> Self {
        Self {
            seats: Seats::default(),
            shared: Arc::new(Shared::new(scope)),
            mailboxes: Mutex::default(),
            meters: Mutex::default(),
        }
    }

    pub fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub fn count(&self) -> usize {
        self.mailboxes.lock().len()
    }

    /// Says whether there is such a session.
    pub fn tell(&self, number: u64, command: &Command) -> bool {
        self.mailboxes
            .lock()
            .get(&number)
            .map(|mailbox| mailbox.post(Mail::Command(command.clone())))
            .is_some()
    }

    pub fn tell_all(&self, command: &Command) {
        self.mailboxes
            .lock()
            .values()
            .for_each(|mailbox| mailbox.post(Mail::Command(command.clone())));
    }

    /// Gives a new session its number, which is unique in the process, and its mailbox.
    pub(super) fn register(&self) -> (u64, Arc<Mailbox>) {
        static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);
        let number = LAST_NUMBER.fetch_add(1, Ordering::Relaxed) + 1;
        (number, self.mailboxes.lock().entry(number).or_default().clone())
    }

    pub(super) fn unregister(&self, number: u64) {
        self.mailboxes.lock().remove(&number);
    }

    pub(super) fn meters(&self, rules: &Arc<Rules>) -> Arc<Meters> {
        let mut current = self.meters.lock();
        current.take_if(|meters| !meters.are_for(rules));
        current.get_or_insert_with(|| Arc::new(Meters::new(rules))).clone()
    }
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

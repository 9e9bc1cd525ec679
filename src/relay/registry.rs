//! A proxy's running sessions.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;

use super::{
    mailbox::{Command, Mail, Mailbox},
    meters::Meters,
    resume::ResumeIndex,
};
use crate::session::Rules;

#[derive(Default)]
pub struct Sessions {
    pub(super) resumable: ResumeIndex,
    mailboxes: Mutex<BTreeMap<u64, Arc<Mailbox>>>,
    meters: Mutex<Option<Arc<Meters>>>,
}

impl Sessions {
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

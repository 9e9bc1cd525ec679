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

/// Each upgrade moves on to the next such range, which leaves the old process room to go on counting.
const NUMBERS_PER_PROCESS: u64 = 1_000_000_000;

static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Sessions {
    pub(super) resumable: ResumeIndex,
    mailboxes: Mutex<BTreeMap<u64, Arc<Mailbox>>>,
    meters: Mutex<Option<Arc<Meters>>>,
}

impl Sessions {
    pub fn last_number() -> u64 {
        LAST_NUMBER.load(Ordering::Relaxed)
    }

    /// Keeps this process's numbers apart from those of the process that it replaces.
    pub fn number_after(last: u64) {
        LAST_NUMBER.store((last + 1).next_multiple_of(NUMBERS_PER_PROCESS), Ordering::Relaxed);
    }

    pub fn count(&self) -> usize {
        self.mailboxes.lock().len()
    }

    /// Returns false if there is no such session.
    pub fn tell(&self, number: u64, command: &Command) -> bool {
        let Some(mailbox) = self.mailboxes.lock().get(&number).cloned() else { return false };
        mailbox.post(Mail::Command(command.clone()));
        true
    }

    pub fn tell_all(&self, command: &Command) {
        for mailbox in self.mailboxes.lock().values() {
            mailbox.post(Mail::Command(command.clone()));
        }
    }

    /// Gives a new session its number, which is unique in the process, and its mailbox.
    pub(super) fn register(&self) -> (u64, Arc<Mailbox>) {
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

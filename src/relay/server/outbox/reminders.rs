//! Says when to look at each outbox again, so that expired messages are filed even if their player
//! never returns. The reminders are in the store, where any replica or a later run finds them.

use std::time::{Duration, SystemTime};

use bytes::{Buf, BufMut, Bytes};

use crate::{
    message::Digest,
    store::{Store, StoreError},
};

/// Reminders are removed when they are done, so a list needs no expiry of its own.
const LIFETIME: Duration = Duration::MAX;
const ENCODED: usize = 32 + 32 + 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Reminder {
    pub outbox: Digest,
    pub player: Digest,
    /// It is kept in whole seconds, rounded up.
    pub due: SystemTime,
}

/// One proxy's reminders. They are spread over 256 lists, since each change rewrites one.
pub(super) struct Reminders {
    pub store: Store,
    pub scope: Digest,
}

impl Reminders {
    /// Replaces any other reminder for the same outbox.
    pub async fn set(&self, reminder: Reminder) -> Result<(), StoreError> {
        let replace = |reminders: &mut Vec<Reminder>| {
            reminders.retain(|other| other.outbox != reminder.outbox);
            reminders.push(reminder);
        };
        self.change(reminder.outbox.0[0], replace).await
    }

    pub async fn due(&self, list: u8) -> Result<Vec<Reminder>, StoreError> {
        let (mut reminders, now) =
            (decode(self.store.load(self.key(list)).await?), SystemTime::now());
        reminders.retain(|reminder| reminder.due <= now);
        Ok(reminders)
    }

    /// Moves each reminder that is `done` to its next time, or removes it if it has none.
    pub async fn advance(
        &self,
        list: u8,
        done: &[(Reminder, Option<SystemTime>)],
    ) -> Result<(), StoreError> {
        // A reminder that a session has set anew meanwhile stays as it is.
        let advance = |reminder: Reminder| match done.iter().find(|(seen, _)| *seen == reminder) {
            Some(&(_, next)) => next.map(|due| Reminder { due, ..reminder }),
            None => Some(reminder),
        };
        self.change(list, |all| *all = all.iter().copied().filter_map(advance).collect()).await
    }

    async fn change(&self, list: u8, edit: impl Fn(&mut Vec<Reminder>)) -> Result<(), StoreError> {
        let edit = |stored| {
            let mut reminders = decode(stored);
            edit(&mut reminders);
            ((!reminders.is_empty()).then(|| encode(&reminders)), ())
        };
        self.store.update(self.key(list), LIFETIME, edit).await
    }

    fn key(&self, list: u8) -> Digest {
        Digest::of([b"reminders", self.scope.as_ref(), &[list]])
    }
}

fn encode(reminders: &[Reminder]) -> Bytes {
    let mut bytes = Vec::with_capacity(reminders.len() * ENCODED);
    for Reminder { outbox, player, due } in reminders {
        let due = due.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        bytes.put_slice(&outbox.0);
        bytes.put_slice(&player.0);
        bytes.put_u64(due.as_secs() + u64::from(due.subsec_nanos() > 0));
    }
    bytes.into()
}

fn decode(stored: Option<Bytes>) -> Vec<Reminder> {
    let read = |mut bytes: &[u8]| {
        let [mut outbox, mut player] = [Digest([0; 32]); 2];
        bytes.copy_to_slice(&mut outbox.0);
        bytes.copy_to_slice(&mut player.0);
        let due = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(bytes.get_u64()))?;
        Some(Reminder { outbox, player, due })
    };
    stored.unwrap_or_default().chunks_exact(ENCODED).filter_map(read).collect()
}

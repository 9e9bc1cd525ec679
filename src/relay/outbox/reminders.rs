//! Says when to look at each outbox again, so that expired messages are filed even if their player
//! never returns. The reminders are in the store, where any replica or a later run finds them.

use std::{
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, stream};

use super::Mirror;
use crate::{app::Service, message::Digest, store::StoreError};

const LOOK_EVERY: Duration = Duration::from_secs(5);
const LISTS_AT_ONCE: usize = 32;
/// Reminders are struck when they are done, so a list needs no expiry of its own.
const LIFETIME: Duration = Duration::MAX;
const ENCODED: usize = 32 + 32 + 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Reminder {
    pub outbox: Digest,
    pub player: Digest,
    /// Kept in whole seconds, rounded up.
    pub due: SystemTime,
}

/// Goes on until the service is dropped.
pub async fn follow(service: Weak<Service>) {
    while let Some(service) = service.upgrade() {
        if service.settings().rules.has_durable_route() {
            // What the store fails at now is still due next time.
            let look = |list| {
                let service = service.clone();
                async move { drop(look_through(&service, list).await) }
            };
            stream::iter(0..=u8::MAX).for_each_concurrent(LISTS_AT_ONCE, look).await;
        }
        drop(service);
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

impl Reminder {
    /// Takes the place of any other for the same outbox.
    pub async fn set(self, service: &Service) -> Result<(), StoreError> {
        change(service, self.outbox.0[0], |reminders| {
            reminders.retain(|other| other.outbox != self.outbox);
            reminders.push(self);
        })
        .await
    }
}

async fn look_through(service: &Arc<Service>, list: u8) -> Result<(), StoreError> {
    let (stored, now) = (service.store.load(key(service, list)).await?, SystemTime::now());
    let mut done = Vec::new();
    for reminder in decode(stored).into_iter().filter(|reminder| reminder.due <= now) {
        if let Ok(live) = Mirror::new(service, reminder.outbox, reminder.player).write().await {
            done.push((reminder, live.iter().map(|stored| stored.expires).min()));
        }
    }
    if done.is_empty() {
        return Ok(());
    }
    // One that a session has set anew meanwhile stays as it is.
    let advance = |reminder: Reminder| match done.iter().find(|(seen, _)| *seen == reminder) {
        Some(&(_, next)) => next.map(|due| Reminder { due, ..reminder }),
        None => Some(reminder),
    };
    change(service, list, |all| *all = all.iter().copied().filter_map(advance).collect()).await
}

async fn change(
    service: &Service,
    list: u8,
    edit: impl Fn(&mut Vec<Reminder>),
) -> Result<(), StoreError> {
    let edit = |stored| {
        let mut reminders = decode(stored);
        edit(&mut reminders);
        ((!reminders.is_empty()).then(|| encode(&reminders)), ())
    };
    service.store.update(key(service, list), LIFETIME, edit).await
}

/// Outboxes are spread over many lists, since each change rewrites one.
fn key(service: &Service, list: u8) -> Digest {
    Digest::of([b"reminders", service.sessions.shared().scope.as_ref(), &[list]])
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

//! A player's durable outbox as the store keeps it, and how a session's changes are merged into it.
//! Another device of the player may change it too, and the answer to any write may be lost.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use web_time::SystemTime;

use crate::session::{DurableMessage, OutboxChange};

/// How long expired messages stay, for a sidecar to come and file them.
const GRACE: Duration = Duration::from_secs(7 * 24 * 3600);

/// One entry of a stored outbox. Its fields are the stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredMessage {
    id: u64,
    pub kept: SystemTime,
    pub expires: SystemTime,
    pub route: String,
    pub request_id: Option<String>,
    base64: String,
}

/// The changes of one session that the store has not confirmed.
#[derive(Debug, Default)]
pub struct OutboxEdits {
    added: Vec<StoredMessage>,
    /// How many of `added` a write may have stored already.
    tried: usize,
    removed: BTreeSet<u64>,
}

/// An outbox with the edits merged in.
pub struct MergedOutbox {
    /// What to store.
    pub live: Vec<StoredMessage>,
    /// These become dead letters once `live` is stored.
    pub expired: Vec<StoredMessage>,
    /// For how long to store it.
    pub lifetime: Duration,
}

impl StoredMessage {
    pub fn saved(&self) -> Option<Bytes> {
        BASE64.decode(self.base64.as_bytes()).ok().map(Bytes::from)
    }

    /// Gives `None` once it has expired.
    pub fn to_durable(&self, now: SystemTime) -> Option<DurableMessage> {
        let time_left = self.expires.duration_since(now).ok().filter(|left| !left.is_zero())?;
        Some(DurableMessage { id: self.id, saved: self.saved()?, time_left })
    }
}

impl OutboxEdits {
    pub fn note(&mut self, change: OutboxChange, now: SystemTime) {
        match change {
            OutboxChange::Open(_) => {}
            OutboxChange::Add(DurableMessage { id, saved, time_left }, route, request_id) => {
                let (expires, base64) = (now + time_left, BASE64.encode(&saved));
                self.added.push(StoredMessage {
                    id,
                    kept: now,
                    expires,
                    route,
                    request_id,
                    base64,
                });
            }
            OutboxChange::Remove(id) => {
                let position = self.added.iter().position(|stored| stored.id == id);
                // A message that is acked before any write costs the store nothing.
                if position.is_none_or(|position| position < self.tried) {
                    self.removed.insert(id);
                }
                if let Some(position) = position {
                    self.tried -= usize::from(position < self.tried);
                    self.added.remove(position);
                }
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }

    pub fn added(&self) -> &[StoredMessage] {
        &self.added
    }

    /// Prepares a write. Until the store confirms one, the edits are merged again for each try.
    pub fn merge_into(&mut self, mut all: Vec<StoredMessage>, now: SystemTime) -> MergedOutbox {
        self.tried = self.added.len();
        let rewritten: BTreeSet<_> = self.added.iter().map(|stored| stored.id).collect();
        all.retain(|stored| !self.removed.contains(&stored.id) && !rewritten.contains(&stored.id));
        all.extend(self.added.iter().cloned());
        let (live, expired): (Vec<_>, _) = all.into_iter().partition(|stored| now < stored.expires);
        let longest =
            live.iter().filter_map(|stored| stored.expires.duration_since(now).ok()).max();
        MergedOutbox { live, expired, lifetime: longest.unwrap_or_default() + GRACE }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: SystemTime = SystemTime::UNIX_EPOCH;

    fn add(id: u64, seconds: u64) -> OutboxChange {
        let time_left = Duration::from_secs(seconds);
        OutboxChange::Add(DurableMessage { id, saved: "x".into(), time_left }, "save".into(), None)
    }

    fn ids(messages: &[StoredMessage]) -> Vec<u64> {
        messages.iter().map(|stored| stored.id).collect()
    }

    #[test]
    fn a_message_that_is_acked_before_any_write_needs_none() {
        let mut edits = OutboxEdits::default();
        edits.note(add(1, 60), NOW);
        edits.note(OutboxChange::Remove(1), NOW);
        assert!(edits.is_empty());
    }

    #[test]
    fn a_write_whose_answer_was_lost_is_neither_doubled_nor_left_behind() {
        let mut edits = OutboxEdits::default();
        for (id, seconds) in [(1, 60), (2, 60), (3, 1)] {
            edits.note(add(id, seconds), NOW);
        }
        let stored = edits.merge_into(Vec::new(), NOW).live;
        edits.note(OutboxChange::Remove(1), NOW);
        let merged = edits.merge_into(stored, NOW + Duration::from_secs(2));
        assert_eq!((ids(&merged.live), ids(&merged.expired)), (vec![2], vec![3]));
    }
}

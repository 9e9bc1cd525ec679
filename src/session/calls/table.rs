//! The calls of a session, found by key, by the id that the server sees, and by deadline.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use foldhash::HashMap;
use smallvec::SmallVec;
use web_time::Instant;

use super::call::Call;
use crate::{
    protocol::Id,
    session::{action::CallKey, queue::IDLE_CAPACITY},
};

/// A call is changed by taking it out and putting it back, which keeps the indexes true.
#[derive(Debug, Default)]
pub(super) struct CallTable {
    /// Each call comes with the overhead that it counts for.
    calls: HashMap<CallKey, (Box<Call>, usize)>,
    /// Equal ids are answered first in, first out. Ids mostly rise, so a tree keeps those in use
    /// side by side in memory.
    by_id: BTreeMap<Id, SmallVec<[CallKey; 1]>>,
    deadlines: BTreeSet<(Instant, CallKey)>,
    /// The deadline of the call that was taken last. It stays in `deadlines`, since most calls come
    /// back with the same one.
    stale_deadline: Option<(Instant, CallKey)>,
    /// The written calls that nobody waits for.
    abandoned: BTreeSet<CallKey>,
    callers: usize,
    request_bytes: usize,
    overhead_bytes: usize,
    last_key: CallKey,
}

impl CallTable {
    pub fn new_key(&mut self) -> CallKey {
        self.last_key.0 += 1;
        self.last_key
    }

    pub fn put(&mut self, key: CallKey, call: Box<Call>) {
        let deadline = call.deadline().map(|deadline| (deadline, key));
        if self.stale_deadline.take_if(|stale| Some(*stale) == deadline).is_none() {
            self.deadlines.extend(deadline);
        }
        if call.callers.is_empty() && call.tries > 0 {
            self.abandoned.insert(key);
        }
        self.callers += call.callers.len();
        self.request_bytes += call.request_bytes();
        let overhead = call.overhead_bytes();
        self.overhead_bytes += overhead;
        self.calls.insert(key, (call, overhead));
    }

    pub fn take(&mut self, key: CallKey) -> Option<Box<Call>> {
        let (call, overhead) = self.calls.remove(&key)?;
        let deadline = call.deadline().map(|deadline| (deadline, key));
        if let Some(stale) = std::mem::replace(&mut self.stale_deadline, deadline) {
            self.deadlines.remove(&stale);
        }
        if call.callers.is_empty() {
            self.abandoned.remove(&key);
        }
        self.callers -= call.callers.len();
        self.request_bytes -= call.request_bytes();
        self.overhead_bytes -= overhead;
        Some(call)
    }

    pub fn get(&self, key: CallKey) -> Option<&Call> {
        self.calls.get(&key).map(|(call, _)| &**call)
    }

    /// The keys of all calls, oldest first.
    pub fn keys(&self) -> Vec<CallKey> {
        let mut keys: Vec<_> = self.calls.keys().copied().collect();
        keys.sort_unstable();
        keys
    }

    pub fn reserve_id(&mut self, id: Id, key: CallKey) {
        self.by_id.entry(id).or_default().push(key);
    }

    pub fn release_id(&mut self, id: Id, key: CallKey) {
        let Entry::Occupied(mut holders) = self.by_id.entry(id) else { return };
        if let Some(position) = holders.get().iter().position(|holder| *holder == key) {
            holders.get_mut().remove(position);
        }
        if holders.get().is_empty() {
            holders.remove();
        }
        if self.calls.is_empty() && self.calls.capacity() > IDLE_CAPACITY {
            self.calls.shrink_to_fit();
        }
    }

    /// The call that the next reply with this id would answer.
    pub fn holder_of(&self, id: &Id) -> Option<CallKey> {
        self.by_id.get(id)?.first().copied()
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<(Instant, CallKey)> {
        let first = self.deadlines.first().copied()?;
        if Some(first) == self.stale_deadline { self.second_deadline() } else { Some(first) }
    }

    #[inline(never)]
    fn second_deadline(&self) -> Option<(Instant, CallKey)> {
        self.deadlines.iter().nth(1).copied()
    }

    /// The oldest abandoned call, if there are more than `limit`.
    pub fn surplus_abandoned(&self, limit: usize) -> Option<CallKey> {
        if self.abandoned.len() > limit { self.abandoned.first().copied() } else { None }
    }

    pub fn callers(&self) -> usize {
        self.callers
    }

    pub fn overhead_bytes(&self) -> usize {
        self.overhead_bytes
    }

    /// The size of the requests that are kept for another try.
    pub fn request_bytes(&self) -> usize {
        self.request_bytes
    }
}

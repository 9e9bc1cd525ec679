//! Keeps one player or address from filling the store.
//!
//! A client may hold a multiple of the room that is still free. So the biggest user is refused
//! first, and the rule still holds when a restart forgets the counts or each replica has its own.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::Mutex;

use super::change::Change;
use crate::limits::{Account, Usage, UsageEntry};

/// What a record takes beside its value, in any backend.
const OVERHEAD: usize = 200;
/// The latest writes are remembered in two tables of this size, to be refunded when rewritten.
const REMEMBERED: usize = 7000;

/// How much room the backend has for new keys. The backend keeps it up to date.
#[derive(Default)]
pub struct Space {
    free: AtomicU64,
    capacity: AtomicU64,
}

impl Space {
    pub fn set(&self, used: u64, capacity: u64) {
        self.free.store(capacity.saturating_sub(used), Relaxed);
        self.capacity.store(capacity, Relaxed);
    }

    /// Past this point ordinary players are refused too.
    pub fn is_nearly_full(&self) -> bool {
        self.free.load(Relaxed) <= self.capacity.load(Relaxed) / 128
    }

    /// Whether over a quarter is free.
    pub fn has_spare_room(&self) -> bool {
        self.free.load(Relaxed) > self.capacity.load(Relaxed) / 4
    }

    fn take(&self, bytes: u64) {
        let _ = self.free.fetch_update(Relaxed, Relaxed, |free| Some(free.saturating_sub(bytes)));
    }
}

pub struct Quota(Mutex<Counts>);

struct Counts {
    usage: Usage,
    /// The tables are indexed by the start of the record's key. The newer table comes first.
    latest: [HashMap<u64, Entries>; 2],
}

/// What a write counts for against its address and against its player.
type Entries = [UsageEntry; 2];

/// A write that has been counted in advance. Dropping it takes that back.
pub struct Reservation<'a> {
    quota: &'a Quota,
    key: u64,
    entries: Option<Entries>,
}

impl Quota {
    pub fn new() -> Self {
        Self(Mutex::new(Counts { usage: Usage::new(Instant::now()), latest: Default::default() }))
    }

    /// Returns `None` if the change would take the client past its share.
    pub fn reserve(
        &self,
        account: Account,
        change: &Change,
        space: &Space,
        now: Instant,
    ) -> Option<Reservation<'_>> {
        let [old, new] = [&change.expected, &change.new]
            .map(|value| value.as_ref().map_or(0, |value| OVERHEAD + value.len()));
        let (key, growth) = (change.key.short(), new.saturating_sub(old));
        // Those at one address who name no player count as one.
        let player = account.player.ok_or(account.network());
        let mut counts = self.0.lock();
        counts.usage.expire(now);

        if growth > 0 {
            // A running request may use some of the room that is closed to new keys.
            let spare = if old > 0 { space.capacity.load(Relaxed) / 128 } else { 0 };
            let address_share = share(space.free.load(Relaxed) + spare, new);
            let player_share = address_share / if player.is_ok() { 8 } else { 2 };
            if counts.usage.of(account.network()) + growth as u64 > address_share
                || counts.usage.of(player) + growth as u64 > player_share
            {
                return None;
            }
            space.take(growth as u64);
        }
        // What an earlier write counted for stays unless it can be refunded.
        let is_refundable = counts.latest.iter().any(|table| table.contains_key(&key));
        let bytes = if is_refundable { new } else { growth };
        let entries = [
            counts.usage.add(account.network(), bytes, change.ttl, now),
            counts.usage.add(player, bytes, change.ttl, now),
        ];
        Some(Reservation { quota: self, key, entries: Some(entries) })
    }
}

/// What an address may hold, if it is to write a record of this size. Large replies stop first and
/// claims last, so the players who share an address with a flood go on for as long as possible.
fn share(free: u64, record: usize) -> u64 {
    match record {
        ..=512 => free.saturating_mul(8),
        513..=16_384 => free.saturating_mul(4),
        _ => free / 2,
    }
}

impl Reservation<'_> {
    /// Keeps the count, in place of that of the value which the write has replaced.
    pub fn commit(mut self) {
        let Counts { usage, latest: [newer, older] } = &mut *self.quota.0.lock();
        let replaced = newer.remove(&self.key).or_else(|| older.remove(&self.key));
        for entry in replaced.into_iter().flatten() {
            usage.remove(entry);
        }
        if newer.len() >= REMEMBERED {
            std::mem::swap(newer, older);
            newer.clear();
        }
        newer.extend(self.entries.take().map(|entries| (self.key, entries)));
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        for entry in self.entries.into_iter().flatten() {
            self.quota.0.lock().usage.remove(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::message::Digest;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    #[test]
    fn a_record_that_is_rewritten_counts_only_as_it_is_now() {
        let (quota, space, now) = (Quota::new(), Space::default(), Instant::now());
        let account = Account::new(([192, 0, 2, 1], 1).into(), None);
        let write = |old: Option<usize>, new: usize, ttl| {
            space.set(0, 1 << 20);
            let [expected, new] = [old, Some(new)].map(|size| Some(vec![0; size?].into()));
            let change = Change { key: Digest::of(["key"]), expected, new, ttl };
            quota.reserve(account, &change, &space, now).unwrap().commit();
        };
        let held = || quota.0.lock().usage.of(account.network()) as usize;
        write(None, 50, DAY);
        write(Some(50), 5000, DAY);
        assert_eq!(held(), OVERHEAD + 5000);
        write(Some(5000), 50, Duration::from_secs(30));
        quota.0.lock().usage.expire(now + Duration::from_secs(60));
        assert_eq!(held(), 0);
    }
}

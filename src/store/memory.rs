//! A backend that lasts as long as the process.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    change::{Change, StoreError, Swap, limit_for_new_keys},
    quota::Space,
};
use crate::{
    limits::{Charge, Memory},
    message::Digest,
};

/// What a record costs beside its value: its places in both tables, and their slack.
const OVERHEAD: u64 = 256;
/// Each call removes this many expired records, so that removal outruns arrival.
const SWEEP: usize = 8;
/// Records are charged in steps of this size, so that most writes leave the budget alone.
const CHARGE_STEP: usize = 64 * 1024;

pub struct InMemory {
    pub space: Space,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    values: HashMap<Digest, (Instant, Bytes)>,
    by_expiry: BTreeSet<(Instant, Digest)>,
    used: u64,
    limit: u64,
    charge: Option<Charge>,
}

impl InMemory {
    pub fn new(limit: u64) -> Self {
        let store = Self { space: Space::default(), table: Mutex::default() };
        store.resize(limit);
        store
    }

    pub fn resize(&self, limit: u64) {
        let mut table = self.table.lock();
        table.limit = limit;
        self.publish_size(&mut table);
    }

    pub fn count_against(&self, memory: &Arc<Memory>) {
        self.table.lock().charge = Some(memory.charge_shared(0));
    }

    pub fn load(&self, key: Digest) -> Option<Bytes> {
        let (mut table, now) = (self.table.lock(), Instant::now());
        table.sweep(now);
        self.publish_size(&mut table);
        table.get(key, now)
    }

    pub fn swap(&self, change: Change) -> Result<Swap, StoreError> {
        let now = Instant::now();
        let mut table = self.table.lock();
        let found = table.get(change.key, now);
        if found != change.expected {
            return Ok(Swap::Found(found));
        }
        table.sweep(now);
        while !change.fits(found.as_deref(), table.used, table.limit) {
            if !table.remove_one_expired(now) {
                return Err(StoreError::Full);
            }
        }
        table.remove(change.key);
        if let Some(new) = change.new {
            // The value is copied, since a slice would keep its whole buffer alive uncounted.
            table.insert(change.key, now + change.ttl, Bytes::copy_from_slice(&new));
        }
        self.publish_size(&mut table);
        Ok(Swap::Done)
    }

    fn publish_size(&self, table: &mut Table) {
        self.space.set(table.used, limit_for_new_keys(table.limit));
        if let Some(charge) = &mut table.charge {
            charge.set(table.used as usize / CHARGE_STEP * CHARGE_STEP);
        }
    }
}

impl Table {
    fn get(&self, key: Digest, now: Instant) -> Option<Bytes> {
        self.values.get(&key).filter(|(expiry, _)| *expiry > now).map(|(_, value)| value.clone())
    }

    fn insert(&mut self, key: Digest, expiry: Instant, value: Bytes) {
        self.used += OVERHEAD + value.len() as u64;
        self.by_expiry.insert((expiry, key));
        self.values.insert(key, (expiry, value));
    }

    fn remove(&mut self, key: Digest) {
        if let Some((expiry, value)) = self.values.remove(&key) {
            self.by_expiry.remove(&(expiry, key));
            self.used -= OVERHEAD + value.len() as u64;
        }
    }

    fn sweep(&mut self, now: Instant) {
        for _ in 0..SWEEP {
            self.remove_one_expired(now);
        }
    }

    /// Returns whether there was one.
    fn remove_one_expired(&mut self, now: Instant) -> bool {
        match self.by_expiry.first() {
            Some(&(expiry, key)) if expiry <= now => self.remove(key),
            _ => return false,
        }
        true
    }
}

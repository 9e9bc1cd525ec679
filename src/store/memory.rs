//! A backend that lasts as long as the process.

use std::{
    collections::{BTreeSet, HashMap},
    time::Instant,
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{StoreError, Swap, backend::Change};
use crate::message::Digest;

/// What a record costs beside its value: its places in both tables, and their slack.
const OVERHEAD: u64 = 256;
/// Expired records removed for each write. More than one, so that removal outruns arrival.
const SWEEP: usize = 8;

pub struct Memory {
    limit: u64,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    values: HashMap<Digest, (Instant, Bytes)>,
    by_expiry: BTreeSet<(Instant, Digest)>,
    used: u64,
}

impl Memory {
    pub fn new(limit: u64) -> Self {
        Self { limit, table: Mutex::default() }
    }

    pub fn load(&self, key: Digest) -> Option<Bytes> {
        self.table.lock().get(key, Instant::now())
    }

    pub fn swap(&self, change: Change) -> Result<Swap, StoreError> {
        let now = Instant::now();
        let mut table = self.table.lock();
        let found = table.get(change.key, now);
        if found != change.expected {
            return Ok(Swap::Found(found));
        }
        (0..SWEEP).all(|_| table.remove_one_expired(now));
        while !change.fits(found.as_deref(), table.used, self.limit) {
            if !table.remove_one_expired(now) {
                return Err(StoreError::Full);
            }
        }
        table.remove(change.key);
        if let Some(new) = change.new {
            // A copy, since a slice would keep its whole buffer alive uncounted.
            table.insert(change.key, now + change.ttl, Bytes::copy_from_slice(&new));
        }
        Ok(Swap::Done)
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

    fn remove_one_expired(&mut self, now: Instant) -> bool {
        let expired =
            self.by_expiry.first().filter(|(expiry, _)| *expiry <= now).map(|(_, key)| *key);
        expired.map(|key| self.remove(key)).is_some()
    }
}

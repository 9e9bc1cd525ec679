//! Counts bytes that expire, for any number of users, in a fixed amount of memory.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash, RandomState},
    time::{Duration, Instant},
};

const COUNTERS: usize = 8192;

/// A count-min sketch. Each user adds to two counters and is judged by the smaller, so a count is
/// never too low, and is too high by about a 4,000th of all users' bytes.
pub struct Usage {
    /// Its key is random, so no client can choose whose counters it shares.
    hasher: RandomState,
    started: Instant,
    /// This stays empty until something is added.
    totals: Vec<u64>,
    /// What has to be taken off the totals, by the second after `started` at which it expires.
    expiries: BTreeMap<u64, Vec<u64>>,
}

/// One addition, which can be taken back before it expires.
#[derive(Clone, Copy)]
pub struct UsageEntry {
    counters: [u16; 2],
    bytes: u32,
    expiry: u64,
}

impl Usage {
    pub fn new(now: Instant) -> Self {
        let (hasher, totals, expiries) = Default::default();
        Self { hasher, started: now, totals, expiries }
    }

    /// Forgets what has expired by `now`.
    pub fn expire(&mut self, now: Instant) {
        let second = (now - self.started).as_secs();
        while let Some(first) = self.expiries.first_entry()
            && *first.key() <= second
        {
            for (total, expired) in self.totals.iter_mut().zip(first.remove()) {
                *total -= expired;
            }
        }
    }

    pub fn of(&self, user: impl Hash) -> u64 {
        let total = |counter| self.totals.get(usize::from(counter)).copied().unwrap_or(0);
        let [first, second] = self.counters(user).map(total);
        first.min(second)
    }

    /// Counts `bytes` for their `lifetime`, and for up to a quarter and a second longer. Rounding
    /// the expiry keeps the number of different expiries small.
    pub fn add(
        &mut self,
        user: impl Hash,
        bytes: usize,
        lifetime: Duration,
        now: Instant,
    ) -> UsageEntry {
        let step = (lifetime.as_secs() / 8).next_power_of_two();
        let expiry = ((now - self.started + lifetime).as_secs() + 1).next_multiple_of(step);
        let bytes = bytes.try_into().unwrap_or(u32::MAX);
        let entry = UsageEntry { counters: self.counters(user), bytes, expiry };
        self.totals.resize(COUNTERS, 0);
        let expiring = self.expiries.entry(expiry).or_insert_with(|| vec![0; COUNTERS]);
        for counter in entry.counters.map(usize::from) {
            self.totals[counter] += u64::from(bytes);
            expiring[counter] += u64::from(bytes);
        }
        entry
    }

    pub fn remove(&mut self, entry: UsageEntry) {
        let Some(expiring) = self.expiries.get_mut(&entry.expiry) else { return };
        for counter in entry.counters.map(usize::from) {
            let bytes = expiring[counter].min(entry.bytes.into());
            self.totals[counter] -= bytes;
            expiring[counter] -= bytes;
        }
    }

    /// One counter in each half of the table.
    fn counters(&self, user: impl Hash) -> [u16; 2] {
        let (hash, half) = (self.hasher.hash_one(user), COUNTERS as u16 / 2);
        [hash as u16 % half, half + (hash >> 32) as u16 % half]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn bytes_count_until_they_expire_or_are_taken_back() {
        let now = Instant::now();
        let mut usage = Usage::new(now);
        let brief = usage.add("ann", 100, HOUR, now);
        let long = usage.add("ann", 20, 24 * HOUR, now);
        usage.expire(now + HOUR);
        assert_eq!((usage.of("ann"), usage.of("bob")), (120, 0));
        usage.expire(now + 2 * HOUR);
        usage.remove(brief);
        assert_eq!(usage.of("ann"), 20);
        usage.remove(long);
        assert_eq!(usage.of("ann"), 0);
    }

    #[test]
    fn a_day_of_new_users_takes_a_few_tables() {
        let start = Instant::now();
        let mut usage = Usage::new(start);
        for second in 0..100_000 {
            let now = start + Duration::from_secs(second);
            usage.expire(now);
            usage.add(second, 1, 24 * HOUR, now);
        }
        assert!(usage.expiries.len() <= 10);
        assert!(usage.of("a newcomer") < 100);
    }
}

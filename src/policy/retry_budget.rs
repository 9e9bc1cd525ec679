//! A cap on retries, shared by all sessions of a proxy, so that they cannot bury a weak server.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use web_time::Instant;

use super::{Bucket, Rate};

/// One retry is earned by this many first tries: retries add a fifth to the load at most.
const TRIES_PER_RETRY: u32 = 5;
/// A long healthy spell saves up no more than this many retries.
const MAX_SAVED: u32 = 1000;
/// Always allowed, so that a quiet proxy can retry too.
const FLOOR: Rate = Rate { count: 100, period: Duration::from_secs(5) };

#[derive(Debug, Default)]
pub struct RetryBudget {
    first_tries: AtomicU32,
    floor: Mutex<Option<Bucket>>,
}

impl RetryBudget {
    pub fn record_first_try(&self) {
        if self.first_tries.load(Relaxed) < MAX_SAVED * TRIES_PER_RETRY {
            self.first_tries.fetch_add(1, Relaxed);
        }
    }

    /// Pays for one retry, if the budget allows it.
    pub fn spend(&self, now: Instant) -> bool {
        let earned = self
            .first_tries
            .fetch_update(Relaxed, Relaxed, |tries| tries.checked_sub(TRIES_PER_RETRY));
        earned.is_ok() || {
            let mut floor = self.floor.lock();
            floor.get_or_insert_with(|| Bucket::full(now)).take(FLOOR, now).is_ok()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allows_the_floor_plus_a_fifth_of_first_tries() {
        let now = Instant::now();
        let budget = RetryBudget::default();
        (0..500).for_each(|_| budget.record_first_try());
        let spent = |now| (0..1000).filter(|_| budget.spend(now)).count();
        assert_eq!(spent(now), 200);
        assert_eq!(spent(now + Duration::from_secs(1)), 20);
    }
}

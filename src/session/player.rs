//! What follows a player from one connection to the next.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use super::{RateLimit, balances::Balance};
use crate::{
    message::Digest,
    policy::{Bucket, Rate},
};

/// The state that all of a player's connections to one proxy share.
#[derive(Clone, Debug, Default)]
pub struct Player(Arc<Mutex<PlayerState>>);

#[derive(Debug, Default)]
pub(super) struct PlayerState {
    /// By resource.
    pub balances: BTreeMap<String, Balance>,
    /// By `RateLimit::bucket`.
    buckets: BTreeMap<u64, (Bucket, Rate)>,
    /// The last outage: when it ended, and how long it was.
    outage: Option<(Instant, Duration)>,
}

impl Player {
    /// Takes a token from a route's bucket, or says how long it is until there is one.
    pub fn take(
        &self,
        RateLimit { rate, bucket, .. }: RateLimit,
        now: Instant,
    ) -> Result<(), Duration> {
        let mut state = self.0.lock();
        // A backlog arrives right after its outage. Credit is not kept for a later burst.
        let outage = state.outage.filter(|&(end, length)| now <= end + length);
        let since = outage.and_then(|(end, length)| end.checked_sub(length)).unwrap_or(now);
        let entry = state.buckets.entry(bucket).or_insert((Bucket::full(since), rate));
        entry.1 = rate;
        match outage {
            Some((end, length)) => entry.0.credit_outage(rate, length, end),
            None => entry.0.drop_credit(),
        }
        entry.0.take(rate, now)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, PlayerState> {
        self.0.lock()
    }

    pub(super) fn record_outage(&self, length: Duration, now: Instant) {
        self.0.lock().outage = Some((now, length));
    }

    fn is_worth_keeping(&self, now: Instant) -> bool {
        Arc::strong_count(&self.0) > 1
            || self.0.lock().buckets.values_mut().any(|(bucket, rate)| !bucket.is_full(*rate, now))
    }
}

/// A proxy's players, by the hash of their secret.
#[derive(Debug, Default)]
pub struct Players(Mutex<Directory>);

#[derive(Debug, Default)]
struct Directory {
    players: BTreeMap<Digest, Player>,
    /// Where the sweep goes on.
    cursor: Option<Digest>,
}

/// More than one, so that forgetting outpaces arriving.
const SWEPT_PER_ARRIVAL: usize = 3;

impl Players {
    pub fn get(&self, id: Digest, now: Instant) -> Player {
        let mut directory = self.0.lock();
        directory.sweep(now);
        directory.players.entry(id).or_default().clone()
    }
}

impl Directory {
    fn sweep(&mut self, now: Instant) {
        for _ in 0..SWEPT_PER_ARRIVAL {
            let mut rest = self.players.range(self.cursor.unwrap_or(Digest([0; 32]))..);
            let idle = rest.next().filter(|(_, player)| !player.is_worth_keeping(now));
            let idle = idle.map(|(&id, _)| id);
            self.cursor = rest.next().map(|(&id, _)| id);
            if let Some(id) = idle {
                self.players.remove(&id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::OverRate;

    const RATE: Rate = Rate { count: 1, period: Duration::from_secs(1) };
    const LIMIT: RateLimit = RateLimit { rate: RATE, over: OverRate::Refuse, bucket: 0 };

    #[test]
    fn a_player_is_forgotten_only_once_its_buckets_are_full() {
        let (players, start) = (Players::default(), Instant::now());
        let id = |n: u32| Digest::of([n.to_be_bytes()]);
        for n in 0..100 {
            assert!(players.get(id(n), start).take(LIMIT, start).is_ok());
        }
        assert!((0..100).all(|n| players.get(id(n), start).take(LIMIT, start).is_err()));
        (100..1000).for_each(|n| drop(players.get(id(n), start + RATE.period)));
        assert!(players.0.lock().players.len() < 10);
    }
}

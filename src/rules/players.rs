//! What follows a player from one connection to the next, and the bounded table that holds it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use web_time::Instant;

use super::{route::RateLimit, spend::Balances};
use crate::{
    message::Digest,
    policy::{Bucket, Rate},
};

/// How long the server's acceptance of a secret is remembered.
const ACCEPTANCE: Duration = Duration::from_secs(600);
/// A player costs about this much in the table and its indexes.
const PLAYER_BYTES: usize = 512;
/// This is more than one, so that forgetting outpaces arriving.
const SWEPT_PER_ARRIVAL: usize = 3;

/// The state that all of a player's connections to one proxy share.
#[derive(Clone, Debug, Default)]
pub struct Player(Arc<Mutex<PlayerState>>);

#[derive(Debug, Default)]
struct PlayerState {
    balances: Option<Balances>,
    /// There is one for each `RateLimit::bucket` that the player has used.
    buckets: Vec<(u64, Bucket, Rate)>,
    /// The last outage: when it ended, and how long it was.
    outage: Option<(Instant, Duration)>,
    last_login: Option<Instant>,
    /// When the server last accepted the player's secret in an HTTP request.
    accepted: Option<Instant>,
}

impl Player {
    /// When any connection last presented the player's secret. Only `reconnect` records this.
    pub fn last_login(&self) -> Option<Instant> {
        self.0.lock().last_login
    }

    pub fn record_login(&self, now: Instant) {
        self.0.lock().last_login = Some(now);
    }

    /// Takes a token from a route's bucket, or says how long it is until there is one.
    pub fn take(&self, limit: RateLimit, now: Instant) -> Result<(), Duration> {
        let mut state = self.0.lock();
        // A backlog arrives right after its outage. Credit is not kept for a later burst.
        let outage = state.outage.filter(|&(end, length)| now <= end + length);
        let known = state.buckets.iter().position(|(id, ..)| *id == limit.bucket);
        let position = known.unwrap_or_else(|| {
            let since = outage.and_then(|(end, length)| end.checked_sub(length)).unwrap_or(now);
            state.buckets.reserve_exact(1);
            state.buckets.push((limit.bucket, Bucket::full(since), limit.rate));
            state.buckets.len() - 1
        });
        let (_, bucket, rate) = &mut state.buckets[position];
        *rate = limit.rate;
        match outage {
            Some((end, length)) => bucket.credit_outage(*rate, length, end),
            None => bucket.drop_credit(),
        }
        bucket.take(*rate, now)
    }

    pub(super) fn refund(&self, limit: RateLimit) {
        let mut state = self.0.lock();
        if let Some((_, bucket, _)) = state.buckets.iter_mut().find(|it| it.0 == limit.bucket) {
            bucket.refund();
        }
    }

    pub fn balances(&self) -> Balances {
        self.0.lock().balances.get_or_insert_default().clone()
    }

    pub fn record_outage(&self, length: Duration, now: Instant) {
        self.0.lock().outage = Some((now, length));
    }

    pub(super) fn set_accepted(&self, time: Option<Instant>) {
        self.0.lock().accepted = time;
    }

    pub(super) fn is_accepted(&self, now: Instant) -> bool {
        self.0.lock().accepted.is_some_and(|time| now < time + ACCEPTANCE)
    }

    fn is_worth_keeping(&self, now: Instant) -> bool {
        Arc::strong_count(&self.0) > 1
            || self.is_accepted(now)
            || self.0.lock().buckets.iter().any(|(_, bucket, rate)| !bucket.is_full(*rate, now))
    }
}

/// A proxy's players, by the hash of their secret.
///
/// A full table forgets the newest player of the address that has brought the most. So a client
/// that makes up secrets displaces only its own, and nobody is refused.
#[derive(Debug, Default)]
pub struct Players(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    /// This limits the number of players, once it has been set.
    capacity: Option<usize>,
    players: BTreeMap<Digest, (Player, Arrival)>,
    arrivals: BTreeMap<Arrival, Digest>,
    counts: BTreeMap<IpAddr, usize>,
    by_count: BTreeSet<(usize, IpAddr)>,
    last_serial: u64,
    /// Where the sweep goes on.
    cursor: Option<Digest>,
}

/// The address that a player first came from, and a number that rises with time.
type Arrival = (IpAddr, u64);

impl Players {
    /// Sets the most bytes that the table may take.
    pub fn set_limit(&self, bytes: usize) {
        self.0.lock().capacity = Some((bytes / PLAYER_BYTES).max(1));
    }

    /// `address` is the client's, or for IPv6 that of its network.
    pub fn get(&self, id: Digest, address: IpAddr, now: Instant) -> Player {
        let mut table = self.0.lock();
        if let Some((player, _)) = table.players.get(&id) {
            return player.clone();
        }
        table.sweep(now);
        while table.capacity.is_some_and(|capacity| table.players.len() >= capacity) {
            table.evict();
        }
        table.insert(id, address)
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().players.len() * PLAYER_BYTES
    }
}

impl Table {
    fn insert(&mut self, id: Digest, address: IpAddr) -> Player {
        self.last_serial += 1;
        let (player, arrival) = (Player::default(), (address, self.last_serial));
        self.players.insert(id, (player.clone(), arrival));
        self.arrivals.insert(arrival, id);
        self.recount(address, 1);
        player
    }

    fn remove(&mut self, id: Digest) {
        if let Some((_, arrival)) = self.players.remove(&id) {
            self.arrivals.remove(&arrival);
            self.recount(arrival.0, -1);
        }
    }

    fn recount(&mut self, address: IpAddr, change: isize) {
        let old = self.counts.remove(&address).unwrap_or(0);
        self.by_count.remove(&(old, address));
        let new = old.saturating_add_signed(change);
        if new > 0 {
            self.counts.insert(address, new);
            self.by_count.insert((new, address));
        }
    }

    fn evict(&mut self) {
        let Some(&(_, address)) = self.by_count.last() else { return };
        if let Some((_, &newest)) = self.arrivals.range(..=(address, u64::MAX)).next_back() {
            self.remove(newest);
        }
    }

    fn sweep(&mut self, now: Instant) {
        for _ in 0..SWEPT_PER_ARRIVAL {
            let mut rest = self.players.range(self.cursor.unwrap_or(Digest([0; 32]))..);
            let idle = rest.next().filter(|(_, (player, _))| !player.is_worth_keeping(now));
            let idle = idle.map(|(&id, _)| id);
            self.cursor = rest.next().map(|(&id, _)| id);
            if let Some(id) = idle {
                self.remove(id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::OverRate;

    const RATE: Rate = Rate { count: 1, period: Duration::from_secs(1) };
    const LIMIT: RateLimit = RateLimit { rate: RATE, over: OverRate::Refuse, bucket: 0 };

    fn player(players: &Players, number: u32, host: u8, now: Instant) -> Player {
        players.get(Digest::of([number.to_be_bytes()]), [10, 0, 0, host].into(), now)
    }

    #[test]
    fn a_player_is_forgotten_only_once_its_buckets_are_full() {
        let (players, start) = (Players::default(), Instant::now());
        assert!((0..100).all(|n| player(&players, n, 1, start).take(LIMIT, start).is_ok()));
        assert!((0..100).all(|n| player(&players, n, 1, start).take(LIMIT, start).is_err()));
        for n in 100..1000 {
            player(&players, n, 1, start + RATE.period);
        }
        assert!(players.bytes() < 10 * PLAYER_BYTES);
    }

    #[test]
    fn made_up_players_neither_displace_nor_block_those_of_other_addresses() {
        let (players, now) = (Players::default(), Instant::now());
        players.set_limit(50 * PLAYER_BYTES);
        let take = |number, host| player(&players, number, host, now).take(LIMIT, now);
        for honest in 0..20 {
            assert!((0..100).all(|n| take(1000 + 100 * honest + n, 255).is_ok()));
            assert!(take(honest, honest as u8).is_ok());
        }
        assert_eq!(players.bytes(), 50 * PLAYER_BYTES);
        assert!((0..20).all(|honest| take(honest, honest as u8).is_err()));
    }
}

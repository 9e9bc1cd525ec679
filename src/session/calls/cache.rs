//! A session's own records: which requests are running, and how recent ones ended.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use web_time::Instant;

use crate::{
    message::{Claim, ClaimResult, Delivery, Digest, RepeatPeriod, Settlement},
    session::{action::CallKey, queue::IDLE_CAPACITY},
};

/// A record costs about this much in the table and its index, without its reply.
const RECORD_OVERHEAD: usize = 256;
/// A lookup expires records itself. The timer only frees their memory, so it takes many at a time.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct ReplyCache {
    records: HashMap<Digest, Entry>,
    expiries: BTreeSet<(Instant, Digest)>,
    reply_bytes: usize,
}

#[derive(Debug)]
struct Entry {
    fingerprint: Digest,
    state: State,
    /// When it was settled, and for how long after that it is kept.
    life: Option<(Instant, Duration)>,
    /// The period in which an equal request is new. It counts from when the record was settled.
    repeats: Option<RepeatPeriod>,
}

#[derive(Clone, Debug)]
pub(super) enum State {
    Running(CallKey),
    Settled(ClaimResult),
}

impl ReplyCache {
    /// What a request is a duplicate of, if anything.
    pub fn find(&self, claim: &Claim, now: Instant) -> Option<State> {
        let record = self.records.get(&claim.key)?;
        if let Some((settled, kept_for)) = record.life {
            let age = now.saturating_duration_since(settled);
            if age >= kept_for || record.repeats.is_some_and(|period| period.contains(age)) {
                return None;
            }
        }
        let same = record.fingerprint == claim.fingerprint;
        Some(if same { record.state.clone() } else { State::Settled(ClaimResult::Conflict) })
    }

    pub fn start(&mut self, claim: &Claim, call: CallKey) {
        let (fingerprint, state) = (claim.fingerprint, State::Running(call));
        self.insert(claim.key, Entry { fingerprint, state, life: None, repeats: None });
    }

    /// Replies may fill three quarters of `limit`. Past that, only the fact that the request ran
    /// is kept, which still stops it from running twice.
    pub fn settle(&mut self, claim: &Claim, settlement: Settlement, limit: usize, now: Instant) {
        let result = match settlement {
            Settlement::Replied(reply) if self.bytes() + reply.len() <= limit / 4 * 3 => {
                ClaimResult::Replied(reply)
            }
            Settlement::Replied(_) | Settlement::Executed => ClaimResult::Executed,
            Settlement::Unknown => ClaimResult::Unknown,
            Settlement::Released => return self.remove(claim.key),
        };
        let (fingerprint, state) = (claim.fingerprint, State::Settled(result));
        let life = Some((now, claim.window));
        self.insert(claim.key, Entry { fingerprint, state, life, repeats: None });
    }

    /// Whether this cache, and not the store, has the settled record of a request.
    pub fn has_settled(&self, claim: &Claim) -> bool {
        self.records.get(&claim.key).is_some_and(|record| record.life.is_some())
    }

    pub fn note_delivery(&mut self, claim: &Claim, delivery: Delivery, now: Instant) {
        let Some(mut record) = self.take(claim.key) else { return };
        if let Some((settled, kept_for)) = &mut record.life {
            let age = now.saturating_duration_since(*settled);
            if let Some(period) = RepeatPeriod::after(record.repeats, delivery, age) {
                *kept_for = age + period.time_to_live(claim.window, age);
                record.repeats = Some(period);
            }
        }
        self.insert(claim.key, record);
    }

    pub fn remove(&mut self, key: Digest) {
        self.take(key);
    }

    /// Frees the records that have expired.
    pub fn sweep(&mut self, now: Instant) {
        while let Some(&(expiry, key)) = self.expiries.first()
            && expiry <= now
        {
            self.remove(key);
        }
        if self.records.is_empty()
            || self.records.capacity() > IDLE_CAPACITY + 4 * self.records.len()
        {
            self.records.shrink_to_fit();
        }
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        self.expiries.first().map(|(expiry, _)| *expiry + SWEEP_DELAY)
    }

    pub fn bytes(&self) -> usize {
        self.reply_bytes + self.records.len() * RECORD_OVERHEAD
    }

    fn insert(&mut self, key: Digest, record: Entry) {
        self.remove(key);
        self.reply_bytes += record.reply_len();
        self.expiries.extend(record.expiry().map(|expiry| (expiry, key)));
        self.records.insert(key, record);
    }

    fn take(&mut self, key: Digest) -> Option<Entry> {
        let record = self.records.remove(&key)?;
        self.reply_bytes -= record.reply_len();
        if let Some(expiry) = record.expiry() {
            self.expiries.remove(&(expiry, key));
        }
        Some(record)
    }
}

impl Entry {
    fn expiry(&self) -> Option<Instant> {
        self.life.map(|(settled, kept_for)| settled + kept_for)
    }

    fn reply_len(&self) -> usize {
        match &self.state {
            State::Settled(ClaimResult::Replied(reply)) => reply.len(),
            _ => 0,
        }
    }
}

//! A session's own records: which requests are running, and how recent ones ended.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{lane::IDLE_CAPACITY, pending::CallKey};
use crate::message::{Claim, ClaimResult, Digest, Settlement};

/// About what a record costs in the table and its queue, without its reply.
const RECORD_OVERHEAD: usize = 192;
/// A lookup expires records itself. The timer only frees their memory, so it takes many at a time.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct ReplyCache {
    /// Each with its fingerprint.
    records: HashMap<Digest, (Digest, State)>,
    /// By window, since records with equal ones expire in the order that they were settled.
    expiries: BTreeMap<Duration, VecDeque<(Instant, Digest)>>,
    reply_bytes: usize,
}

#[derive(Clone, Debug)]
pub(super) enum State {
    Running(CallKey),
    Settled(ClaimResult),
}

impl ReplyCache {
    pub fn find(&mut self, claim: &Claim, now: Instant) -> Option<State> {
        self.expire(now);
        let (fingerprint, state) = self.records.get(&claim.key)?;
        let same = *fingerprint == claim.fingerprint;
        Some(if same { state.clone() } else { State::Settled(ClaimResult::Conflict) })
    }

    pub fn start(&mut self, claim: &Claim, call: CallKey) {
        self.records.insert(claim.key, (claim.fingerprint, State::Running(call)));
    }

    /// Replies may fill three quarters of `limit`. Past that, only the fact that the request ran
    /// is kept, which still stops it from running twice.
    pub fn settle(&mut self, claim: &Claim, settlement: Settlement, limit: usize, now: Instant) {
        let result = match settlement {
            Settlement::Replied(reply) if self.bytes() + reply.len() <= limit / 4 * 3 => {
                self.reply_bytes += reply.len();
                ClaimResult::Replied(reply)
            }
            Settlement::Replied(_) | Settlement::Executed => ClaimResult::Executed,
            Settlement::Unknown => ClaimResult::Unknown,
            Settlement::Released => return self.remove(claim.key),
        };
        self.records.insert(claim.key, (claim.fingerprint, State::Settled(result)));
        self.expiries.entry(claim.window).or_default().push_back((now + claim.window, claim.key));
    }

    pub fn remove(&mut self, key: Digest) {
        if let Some((_, State::Settled(ClaimResult::Replied(reply)))) = self.records.remove(&key) {
            self.reply_bytes -= reply.len();
        }
    }

    pub fn sweep(&mut self, now: Instant) {
        self.expire(now);
        self.expiries.retain(|_, queue| !queue.is_empty());
        if self.records.is_empty()
            || self.records.capacity() > IDLE_CAPACITY + 4 * self.records.len()
        {
            self.records.shrink_to_fit();
            self.expiries.values_mut().for_each(VecDeque::shrink_to_fit);
        }
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        let firsts = self.expiries.values().filter_map(VecDeque::front);
        firsts.map(|(expiry, _)| *expiry).min().map(|expiry| expiry + SWEEP_DELAY)
    }

    pub fn bytes(&self) -> usize {
        self.reply_bytes + self.records.len() * RECORD_OVERHEAD
    }

    fn expire(&mut self, now: Instant) {
        let is_due = |(expiry, _): &mut (Instant, Digest)| *expiry <= now;
        while let Some((_, key)) = self.expiries.values_mut().find_map(|it| it.pop_front_if(is_due))
        {
            self.remove(key);
        }
    }
}

//! A session's own records: which requests are running, and how recent ones ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::pending::CallKey;
use crate::message::{Claim, ClaimResult, Digest, Settlement};

/// About what a record costs in the two trees, without its reply.
const RECORD_OVERHEAD: usize = 192;

#[derive(Debug, Default)]
pub(super) struct ReplyCache {
    records: BTreeMap<Digest, (Digest, State)>,
    expiries: BTreeSet<(Instant, Digest)>,
    reply_bytes: usize,
}

#[derive(Clone, Debug)]
pub(super) enum State {
    Running(CallKey),
    Settled(ClaimResult),
}

impl ReplyCache {
    pub fn find(&self, claim: &Claim) -> Option<State> {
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
        self.expiries.insert((now + claim.window, claim.key));
    }

    pub fn remove(&mut self, key: Digest) {
        if let Some((_, State::Settled(ClaimResult::Replied(reply)))) = self.records.remove(&key) {
            self.reply_bytes -= reply.len();
        }
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.expiries.first().filter(|(at, _)| *at <= now) {
            self.expiries.pop_first();
            self.remove(key);
        }
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.expiries.first().map(|(at, _)| *at)
    }

    pub fn bytes(&self) -> usize {
        self.reply_bytes + self.records.len() * RECORD_OVERHEAD
    }
}

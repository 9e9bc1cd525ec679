//! The envelopes that await the server's ACK and when each is due again, and the ids of its own.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use crate::{
    message::Message,
    policy::Backoff,
    session::{
        CallKey, ServerEnvelopes,
        envelope::{EnvelopeId, EnvelopeIds},
        lane::ITEM_OVERHEAD,
    },
};

/// A server's pause for garbage collection should not draw a resend, however near the server is.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
/// How many of the server's own ids are remembered, to drop its resends.
const IDS_REMEMBERED: usize = 1024;
/// A message from the durable outbox has the same envelope id in every session.
pub const KEPT_PREFIX: &str = "kept-";

#[derive(Debug)]
pub(in crate::session) struct Courier {
    pub(super) rule: ServerEnvelopes,
    pub(super) ids: EnvelopeIds,
    unacked: BTreeMap<u64, Parcel>,
    by_call: BTreeMap<CallKey, u64>,
    /// By their id in the durable outbox.
    by_kept: BTreeMap<u64, u64>,
    due: BTreeSet<(Instant, u64)>,
    bytes: usize,
    /// The time to an ACK and its variation, smoothed as in RFC 6298.
    round_trip: Option<(Duration, Duration)>,
    seen: BTreeSet<EnvelopeId>,
    seen_in_order: VecDeque<EnvelopeId>,
}

#[derive(Debug)]
pub(super) struct Parcel {
    pub message: Message,
    pub calls: Vec<CallKey>,
    pub kept: Option<u64>,
    pub sent: Instant,
    pub due: Instant,
    pub resends: u32,
}

impl Courier {
    pub fn new(rule: ServerEnvelopes, id_prefix: u64) -> Self {
        Self {
            rule,
            ids: EnvelopeIds::new(id_prefix),
            unacked: BTreeMap::new(),
            by_call: BTreeMap::new(),
            by_kept: BTreeMap::new(),
            due: BTreeSet::new(),
            bytes: 0,
            round_trip: None,
            seen: BTreeSet::new(),
            seen_in_order: VecDeque::new(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.due.first().map(|(due, _)| *due)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A reply proves that its request arrived.
    pub fn hear_reply(&mut self, call: CallKey) {
        self.by_call.get(&call).copied().and_then(|serial| self.take(serial));
    }

    pub fn carries(&self, kept: u64) -> bool {
        self.by_kept.contains_key(&kept)
    }

    pub(super) fn is_unacked(&self, call: CallKey) -> bool {
        self.by_call.contains_key(&call)
    }

    /// Oldest first.
    pub(super) fn serials(&self) -> Vec<u64> {
        self.unacked.keys().copied().collect()
    }

    pub(super) fn take_overdue(&mut self, now: Instant) -> Option<(u64, Parcel)> {
        let &(_, serial) = self.due.first().filter(|(due, _)| *due <= now)?;
        Some((serial, self.take(serial)?))
    }

    /// A restarted server may use its ids again.
    pub(super) fn forget_server(&mut self) {
        (self.seen, self.seen_in_order) = Default::default();
    }

    /// Takes out the parcel that an ACK or a NACK names.
    pub(super) fn take_named(&mut self, id: &str) -> Option<Parcel> {
        let kept = || {
            self.by_kept
                .get(&id.trim_matches('"').strip_prefix(KEPT_PREFIX)?.parse().ok()?)
                .copied()
        };
        self.take(self.ids.serial(id).or_else(kept)?)
    }

    pub(super) fn put(&mut self, serial: u64, mut parcel: Parcel, jitter: f64, now: Instant) {
        let measured = self.round_trip.map(|(mean, spread)| (mean + 4 * spread).max(SHORTEST_WAIT));
        let backoff =
            Backoff { first: measured.unwrap_or(self.rule.backoff.first), ..self.rule.backoff };
        parcel.due = now + backoff.ceiling(parcel.resends).mul_f64(1.0 + jitter / 4.0);
        self.due.insert((parcel.due, serial));
        self.by_call.extend(parcel.calls.iter().map(|&call| (call, serial)));
        self.by_kept.extend(parcel.kept.map(|kept| (kept, serial)));
        self.bytes += parcel.message.bytes.len() + ITEM_OVERHEAD;
        self.unacked.insert(serial, parcel);
    }

    pub(super) fn take(&mut self, serial: u64) -> Option<Parcel> {
        let parcel = self.unacked.remove(&serial)?;
        self.due.remove(&(parcel.due, serial));
        parcel.calls.iter().for_each(|call| _ = self.by_call.remove(call));
        parcel.kept.and_then(|kept| self.by_kept.remove(&kept));
        self.bytes -= parcel.message.bytes.len() + ITEM_OVERHEAD;
        Some(parcel)
    }

    pub(super) fn measure(&mut self, sample: Duration) {
        self.round_trip = Some(match self.round_trip {
            Some((mean, spread)) => {
                ((7 * mean + sample) / 8, (3 * spread + mean.abs_diff(sample)) / 4)
            }
            None => (sample, sample / 2),
        });
    }

    pub(super) fn is_new(&mut self, id: EnvelopeId) -> bool {
        if !self.seen.insert(id.clone()) {
            return false;
        }
        self.seen_in_order.push_back(id);
        if self.seen.len() > IDS_REMEMBERED {
            self.seen_in_order.pop_front().map(|oldest| self.seen.remove(&oldest));
        }
        true
    }
}

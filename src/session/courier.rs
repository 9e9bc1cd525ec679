//! Ack envelopes towards a server that speaks them and drops duplicates, for a client that does not.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use rand::RngExt;

use super::{
    Action, Matched, Report, ServerEnvelopes, Session, Verdict,
    envelope::{Envelope, EnvelopeId, EnvelopeIds},
    lane::ITEM_OVERHEAD,
    pending::CallKey,
};
use crate::{
    message::{Cause, Failure, Frame, Message},
    policy::Backoff,
    protocol::Packet,
};

/// A server's pause for garbage collection should not draw a resend, however near the server is.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
/// How many of the server's own ids are remembered, to drop its resends.
const IDS_REMEMBERED: usize = 1024;
/// A message from the durable outbox has the same envelope id in every session.
const KEPT_PREFIX: &str = "kept-";

#[derive(Debug)]
pub(super) struct Courier {
    rule: ServerEnvelopes,
    ids: EnvelopeIds,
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
struct Parcel {
    message: Message,
    calls: Vec<CallKey>,
    kept: Option<u64>,
    sent: Instant,
    due: Instant,
    resends: u32,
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

    /// Takes out the parcel that an ACK or a NACK names.
    fn take_named(&mut self, id: &str) -> Option<Parcel> {
        let kept = || {
            self.by_kept
                .get(&id.trim_matches('"').strip_prefix(KEPT_PREFIX)?.parse().ok()?)
                .copied()
        };
        self.take(self.ids.serial(id).or_else(kept)?)
    }

    fn put(&mut self, serial: u64, mut parcel: Parcel, jitter: f64, now: Instant) {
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

    fn take(&mut self, serial: u64) -> Option<Parcel> {
        let parcel = self.unacked.remove(&serial)?;
        self.due.remove(&(parcel.due, serial));
        parcel.calls.iter().for_each(|call| _ = self.by_call.remove(call));
        parcel.kept.and_then(|kept| self.by_kept.remove(&kept));
        self.bytes -= parcel.message.bytes.len() + ITEM_OVERHEAD;
        Some(parcel)
    }

    fn measure(&mut self, sample: Duration) {
        self.round_trip = Some(match self.round_trip {
            Some((mean, spread)) => {
                ((7 * mean + sample) / 8, (3 * spread + mean.abs_diff(sample)) / 4)
            }
            None => (sample, sample / 2),
        });
    }

    fn is_new(&mut self, id: EnvelopeId) -> bool {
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

impl Session {
    /// Queues one of the client's messages for the server, which carries these calls.
    pub(super) fn send_to_server(
        &mut self,
        message: Message,
        calls: impl IntoIterator<Item = CallKey>,
        kept: Option<u64>,
        now: Instant,
    ) {
        let wrapped = self.courier.as_mut().and_then(|courier| {
            let (serial, id) = courier.ids.next();
            let id = kept.map_or(id, |kept| format!("\"{KEPT_PREFIX}{kept}\""));
            let message = courier.rule.format.data(&id, &message)?;
            let calls = calls.into_iter().filter(|&key| self.pending.get(key).is_some()).collect();
            let parcel =
                Parcel { message: message.clone(), calls, kept, sent: now, due: now, resends: 0 };
            courier.put(serial, parcel, self.rng.random(), now);
            self.shared.retry_budget.record_first_try();
            Some(message)
        });
        self.lanes.server.push(Frame::Data(wrapped.unwrap_or(message)));
    }

    /// Queues a step of a replayed login. It is sent once: the replay has a deadline of its own.
    pub(super) fn send_prompt(&mut self, mut prompt: Packet) {
        if let Some(courier) = &mut self.courier {
            let wrapped = courier.rule.format.data(&courier.ids.next().1, &prompt.message);
            prompt.message = wrapped.unwrap_or(prompt.message);
        }
        self.lanes.server.push_packet(prompt);
    }

    /// What the client should get of a server's message. One that is no envelope passes as it is.
    pub(super) fn unwrap_from_server(&mut self, message: Message, now: Instant) -> Option<Message> {
        let Some(courier) = &mut self.courier else { return Some(message) };
        match courier.rule.format.read(&message) {
            None => return Some(message),
            Some(Envelope::Data(id, payload)) => {
                self.lanes.server.push(Frame::Data(courier.rule.format.receipt(&id, None)));
                return courier.is_new(id).then_some(payload);
            }
            Some(Envelope::Ack(id)) => {
                let parcel = courier.take_named(&id)?;
                // The ACK of a message that was sent twice could be for either copy.
                if parcel.resends == 0 {
                    courier.measure(now - parcel.sent);
                }
                self.strike(parcel.kept?);
            }
            // It stays in the outbox, and goes out again when it is due.
            Some(Envelope::Nack(_)) if courier.rule.retry_nack => {}
            Some(Envelope::Nack(id)) => {
                let parcel = courier.take_named(&id)?;
                parcel.kept.into_iter().for_each(|kept| self.strike(kept));
                self.give_up_on(parcel, Cause::Rejected, now);
            }
        }
        None
    }

    pub(super) fn is_unacked(&self, call: CallKey) -> bool {
        self.courier.as_ref().is_some_and(|courier| courier.by_call.contains_key(&call))
    }

    pub(super) fn resend_overdue(&mut self, now: Instant) {
        while let Some(courier) =
            self.courier.as_mut().filter(|c| c.deadline().is_some_and(|at| at <= now))
        {
            let Some((serial, mut parcel)) = courier
                .due
                .first()
                .copied()
                .and_then(|(_, serial)| Some((serial, courier.take(serial)?)))
            else {
                return;
            };
            let spent = parcel.resends >= courier.rule.resends;
            // While the server is away or behind, a copy could only wait behind the original.
            if self.lanes.server.away.is_none() && !self.lanes.server.is_backed_up() {
                if spent {
                    self.give_up_on(parcel, Cause::Timeout, now);
                    continue;
                }
                parcel.resends += 1;
                if self.shared.retry_budget.spend(now) && !self.send_again(&parcel, now) {
                    continue;
                }
            }
            if let Some(courier) = &mut self.courier {
                courier.put(serial, parcel, self.rng.random(), now);
            }
        }
    }

    /// Sends the whole outbox to a server that has come back.
    pub(super) fn resend_unacked(&mut self, now: Instant) {
        let Some(courier) = &mut self.courier else { return };
        (courier.seen, courier.seen_in_order) = Default::default();
        for serial in courier.unacked.keys().copied().collect::<Vec<_>>() {
            let parcel = self.courier.as_mut().and_then(|courier| courier.take(serial));
            let parcel = parcel.filter(|parcel| self.send_again(parcel, now));
            if let Some((courier, parcel)) = self.courier.as_mut().zip(parcel) {
                courier.put(serial, Parcel { resends: 1, ..parcel }, self.rng.random(), now);
            }
        }
    }

    /// Sends a copy, unless all its requests have had their answer: then it must not run any more.
    fn send_again(&mut self, parcel: &Parcel, now: Instant) -> bool {
        let is_wanted = match parcel.kept {
            Some(kept) => self.is_kept(kept, now),
            None => {
                parcel.calls.is_empty()
                    || parcel.calls.iter().any(|&key| self.pending.is_awaited(key))
            }
        };
        if !is_wanted {
            return false;
        }
        for &key in &parcel.calls {
            let Some(mut call) = self.pending.take(key) else { continue };
            call.tries += 1;
            // The server may repeat its reply, which the client must not get twice.
            call.replies_due += 1;
            call.plain = false;
            self.pending.put(key, call);
        }
        self.actions.push_back(Action::Resent);
        self.lanes.server.push(Frame::Data(parcel.message.clone()));
        true
    }

    /// For a server that is gone for good.
    pub(super) fn give_up_on_unacked(&mut self, cause: Cause, now: Instant) {
        while let Some(courier) = &mut self.courier
            && let Some(&serial) = courier.unacked.keys().next()
            && let Some(parcel) = courier.take(serial)
        {
            self.give_up_on(parcel, cause, now);
        }
    }

    fn give_up_on(&mut self, parcel: Parcel, cause: Cause, now: Instant) {
        let failure = Failure::unknown(cause);
        if parcel.calls.is_empty() && (parcel.kept.is_none() || cause == Cause::Rejected) {
            self.actions.push_back(Action::Report(Report {
                route: Matched::fallback(&self.rules),
                address: None,
                verdict: Verdict::Failed(failure),
                elapsed: now - parcel.sent,
                tries: parcel.resends + 1,
                payload: self.excerpt(&parcel.message),
            }));
        }
        for key in parcel.calls {
            let Some(call) = self.pending.take(key) else { continue };
            self.give_up_on_call(key, call, failure, now);
        }
    }
}

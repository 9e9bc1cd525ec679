//! Wraps messages in envelopes for a server that acks them and drops duplicates, and sends each
//! again until it is acked.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use rand::RngExt;
use web_time::Instant;

use super::envelope::{Envelope, EnvelopeId, EnvelopeIds};
use crate::{
    message::{Cause, Failure, Frame, Message, Side},
    policy::Backoff,
    protocol::Kind,
    session::{
        action::{Action, CallKey, Report, Verdict},
        calls::Calls,
        context::Context,
        outbox::Outbox,
        queue::ITEM_OVERHEAD,
        rules::{Matched, ServerEnvelopes},
    },
};

/// A server's pause for garbage collection should not draw a resend, however near the server is.
const MIN_WAIT: Duration = Duration::from_millis(50);
/// How many of the server's own ids are remembered, to drop its resends.
const IDS_REMEMBERED: usize = 1024;
/// A durable message has the same envelope id in every session: this, and its id in the outbox.
const DURABLE_PREFIX: &str = "kept-";

#[derive(Debug)]
pub(in crate::session) struct ServerAcks {
    rule: ServerEnvelopes,
    ids: EnvelopeIds,
    /// The envelopes are found by their serial number, and through three indexes of it.
    unacked: BTreeMap<u64, Unacked>,
    by_call: BTreeMap<CallKey, u64>,
    by_durable_id: BTreeMap<u64, u64>,
    by_due: BTreeSet<(Instant, u64)>,
    bytes: usize,
    /// The time to an ACK and its variation, smoothed as in RFC 6298.
    round_trip: Option<(Duration, Duration)>,
    seen: BTreeSet<EnvelopeId>,
    seen_in_order: VecDeque<EnvelopeId>,
}

#[derive(Debug)]
struct Unacked {
    envelope: Message,
    calls: Vec<CallKey>,
    durable: Option<u64>,
    sent: Instant,
    due: Instant,
    resends: u32,
}

impl ServerAcks {
    pub fn new(rule: ServerEnvelopes, id_prefix: u64) -> Self {
        Self {
            rule,
            ids: EnvelopeIds::new(id_prefix),
            unacked: BTreeMap::new(),
            by_call: BTreeMap::new(),
            by_durable_id: BTreeMap::new(),
            by_due: BTreeSet::new(),
            bytes: 0,
            round_trip: None,
            seen: BTreeSet::new(),
            seen_in_order: VecDeque::new(),
        }
    }

    /// Wraps a message that carries these calls. One that is not text goes out as it is.
    pub fn wrap(
        &mut self,
        message: Message,
        calls: Vec<CallKey>,
        durable: Option<u64>,
        cx: &mut Context,
    ) -> Message {
        let (serial, id) = self.ids.next();
        let id = durable.map_or(id, |durable| format!("\"{DURABLE_PREFIX}{durable}\""));
        let Some(envelope) = self.rule.format.data(&id, &message) else { return message };
        let (sent, due) = (cx.now, cx.now);
        let unacked = Unacked { envelope: envelope.clone(), calls, durable, sent, due, resends: 0 };
        self.insert(serial, unacked, cx);
        cx.shared.retry_budget.record_first_try();
        envelope
    }

    /// Wraps a message that is never sent again, such as a step of a replay.
    pub fn wrap_once(&mut self, message: Message) -> Message {
        self.rule.format.data(&self.ids.next().1, &message).unwrap_or(message)
    }

    /// What the client should get of a server's message. One that is no envelope passes as it is.
    pub fn unwrap(
        &mut self,
        message: Message,
        calls: &mut Calls,
        outbox: &mut Outbox,
        cx: &mut Context,
    ) -> Option<Message> {
        let (id, is_accepted) = match self.rule.format.read(&message) {
            None => return Some(message),
            Some(Envelope::Data(id, payload)) => {
                cx.sides.server.push(Frame::Data(self.rule.format.ack(&id, None)));
                if self.seen.contains(&id) {
                    return None;
                }
                self.remember(id);
                return Some(payload);
            }
            // The envelope stays unacked, and goes out again when it is due.
            Some(Envelope::Nack(_)) if self.rule.retry_nack => return None,
            Some(Envelope::Nack(id)) => (id, false),
            Some(Envelope::Ack(id)) => (id, true),
        };
        let unacked = self.remove(self.serial_of(&id)?)?;
        if let Some(durable) = unacked.durable {
            outbox.ack(durable, cx);
        }
        if !is_accepted {
            give_up(unacked, Cause::Rejected, calls, cx);
        } else if unacked.resends == 0 {
            // The ACK of a message that was sent twice could be for either copy.
            self.measure(cx.now - unacked.sent);
        }
        None
    }

    /// A reply proves that its request arrived.
    pub fn handle_reply(&mut self, call: CallKey) {
        if let Some(&serial) = self.by_call.get(&call) {
            self.remove(serial);
        }
    }

    pub fn has_call(&self, call: CallKey) -> bool {
        self.by_call.contains_key(&call)
    }

    pub fn has_durable(&self, id: u64) -> bool {
        self.by_durable_id.contains_key(&id)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.by_due.first().map(|(due, _)| *due)
    }

    pub fn handle_timeout(&mut self, calls: &mut Calls, outbox: &Outbox, cx: &mut Context) {
        while let Some(&(due, serial)) = self.by_due.first()
            && due <= cx.now
            && let Some(mut unacked) = self.remove(serial)
        {
            // While the server is away or behind, a copy could only wait behind the original.
            if !cx.sides.server.is_away() && !cx.sides.server.is_backed_up() {
                if unacked.resends >= self.rule.resends {
                    give_up(unacked, Cause::Timeout, calls, cx);
                    continue;
                }
                if !unacked.is_wanted(calls, outbox, cx.now) {
                    continue;
                }
                unacked.resends += 1;
                if cx.shared.retry_budget.spend(cx.now) {
                    unacked.resend(calls, cx);
                }
            }
            self.insert(serial, unacked, cx);
        }
    }

    /// Sends every unacked envelope to a server that has restarted.
    pub fn resend_all(&mut self, calls: &mut Calls, outbox: &Outbox, cx: &mut Context) {
        // The new server may use the old one's ids again.
        self.seen.clear();
        self.seen_in_order.clear();
        for (serial, unacked) in self.remove_all() {
            // Each handshake has been replayed from the handshake log already.
            let is_resent =
                !self.is_handshake(&unacked, cx) && unacked.is_wanted(calls, outbox, cx.now);
            if is_resent {
                unacked.resend(calls, cx);
            }
            for &key in &unacked.calls {
                calls.set_replies_due(key, is_resent.into(), cx);
            }
            if is_resent {
                self.insert(serial, Unacked { resends: 1, ..unacked }, cx);
            }
        }
    }

    /// Gives up on every envelope, since the server is gone for good.
    pub fn abandon(&mut self, calls: &mut Calls, cx: &mut Context) {
        for (_, unacked) in self.remove_all() {
            give_up(unacked, cx.closing.cause(), calls, cx);
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn is_handshake(&self, unacked: &Unacked, cx: &Context) -> bool {
        let Some(Envelope::Data(_, payload)) = self.rule.format.read(&unacked.envelope) else {
            return false;
        };
        cx.codec.classify(Side::Client, payload).kind == Kind::Handshake
    }

    fn serial_of(&self, id: &str) -> Option<u64> {
        self.ids.serial(id).or_else(|| {
            let durable = id.trim_matches('"').strip_prefix(DURABLE_PREFIX)?.parse().ok()?;
            self.by_durable_id.get(&durable).copied()
        })
    }

    fn insert(&mut self, serial: u64, mut unacked: Unacked, cx: &mut Context) {
        let measured = self.round_trip.map(|(mean, spread)| (mean + 4 * spread).max(MIN_WAIT));
        let first = measured.unwrap_or(self.rule.backoff.first);
        let wait = Backoff { first, ..self.rule.backoff }.ceiling(unacked.resends);
        unacked.due = cx.now + wait.mul_f64(cx.rng.random_range(1.0..1.25));
        self.by_due.insert((unacked.due, serial));
        self.by_call.extend(unacked.calls.iter().map(|&call| (call, serial)));
        self.by_durable_id.extend(unacked.durable.map(|durable| (durable, serial)));
        self.bytes += unacked.envelope.bytes.len() + ITEM_OVERHEAD;
        self.unacked.insert(serial, unacked);
    }

    fn remove(&mut self, serial: u64) -> Option<Unacked> {
        let unacked = self.unacked.remove(&serial)?;
        self.by_due.remove(&(unacked.due, serial));
        for call in &unacked.calls {
            self.by_call.remove(call);
        }
        if let Some(durable) = unacked.durable {
            self.by_durable_id.remove(&durable);
        }
        self.bytes -= unacked.envelope.bytes.len() + ITEM_OVERHEAD;
        Some(unacked)
    }

    fn remove_all(&mut self) -> Vec<(u64, Unacked)> {
        let serials: Vec<_> = self.unacked.keys().copied().collect();
        serials.into_iter().filter_map(|serial| Some((serial, self.remove(serial)?))).collect()
    }

    fn measure(&mut self, sample: Duration) {
        self.round_trip = Some(match self.round_trip {
            Some((mean, spread)) => {
                ((7 * mean + sample) / 8, (3 * spread + mean.abs_diff(sample)) / 4)
            }
            None => (sample, sample / 2),
        });
    }

    fn remember(&mut self, id: EnvelopeId) {
        self.seen.insert(id.clone());
        self.seen_in_order.push_back(id);
        if self.seen.len() > IDS_REMEMBERED
            && let Some(oldest) = self.seen_in_order.pop_front()
        {
            self.seen.remove(&oldest);
        }
    }
}

impl Unacked {
    /// Once all its requests have had their answer, an envelope must not run any more.
    fn is_wanted(&self, calls: &Calls, outbox: &Outbox, now: Instant) -> bool {
        match self.durable {
            Some(id) => outbox.contains(id, now),
            None => self.calls.is_empty() || self.calls.iter().any(|&key| calls.is_awaited(key)),
        }
    }

    fn resend(&self, calls: &mut Calls, cx: &mut Context) {
        for &key in &self.calls {
            calls.note_resent(key);
        }
        cx.emit(Action::Resent);
        cx.sides.server.push(Frame::Data(self.envelope.clone()));
    }
}

fn give_up(unacked: Unacked, cause: Cause, calls: &mut Calls, cx: &mut Context) {
    let failure = Failure::unknown(cause);
    // A request is reported with its error, and a durable message is lost only if it is rejected.
    if unacked.calls.is_empty() && (unacked.durable.is_none() || cause == Cause::Rejected) {
        cx.emit(Action::Report(Report {
            route: Matched::fallback(&cx.rules),
            address: None,
            verdict: Verdict::Failed(failure),
            elapsed: cx.now - unacked.sent,
            tries: unacked.resends + 1,
            payload: cx.excerpt(&unacked.envelope),
        }));
    }
    for key in unacked.calls {
        calls.give_up(key, failure, cx);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::testing::{context, sent_to};

    #[test]
    fn an_envelope_goes_out_again_until_it_is_acked() {
        let cx = &mut context("json-rpc", |_| {});
        let (calls, outbox) = (&mut Calls::new(false, cx), &mut Outbox::new(true));
        let backoff = Backoff { first: MIN_WAIT, cap: MIN_WAIT };
        let format = Default::default();
        let mut acks =
            ServerAcks::new(ServerEnvelopes { format, backoff, resends: 3, retry_nack: false }, 0);
        let envelope = acks.wrap(Message::text("{}"), Vec::new(), None, cx);
        cx.now = acks.deadline().unwrap();
        acks.handle_timeout(calls, outbox, cx);
        assert_eq!(sent_to(Side::Server, cx), [str::from_utf8(&envelope.bytes).unwrap()]);

        let ack = Message::text(r#"{"type":"ACK","id":"0000000000000000-1"}"#);
        assert_eq!(acks.unwrap(ack, calls, outbox, cx), None);
        assert_eq!((acks.deadline(), acks.bytes()), (None, 0));
    }
}

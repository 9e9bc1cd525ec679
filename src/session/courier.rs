//! Ack envelopes towards a server that speaks them and drops duplicates, for a client that does not.

mod parcels;

use std::time::Instant;

use rand::RngExt;

pub(super) use self::parcels::Courier;
use self::parcels::{KEPT_PREFIX, Parcel};
use super::{Action, Matched, Report, Session, Verdict, envelope::Envelope, pending::CallKey};
use crate::{
    message::{Cause, Failure, Frame, Message, Side},
    protocol::{Kind, Packet},
};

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
        self.courier.as_ref().is_some_and(|courier| courier.is_unacked(call))
    }

    pub(super) fn resend_overdue(&mut self, now: Instant) {
        while let Some(courier) = &mut self.courier
            && let Some((serial, mut parcel)) = courier.take_overdue(now)
        {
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
        courier.forget_server();
        for serial in courier.serials() {
            let Some(parcel) = self.courier.as_mut().and_then(|it| it.take(serial)) else {
                continue;
            };
            let is_resent = !self.is_scripted(&parcel) && self.send_again(&parcel, now);
            for &key in &parcel.calls {
                let Some(mut call) = self.pending.take(key) else { continue };
                // What the lost connection owed will never come.
                call.replies_due = is_resent.into();
                self.retire(key, call, now);
            }
            if let Some(courier) = self.courier.as_mut().filter(|_| is_resent) {
                courier.put(serial, Parcel { resends: 1, ..parcel }, self.rng.random(), now);
            }
        }
    }

    /// A restarted server gets each handshake from the script.
    fn is_scripted(&self, parcel: &Parcel) -> bool {
        let envelope = self.courier.as_ref().and_then(|it| it.rule.format.read(&parcel.message));
        let Some(Envelope::Data(_, payload)) = envelope else { return false };
        self.codec.classify(Side::Client, payload).kind == Kind::Handshake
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
        let Some(courier) = &mut self.courier else { return };
        let parcels: Vec<_> =
            courier.serials().into_iter().filter_map(|it| courier.take(it)).collect();
        parcels.into_iter().for_each(|parcel| self.give_up_on(parcel, cause, now));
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

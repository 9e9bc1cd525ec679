//! Gives each request its one answer: the server's reply, or an error when its time is up.

use std::time::{Duration, Instant};

use super::{
    Session, Verdict,
    pending::{Call, CallKey, Caller, Stage},
};
use crate::{
    message::{Cause, Failure, Outcome, Settlement, Side},
    protocol::{Address, Packet, Value},
    rules::LATE_REPLY_WAIT,
};

/// Where replies carry no id, how long a timed-out request keeps its place in their order.
const PLACE_KEPT: Duration = Duration::from_secs(60);

impl Session {
    /// Ends a call with its reply.
    pub(super) fn conclude(
        &mut self,
        key: CallKey,
        mut call: Box<Call>,
        reply: Packet,
        now: Instant,
    ) {
        self.record_reply(&mut call, &reply, now);
        self.answer_callers(&mut call, reply, now);
        self.retire(key, call, now);
    }

    pub(super) fn answer_callers(&mut self, call: &mut Call, reply: Packet, now: Instant) {
        while let Some(caller) = call.callers.pop_front() {
            // Many small duplicates must not turn one large reply into a flood.
            if caller.duplicate && self.is_flooded(Side::Client) {
                self.fail(call, caller, Failure::unknown(Cause::AlreadyExecuted), &[], now);
                continue;
            }
            let verdict = if caller.duplicate { Verdict::Replayed } else { Verdict::Answered };
            self.report(call, &caller, verdict, now);
            let own = !caller.duplicate && call.tries == 1;
            let is_addressed = || call.wire_id.as_ref() == caller.address.as_ref().map(Address::id);
            if own && call.callers.is_empty() && (call.plain || is_addressed()) {
                return self.answer(&caller, Some(reply), None, Source::Server);
            }
            let answer = caller.address.as_ref().map(|to| self.codec.readdress(&reply, to));
            self.answer(&caller, answer, None, if own { Source::Server } else { Source::Sidecar });
        }
    }

    /// Lets go of callers that sent a notification, which has now been written.
    pub(super) fn acknowledge_callers(&mut self, call: &mut Call, now: Instant) {
        while let Some(caller) = call.callers.pop_front() {
            // A request that duplicates a notification has no reply to share.
            if caller.address.is_some() {
                self.fail(call, caller, Failure::unknown(Cause::AlreadyExecuted), &[], now);
                continue;
            }
            if caller.duplicate {
                self.report(call, &caller, Verdict::Replayed, now);
            }
            self.answer(&caller, None, None, Source::Sidecar);
        }
    }

    pub(super) fn fail_callers(&mut self, call: &mut Call, failure: Failure, now: Instant) {
        while let Some(caller) = call.callers.pop_front() {
            self.fail(call, caller, failure, &[], now);
        }
    }

    pub(super) fn fail(
        &mut self,
        call: &Call,
        caller: Caller,
        mut failure: Failure,
        details: &[(&str, Value)],
        now: Instant,
    ) {
        // Only the origin has the records that show whether an earlier copy has run.
        if let (Some(origin), Some(address)) = (&self.origin, &caller.address)
            && origin.dedups(address.route())
        {
            failure.outcome = Outcome::Unknown;
        }
        self.report(call, &caller, Verdict::Failed(failure), now);
        let number = caller.stamp.map(|number| ("sequence", Value::Int(number.into())));
        let details = [details, number.as_slice()].concat();
        let template = call.route.error.as_ref();
        let error = caller
            .address
            .as_ref()
            .and_then(|to| self.codec.error(to, failure, template, &details));
        let source =
            if failure.cause == Cause::Timeout { Source::Timeout } else { Source::Sidecar };
        self.answer(&caller, error, Some(failure), source);
    }

    pub(super) fn wake_calls(&mut self, now: Instant) {
        while let Some((_, key)) = self.pending.next_wake().filter(|&(wake, _)| wake <= now) {
            let Some(mut call) = self.pending.take(key) else { return };
            let due = |at: Option<Instant>| at.is_some_and(|at| at <= now);
            let expired = due(call.expires_at);
            let mut timed_out = false;
            while let Some(caller) = call.callers.pop_front_if(|c| expired || due(c.deadline)) {
                // A duplicate that still waits keeps the request on its way to the server.
                let outcome =
                    if call.callers.is_empty() { call.outcome() } else { Outcome::Unknown };
                self.fail(&call, caller, Failure { cause: Cause::Timeout, outcome }, &[], now);
                timed_out = true;
            }
            if timed_out {
                call.spend = None;
            }
            if due(call.resend_at) {
                self.resend(key, &mut call, now);
            }
            if expired {
                self.stop_waiting(&mut call, now);
            } else if timed_out && call.tries > 0 {
                self.await_late_reply(&mut call, now);
            }
            self.retire(key, call, now);
        }
    }

    /// Fails a call's callers ahead of their time. Its reply may still come.
    pub(super) fn give_up_on_call(
        &mut self,
        key: CallKey,
        mut call: Box<Call>,
        failure: Failure,
        now: Instant,
    ) {
        self.fail_callers(&mut call, failure, now);
        call.spend = None;
        self.await_late_reply(&mut call, now);
        self.retire(key, call, now);
    }

    pub(super) fn await_late_reply(&self, call: &mut Call, now: Instant) {
        let wait = match &call.record {
            _ if self.order.is_some() => PLACE_KEPT,
            Some(_) => LATE_REPLY_WAIT,
            None => call.route.timeout.unwrap_or(LATE_REPLY_WAIT),
        };
        call.expires_at.get_or_insert(now + wait);
    }

    /// The call whose reply would be the next under this request's id.
    pub(super) fn rival_of(&self, request: &Packet) -> Option<&Call> {
        self.pending.get(self.pending.holder_of(request.id.as_ref()?)?)
    }

    fn stop_waiting(&mut self, call: &mut Call, now: Instant) {
        call.expires_at = None;
        if self.order.is_none() {
            self.settle(call, Settlement::Unknown, now);
        } else if !self.linked.server {
            // Keeping its place would give each later request the next one's reply.
            call.replies_due = 0;
        }
    }

    /// Puts a call back while someone waits for it or a reply may still come, and else drops it.
    pub(super) fn retire(&mut self, key: CallKey, mut call: Box<Call>, now: Instant) {
        if !call.callers.is_empty() {
            return self.pending.put(key, call);
        }
        if call.replies_due == 0 {
            return self.withdraw(key, call, now);
        }
        call.stage = Stage::Written;
        (call.request, call.resend_at) = (None, None);
        self.pending.put(key, call);
        // Order needs every place kept, and an origin frees each id by its answer.
        if self.order.is_some() || self.keeps_ids() {
            return;
        }
        let surplus = self.pending.surplus_abandoned(self.rules.limits.pending);
        if let Some((key, call)) = surplus.and_then(|key| Some((key, self.pending.take(key)?))) {
            self.forgot_a_call = true;
            self.withdraw(key, call, now);
        }
    }

    /// Drops a call whose callers have been answered.
    pub(super) fn withdraw(&mut self, key: CallKey, mut call: Box<Call>, now: Instant) {
        let settlement = if call.tries == 0 { Settlement::Released } else { Settlement::Unknown };
        self.settle(&mut call, settlement, now);
        if let Some(id) = call.wire_id {
            if let Some(order) = self.order.as_mut().filter(|_| !call.replied) {
                order.resolve(&id);
            }
            self.pending.release_id(id, key);
        }
    }
}

/// Where an answer comes from, which decides how it joins the others of its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// The server's reply to this very request.
    Server,
    Timeout,
    /// A refusal, a cached reply, or the reply to another copy.
    Sidecar,
}

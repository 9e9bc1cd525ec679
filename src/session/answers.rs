//! Gives each request its one answer: the server's reply, or an error when its time is up.

use std::time::{Duration, Instant};

use super::{
    Session, Verdict,
    pending::{Call, CallKey, Caller, Stage},
};
use crate::{
    message::{Cause, Failure, Frame, Outcome, Settlement, Side},
    protocol::{Kind, Packet, Piece},
};

/// The least time for which a timed-out request counts as running. Past it, or past its dedup
/// window if that is longer, the server is taken to have dropped it, and a repeat runs.
const LATE_REPLY_WAIT: Duration = Duration::from_secs(60);

impl Session {
    pub(super) fn read_server(&mut self, now: Instant) {
        loop {
            match self.codec.next(Side::Server) {
                Ok(Some(Piece::One(packet))) => {
                    if let Some(packet) = self.take_answer(packet, now) {
                        self.lanes.client.push_packet(packet);
                    }
                    self.flush_batches();
                }
                Ok(Some(Piece::Batch { whole, members })) => {
                    let came: Vec<_> = members.iter().map(|m| m.message.clone()).collect();
                    self.batches.begin_gathering();
                    for member in members {
                        if let Some(other) = self.take_answer(member, now) {
                            self.batches.gather(other);
                        }
                    }
                    let members = self.batches.end_gathering();
                    if let Some(message) = self.rejoin(Some(whole), &came, &members) {
                        self.lanes.client.push(Frame::Data(message));
                    }
                }
                Ok(None) => return,
                Err(reason) => return self.handle_failure(Side::Server, reason, now),
            }
        }
    }

    /// Consumes a packet that answers a call, and hands back any other that the client should get.
    fn take_answer(&mut self, packet: Packet, now: Instant) -> Option<Packet> {
        let packet = self.pass_heartbeat(Side::Server, packet, now)?;
        let id =
            packet.id.as_ref().filter(|_| matches!(packet.kind, Kind::Reply | Kind::StreamItem));
        let Some(id) = id else { return Some(packet) };
        let Some(key) = self.pending.holder_of(id) else {
            return Some(packet).filter(|_| !self.forgot_a_call);
        };
        let mut call = self.pending.take(key)?;
        call.stage = Stage::Written;
        (call.request, call.resend_at, call.expires_at) = (None, None, None);
        if packet.kind == Kind::StreamItem {
            call.streaming = true;
            for caller in &mut call.callers {
                caller.deadline = None;
                self.lanes.client.push_packet(self.codec.readdress(&packet, &caller.address));
            }
            self.pending.put(key, call);
            return None;
        }
        call.replies_due -= 1;
        self.record_reply(&mut call, &packet, now);
        self.answer_callers(&mut call, packet, now);
        self.retire(key, call, now);
        None
    }

    pub(super) fn answer_callers(&mut self, call: &mut Call, reply: Packet, now: Instant) {
        while let Some(caller) = call.callers.pop_front() {
            // Many small duplicates must not turn one large reply into a flood.
            if caller.duplicate && self.is_flooded(Side::Client) {
                self.fail(call, caller, Failure::unknown(Cause::AlreadyExecuted), now);
                continue;
            }
            let verdict = if caller.duplicate { Verdict::Replayed } else { Verdict::Answered };
            self.report(call, Some(&caller), verdict, now);
            if call.plain && call.callers.is_empty() && !caller.duplicate {
                return self.answer(&caller, Some(reply), Source::Server);
            }
            let source =
                if caller.duplicate || call.tries > 1 { Source::Sidecar } else { Source::Server };
            self.answer(&caller, Some(self.codec.readdress(&reply, &caller.address)), source);
        }
    }

    /// Answers every caller with an error. A notification has none, and is counted as dropped.
    pub(super) fn fail_callers(&mut self, call: &mut Call, failure: Failure, now: Instant) {
        if call.callers.is_empty() && call.tries == 0 {
            self.report(call, None, Verdict::Failed(failure), now);
        }
        while let Some(caller) = call.callers.pop_front() {
            self.fail(call, caller, failure, now);
        }
    }

    fn fail(&mut self, call: &Call, caller: Caller, failure: Failure, now: Instant) {
        self.report(call, Some(&caller), Verdict::Failed(failure), now);
        let error = self.codec.error(&caller.address, failure, call.route.error.as_ref(), &[]);
        let source =
            if failure.cause == Cause::Timeout { Source::Timeout } else { Source::Sidecar };
        self.answer(&caller, error, source);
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
                self.fail(&call, caller, Failure { cause: Cause::Timeout, outcome }, now);
                timed_out = true;
            }
            if due(call.resend_at) {
                self.resend(key, &mut call, now);
            }
            if expired {
                self.stop_waiting(&mut call, now);
            } else if timed_out && call.tries > 0 && call.expires_at.is_none() {
                call.expires_at = Some(now + self.late_reply_wait(&call));
            }
            self.retire(key, call, now);
        }
    }

    fn late_reply_wait(&self, call: &Call) -> Duration {
        match &call.record {
            Some(record) => record.claim.window.max(LATE_REPLY_WAIT),
            None => call.route.timeout.unwrap_or(LATE_REPLY_WAIT),
        }
    }

    fn stop_waiting(&mut self, call: &mut Call, now: Instant) {
        call.expires_at = None;
        self.settle(call, Settlement::Released, now);
        // Replies that carry no id are matched by order, which a missing one would shift for good.
        if !self.rules.protocol.has_ids() {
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

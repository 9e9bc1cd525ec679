//! Owns every request of a session, from its admission to its one answer.
//!
//! A request comes in through [`Calls::admit`], [`Calls::refuse`] or [`Calls::answer`], which make
//! a caller of it. Callers never leave this module, and the other parts hold only a [`CallKey`], so
//! none of them can drop a caller. A call ends in `remove`, which first fails any caller that is left.

mod batches;
mod cache;
mod call;
mod order;
mod records;
mod responder;
mod table;

use std::time::Duration;

use web_time::Instant;

pub(super) use self::{batches::BatchKey, responder::Incoming};
use self::{
    batches::Source,
    call::{Call, Caller, Stage},
    order::UnprovenReplies,
    records::{Known, Records},
    responder::Responder,
    table::CallTable,
};
use super::{
    acks::ClientAcks,
    action::{Action, Awaited, CallKey},
    context::Context,
    dedup::Record,
    packets::{is_request, packet_len},
    part::HAS_RULES,
    rules::Matched,
    send_queue::Entry,
};
use crate::{
    message::{Cause, Claim, ClaimResult, Failure, Outcome, Reason, Settlement, Side},
    policy::earliest,
    protocol::{Id, Kind, Packet},
    rules::{Decision, Deliveries, LATE_REPLY_WAIT, Outage, RecordName, Step},
};

/// Where replies carry no id, a timed-out request keeps its position in their order for this long.
const ORDERED_LATE_REPLY_WAIT: Duration = Duration::from_secs(60);
/// How many fresh ids are tried before one is shared. Only a client that aims for ours needs two.
const RENUMBER_TRIES: usize = 64;
/// A session at `limits.pending` evicts only requests that have waited this long.
const EVICTION_AGE: Duration = Duration::from_secs(5);
/// An eviction visits every call, so a session that stays at its limit does not try for each message.
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Calls {
    table: CallTable,
    responder: Responder,
    records: Records,
    /// A session has these if its replies carry no id.
    unproven: Option<Box<UnprovenReplies>>,
    last_fresh_id: u32,
    /// Whether a later connection, of the client or to the server, may need every request.
    outlives_connections: bool,
    /// An abandoned call was dropped, so a reply to no known call may be a second answer.
    has_forgotten_calls: bool,
    /// Some requests have no call, so a reply to no known call may be the answer to one.
    has_untracked_requests: bool,
    next_eviction: Option<Instant>,
}

/// A message's entry in the durable outbox.
#[derive(Clone, Copy, Debug)]
pub(super) struct Persisted {
    pub id: u64,
    pub expires: Instant,
}

/// A queued message must not be written any more.
#[derive(Debug)]
pub(super) struct Withdrawn;

impl Calls {
    pub fn new(outlives_connections: bool, cx: &Context) -> Self {
        Self {
            table: CallTable::default(),
            responder: Responder::new(cx),
            records: Records::default(),
            unproven: cx.rules.protocol.matches_by_order().then(Box::default),
            last_fresh_id: 0,
            outlives_connections,
            has_forgotten_calls: false,
            has_untracked_requests: false,
            next_eviction: None,
        }
    }

    // Messages from the client.

    /// Makes the answers to this many requests go out as one batch.
    pub fn open_batch(&mut self, requests: usize) -> Option<BatchKey> {
        self.responder.batches.open(requests)
    }

    /// Applies dedup, rates and guards to a message, and returns its entry for the send queue. With
    /// none, it has been answered or has joined a running call. `persist` is called once the rules
    /// have let it pass.
    pub fn admit(
        &mut self,
        incoming: Incoming,
        record: Option<Record>,
        persist: impl FnOnce(&mut Packet, &mut Context) -> Result<Option<Persisted>, Cause>,
        cx: &mut Context,
    ) -> Option<Box<Entry>> {
        let caller = self.responder.new_caller(&incoming, cx);
        let Incoming { mut packet, route, .. } = incoming;
        let mut call = Call::new(route, Some(caller));
        let record = if HAS_RULES { record } else { None };
        call.may_have_run_elsewhere = record.is_some_and(|it| !it.is_conclusive);
        let step = match record.map_or(Known::Nothing, |it| self.records.look_up(&it, cx)) {
            Known::Running(key) => {
                self.join(key, &mut call, cx);
                return None;
            }
            Known::Decided(decision) => Step::Done(decision),
            Known::Nothing if !HAS_RULES => Step::Done(Decision::Run),
            Known::Nothing => call.start_admission(&packet, record, cx),
        };
        let question = match step {
            Step::Done(Decision::Run) => None,
            Step::Done(decision) => {
                self.answer_instead(&mut call, decision, record.map(|it| it.name), cx);
                return None;
            }
            question => Some(question),
        };
        let persisted = match persist(&mut packet, cx) {
            Ok(persisted) => persisted,
            Err(cause) => {
                // A record in the store has not been read yet, so an earlier copy may have run.
                let outcome =
                    if question.is_some() { Outcome::Unknown } else { Outcome::NotExecuted };
                self.responder.fail_all(&mut call, Failure { cause, outcome }, cx);
                return None;
            }
        };
        let caller = &mut call.callers[0];
        if let Some(Persisted { expires, .. }) = persisted
            && caller.address.is_some()
        {
            caller.deadline = earliest([caller.deadline, Some(expires)]);
        }
        let mut is_tracked = caller.address.is_some() || caller.ack.is_some() || record.is_some();
        if is_request(&packet) && cx.codec.is_open_ended(&packet) && self.may_untrack(&call, cx) {
            // Its reply may never come, so nothing waits for one. If it comes, it passes as it is.
            packet.kind = Kind::Notification;
            self.has_untracked_requests = true;
            is_tracked = false;
        }
        let (durable, throttle) = (persisted.map(|it| it.id), call.throttle(cx));
        let watched = call.watched();
        let call = is_tracked.then(|| self.track(call, &packet, record, question, cx));
        Some(Box::new(Entry { packet, call, durable, throttle, watched }))
    }

    /// Answers a message with an error, without admitting it.
    #[cold]
    pub fn refuse(&mut self, incoming: Incoming, failure: Failure, cx: &mut Context) {
        let caller = self.responder.new_caller(&incoming, cx);
        self.responder.fail_all(&mut Call::new(incoming.route, Some(caller)), failure, cx);
    }

    /// Answers a message in the server's place, without admitting it.
    pub fn answer(&mut self, incoming: &Incoming, reply: Option<Packet>, cx: &mut Context) {
        let caller = self.responder.new_caller(incoming, cx);
        let answer = reply.zip(caller.address.as_ref()).map(|(it, to)| cx.codec.readdress(&it, to));
        self.responder.send(caller, answer, None, Source::Sidecar, cx);
        self.flush(cx);
    }

    /// Opens a call whose reply nobody waits for.
    pub fn open_unattended(&mut self, route: Matched) -> CallKey {
        let key = self.table.new_key();
        self.table.put(key, Call::new(route, None));
        key
    }

    fn track(
        &mut self,
        mut call: Box<Call>,
        request: &Packet,
        record: Option<Record>,
        question: Option<Step>,
        cx: &mut Context,
    ) -> CallKey {
        let key = self.table.new_key();
        if let Some(record) = record {
            self.records.start(&record, key);
        }
        if (question.is_some() || call.route.idempotent)
            && self.table.request_bytes() + packet_len(request) <= cx.rules.limits.buffer
        {
            call.request = Some(Box::new(request.clone()));
        }
        if let Some(question) = question {
            call.ask_store(key, question, cx);
        }
        self.table.put(key, call);
        key
    }

    #[cold]
    fn join(&mut self, key: CallKey, duplicate: &mut Call, cx: &mut Context) {
        match self.table.take(key) {
            Some(mut call) if !call.is_streaming => {
                duplicate.mark_as_duplicate();
                call.callers.append(&mut duplicate.callers);
                self.table.put(key, call);
            }
            // The duplicate has missed the first items of a stream.
            call => {
                let decision = Decision::for_duplicate(ClaimResult::Executed);
                self.answer_instead(duplicate, decision, None, cx);
                if let Some(call) = call {
                    self.table.put(key, call);
                }
            }
        }
    }

    /// Takes the store's answer to a look-up, a claim or a wait.
    pub fn handle_claim(
        &mut self,
        key: CallKey,
        claim: Claim,
        result: ClaimResult,
        cx: &mut Context,
    ) {
        let is_won = result == ClaimResult::Won;
        let Some(mut call) = self.table.take(key) else {
            if is_won {
                cx.emit(Action::Settle(claim, Settlement::Released));
            }
            return;
        };
        let Some(step) = call.resume_admission(result, cx) else {
            return self.table.put(key, call);
        };
        if is_won {
            self.records.note_claim_won();
        }
        match step {
            // A follower left the send queue, so as not to hold up the requests behind it.
            Step::Done(Decision::Run) if call.stage == Stage::Following => {
                call.stage = Stage::Queued;
                let Some(request) = call.request.as_deref() else {
                    return self.remove(key, call, Failure::not_executed(Cause::Overloaded), cx);
                };
                let entry = Entry::new(request.clone(), Some(key));
                cx.send_queue.push_entry(Entry {
                    throttle: call.throttle(cx),
                    watched: call.watched(),
                    ..entry
                });
            }
            Step::Done(Decision::Run) => call.stage = Stage::Queued,
            Step::Done(decision) => {
                let name = call.record.as_ref().map(|record| record.name);
                self.answer_instead(&mut call, decision, name, cx);
                return self.put_back(key, call, cx);
            }
            question => call.ask_store(key, question, cx),
        }
        self.table.put(key, call);
    }

    /// Answers every caller of a call that does not run.
    #[cold]
    fn answer_instead(
        &mut self,
        call: &mut Call,
        decision: Decision,
        name: Option<RecordName>,
        cx: &mut Context,
    ) {
        if decision.is_for_duplicate() {
            call.mark_as_duplicate();
        }
        let rejection = match decision {
            Decision::Run => return,
            Decision::Refuse(rejection) => rejection,
            Decision::Replay(saved) => match cx.codec.restore(Side::Server, saved) {
                Some(reply) => return self.reply(call, reply, name, cx),
                None => Failure::unknown(Cause::AlreadyExecuted).into(),
            },
        };
        if rejection.failure.cause == Cause::AlreadyExecuted && !call.has_request() {
            return self.responder.acknowledge(call, cx);
        }
        if rejection.closes_connection() && !cx.rules.observe {
            cx.closing.request(Reason::RateLimited);
        }
        while let Some(caller) = call.callers.pop_front() {
            self.responder.fail(call, caller, rejection.failure, &rejection.details, cx);
        }
    }

    // Writing to the server.

    /// Whether an entry at the head of the send queue has to stay there.
    pub fn is_blocked(&self, entry: &Entry, cx: &Context) -> bool {
        match entry.call.and_then(|key| self.table.get(key)).map(|call| call.stage) {
            Some(Stage::Claiming) => true,
            // An edge that may not change an id waits for the origin's answer, which frees it.
            Some(Stage::Queued) if cx.keeps_ids() => {
                self.holder_of(&entry.packet).is_some_and(|holder| holder.callers.is_empty())
            }
            _ => false,
        }
    }

    /// Whether an entry should still be written.
    pub fn is_wanted(&self, entry: &Entry) -> bool {
        entry.call.is_none_or(|key| self.table.get(key).is_some_and(|it| it.stage == Stage::Queued))
    }

    /// Notes that a call's message goes to the server now, and gives it the id that the server
    /// will see.
    pub fn write(
        &mut self,
        key: CallKey,
        packet: &mut Packet,
        cx: &mut Context,
    ) -> Result<(), Withdrawn> {
        let mut call = self.table.take(key).ok_or(Withdrawn)?;
        if call.stage != Stage::Queued {
            self.table.put(key, call);
            return Err(Withdrawn);
        }
        if self.is_order_in_doubt(packet) {
            let failure = Failure { cause: Cause::Busy, outcome: call.outcome() };
            self.fail_early(key, call, failure, cx);
            return Err(Withdrawn);
        }
        call.stage = Stage::Written;
        call.tries += 1;
        if is_request(packet) {
            if call.tries == 1 {
                self.reserve_id(key, &mut call, packet, cx);
            }
            call.replies_due += 1;
            if HAS_RULES && call.request.is_some() {
                call.plan_retry(packet, cx);
            }
            self.table.put(key, call);
        } else {
            self.records.settle(&mut call, Settlement::Executed, cx);
            self.responder.acknowledge(&mut call, cx);
            self.put_back(key, call, cx);
        }
        Ok(())
    }

    /// Gives the request a fresh id if a reply under its own could be taken for another's.
    fn reserve_id(&mut self, key: CallKey, call: &mut Call, request: &mut Packet, cx: &Context) {
        call.is_plain =
            call.record.is_none() && !call.route.idempotent && call.route.durable.is_none();
        for tries in 0..RENUMBER_TRIES {
            let is_usable = match self.holder_of(request) {
                // If both are left as they are, a server that checks ids still sees the repeat.
                Some(holder) => {
                    let is_awaited = holder.callers.iter().any(|it| self.responder.is_present(it));
                    call.is_plain && holder.is_plain && is_awaited
                }
                // Any id of the client's may be that of a call which has been forgotten.
                None => tries > 0 || !self.has_forgotten_calls,
            };
            if is_usable || cx.rules.observe {
                break;
            }
            std::hint::cold_path();
            self.last_fresh_id = self.last_fresh_id.wrapping_add(1);
            let Some(fresh) = cx.codec.renumber(request, self.last_fresh_id) else { break };
            *request = fresh;
            call.is_plain = false;
        }
        call.wire_id.clone_from(&request.id);
        if let Some(id) = &request.id {
            self.table.reserve_id(id.clone(), key);
        }
    }

    /// The call whose reply would be the next under this request's id.
    fn holder_of(&self, request: &Packet) -> Option<&Call> {
        self.table.get(self.table.holder_of(request.id.as_ref()?)?)
    }

    /// Notes that a call's envelope was sent again. The server may repeat its reply.
    pub fn note_resent(&mut self, key: CallKey) {
        let Some(mut call) = self.table.take(key) else { return };
        call.tries += 1;
        call.replies_due += 1;
        call.is_plain = false;
        self.table.put(key, call);
    }

    /// Says how many replies a restarted server owes. Those of the lost connection never come.
    pub fn set_replies_due(&mut self, key: CallKey, count: u32, cx: &mut Context) {
        let Some(mut call) = self.table.take(key) else { return };
        call.replies_due = count;
        self.put_back(key, call, cx);
    }

    // Messages from the server.

    /// The call that a reply with this id answers.
    pub fn find(&self, id: &Id) -> Option<CallKey> {
        self.table.holder_of(id)
    }

    /// Whether a reply to no call goes to the client. A second answer does less harm than a lost one.
    pub fn passes_unknown_replies(&self) -> bool {
        self.has_untracked_requests || !self.has_forgotten_calls
    }

    /// Takes a call's reply, or an item of its stream.
    pub fn handle_reply(&mut self, key: CallKey, reply: Packet, cx: &mut Context) {
        let Some(mut call) = self.table.take(key) else { return };
        call.stop_retrying();
        call.expires_at = None;
        if reply.kind == Kind::StreamItem {
            call.is_streaming = true;
            for caller in &mut call.callers {
                caller.deadline = None;
            }
            self.responder.stream(&call, &reply, cx);
            return self.table.put(key, call);
        }
        call.replies_due = call.replies_due.saturating_sub(1);
        // A repeat of an old reply says nothing about the balance now.
        if !call.has_reply {
            call.has_reply = true;
            call.spend = None;
            cx.observe_balances(&reply);
        }
        match self.unproven {
            Some(_) => self.match_by_order(key, call, reply, cx),
            None => self.conclude(key, call, reply, cx),
        }
    }

    /// Starts to collect the members of a batch from the server, or adds one that is no reply.
    pub fn gather(&mut self, member: Option<Packet>) {
        self.responder.batches.gather(member);
    }

    /// The members that the client gets in the place of the server's batch.
    pub fn end_gathering(&mut self) -> Vec<Packet> {
        self.responder.batches.end_gathering()
    }

    fn conclude(&mut self, key: CallKey, mut call: Box<Call>, reply: Packet, cx: &mut Context) {
        let name = self.records.store_reply(&mut call, &reply, cx);
        self.reply(&mut call, reply, name, cx);
        self.put_back(key, call, cx);
    }

    fn reply(
        &mut self,
        call: &mut Call,
        reply: Packet,
        name: Option<RecordName>,
        cx: &mut Context,
    ) {
        // Of several copies, the last is the one that the client still waits for.
        if let (Some(name), Some(caller)) = (name, call.callers.back())
            && self.responder.is_present(caller)
        {
            self.records.watch_delivery(name, call, caller, cx);
        }
        self.responder.reply(call, reply, cx);
    }

    /// Takes a reply without an id, which was matched to the oldest call of its route.
    #[inline(never)]
    fn match_by_order(
        &mut self,
        key: CallKey,
        mut call: Box<Call>,
        reply: Packet,
        cx: &mut Context,
    ) {
        let (Some(unproven), Some(route)) = (&mut self.unproven, call.wire_id.clone()) else {
            return self.conclude(key, call, reply, cx);
        };
        self.table.release_id(route.clone(), key);
        if self.table.holder_of(&route).is_none() {
            for (key, reply) in unproven.resolve(&route) {
                let Some(mut proven) = self.table.take(key) else { continue };
                proven.replies_due = 0;
                self.conclude(key, proven, reply, cx);
            }
            return self.conclude(key, call, reply, cx);
        }
        // An origin answers every request, so an edge is never in doubt.
        let is_late = call.callers.front().is_none_or(|caller| caller.is_duplicate);
        if is_late && !(cx.linked.server || cx.rules.observe) {
            unproven.doubt(&route);
        }
        let is_doubted = unproven.is_doubted(&route);
        let overloaded = Failure::unknown(Cause::Overloaded);
        if call.record.is_none() && !is_doubted {
            self.conclude(key, call, reply, cx);
        } else {
            let has_room = unproven.bytes() + packet_len(&reply) <= cx.rules.limits.buffer;
            if has_room {
                unproven.push(&route, key, reply.clone());
            }
            // The first caller is answered now, since without a proxy it would have got this reply
            // too. Duplicates wait for the proof.
            let waiting = call.callers.split_off(usize::from(!is_doubted).min(call.callers.len()));
            self.responder.reply(&mut call, reply, cx);
            call.callers = waiting;
            if has_room {
                call.replies_due = 1;
                self.await_late_reply(&mut call, cx);
                self.put_back(key, call, cx);
            } else {
                self.remove(key, call, overloaded, cx);
            }
        }
        // Callers that wait for a proof hold up the answers behind theirs, which has its limit.
        if self.responder.ordered_bytes() >= cx.rules.limits.buffer
            && let Some(unproven) = &mut self.unproven
        {
            for (key, _) in unproven.take(&route) {
                let Some(call) = self.table.take(key) else { continue };
                self.remove(key, call, overloaded, cx);
            }
        }
    }

    /// Whether a request has timed out whose reply may have gone to an earlier one. Either the server
    /// is slow or it ignored that one, and the next reply would not tell which.
    fn is_order_in_doubt(&self, request: &Packet) -> bool {
        let (Some(unproven), Some(route)) = (&self.unproven, &request.id) else { return false };
        unproven.is_doubted(route)
            && self.holder_of(request).is_some_and(|holder| holder.expires_at.is_some())
    }

    // Time, limits and lost connections.

    pub fn deadline(&self) -> Option<Instant> {
        let first = self.table.next_deadline().map(|(deadline, _)| deadline);
        earliest([first, self.records.deadline(), self.next_eviction])
    }

    #[inline(never)]
    pub fn handle_timeout(&mut self, cx: &mut Context) {
        while let Some((deadline, key)) = self.table.next_deadline()
            && deadline <= cx.now
            && let Some(mut call) = self.table.take(key)
        {
            self.expire(key, &mut call, cx);
            self.put_back(key, call, cx);
        }
        self.records.handle_timeout(cx.now);
        self.next_eviction.take_if(|at| *at <= cx.now);
    }

    fn expire(&mut self, key: CallKey, call: &mut Call, cx: &mut Context) {
        let now = cx.now;
        let has_expired = call.expires_at.take_if(|at| *at <= now).is_some();
        let is_due = |it: &mut Caller| has_expired || it.deadline.is_some_and(|at| at <= now);
        while let Some(caller) = call.callers.pop_front_if(is_due) {
            // A duplicate that still waits keeps the request on its way to the server.
            let outcome = if call.callers.is_empty() { call.outcome() } else { Outcome::Unknown };
            self.responder.fail(call, caller, Failure { cause: Cause::Timeout, outcome }, &[], cx);
            call.spend = None;
            if call.tries > 0 && !has_expired {
                self.await_late_reply(call, cx);
            }
        }
        if call.resend_at.take_if(|at| *at <= now).is_some()
            && let Some(request) = call.request.as_deref()
            && !call.callers.is_empty()
            && cx.shared.retry_budget.spend(now)
        {
            call.stage = Stage::Queued;
            cx.emit(Action::Resent);
            cx.send_queue.push_entry(Entry::new(request.clone(), Some(key)));
        }
        if has_expired && self.unproven.is_none() {
            self.records.settle(call, Settlement::Unknown, cx);
        } else if has_expired && !cx.linked.server {
            // If it kept its position, each later request would get the next one's reply.
            call.replies_due = 0;
        }
    }

    fn await_late_reply(&self, call: &mut Call, cx: &Context) {
        let wait = match &call.record {
            _ if self.unproven.is_some() => ORDERED_LATE_REPLY_WAIT,
            Some(_) => LATE_REPLY_WAIT,
            None => call.route.timeout.unwrap_or(LATE_REPLY_WAIT),
        };
        call.expires_at.get_or_insert(cx.now + wait);
    }

    /// Whether the client's next message has to wait.
    pub fn is_full(&self, cx: &Context) -> bool {
        self.pending() >= cx.rules.limits.pending || self.responder.is_client_flooded(cx)
    }

    /// At `limits.pending`, gives up on old requests, at most half of all. A pause is all that a
    /// long pipeline needs, but a server that leaves requests unanswered would make it last.
    pub fn evict_if_full(&mut self, cx: &mut Context) {
        let limit = cx.rules.limits.pending;
        if self.pending() < limit || cx.sides.server.is_away() || self.next_eviction.is_some() {
            return;
        }
        std::hint::cold_path();
        self.next_eviction = Some(cx.now + EVICTION_INTERVAL);
        for key in self.table.keys() {
            let first = self.table.get(key).and_then(|call| call.callers.front());
            if first.is_some_and(|caller| cx.now >= caller.started + EVICTION_AGE)
                && self.pending() > limit / 2
                && let Some(mut call) = self.table.take(key)
            {
                if call.is_plain && self.may_untrack(&call, cx) {
                    // The server's reply is still its answer, and will pass as it is.
                    self.has_untracked_requests = true;
                    call.callers.clear();
                    call.replies_due = 0;
                }
                let failure = Failure { cause: Cause::Overloaded, outcome: call.outcome() };
                self.fail_early(key, call, failure, cx);
            }
        }
    }

    /// Whether a request can do without a call, and get the server's reply as it comes. That is so
    /// if it has no timeout, and no rule, envelope, batch or later connection needs it.
    fn may_untrack(&self, call: &Call, cx: &Context) -> bool {
        let is_alone =
            |it: &Caller| it.deadline.is_none() && it.batch.is_none() && it.ack.is_none();
        call.callers.len() == 1
            && call.callers.iter().all(is_alone)
            && call.record.is_none()
            && !call.callers[0].has_record_at_origin(cx)
            && !call.route.needs_reply()
            && self.unproven.is_none()
            && !self.outlives_connections
    }

    /// Fails a call's callers ahead of their deadline. Its reply may still come.
    pub fn give_up(&mut self, key: CallKey, failure: Failure, cx: &mut Context) {
        if let Some(call) = self.table.take(key) {
            self.fail_early(key, call, failure, cx);
        }
    }

    #[cold]
    fn fail_early(
        &mut self,
        key: CallKey,
        mut call: Box<Call>,
        failure: Failure,
        cx: &mut Context,
    ) {
        self.responder.fail_all(&mut call, failure, cx);
        call.spend = None;
        self.await_late_reply(&mut call, cx);
        self.put_back(key, call, cx);
    }

    /// Fails every request, since the client is about to be sent its close. The calls stay, so that
    /// those still queued go out and late replies reach the store.
    pub fn fail_requests(&mut self, cx: &mut Context) {
        for key in self.table.keys() {
            let Some(mut call) = self.table.take(key) else { continue };
            if call.has_request() {
                self.responder.fail_all(&mut call, Failure::unknown(cx.closing.cause()), cx);
            }
            self.table.put(key, call);
        }
        self.flush(cx);
    }

    /// Fails every call, since no reply can come any more.
    pub fn abandon(&mut self, cx: &mut Context) {
        for key in self.table.keys() {
            let Some(call) = self.table.take(key) else { continue };
            let failure = Failure { cause: cx.closing.cause(), outcome: call.outcome() };
            self.remove(key, call, failure, cx);
        }
    }

    /// Queues again what a lost server had taken, where that is safe, and fails the rest. A call
    /// whose envelope `is_unacked` is left to that.
    pub fn handle_server_lost(&mut self, is_unacked: impl Fn(CallKey) -> bool, cx: &mut Context) {
        let mut again = Vec::new();
        for key in self.table.keys() {
            let Some(mut call) = self.table.take(key) else { continue };
            if call.tries > 0 && !is_unacked(key) {
                match call.request.as_deref() {
                    Some(it) if call.route.idempotent && cx.shared.retry_budget.spend(cx.now) => {
                        again.push(Entry::new(it.clone(), Some(key)));
                    }
                    _ => {
                        self.remove(key, call, Failure::unknown(Cause::UpstreamUnavailable), cx);
                        continue;
                    }
                }
                call.stage = Stage::Queued;
                call.replies_due = 0;
                call.resend_at = None;
                cx.emit(Action::Resent);
            }
            self.table.put(key, call);
        }
        cx.send_queue.push_front(again);
    }

    /// The calls of a held session's lost client run on, but their answers go to nobody.
    pub fn handle_client_lost(&mut self) {
        self.responder.forget_client();
    }

    /// Notes that the client's link is back.
    pub fn handle_outage(&mut self, outage: Outage, cx: &mut Context) {
        self.records.note_outage(outage, cx);
    }

    /// Notes an event that shows whether earlier replies have reached the client.
    pub fn update_deliveries(&mut self, cx: &mut Context, event: impl FnOnce(&mut Deliveries)) {
        self.records.update_deliveries(cx, event);
    }

    /// Keeps a call while someone waits for it or a reply may still come.
    fn put_back(&mut self, key: CallKey, mut call: Box<Call>, cx: &mut Context) {
        let failure = Failure::unknown(Cause::Overloaded);
        if !call.callers.is_empty() {
            return self.table.put(key, call);
        }
        if call.replies_due == 0 {
            return self.remove(key, call, failure, cx);
        }
        call.stop_retrying();
        self.table.put(key, call);
        // Matching by order needs every position, and an origin frees each id by its answer.
        if self.unproven.is_none()
            && !cx.keeps_ids()
            && let Some(key) = self.table.surplus_abandoned(cx.rules.limits.pending)
            && let Some(call) = self.table.take(key)
        {
            self.has_forgotten_calls = true;
            self.remove(key, call, failure, cx);
        }
    }

    /// Drops a call. Any caller that still waits gets `failure`.
    fn remove(&mut self, key: CallKey, mut call: Box<Call>, failure: Failure, cx: &mut Context) {
        self.responder.fail_all(&mut call, failure, cx);
        let settlement = if call.tries == 0 { Settlement::Released } else { Settlement::Unknown };
        self.records.settle(&mut call, settlement, cx);
        if let Some(id) = call.wire_id {
            if let Some(unproven) = &mut self.unproven
                && !call.has_reply
            {
                unproven.resolve(&id);
            }
            self.table.release_id(id, key);
        }
    }

    /// Sends the answers that have waited for the rest of their batch or envelope.
    #[inline]
    pub fn flush(&mut self, cx: &mut Context) {
        self.responder.flush(cx);
    }

    // Questions.

    /// The acks that the client's envelopes are owed, which go out with the answers.
    pub fn client_acks(&self) -> Option<&ClientAcks> {
        self.responder.acks.as_deref()
    }

    pub fn client_acks_mut(&mut self) -> Option<&mut ClientAcks> {
        self.responder.acks.as_deref_mut()
    }

    pub fn contains(&self, key: CallKey) -> bool {
        self.table.get(key).is_some()
    }

    /// Whether a call still has a caller to answer.
    pub fn is_awaited(&self, key: CallKey) -> bool {
        self.table.get(key).is_some_and(|call| !call.callers.is_empty())
    }

    pub fn is_durable(&self, key: CallKey) -> bool {
        self.table.get(key).is_some_and(|call| call.route.durable.is_some())
    }

    pub fn has_open_claims(&self) -> bool {
        self.records.has_open_claims()
    }

    /// How many callers have no answer yet.
    pub fn pending(&self) -> usize {
        self.table.callers()
    }

    /// The requests that have no answer yet, oldest first.
    pub fn awaited(&self, now: Instant) -> impl Iterator<Item = Awaited> {
        let calls = self.table.keys().into_iter().filter_map(|key| self.table.get(key));
        calls.flat_map(move |call| {
            call.callers.iter().filter_map(move |caller| {
                Some(Awaited {
                    id: caller.address.as_ref()?.id().clone(),
                    route: call.route.clone(),
                    stage: call.stage.label(),
                    waited: now - caller.started,
                    tries: call.tries,
                })
            })
        })
    }

    /// The size of the answers that wait for the rest of their batch.
    pub fn batched_bytes(&self) -> usize {
        self.responder.batches.bytes()
    }

    /// The size of the answers that wait for earlier ones, where replies carry no id.
    pub fn ordered_bytes(&self) -> usize {
        self.responder.ordered_bytes()
    }

    /// What the calls take beside the requests and answers.
    pub fn overhead_bytes(&self) -> usize {
        self.table.overhead_bytes()
    }

    /// The size of all the requests and answers that are kept here.
    pub fn bytes(&self) -> usize {
        self.table.request_bytes()
            + self.records.bytes()
            + self.batched_bytes()
            + self.ordered_bytes()
            + self.unproven.as_ref().map_or(0, |unproven| unproven.bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        rules::Route,
        session::testing::{context, packet, route, sent_to},
    };

    fn admit(calls: &mut Calls, text: &str, cx: &mut Context) -> Entry {
        let packet = packet(Side::Client, text, cx);
        let route = cx.route_of(&packet);
        let incoming = Incoming { packet, route, batch: None, sequence_number: None };
        *calls.admit(incoming, None, |_, _| Ok(None), cx).unwrap()
    }

    #[test]
    fn a_reply_after_the_timeout_is_no_second_answer() {
        let timeout = Some(Duration::from_secs(1));
        let cx = &mut context("json-rpc", route("buy", Route { timeout, ..Route::default() }));
        let mut calls = Calls::new(false, cx);
        let Entry { packet: mut request, call, .. } =
            admit(&mut calls, r#"{"method":"buy","id":1}"#, cx);
        calls.write(call.unwrap(), &mut request, cx).unwrap();
        cx.now = calls.deadline().unwrap();
        calls.handle_timeout(cx);
        calls.handle_reply(call.unwrap(), packet(Side::Server, r#"{"result":1,"id":1}"#, cx), cx);
        let answers = sent_to(Side::Client, cx);
        assert!(matches!(&answers[..], [error] if error.contains("unknown")), "{answers:?}");
        assert!(!calls.contains(call.unwrap()));
    }

    #[test]
    fn only_a_request_that_was_never_written_is_not_executed() {
        let cx = &mut context("json-rpc", |_| {});
        let mut calls = Calls::new(false, cx);
        let mut written = admit(&mut calls, r#"{"method":"buy","id":1}"#, cx);
        let mut queued = admit(&mut calls, r#"{"method":"buy","id":2}"#, cx);
        calls.write(written.call.unwrap(), &mut written.packet, cx).unwrap();
        calls.abandon(cx);
        let answers = sent_to(Side::Client, cx);
        assert!(answers[0].contains("unknown") && answers[1].contains("not_executed"));
        assert!(calls.write(queued.call.unwrap(), &mut queued.packet, cx).is_err());
    }
}

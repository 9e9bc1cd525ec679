//! Takes a session's requests through their [`Admission`], and keeps their records, in the
//! session's cache or in the store.

use std::time::Instant;

use rand::RngExt;

use super::{
    Action, Matched, Session,
    cache::State,
    gate::Entry,
    pending::{Call, CallKey, Caller, Stage},
};
use crate::{
    message::{
        Cause, Claim, ClaimResult, DOUBLE_TAP, Digest, Failure, Outcome, Settlement, Side,
        Unprotected,
    },
    protocol::{Kind, Packet},
    rules::{
        Admission, Decision, DedupBy, Deliveries, Guards, OverRate, RateCheck, RecordName, Step,
        Window,
    },
};

/// The note that a request is running or has run.
#[derive(Debug)]
pub(super) struct Record {
    pub name: RecordName,
    home: Home,
}

#[derive(Debug)]
enum Home {
    Session,
    /// The admission is there once it has started.
    Store(Option<Admission>),
}

impl Record {
    pub fn in_store(name: RecordName) -> Self {
        Self { name, home: Home::Store(None) }
    }

    fn admission(&mut self) -> Option<&mut Admission> {
        match &mut self.home {
            Home::Store(admission) => admission.as_mut(),
            Home::Session => None,
        }
    }
}

impl Session {
    /// The record that this message's route asks for.
    pub(super) fn record_for(&mut self, packet: &Packet, route: &Matched) -> Option<Record> {
        let dedup = route.dedup.as_ref()?;
        if packet.kind == Kind::Unknown {
            return None;
        }
        let content = self.codec.canonical_content(packet, &dedup.ignore.fields);
        let former_content = self.codec.former_content(packet).unwrap_or(content);
        let key = match &dedup.by {
            DedupBy::Content => Some([content, former_content]),
            DedupBy::Id => (packet.id.as_ref())
                .map(|id| [Digest::of([b"id", &id.to_bytes()[..], content.as_ref()]); 2]),
            DedupBy::Field(path) => (self.codec.field(packet, path))
                .map(|value| [Digest::of([b"field", packet.route(), &value.to_bytes()]); 2]),
        };
        let Some([key, former_key]) = key else {
            self.actions.push_back(Action::Unprotected(Unprotected::KeyMissing));
            return None;
        };
        let window = match dedup.window {
            // Nobody retries a notification for want of a reply.
            Window::UntilSeen if packet.kind != Kind::Request || packet.id.is_none() => {
                Window::Fixed(DOUBLE_TAP)
            }
            window => window,
        };
        let name = RecordName::new(self.scoped(packet, key), content, window)
            .or_former(self.scoped(packet, former_key), former_content);
        if matches!(dedup.by, DedupBy::Id) {
            return Some(Record { name, home: Home::Session });
        }
        if self.player_behind(packet).is_none() {
            self.actions.push_back(Action::Unprotected(Unprotected::NoPlayer));
        }
        Some(self.lasting_record(packet, name))
    }

    /// Confines a key to the player, if there is one, and to the path that the client opened.
    pub(super) fn scoped(&self, packet: &Packet, key: Digest) -> Digest {
        let player = self.player_behind(packet);
        player.map_or(key, |id| Digest::of([self.shared.scope, self.path, id, key]))
    }

    /// A record that follows the player, if there is one, to other connections.
    pub(super) fn lasting_record(&self, packet: &Packet, name: RecordName) -> Record {
        match self.player_behind(packet) {
            Some(_) => Record::in_store(name),
            None => Record { name, home: Home::Session },
        }
    }

    /// Deals with a call that this session knows as a duplicate, and hands back any other.
    pub(super) fn absorb_duplicate(
        &mut self,
        mut call: Box<Call>,
        now: Instant,
    ) -> Option<Box<Call>> {
        let Some(record) = call.record.as_deref() else { return Some(call) };
        if self.cache.bytes() >= self.rules.limits.cache {
            self.cache.sweep(now);
        }
        match self.cache.find(&record.name.claim, now) {
            Some(State::Running(key)) => self.join(key, call, now),
            Some(State::Settled(found)) => {
                self.answer_instead(&mut call, Decision::for_duplicate(found), now);
            }
            None if self.cache.bytes() >= self.rules.limits.cache => {
                let outcome = match record.home {
                    Home::Session => Outcome::NotExecuted,
                    // The store has not been asked whether an earlier copy ran.
                    Home::Store(_) => Outcome::Unknown,
                };
                self.fail_callers(&mut call, Failure { cause: Cause::Overloaded, outcome }, now);
            }
            None => return Some(call),
        }
        None
    }

    fn join(&mut self, key: CallKey, mut duplicate: Box<Call>, now: Instant) {
        let Some(mut call) = self.pending.take(key) else { return };
        if call.streaming {
            // It has missed the first items.
            let decision = Decision::for_duplicate(ClaimResult::Executed);
            self.answer_instead(&mut duplicate, decision, now);
        }
        let callers = duplicate.callers.into_iter();
        call.callers.extend(callers.map(|caller| Caller { duplicate: true, ..caller }));
        self.pending.put(key, call);
    }

    /// The first step for a call that this session does not know as a duplicate.
    pub(super) fn start_admission(&mut self, call: &mut Call, now: Instant) -> Step {
        let rate = match call.route.rate {
            Some(limit) if self.throttle(&call.route).is_none() => {
                Some(RateCheck::new(self.player.get_or_insert_default().clone(), limit))
            }
            _ => None,
        };
        let draining = self.draining && call.callers.iter().any(|it| it.address.is_some());
        let guards = Guards { draining, spend: call.spend.as_deref_mut() };
        match call.record.as_deref_mut() {
            Some(Record { name, home: Home::Store(admission) }) => {
                admission.insert(Admission::new(vec![*name], rate)).start(guards, now)
            }
            _ => Admission::new(Vec::new(), rate).start(guards, now),
        }
    }

    /// Takes the store's answer to an [`Action::LookUp`], [`Action::Claim`] or [`Action::Wait`].
    pub fn handle_claim(&mut self, key: CallKey, claim: Claim, result: ClaimResult, now: Instant) {
        let Some(mut call) = self.pending.take(key) else {
            if result == ClaimResult::Won {
                self.actions.push_back(Action::Settle(claim, Settlement::Released));
            }
            return;
        };
        let draining = self.draining && call.callers.iter().any(|it| it.address.is_some());
        let Some(admission) = call.record.as_deref_mut().and_then(Record::admission) else {
            return self.pending.put(key, call);
        };
        self.claims_held += usize::from(result == ClaimResult::Won);
        let guards = Guards { draining, spend: call.spend.as_deref_mut() };
        match admission.resume(result, guards, now) {
            Step::Done(Decision::Run) => self.run_claimed(key, call, now),
            Step::Done(decision) => {
                self.answer_instead(&mut call, decision, now);
                self.withdraw(key, call, now);
            }
            question => {
                self.ask_store(key, &mut call, question);
                self.pending.put(key, call);
            }
        }
        self.advance(now);
    }

    pub(super) fn ask_store(&mut self, key: CallKey, call: &mut Call, question: Step) {
        let (action, stage) = match question {
            Step::LookUp(claim) => (Action::LookUp(key, claim), Stage::Claiming),
            Step::Claim(claim) => (Action::Claim(key, claim), Stage::Claiming),
            Step::Wait(claim) => (Action::Wait(key, claim), Stage::Following),
            Step::Done(_) => return,
        };
        self.actions.push_back(action);
        if call.stage != Stage::Following {
            call.stage = stage;
        }
    }

    fn run_claimed(&mut self, key: CallKey, mut call: Box<Call>, now: Instant) {
        // A follower gave up its place in the queue, so as not to hold up the requests behind it.
        if std::mem::replace(&mut call.stage, Stage::Queued) == Stage::Following {
            let Some(request) = call.request.as_deref() else {
                self.fail_callers(&mut call, Failure::not_executed(Cause::Overloaded), now);
                return self.withdraw(key, call, now);
            };
            let throttle = self.throttle(&call.route);
            self.gate.push_entry(Entry::new(request.clone(), Some(key), throttle));
        }
        self.pending.put(key, call);
    }

    /// Answers a call that does not run.
    pub(super) fn answer_instead(&mut self, call: &mut Call, decision: Decision, now: Instant) {
        let rejection = match decision {
            Decision::Run => return,
            Decision::Refuse(rejection) => rejection,
            Decision::Replay(saved) => match self.codec.restore(Side::Server, saved) {
                Some(reply) => {
                    mark_as_duplicates(call);
                    self.follow_reply(call, call.record.as_ref().map(|it| it.name), now);
                    return self.answer_callers(call, reply, now);
                }
                None => Failure::unknown(Cause::AlreadyExecuted).into(),
            },
        };
        match rejection.failure.cause {
            Cause::AlreadyExecuted if call.callers.iter().all(|it| it.address.is_none()) => {
                mark_as_duplicates(call);
                return self.acknowledge_callers(call, now);
            }
            Cause::RateLimited if !self.rules.observe => {
                self.over_rate |= call.route.rate.is_some_and(|it| it.over == OverRate::Close);
            }
            _ => {}
        }
        while let Some(caller) = call.callers.pop_front() {
            self.fail(call, caller, rejection.failure, &rejection.details, now);
        }
    }

    /// The route, if its messages wait for their token at the head of the queue.
    pub(super) fn throttle(&self, route: &Matched) -> Option<Matched> {
        (route.rate?.over == OverRate::Delay && !self.rules.observe).then(|| route.clone())
    }

    /// Keeps a reply for later duplicates, unless the route says that it means "it did not happen".
    pub(super) fn record_reply(&mut self, call: &mut Call, reply: &Packet, now: Instant) {
        let Some(name) = call.record.as_ref().map(|record| record.name) else { return };
        if reply.kind == Kind::StreamItem {
            return;
        }
        let settlement = match &call.route.release {
            Some(release) if self.codec.holds(reply, release) => {
                return self.settle(call, Settlement::Released, now);
            }
            _ if call.streaming => Settlement::Executed,
            _ => Settlement::Replied(self.codec.save(reply)),
        };
        self.settle(call, settlement, now);
        self.follow_reply(call, Some(name), now);
    }

    pub(super) fn settle(&mut self, call: &mut Call, settlement: Settlement, now: Instant) {
        let Some(mut record) = call.record.take() else { return };
        let claim = record.name.claim;
        let Some(admission) = record.admission() else {
            return self.cache.settle(&claim, settlement, self.rules.limits.cache, now);
        };
        self.cache.remove(claim.key);
        for (claim, settlement) in admission.settle(settlement) {
            self.claims_held -= 1;
            self.actions.push_back(Action::Settle(claim, settlement));
        }
    }

    /// Starts to watch whether the client sees a recorded reply that it is about to be sent.
    fn follow_reply(&mut self, call: &Call, name: Option<RecordName>, now: Instant) {
        let Some(claim) = name.and_then(|name| name.awaiting_delivery()) else { return };
        // Of several copies, the last is the one that the client still waits for.
        let Some(caller) = call.callers.back() else { return };
        let is_present = caller.connection == self.connection && self.is_listening(Side::Client);
        if !is_present || self.lanes.client.is_backed_up() {
            return;
        }
        let asked = match self.last_outage.as_deref() {
            // A client gives up on a request that has waited in an outage, but not on its retry.
            Some(outage) if !caller.duplicate => outage.earliest_send(caller.started),
            // A stream has shown the client that its request runs.
            _ if call.streaming => now,
            _ => caller.started,
        };
        if self.deliveries.is_none() {
            self.deliveries = Some(Box::new(Deliveries::new(self.rng.random())));
        }
        self.update_deliveries(now, |deliveries| deliveries.reply_sent(claim, asked, now));
    }

    /// Passes on what an event shows about earlier replies to the keepers of their records.
    pub(super) fn update_deliveries(&mut self, now: Instant, event: impl FnOnce(&mut Deliveries)) {
        let Some(deliveries) = &mut self.deliveries else { return };
        event(deliveries);
        while let Some((claim, delivery)) = deliveries.poll_news() {
            if self.cache.has_settled(&claim) {
                self.cache.note_delivery(&claim, delivery, now);
            } else if self.player_id.is_some() {
                self.actions.push_back(Action::Delivery(claim, delivery));
            }
        }
    }
}

fn mark_as_duplicates(call: &mut Call) {
    for caller in &mut call.callers {
        caller.duplicate = true;
    }
}

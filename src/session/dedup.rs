//! Tells a duplicate from a new request, in the session's cache or in the store.

use std::time::{Duration, Instant};

use super::{
    Action, DedupBy, Matched, Session,
    cache::State,
    gate::Entry,
    pending::{Call, CallKey, Caller, Stage},
};
use crate::{
    message::{Cause, Claim, ClaimResult, Digest, Failure, Settlement, Side},
    protocol::{Kind, Packet},
};

/// The note that a request is running or has run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub claim: Claim,
    pub home: Home,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Home {
    Session,
    /// In the store, and not ours to settle.
    Store,
    /// In the store, under a claim that this session won.
    Won,
}

impl Session {
    /// The record that this message's route asks for. One without its key field has none.
    pub(super) fn record_for(&self, packet: &Packet, route: &Matched) -> Option<Record> {
        let dedup = route.dedup.as_ref().filter(|_| packet.kind != Kind::Unknown)?;
        let content = self.codec.content(packet);
        let name = match &dedup.by {
            DedupBy::Id => {
                Digest::of([b"id", &packet.id.as_ref()?.to_bytes()[..], content.as_ref()])
            }
            DedupBy::Content => content,
            DedupBy::Field(path) => {
                Digest::of([b"field", packet.route(), &self.codec.field(packet, path)?.to_bytes()])
            }
        };
        Some(self.record(packet, name, content, dedup.window, !matches!(dedup.by, DedupBy::Id)))
    }

    /// A `lasting` record follows the player, if there is one, to other connections to this path.
    pub(super) fn record(
        &self,
        packet: &Packet,
        name: Digest,
        fingerprint: Digest,
        window: Duration,
        lasting: bool,
    ) -> Record {
        let player = self.player_behind(packet);
        let key = player.map_or(name, |id| Digest::of([self.shared.scope, self.path, id, name]));
        let home = if lasting && player.is_some() { Home::Store } else { Home::Session };
        Record { claim: Claim { key, fingerprint, window }, home }
    }

    /// Deals with a call that this session knows as a duplicate, and hands back any other.
    pub(super) fn absorb_duplicate(
        &mut self,
        mut call: Box<Call>,
        now: Instant,
    ) -> Option<Box<Call>> {
        let Some(record) = call.record.as_deref() else { return Some(call) };
        match self.cache.find(&record.claim, now) {
            Some(State::Running(key)) => self.join(key, call, now),
            Some(State::Settled(result)) => self.answer_from_record(&mut call, result, now),
            None if self.cache.bytes() >= self.rules.limits.cache => {
                self.fail_callers(&mut call, Failure::not_executed(Cause::Overloaded), now);
            }
            None => return Some(call),
        }
        None
    }

    fn join(&mut self, key: CallKey, mut duplicate: Box<Call>, now: Instant) {
        let Some(mut call) = self.pending.take(key) else { return };
        if call.streaming {
            // It has missed the first items.
            self.answer_from_record(&mut duplicate, ClaimResult::Executed, now);
        }
        let callers = duplicate.callers.into_iter();
        call.callers.extend(callers.map(|caller| Caller { duplicate: true, ..caller }));
        self.pending.put(key, call);
    }

    /// Takes the store's answer to an [`Action::Claim`] or an [`Action::Wait`].
    pub fn handle_claim(&mut self, key: CallKey, claim: Claim, result: ClaimResult, now: Instant) {
        let Some(mut call) = self.pending.take(key) else {
            if result == ClaimResult::Won {
                self.actions.push_back(Action::Settle(claim, Settlement::Released));
            }
            return;
        };
        match result {
            ClaimResult::Won => self.run_claimed(key, call, claim, now),
            ClaimResult::Running => {
                call.stage = Stage::Following;
                self.actions.push_back(Action::Wait(key, claim));
                self.pending.put(key, call);
            }
            result => {
                self.answer_from_record(&mut call, result, now);
                self.withdraw(key, call, now);
            }
        }
        self.advance(now);
    }

    fn run_claimed(&mut self, key: CallKey, mut call: Box<Call>, claim: Claim, now: Instant) {
        call.record = Some(Box::new(Record { claim, home: Home::Won }));
        self.claims_held += 1;
        let followed = std::mem::replace(&mut call.stage, Stage::Queued) == Stage::Following;
        if followed && call.request.is_none() {
            self.fail_callers(&mut call, Failure::not_executed(Cause::Overloaded), now);
            return self.withdraw(key, call, now);
        }
        if !self.clear_to_run(&mut call, now) {
            return self.withdraw(key, call, now);
        }
        // A follower gave up its place in the queue, so as not to hold up the requests behind it.
        if let Some(request) = call.request.as_deref().filter(|_| followed) {
            self.gate.push_entry(Entry::new(
                request.clone(),
                Some(key),
                self.throttle(&call.route),
            ));
        }
        self.pending.put(key, call);
    }

    fn answer_from_record(&mut self, call: &mut Call, result: ClaimResult, now: Instant) {
        call.callers.iter_mut().for_each(|caller| caller.duplicate = true);
        let notification = call.callers.iter().all(|caller| caller.address.is_none());
        let failure = match result {
            ClaimResult::Replied(saved) => match self.codec.restore(Side::Server, saved) {
                Some(reply) => return self.answer_callers(call, reply, now),
                None => Failure::unknown(Cause::AlreadyExecuted),
            },
            ClaimResult::Executed if notification => return self.acknowledge_callers(call, now),
            ClaimResult::Executed => Failure::unknown(Cause::AlreadyExecuted),
            ClaimResult::Conflict => Failure::not_executed(Cause::Conflict),
            ClaimResult::Unavailable => Failure::unknown(Cause::StoreUnavailable),
            ClaimResult::Unknown | ClaimResult::Running | ClaimResult::Won => {
                Failure::unknown(Cause::UpstreamUnavailable)
            }
        };
        self.fail_callers(call, failure, now);
    }

    /// Keeps a reply for later duplicates, unless the route says that it means "it did not happen".
    pub(super) fn record_reply(&mut self, call: &mut Call, reply: &Packet, now: Instant) {
        if call.record.is_none() || reply.kind == Kind::StreamItem {
            return;
        }
        let release = call.route.dedup.as_ref().and_then(|dedup| dedup.release.as_ref());
        let settlement = match release {
            Some(release) if self.codec.holds(reply, release) => Settlement::Released,
            _ if call.streaming => Settlement::Executed,
            _ => Settlement::Replied(self.codec.save(reply)),
        };
        self.settle(call, settlement, now);
    }

    pub(super) fn settle(&mut self, call: &mut Call, settlement: Settlement, now: Instant) {
        let Some(record) = call.record.take() else { return };
        let Record { claim, home } = *record;
        match home {
            Home::Session => self.cache.settle(&claim, settlement, self.rules.limits.cache, now),
            Home::Store => self.cache.remove(claim.key),
            Home::Won => {
                self.cache.remove(claim.key);
                self.claims_held -= 1;
                self.actions.push_back(Action::Settle(claim, settlement));
            }
        }
    }
}

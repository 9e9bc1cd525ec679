//! Keeps the records of a session's calls up to date, in its own cache or in the store.

use rand::RngExt;
use web_time::Instant;

use super::{
    cache::{ReplyCache, State},
    call::{Call, Caller, OpenRecord},
};
use crate::{
    message::{Cause, Failure, Outcome, Settlement},
    protocol::Packet,
    rules::{Decision, Deliveries, Outage, RecordName},
    session::{
        action::{Action, CallKey},
        context::Context,
        dedup::{Place, Record},
        part::{HAS_RULES, Part, part},
    },
};

#[derive(Debug, Default)]
pub(super) struct Records {
    cache: ReplyCache,
    /// This exists once a reply has been sent whose record must know whether it arrived.
    deliveries: Option<Part<Deliveries>>,
    last_outage: Option<Box<Outage>>,
    /// How many claims in the store this session has won and not yet settled.
    open_claims: usize,
}

/// What the session itself knows of a request.
pub(super) enum Known {
    Nothing,
    Running(CallKey),
    Decided(Decision),
}

impl Records {
    #[cold]
    pub fn look_up(&mut self, record: &Record, cx: &Context) -> Known {
        let limit = cx.rules.limits.cache;
        if self.cache.bytes() >= limit {
            self.cache.sweep(cx.now);
        }
        match self.cache.find(&record.name.claim, cx.now) {
            Some(State::Running(key)) => Known::Running(key),
            Some(State::Settled(found)) => Known::Decided(Decision::for_duplicate(found)),
            None if self.cache.bytes() >= limit => {
                let outcome = match record.place {
                    Place::Session => Outcome::NotExecuted,
                    // The store has not been asked whether an earlier copy ran.
                    Place::Store => Outcome::Unknown,
                };
                let failure = Failure { cause: Cause::Overloaded, outcome };
                Known::Decided(Decision::Refuse(failure.into()))
            }
            None => Known::Nothing,
        }
    }

    #[cold]
    pub fn start(&mut self, record: &Record, call: CallKey) {
        self.cache.start(&record.name.claim, call);
    }

    pub fn note_claim_won(&mut self) {
        self.open_claims += 1;
    }

    pub fn has_open_claims(&self) -> bool {
        self.open_claims > 0
    }

    /// Keeps a reply for later duplicates, unless the route says that it means "it did not happen".
    /// Returns the name of the record that now stands for the reply.
    pub fn store_reply(
        &mut self,
        call: &mut Call,
        reply: &Packet,
        cx: &mut Context,
    ) -> Option<RecordName> {
        let name = call.record.as_ref()?.name;
        if call.route.release.as_ref().is_some_and(|release| cx.codec.matches(reply, release)) {
            self.settle(call, Settlement::Released, cx);
            return None;
        }
        let settlement = if call.is_streaming {
            Settlement::Executed
        } else {
            Settlement::Replied(cx.codec.save(reply))
        };
        self.settle(call, settlement, cx);
        Some(name)
    }

    #[inline]
    pub fn settle(&mut self, call: &mut Call, settlement: Settlement, cx: &mut Context) {
        if let Some(mut record) = call.record.take() {
            self.settle_record(&mut record, settlement, cx);
        }
    }

    fn settle_record(&mut self, record: &mut OpenRecord, settlement: Settlement, cx: &mut Context) {
        let OpenRecord { name, admission } = record;
        let Some(admission) = admission else {
            return self.cache.settle(&name.claim, settlement, cx.rules.limits.cache, cx.now);
        };
        self.cache.remove(name.claim.key);
        for (claim, settlement) in admission.settle(settlement) {
            self.open_claims -= 1;
            cx.emit(Action::Settle(claim, settlement));
        }
    }

    /// Starts to watch whether the client sees the recorded reply that `caller` is about to get.
    #[cold]
    pub fn watch_delivery(
        &mut self,
        name: RecordName,
        call: &Call,
        caller: &Caller,
        cx: &mut Context,
    ) {
        let Some(claim) = name.awaiting_delivery() else { return };
        if !cx.sides.client.is_listening() || cx.sides.client.is_backed_up() {
            return;
        }
        let now = cx.now;
        let asked = match self.last_outage.as_deref() {
            // A client gives up on a request that has waited in an outage, but not on its retry.
            Some(outage) if !caller.is_duplicate => outage.earliest_send(caller.started),
            // A stream has shown the client that its request runs.
            _ if call.is_streaming => now,
            _ => caller.started,
        };
        if self.deliveries.is_none() {
            self.deliveries = part(|| Some(Deliveries::new(cx.rng.random())));
        }
        self.update_deliveries(cx, |deliveries| deliveries.reply_sent(claim, asked, now));
    }

    pub fn note_outage(&mut self, outage: Outage, cx: &mut Context) {
        self.last_outage = Some(Box::new(outage));
        self.update_deliveries(cx, |deliveries| deliveries.outage_ended(outage));
    }

    /// Passes what an event shows about earlier replies to their records.
    pub fn update_deliveries(&mut self, cx: &mut Context, event: impl FnOnce(&mut Deliveries)) {
        let Some(deliveries) = &mut self.deliveries else { return };
        event(deliveries);
        while let Some((claim, delivery)) = deliveries.poll_update() {
            if self.cache.has_settled(&claim) {
                self.cache.note_delivery(&claim, delivery, cx.now);
            } else if cx.player.id().is_some() {
                cx.emit(Action::Delivery(claim, delivery));
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if HAS_RULES { self.cache.next_sweep() } else { None }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if HAS_RULES {
            self.cache.sweep(now);
        }
    }

    pub fn bytes(&self) -> usize {
        self.cache.bytes() + self.deliveries.as_ref().map_or(0, |deliveries| deliveries.bytes())
    }
}

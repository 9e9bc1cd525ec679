//! Gives a session the store's replies to its claims in the order that it made them, so that rate
//! limits and guards meet requests as the client sent them.

use std::collections::VecDeque;

use web_time::Instant;

use crate::{
    message::{Claim, ClaimResult, Digest, Settlement},
    session::{Action, CallKey, DurableMessage, SequenceCheck, Session},
};

#[derive(Debug)]
pub enum StoreReply {
    Claim(CallKey, Claim, ClaimResult),
    /// The checks of sequence numbers, or `None` if the store cannot tell.
    Sequence(Option<Vec<SequenceCheck>>),
    /// What an outbox holds, or `None` if the store cannot tell yet.
    Outbox(Digest, Option<Vec<DurableMessage>>),
}

#[derive(Debug, Default)]
pub(super) struct ClaimOrder(VecDeque<(CallKey, Option<(Claim, ClaimResult)>)>);

impl ClaimOrder {
    pub fn note(&mut self, action: &Action) {
        // A wait may last as long as another session's request, so nothing queues behind it.
        if let Action::Claim(call, _) | Action::LookUp(call, _) = action {
            self.0.push_back((*call, None));
        }
    }

    pub fn deliver(&mut self, reply: StoreReply, session: &mut Session, now: Instant) {
        match reply {
            StoreReply::Sequence(checks) => session.handle_sequence_checks(checks, now),
            StoreReply::Outbox(key, stored) => session.handle_outbox(key, stored, now),
            StoreReply::Claim(call, claim, result) => {
                match self.0.iter_mut().find(|(key, slot)| *key == call && slot.is_none()) {
                    Some((_, slot)) => *slot = Some((claim, result)),
                    None => session.handle_claim(call, claim, result, now),
                }
            }
        }
        while let Some((call, Some((claim, result)))) =
            self.0.pop_front_if(|(_, slot)| slot.is_some())
        {
            session.handle_claim(call, claim, result, now);
        }
    }

    /// Gives up the claims that were won and still wait behind a slower reply. Their requests have
    /// not run.
    pub fn release(&mut self) -> impl Iterator<Item = Action> {
        self.0.drain(..).filter_map(|(_, reply)| match reply? {
            (claim, ClaimResult::Won) => Some(Action::Settle(claim, Settlement::Released)),
            _ => None,
        })
    }
}

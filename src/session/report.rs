//! What a session tells of itself and of each request, for metrics, traces and failure reports.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Action, Matched, Rules, Session,
    pending::{Call, Caller, Stage},
};
use crate::{
    message::{Digest, Failure, Message, Side},
    protocol::{Address, Id},
};

/// Every pending request keeps its own, so this bounds what they add to a session.
pub const LONGEST_PAYLOAD: usize = 4096;

#[derive(Clone, Debug)]
pub struct Report {
    pub route: Matched,
    /// `None` for a message that expects no answer. It is reported only if a rule dropped it.
    pub address: Option<Address>,
    pub verdict: Verdict,
    pub elapsed: Duration,
    /// Copies written to the server by this session.
    pub tries: u32,
    /// The start of a failed message, if the session was asked for that.
    pub payload: Option<Box<[u8]>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Answered,
    /// A duplicate, which did not run again.
    Replayed,
    Failed(Failure),
}

impl Verdict {
    pub fn label(self) -> &'static str {
        match self {
            Verdict::Answered => "replied",
            Verdict::Replayed => "replayed",
            Verdict::Failed(failure) => failure.cause.label(),
        }
    }
}

/// A request that has no answer yet.
#[derive(Clone, Debug)]
pub struct Awaited {
    pub id: Id,
    pub route: Matched,
    pub stage: &'static str,
    pub waited: Duration,
    pub tries: u32,
}

impl Session {
    pub fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    /// The hash of the player's secret.
    pub fn player_id(&self) -> Option<Digest> {
        self.player_id
    }

    /// Names the player of a session that has no rule to tell, as one that stands before a holder.
    pub fn stand_for(&mut self, player: Option<Digest>) {
        self.player_id = player;
    }

    /// The player of the login that waits for a seat.
    pub fn seeker(&self) -> Option<Digest> {
        self.parked.as_ref()?.packets().iter().find_map(|packet| self.player_of(packet))
    }

    pub fn pending_requests(&self) -> usize {
        self.pending.callers()
    }

    pub fn buffered_bytes(&self) -> usize {
        let queued = self.queued(Side::Client) + self.queued(Side::Server);
        let kept = [
            self.hold.as_ref().map(|hold| hold.bytes()),
            self.script.as_ref().map(|script| script.bytes()),
            self.restart_log.as_ref().map(|log| log.bytes()),
            self.order.as_ref().map(|order| order.bytes()),
            self.deliveries.as_ref().map(|deliveries| deliveries.bytes()),
            self.receipts.as_ref().map(|receipts| receipts.bytes()),
            self.courier.as_ref().map(|courier| courier.bytes()),
        ];
        queued
            + self.cache.bytes()
            + self.pending.kept_bytes()
            + kept.into_iter().flatten().sum::<usize>()
    }

    /// All that a client can make this session hold, for the memory budget.
    pub fn memory_bytes(&self) -> usize {
        self.buffered_bytes()
            + self.pending.overhead_bytes()
            + self.codec.buffered_bytes()
            + self.parked.as_ref().map_or(0, |piece| piece.memory_bytes())
            + self.outbox.as_ref().map_or(0, |outbox| outbox.bytes)
            + self.login.as_ref().map_or(0, |login| login.bytes())
    }

    /// Since when a side has been out of reach.
    pub fn away_since(&self) -> Option<Instant> {
        self.lanes.client.away.or(self.lanes.server.away)
    }

    /// Oldest first.
    pub fn awaited(&self, now: Instant) -> impl Iterator<Item = Awaited> {
        self.pending.calls().flat_map(move |call| {
            call.callers.iter().filter_map(move |caller| {
                Some(Awaited {
                    id: caller.address.as_ref()?.id().clone(),
                    route: call.route.clone(),
                    stage: match call.stage {
                        Stage::Claiming => "claiming",
                        Stage::Following => "following",
                        Stage::Queued => "queued",
                        Stage::Written => "written",
                    },
                    waited: now - caller.started,
                    tries: call.tries,
                })
            })
        })
    }

    /// Has the reports of failures carry the message.
    pub fn report_payloads(&mut self) {
        self.reports_payloads = true;
    }

    pub(super) fn excerpt(&self, message: &Message) -> Option<Box<[u8]>> {
        self.reports_payloads
            .then(|| message.bytes[..message.bytes.len().min(LONGEST_PAYLOAD)].into())
    }

    pub(super) fn report(&mut self, call: &Call, caller: &Caller, verdict: Verdict, now: Instant) {
        self.actions.push_back(Action::Report(Report {
            route: call.route.clone(),
            address: caller.address.clone(),
            verdict,
            elapsed: now - caller.started,
            tries: call.tries,
            payload: caller
                .payload
                .as_ref()
                .filter(|_| matches!(verdict, Verdict::Failed(_)))
                .cloned(),
        }));
    }
}

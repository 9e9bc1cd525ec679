//! Keeps a session within its limit of pending requests.
//!
//! At the limit the client is paused, which is all that a long pipeline needs. A server that leaves
//! some requests unanswered, as Phoenix handlers may, would keep it paused, so old ones make way.

use std::time::{Duration, Instant};

use super::Session;
use crate::message::{Cause, Failure, Side};

/// No request makes way before it has waited this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// A review visits every call, so a session that stays at its limit is not reviewed for each message.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

impl Session {
    /// Whether the client's next message has to wait.
    pub(super) fn lacks_room(&mut self, now: Instant) -> bool {
        if self.is_full() && self.lanes.server.away.is_none() && self.next_review.is_none() {
            self.next_review = Some(now + REVIEW_INTERVAL);
            self.make_room(now);
        }
        self.is_full() || self.is_flooded(Side::Client)
    }

    fn is_full(&self) -> bool {
        self.pending.callers() >= self.rules.limits.pending
    }

    /// Gives up on the oldest requests, at most half of all.
    fn make_room(&mut self, now: Instant) {
        for key in self.pending.keys() {
            let first = self.pending.get(key).and_then(|call| call.callers.front());
            let is_old = first.is_some_and(|caller| now >= caller.started + PATIENCE);
            if is_old
                && self.pending.callers() > self.rules.limits.pending / 2
                && let Some(call) = self.pending.take(key)
            {
                let failure = Failure { cause: Cause::Overloaded, outcome: call.outcome() };
                self.give_up_on_call(key, call, failure, now);
            }
        }
    }
}

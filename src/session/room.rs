//! Keeps a session within its limits, by not reading a side that is ahead.
//!
//! A pause is all that a long pipeline needs. But a server that leaves some requests unanswered
//! would keep its client paused, so old requests make way.

use std::time::{Duration, Instant};

use super::{Session, pending::Call};
use crate::message::{Cause, Failure, Side};

/// No request makes way before it has waited this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// A review visits every call, so a session that stays at its limit is not reviewed for each message.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

impl Session {
    /// Whether there is room for a side's next frame. Not reading is what slows a sender down.
    pub fn wants_input(&self, from: Side) -> bool {
        let paused = self.is_flooded(from)
            || self.answers_in_line() >= self.flood_level(Side::Client)
            || (from == Side::Client && (self.unread || self.is_first_dial_under_way()));
        self.is_listening(from) && !paused && self.queued(from.other()) < self.buffer(from.other())
    }

    /// Whether only an outage lets the session read more of the server. Where memory is scarce, its
    /// driver should not.
    pub fn is_past_buffer(&self) -> bool {
        self.queued(Side::Client) >= self.rules.limits.buffer
    }

    /// A server that is not read gets no answers to its heartbeats, and drops the player. So an
    /// outage may queue more for the client than a slow reader may.
    fn buffer(&self, to: Side) -> usize {
        match to {
            Side::Client if self.lanes.client.has_outage_backlog() => {
                self.rules.limits.outage_buffer()
            }
            _ => self.rules.limits.buffer,
        }
    }

    pub(super) fn queued(&self, to: Side) -> usize {
        self.lanes[to].bytes()
            + match to {
                Side::Client => self.batches.bytes(),
                Side::Server => self.gate.bytes(),
            }
    }

    /// Whether more is queued for a side than the other alone can cause, so that the rest must be
    /// the sidecar's answers to a side that does not read them.
    pub(super) fn is_flooded(&self, side: Side) -> bool {
        let in_line = if side == Side::Client { self.answers_in_line() } else { 0 };
        self.queued(side) + in_line >= self.flood_level(side)
    }

    fn flood_level(&self, side: Side) -> usize {
        let limits = &self.rules.limits;
        self.buffer(side)
            .saturating_add(limits.buffer)
            .saturating_add(limits.message.saturating_mul(2))
    }

    /// Their turn comes with the server's next replies, so they pause it only as a last resort.
    fn answers_in_line(&self) -> usize {
        self.order.as_ref().map_or(0, |order| order.queued_bytes())
    }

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

    /// Whether the sidecar may forget a call without an answer, and pass its reply on as it comes.
    /// That is so if it has no timeout, and no rule, envelope, batch or later connection needs it.
    pub(super) fn may_untrack(&self, call: &Call) -> bool {
        let is_alone = call.callers.len() == 1
            && call.callers.iter().all(|caller| {
                caller.deadline.is_none() && caller.batch.is_none() && caller.receipt.is_none()
            });
        is_alone
            && call.record.is_none()
            && !call.route.needs_reply()
            && self.order.is_none()
            && self.script.is_none()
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
                if call.plain && self.may_untrack(&call) {
                    self.has_untracked_requests = true;
                    self.withdraw(key, call, now);
                } else {
                    let failure = Failure { cause: Cause::Overloaded, outcome: call.outcome() };
                    self.give_up_on_call(key, call, failure, now);
                }
            }
        }
    }
}

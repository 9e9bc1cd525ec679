//! Sends a request on an `idempotent` route again when its reply is overdue.

use std::time::Instant;

use super::{
    Action, Session,
    gate::Entry,
    pending::{Call, CallKey, Stage},
};
use crate::protocol::Packet;

impl Session {
    /// Gives each try an equal share of the one timeout, plus jitter.
    pub(super) fn plan_resend(&mut self, call: &mut Call, written: &Packet, now: Instant) {
        let kept = call.request.take().filter(|_| call.route.idempotent);
        // Beyond an edge lies a link that loses nothing, and an origin that retries for itself.
        let Some(mut request) = kept.filter(|_| !self.linked.server && !self.rules.observe) else {
            return;
        };
        // Where replies carry no id, one more of them would be taken for the next request's.
        if self.order.is_some() {
            return;
        }
        if call.tries == 1 {
            self.shared.retry_budget.record_first_try();
        }
        let retry = call.route.rules().retry;
        if call.tries >= retry.tries {
            return;
        }
        written.clone_into(&mut request);
        call.request = Some(request);
        call.resend_at = call.route.timeout.map(|timeout| {
            let share = timeout / retry.tries;
            let mut backoff = retry.backoff;
            backoff.cap = backoff.cap.min(share / retry.tries);
            now + share + backoff.full_jitter(call.tries - 1, &mut self.rng)
        });
    }

    pub(super) fn resend(&mut self, key: CallKey, call: &mut Call, now: Instant) {
        call.resend_at = None;
        let Some(request) = call.request.as_deref() else { return };
        if !call.callers.is_empty() && self.shared.retry_budget.spend(now) {
            call.stage = Stage::Queued;
            self.actions.push_back(Action::Resent);
            self.gate.push_entry(Entry::new(request.clone(), Some(key), None));
        }
    }
}

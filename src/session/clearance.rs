//! The rules that a request must pass once it is known to be no duplicate: rates and spends.

use std::time::{Duration, Instant};

use super::{Matched, OverRate, Session, pending::Call};
use crate::message::{Cause, Failure};

impl Session {
    /// A call that fails one has been answered.
    pub(super) fn clear_to_run(&mut self, call: &mut Call, now: Instant) -> bool {
        let request = call.callers.iter().any(|caller| caller.address.is_some());
        let (cause, details) = if self.draining && request {
            (Cause::ShuttingDown, Vec::new())
        } else if self.throttle(&call.route).is_none() && self.take_token(&call.route, now).is_err()
        {
            let closes = call.route.rate.is_some_and(|limit| limit.over == OverRate::Close);
            self.over_rate |= closes && !self.rules.observe;
            (Cause::RateLimited, Vec::new())
        } else {
            let Some(spend) = &mut call.spend else { return true };
            let Err(objection) = spend.begin(self.player.get_or_insert_default()) else {
                return true;
            };
            objection
        };
        while let Some(caller) = call.callers.pop_front() {
            self.fail(call, caller, Failure::not_executed(cause), &details, now);
        }
        false
    }

    /// The route, if its messages wait for their token at the head of the queue.
    pub(super) fn throttle(&self, route: &Matched) -> Option<Matched> {
        (route.rate?.over == OverRate::Delay && !self.rules.observe).then(|| route.clone())
    }

    pub(super) fn take_token(&mut self, route: &Matched, now: Instant) -> Result<(), Duration> {
        route.rate.map_or(Ok(()), |limit| self.player.get_or_insert_default().take(limit, now))
    }
}

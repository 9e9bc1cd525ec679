//! `mode = "observe"`: every request goes on as it came, and what the rules would have done is
//! counted.

use std::time::Instant;

use super::{Answer, Exchange};
use crate::{
    message::{Cause, ClaimResult, Digest, Settlement},
    proxy::{
        Problem,
        http::{Body, body::Payload, keys},
    },
};

impl Exchange {
    pub(super) async fn observe(&self, body: Body) -> Result<Answer, Problem> {
        let is_guarded = keys::apply_to(self);
        let payload = if is_guarded { self.read(body).await? } else { Payload::Streamed(body) };
        let bytes = if let Payload::Whole(whole) = &payload { Some(&whole.bytes) } else { None };
        let intercepted = match is_guarded {
            true => self.would_intercept(bytes.cloned()).await,
            false => None,
        };
        let is_over_rate = || self.toll().is_some_and(|toll| toll.take().is_err());
        let intercepted =
            intercepted.or_else(|| is_over_rate().then(|| Cause::RateLimited.label()));
        let sent = Instant::now();
        let response = self.deliver(payload.into()).await;
        let is_late = self.route().timeout.is_some_and(|timeout| sent.elapsed() > timeout);
        let outcome = intercepted.or(is_late.then_some(Cause::Timeout.label()));
        count_observed(self.label(), self.player, outcome);
        response.map(Answer::Replied)
    }

    /// Claims go to a store of their own, so that they bind nothing once the rules are enforced.
    async fn would_intercept(&self, body: Option<bytes::Bytes>) -> Option<&'static str> {
        let (key, body) = match (keys::key(self), body) {
            (Ok(key), Some(body)) => (key, body),
            (Err(problem), _) => return Some(problem.reason),
            (_, None) => return Some(keys::too_large().reason),
        };
        let store = &self.service().observed;
        for claim in keys::claims(self, key, &body) {
            match store.claim(claim).await {
                ClaimResult::Won => store.settle(claim, Settlement::Executed),
                ClaimResult::Conflict => return Some(Cause::Conflict.label()),
                ClaimResult::Unavailable => {}
                _ => return Some("replayed"),
            }
        }
        None
    }
}

/// `outcome` is what the rules would have made of a request, unless they would have let it be.
pub(in crate::proxy::http) fn count_observed(
    route: &str,
    player: Option<Digest>,
    outcome: Option<&'static str>,
) {
    if let Some(outcome) = outcome {
        let player = player.map(tracing::field::display);
        tracing::info!(route, player, "observed: {outcome}");
    }
    let (route, outcome) = (route.to_owned(), outcome.unwrap_or("replied"));
    metrics::counter!("tideover_observed_total", "route" => route, "outcome" => outcome)
        .increment(1);
}

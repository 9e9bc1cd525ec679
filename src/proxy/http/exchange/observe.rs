//! `mode = "observe"`: every request goes on as it came, and what the rules would have done is
//! counted.

use std::time::Instant;

use super::{Answer, Exchange};
use crate::{
    message::{Cause, ClaimResult, Settlement},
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
        let intercepted =
            intercepted.or_else(|| self.take_token().err().map(|_| Cause::RateLimited.label()));
        let sent = Instant::now();
        let response = self.deliver(payload.into()).await;
        let is_late = self.route().timeout.is_some_and(|timeout| sent.elapsed() > timeout);
        let outcome = intercepted.or(is_late.then_some(Cause::Timeout.label()));
        let route = self.label().to_owned();
        if let Some(outcome) = outcome {
            let player = self.player.map(tracing::field::display);
            tracing::info!(route, player, "observed: {outcome}");
        }
        let outcome = outcome.unwrap_or("replied");
        metrics::counter!("tideover_observed_total", "route" => route, "outcome" => outcome)
            .increment(1);
        response.map(Answer::Replied)
    }

    /// Claims go to a store of their own, so that they bind nothing once the rules are enforced.
    async fn would_intercept(&self, body: Option<bytes::Bytes>) -> Option<&'static str> {
        let (key, body) = match (keys::key(self), body) {
            (Ok(key), Some(body)) => (key, body),
            (Err(problem), _) => return Some(problem.reason),
            (_, None) => return Some(keys::too_large().reason),
        };
        let store = &*self.service().observed;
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

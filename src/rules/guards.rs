//! The checks that a new request must pass, whether it is a message or an HTTP request.

use std::time::Duration;

use web_time::Instant;

use super::{
    players::Player,
    rate::RateCheck,
    route::{OverRate, RateLimit, Route},
    spend::Spend,
};
use crate::{
    message::{Cause, Failure, Problem},
    protocol::{Codec, Packet, Value},
};

/// One request's checks, with all that they need to know of it.
#[derive(Debug)]
pub struct Guards {
    is_draining: bool,
    rate: Option<RateCheck>,
    has_token: bool,
    spend: Option<Box<Spend>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub failure: Failure,
    /// The time until the next rate token.
    pub retry_after: Option<Duration>,
    /// What the route asks for, if the request was over its rate.
    pub over_rate: Option<OverRate>,
    /// Fields for the error's template.
    pub details: Vec<(&'static str, Value)>,
}

impl Guards {
    /// `rate` is the route's, unless the message takes its token later, in the send queue.
    pub fn for_message(
        message: &Packet,
        route: &Route,
        rate: Option<RateLimit>,
        codec: &Codec,
        mut player: impl FnMut() -> Player,
        is_draining: bool,
    ) -> Self {
        let spend = (!route.spends.is_empty() && message.kind.is_command()).then(|| {
            let seen = route.spends.iter();
            let seen = seen.map(|(resource, path)| (resource.clone(), codec.field(message, path)));
            Box::new(Spend::new(player().balances(), seen))
        });
        let rate = rate.map(|limit| RateCheck::new(player(), limit));
        Self { is_draining, rate, has_token: false, spend }
    }

    /// This serves a WebSocket's upgrade too.
    pub fn for_http(rate: Option<RateCheck>, is_draining: bool) -> Self {
        Self { is_draining, rate, has_token: false, spend: None }
    }

    /// Whether there is nothing to check, as for most messages.
    pub fn is_empty(&self) -> bool {
        matches!(self, Self { is_draining: false, rate: None, has_token: _, spend: None })
    }

    /// Passes the request or refuses it. What it has taken once, it does not take again.
    pub fn pass(&mut self, now: Instant) -> Result<(), Rejection> {
        if self.is_draining {
            return Err(Failure::not_executed(Cause::ShuttingDown).into());
        }
        if let Some(rate) = &self.rate
            && !self.has_token
        {
            rate.take(now).map_err(|wait| Rejection {
                retry_after: Some(wait),
                over_rate: Some(rate.over()),
                ..Failure::not_executed(Cause::RateLimited).into()
            })?;
            self.has_token = true;
        }
        let Some(spend) = &mut self.spend else { return Ok(()) };
        spend.begin().map_err(|(cause, details)| Rejection {
            details,
            ..Failure::not_executed(cause).into()
        })
    }

    /// Whether [`Guards::refund`] undoes all that [`Guards::pass`] does. Only then may a request be
    /// passed before it is known to be no duplicate.
    pub(super) fn are_refundable(&self) -> bool {
        self.spend.is_none()
    }

    pub(super) fn refund(&mut self) {
        if let Some(rate) = &self.rate
            && std::mem::take(&mut self.has_token)
        {
            rate.refund();
        }
    }

    pub(super) fn take_spend(&mut self) -> Option<Box<Spend>> {
        self.spend.take()
    }
}

impl Rejection {
    /// How long to wait before trying again, if the route delays and a token comes within its
    /// timeout. The request has `waited` so far.
    pub fn delay(&self, route: &Route, waited: Duration) -> Option<Duration> {
        let wait = self.retry_after?;
        let is_in_time = route.timeout.is_none_or(|timeout| waited + wait < timeout);
        (self.over_rate == Some(OverRate::Delay) && is_in_time).then_some(wait)
    }

    pub fn closes_connection(&self) -> bool {
        self.over_rate == Some(OverRate::Close)
    }
}

impl From<Failure> for Rejection {
    fn from(failure: Failure) -> Self {
        Self { failure, retry_after: None, over_rate: None, details: Vec::new() }
    }
}

impl From<Rejection> for Problem {
    fn from(rejection: Rejection) -> Self {
        let problem = Self::from(rejection.failure);
        Self {
            retry_after: rejection.retry_after.or(problem.retry_after),
            closes_connection: rejection.closes_connection(),
            ..problem
        }
    }
}

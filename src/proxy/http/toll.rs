//! The rate of an HTTP route, which plain requests and upgrades pay alike.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use http::Method;

use super::{
    caller::{Caller, Key},
    exchange::count_observed,
};
use crate::{
    config::HttpRules,
    limits::network,
    message::{Cause, Digest, Failure, Opening},
    proxy::{Client, Problem, Service},
    rules::{OverRate, Players, RateLimit},
};

/// What one request owes its route.
pub(super) struct Toll<'a> {
    payers: &'a Players,
    payer: Digest,
    address: IpAddr,
    limit: RateLimit,
    timeout: Option<Duration>,
}

impl<'a> Toll<'a> {
    /// `None` unless there is a route at `position`, with a rate.
    pub(super) fn of(
        service: &'a Service,
        rules: &HttpRules,
        position: Option<usize>,
        caller: Caller,
        address: IpAddr,
    ) -> Option<Self> {
        let route = rules.get(position).1;
        let limit = route.rate?;
        let anonymous = || Digest::of(["address", &network(address).to_string()]);
        let payer = caller.credential(Key::Guessable).unwrap_or_else(anonymous);
        Some(Self {
            payers: &service.http_callers,
            payer,
            address: network(address),
            limit,
            timeout: route.timeout,
        })
    }

    /// Takes a token from the payer's bucket, or says how long it is until there is one.
    pub(super) fn take(&self) -> Result<(), Duration> {
        let now = Instant::now();
        self.payers.get(self.payer, self.address, now).take(self.limit, now)
    }

    /// Waits for a token if the route delays, and one comes within its timeout.
    pub(super) async fn pay(&self) -> Result<(), Problem> {
        let started = Instant::now();
        while let Err(wait) = self.take() {
            let in_time = self.timeout.is_none_or(|timeout| started.elapsed() + wait < timeout);
            if self.limit.over != OverRate::Delay || !in_time {
                let refusal = Problem::from(Failure::not_executed(Cause::RateLimited));
                return Err(refusal.retry_after(wait));
            }
            tokio::time::sleep(wait).await;
        }
        Ok(())
    }
}

/// A request for a WebSocket is a `GET` like any other, whether it came directly or over a link.
pub(in crate::proxy) async fn pay_for_upgrade(
    service: &Service,
    opening: &Opening,
    client: &Client,
) -> Result<(), Problem> {
    let Opening::WebSocket(upgrade) = opening else { return Ok(()) };
    let (settings, headers) = (service.settings(), &upgrade.headers);
    let position = settings.http.find(&Method::GET, upgrade.target.path());
    let (label, route) = settings.http.get(position);
    if route.rate.is_none() || settings.is_edge() {
        return Ok(());
    }
    let source = settings.rules.player.as_ref();
    let player = source.and_then(|source| source.identify(&upgrade.target, headers));
    let address = client.behind_proxies(headers, &settings.trusted);
    let toll = Toll::of(service, &settings.http, position, Caller { player, headers }, address);
    let Some(toll) = toll else { return Ok(()) };
    if settings.rules.observe {
        count_observed(label, player, toll.take().err().map(|_| Cause::RateLimited.label()));
        return Ok(());
    }
    toll.pay().await.inspect_err(|problem| {
        let (route, outcome) = (label.to_owned(), problem.reason);
        metrics::counter!("tideover_requests_total", "route" => route, "outcome" => outcome)
            .increment(1);
    })
}

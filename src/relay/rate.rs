//! Applies an HTTP route's `rate` to a request that has no record, such as a WebSocket's opening.

use std::time::{Duration, Instant};

use http::Method;
use tokio::time::sleep;

use super::rule_state::RuleState;
use crate::{
    config,
    limits::network,
    message::{Digest, Opening, Problem},
    net::Client,
    rules::{Admission, Decision, Guards, OverRate, RateCheck, Rejection, Route, Step},
    telemetry::metrics,
};

/// Admits a request that has no record, which only its rate can stop.
pub(crate) async fn take_token(route: &Route, rate: Option<&RateCheck>) -> Result<(), Problem> {
    let started = Instant::now();
    while let Err(rejection) = try_token(rate) {
        sleep(delay(route, &rejection, started).ok_or_else(|| problem(&rejection))?).await;
    }
    Ok(())
}

fn try_token(rate: Option<&RateCheck>) -> Result<(), Rejection> {
    match Admission::new(Vec::new(), rate.cloned()).start(Guards::default(), Instant::now()) {
        Step::Done(Decision::Refuse(rejection)) => Err(rejection),
        _ => Ok(()),
    }
}

/// Returns how long to wait for a token, if the route delays and one comes within its timeout.
pub(crate) fn delay(route: &Route, rejection: &Rejection, started: Instant) -> Option<Duration> {
    let wait = rejection.retry_after?;
    let is_in_time = route.timeout.is_none_or(|timeout| started.elapsed() + wait < timeout);
    (route.rate?.over == OverRate::Delay && is_in_time).then_some(wait)
}

/// A request for a WebSocket is a `GET` like any other, whether it came directly or over a link.
/// The caller tells the returned check how the server answered.
pub(super) async fn admit_upgrade(
    settings: &config::Proxy,
    state: &RuleState,
    opening: &Opening,
    client: &Client,
) -> Result<Option<RateCheck>, Problem> {
    // Every session passes here before it can add a player.
    let players = state.charge_players();
    let Opening::WebSocket(upgrade) = opening else { return Ok(None) };
    let headers = &upgrade.headers;
    let (label, route) = settings.http.get(settings.http.find(&Method::GET, upgrade.target.path()));
    let Some(limit) = route.rate else { return Ok(None) };
    if settings.is_edge() {
        return Ok(None);
    }
    let identity = settings.rules.player.as_ref();
    let presented = identity.and_then(|identity| identity.presented(&upgrade.target, headers));
    let address = network(client.behind_proxies(headers, &settings.trusted));
    let rate = RateCheck::for_http(players, limit, presented, address, Instant::now());
    if settings.rules.observe {
        let outcome = try_token(Some(&rate)).err().map(|it| it.failure.cause.label());
        count_observed(label, presented.and_then(|presented| presented.player), outcome);
    } else {
        let taken = take_token(route, Some(&rate)).await;
        taken.inspect_err(|problem| {
            metrics::requests(label.to_owned(), problem.reason).increment(1)
        })?;
    }
    Ok(Some(rate))
}

pub(crate) fn problem(rejection: &Rejection) -> Problem {
    let problem = Problem::from(rejection.failure);
    rejection.retry_after.map_or(problem, |wait| problem.retry_after(wait))
}

/// Counts a request in observe mode. `outcome` is what the rules would have made of a request,
/// unless they would have let it pass.
pub(crate) fn count_observed(route: &str, player: Option<Digest>, outcome: Option<&'static str>) {
    if let Some(outcome) = outcome {
        let player = player.map(tracing::field::display);
        tracing::info!(route, player, "observed: {outcome}");
    }
    let (route, outcome) = (route.to_owned(), outcome.unwrap_or("replied"));
    metrics::observed(route, outcome).increment(1);
}

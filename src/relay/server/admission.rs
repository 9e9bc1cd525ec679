//! Admits an HTTP request that has no record, such as a WebSocket's upgrade.

use std::time::Instant;

use http::Method;
use tokio::time::sleep;

use super::{reporter::count_observed, rule_state::RuleState};
use crate::{
    config,
    limits::network,
    message::{Opening, Problem},
    net::Client,
    rules::{Guards, RateCheck, Route},
    telemetry::metrics,
};

/// Waits for as long as the route delays the request.
pub(crate) async fn pass_guards(route: &Route, mut guards: Guards) -> Result<(), Problem> {
    let started = Instant::now();
    while let Err(rejection) = guards.pass(Instant::now()) {
        sleep(rejection.delay(route, started.elapsed()).ok_or(rejection)?).await;
    }
    Ok(())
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
    let players = state.meter_players();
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
    // A drain refuses new sessions of every kind when they ask for their permit.
    let mut guards = Guards::for_http(Some(rate.clone()), false);
    if settings.rules.observe {
        let outcome = guards.pass(Instant::now()).err().map(|it| it.failure.cause.label());
        count_observed(label, None, presented.and_then(|presented| presented.player), outcome);
    } else {
        pass_guards(route, guards).await.inspect_err(|problem| {
            metrics::requests(label.to_owned(), problem.reason).increment(1)
        })?;
    }
    Ok(Some(rate))
}

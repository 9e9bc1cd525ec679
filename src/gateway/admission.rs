//! Takes an HTTP request through its [`Admission`]: asks the store, and waits where it must.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use http::{Method, StatusCode};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::exchange::{Exchange, count_observed, count_request};
use crate::{
    app::Service,
    limits::network,
    message::{Claim, ClaimResult, Opening, Outcome, Problem, Settlement},
    net::Client,
    rules::{
        Admission, Decision, Guards, LATE_REPLY_WAIT, OverRate, RateCheck, RecordName, Rejection,
        Route, Step, http::KeyError,
    },
    store::Store,
};

/// A request's admission, with the store that it asks. Dropping it settles the claims that were
/// won, even in a panic.
pub(super) struct Claims {
    admission: Admission,
    store: Store,
    /// The records that must be told whether the client saw the reply.
    awaiting_delivery: Vec<Claim>,
    pub settlement: Settlement,
}

impl Claims {
    pub fn new(store: Store, records: Vec<RecordName>, rate: Option<RateCheck>) -> Self {
        Self {
            awaiting_delivery: records.iter().filter_map(RecordName::awaiting_delivery).collect(),
            admission: Admission::new(records, rate),
            store,
            settlement: Settlement::Released,
        }
    }

    /// Goes on until there is a decision. `wait` stands in for each [`Step::Wait`].
    pub async fn decide<E, F: Future<Output = Result<ClaimResult, E>>>(
        &mut self,
        wait: impl Fn(Store, Claim) -> F,
    ) -> Result<Decision, E> {
        let mut step = self.admission.start(Guards::default(), Instant::now());
        loop {
            let found = match step {
                Step::LookUp(claim) => self.store.look_up(claim).await,
                Step::Claim(claim) => self.store.claim(claim).await,
                Step::Wait(claim) => wait(self.store.clone(), claim).await?,
                Step::Done(decision) => {
                    self.settlement = decision.settlement();
                    return Ok(decision);
                }
            };
            step = self.admission.resume(found, Guards::default(), Instant::now());
        }
    }

    pub fn are_held(&self) -> bool {
        self.admission.has_claims()
    }

    /// Settles the claims, and starts to watch whether the client sees the reply that it was sent.
    pub fn settle_as_sent(mut self, exchange: &Exchange) {
        let (store, claims) = (self.store.clone(), std::mem::take(&mut self.awaiting_delivery));
        drop(self);
        for claim in claims {
            exchange.connection.replies.sent(&store, claim, exchange.number, exchange.started);
        }
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        for (claim, settlement) in self.admission.settle(self.settlement.clone()) {
            self.store.settle(claim, settlement);
        }
    }
}

/// Decides on a request that has records. It waits for a running copy, or for a rate token, for as
/// long as both the timeout and the client allow.
pub(super) async fn admit(
    exchange: &Exchange,
    claims: &mut Claims,
    client_left: &CancellationToken,
) -> Result<Decision, Problem> {
    let timeout = exchange.route().timeout.or(Some(LATE_REPLY_WAIT));
    let wait = |store: Store, claim| async move {
        let settled = pin!(store.wait(claim));
        tokio::select! {
            found = exchange.patience.bound(timeout, settled) => found.map_err(|_| still_running()),
            () = client_left.cancelled() => Err(still_running()),
        }
    };
    let started = Instant::now();
    loop {
        let decision = claims.decide(wait).await?;
        let Decision::Refuse(rejection) = &decision else { return Ok(decision) };
        let Some(delay) = delay(exchange.route(), rejection, started) else { return Ok(decision) };
        let pause = pin!(sleep(delay));
        tokio::select! {
            slept = exchange.patience.bound(None, pause) => {
                if slept.is_err() {
                    return Ok(decision);
                }
            }
            () = client_left.cancelled() => return Ok(decision),
        }
    }
}

/// Admits a request that has no record, which only its rate can stop.
pub(super) async fn take_token(route: &Route, rate: Option<&RateCheck>) -> Result<(), Problem> {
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

/// How long to wait for a token, if the route delays and one comes within its timeout.
fn delay(route: &Route, rejection: &Rejection, started: Instant) -> Option<Duration> {
    let wait = rejection.retry_after?;
    let is_in_time = route.timeout.is_none_or(|timeout| started.elapsed() + wait < timeout);
    (route.rate?.over == OverRate::Delay && is_in_time).then_some(wait)
}

/// A request for a WebSocket is a `GET` like any other, whether it came directly or over a link.
/// The caller tells the returned check how the server answered.
pub(crate) async fn admit_upgrade(
    service: &Service,
    opening: &Opening,
    client: &Client,
) -> Result<Option<RateCheck>, Problem> {
    // Every session passes here before it can add a player.
    let players = service.players();
    let Opening::WebSocket(upgrade) = opening else { return Ok(None) };
    let (settings, headers) = (service.settings(), &upgrade.headers);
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
        taken.inspect_err(|problem| count_request(label, problem.reason))?;
    }
    Ok(Some(rate))
}

pub(super) fn problem(rejection: &Rejection) -> Problem {
    let problem = Problem::from(rejection.failure);
    rejection.retry_after.map_or(problem, |wait| problem.retry_after(wait))
}

pub(super) fn key_problem(error: KeyError) -> Problem {
    let (reason, detail) = match error {
        KeyError::Missing => ("key_required", "This route needs an Idempotency-Key header."),
        KeyError::Malformed => ("malformed", "Give one Idempotency-Key, of 1 to 255 bytes."),
        KeyError::NoOwner => (
            "key_required",
            "Without a credential, the Idempotency-Key must be a UUID of version 4 or 7.",
        ),
    };
    Problem::refused(StatusCode::BAD_REQUEST, reason, detail)
}

pub(super) fn too_large() -> Problem {
    let detail = "The body of a request that needs a key must fit in `limits.message`.";
    Problem::refused(StatusCode::PAYLOAD_TOO_LARGE, "message_too_large", detail)
}

fn still_running() -> Problem {
    Problem {
        status: StatusCode::CONFLICT,
        reason: "in_progress",
        outcome: Outcome::Unknown,
        detail: "An earlier copy of this request is still running.",
        retry_after: Some(Duration::from_secs(1)),
    }
}

//! A request that must run once. It has a task of its own, which goes on if the client leaves.

use std::{pin::pin, sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Response, StatusCode};
use tokio::{sync::oneshot, time::Instant};

use super::{
    Body,
    body::{Payload, Whole},
    exchange::{Answer, Exchange},
    keys,
    recording::{self, Recording},
    refuse,
};
use crate::{
    message::{Cause, Claim, ClaimResult, Failure, Outcome, Settlement},
    proxy::Problem,
    store::Store,
};

/// How long a reply is still worth waiting for once its client has been answered.
const LATE: Duration = Duration::from_secs(300);

type Reply = oneshot::Sender<Response<Body>>;

pub(super) fn start(exchange: Exchange, body: Body) -> BoxFuture<'static, Response<Body>> {
    let (reply, response) = oneshot::channel();
    exchange.service().tasks.clone().spawn(run(exchange, body, reply));
    let lost = |_| refuse(Problem::from(Failure::unknown(Cause::UpstreamUnavailable)));
    response.map(move |response| response.unwrap_or_else(lost)).boxed()
}

async fn run(exchange: Exchange, body: Body, mut reply: Reply) {
    let store = exchange.service().store.charged_to(exchange.account());
    let mut held = Held { store, claims: Vec::new(), settlement: Settlement::Released };
    match admit(&exchange, body, &mut held, &mut reply).await {
        Ok(Admission::Run(whole)) => execute(&exchange, whole, held, reply).await,
        Ok(Admission::Replay(response)) => {
            let _ = reply.send(exchange.conclude(Ok(Answer::Replayed(response))));
        }
        Err(problem) => drop(reply.send(exchange.conclude(Err(problem)))),
    }
}

enum Admission {
    Run(Whole),
    Replay(Response<Body>),
}

/// The claims that were won. Dropping it settles them, even in a panic.
struct Held {
    store: Store,
    claims: Vec<Claim>,
    settlement: Settlement,
}

impl Drop for Held {
    fn drop(&mut self) {
        for &claim in &self.claims {
            self.store.settle(claim, self.settlement.clone());
        }
    }
}

async fn admit(
    exchange: &Exchange,
    body: Body,
    held: &mut Held,
    reply: &mut Reply,
) -> Result<Admission, Problem> {
    let key = keys::key(exchange)?;
    let Payload::Whole(whole) = exchange.in_time(pin!(exchange.read(body))).await? else {
        return Err(keys::too_large());
    };
    for claim in keys::claims(exchange, key, &whole.bytes) {
        // What a duplicate by content is told also holds for the new key that it came under.
        let (settlement, failure) = match contend(exchange, &held.store, claim, reply).await {
            ClaimResult::Won => {
                held.claims.push(claim);
                continue;
            }
            ClaimResult::Replied(saved) => {
                held.settlement = Settlement::Replied(saved.clone());
                let unreadable = Failure::unknown(Cause::AlreadyExecuted).into();
                return recording::replay(saved).map(Admission::Replay).ok_or(unreadable);
            }
            ClaimResult::Running | ClaimResult::Absent => return Err(still_running()),
            ClaimResult::Executed => {
                (Settlement::Executed, Failure::unknown(Cause::AlreadyExecuted))
            }
            ClaimResult::Unknown => {
                (Settlement::Unknown, Failure::unknown(Cause::UpstreamUnavailable))
            }
            ClaimResult::Conflict => (Settlement::Released, Failure::not_executed(Cause::Conflict)),
            ClaimResult::Unavailable => {
                (Settlement::Released, Failure::not_executed(Cause::StoreUnavailable))
            }
        };
        held.settlement = settlement;
        return Err(failure.into());
    }
    exchange.in_time(pin!(exchange.pay())).await?;
    Ok(Admission::Run(whole))
}

/// Waits for a running copy for as long as both the timeout and the client allow.
async fn contend(
    exchange: &Exchange,
    store: &Store,
    claim: Claim,
    reply: &mut Reply,
) -> ClaimResult {
    match store.claim(claim).await {
        ClaimResult::Running => {
            let settled = pin!(async {
                match store.wait(claim).await {
                    ClaimResult::Absent => store.claim(claim).await,
                    result => result,
                }
            });
            tokio::select! {
                result = exchange.patience.bound(exchange.route().timeout, settled) => {
                    result.unwrap_or(ClaimResult::Running)
                }
                () = reply.closed() => ClaimResult::Running,
            }
        }
        result => result,
    }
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

async fn execute(exchange: &Exchange, whole: Whole, mut held: Held, reply: Reply) {
    exchange.is_first.store(true, Relaxed);
    if !exchange.route().idempotent {
        held.settlement = Settlement::Unknown;
    }
    let mut forwarding = pin!(exchange.forward(Payload::Whole(whole)));
    let in_time = exchange.patience.bound(exchange.route().timeout, forwarding.as_mut()).await;
    let deadline = Instant::now() + LATE;
    let (result, is_late) = match in_time {
        Ok(result) => (result, false),
        Err(cause) => (Err(exchange.failure(cause)), cause == Cause::Timeout),
    };
    let recording = match result {
        Ok(response) => {
            let (recording, response) = Recording::start(response);
            let _ = reply.send(exchange.conclude(Ok(Answer::Replied(response))));
            recording
        }
        Err(problem) => {
            let _ = reply.send(exchange.conclude(Err(problem)));
            if problem.outcome == Outcome::NotExecuted {
                held.settlement = Settlement::Released;
                return;
            }
            if !is_late || held.claims.is_empty() {
                return;
            }
            let Ok(Ok(late)) = tokio::time::timeout_at(deadline, forwarding).await else { return };
            Recording::start(late).0
        }
    };
    let charge = exchange.connection.charge(0);
    let limit = exchange.settings.rules.limits.cache;
    held.settlement = recording.finish(exchange.route(), limit, deadline, charge).await;
}

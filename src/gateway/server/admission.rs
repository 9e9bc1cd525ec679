//! Takes an HTTP request through its [`Admission`]: asks the store, and waits where it must.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use http::StatusCode;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::exchange::Exchange;
use crate::{
    message::{Claim, ClaimResult, Outcome, Problem, Settlement},
    rules::{Admission, Decision, Guards, LATE_REPLY_WAIT, RecordName, Step, http::KeyError},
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
    pub fn new(store: Store, records: Vec<RecordName>, guards: Guards) -> Self {
        Self {
            awaiting_delivery: records.iter().filter_map(RecordName::awaiting_delivery).collect(),
            admission: Admission::new(records, guards),
            store,
            settlement: Settlement::Released,
        }
    }

    /// Goes on until there is a decision. `wait` stands in for each [`Step::Wait`].
    pub async fn decide<E, F: Future<Output = Result<ClaimResult, E>>>(
        &mut self,
        wait: impl Fn(Store, Claim) -> F,
    ) -> Result<Decision, E> {
        let mut step = self.admission.start(Instant::now());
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
            step = self.admission.resume(found, Instant::now());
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
            found = exchange.timer.run(timeout, settled) => found.map_err(|_| still_running()),
            () = client_left.cancelled() => Err(still_running()),
        }
    };
    let started = Instant::now();
    loop {
        let decision = claims.decide(wait).await?;
        let Decision::Refuse(rejection) = &decision else { return Ok(decision) };
        let Some(delay) = rejection.delay(exchange.route(), started.elapsed()) else {
            return Ok(decision);
        };
        let pause = pin!(sleep(delay));
        tokio::select! {
            slept = exchange.timer.run(None, pause) => {
                if slept.is_err() {
                    return Ok(decision);
                }
            }
            () = client_left.cancelled() => return Ok(decision),
        }
    }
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
        closes_connection: false,
    }
}

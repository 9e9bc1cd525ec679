//! `mode = "observe"`: every request goes on as it came, and what the rules would have done is
//! counted.

use http::Response;
use tokio::time::Instant;

use super::{
    admission::{self, Claims},
    exchange::{Answer, Exchange},
    recording::Recording,
    retry::deliver,
};
use crate::{
    gateway::body::Payload,
    message::{Cause, Settlement},
    net::http::Body,
    relay::count_observed,
    rules::{Decision, LATE_REPLY_WAIT},
};

const REPLAYED: &str = "replayed";

pub(super) async fn observe(exchange: Exchange, body: Body) -> Response<Body> {
    let payload = if exchange.request_rules().needs_body() {
        match exchange.read(body).await {
            Ok(payload) => payload,
            Err(problem) => return exchange.conclude(Err(problem)),
        }
    } else {
        Payload::Streamed(body)
    };
    let bytes = payload.bytes();
    let admitted = dry_run(&exchange, bytes).await;
    let sent = Instant::now();
    let response = deliver(&exchange, payload.into()).await;
    let is_late = exchange.route().timeout.is_some_and(|timeout| sent.elapsed() > timeout);
    let outcome = admitted.as_ref().err().copied().or(is_late.then_some(Cause::Timeout.label()));
    count_observed(exchange.label(), None, exchange.player, outcome);
    let (mut claims, response) = match (admitted, response) {
        (Ok(claims), Ok(response)) if claims.are_held() => (claims, response),
        (_, response) => return exchange.conclude(response.map(Answer::Replied)),
    };
    let (recording, response) = Recording::start(response);
    let response = exchange.conclude(Ok(Answer::Replied(response)));
    tokio::spawn(async move {
        let recorded = recording.finish(&exchange, Instant::now() + LATE_REPLY_WAIT).await;
        claims.settlement = match recorded.settlement {
            Settlement::Replied(_) => Settlement::Executed,
            other => other,
        };
        if recorded.is_passed_on {
            claims.settle_as_sent(&exchange);
        }
    });
    response
}

/// Returns the claims of a request that would have run, or else the label of what it would have got. They
/// are in a store of their own, so that they bind nothing once the rules are enforced.
async fn dry_run(exchange: &Exchange, body: Option<&[u8]>) -> Result<Claims, &'static str> {
    exchange
        .request_rules()
        .check_required_key()
        .map_err(|it| admission::key_problem(it).reason)?;
    if body.is_none() && exchange.request_rules().requires_key() {
        return Err(admission::too_large().reason);
    }
    let (store, records) =
        (exchange.context.rules.dry_run_store.clone(), exchange.name_and_report_records(body));
    let mut claims = Claims::new(store, records.names, exchange.guards());
    match claims.decide(|_, _| async { Err(REPLAYED) }).await? {
        Decision::Run => {
            claims.settlement = Settlement::Unknown;
            Ok(claims)
        }
        Decision::Refuse(rejection) if rejection.failure.cause != Cause::AlreadyExecuted => {
            Err(rejection.failure.cause.label())
        }
        Decision::Replay(_) | Decision::Refuse(_) => {
            claims.settle_as_sent(exchange);
            Err(REPLAYED)
        }
    }
}

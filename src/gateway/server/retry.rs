//! Takes a request to the server, and again where that is safe.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use http::{Response, StatusCode, header::RETRY_AFTER};

use super::exchange::Exchange;
use crate::{
    gateway::{
        body::Payload,
        forward::{Unanswered, lease, outgoing, send},
    },
    message::{Cause, Problem},
    net::http::Body,
    telemetry::metrics,
};

/// A request tries this many pooled connections that turn out to be closed, and then fails.
const MAX_UNWRITTEN: u32 = 8;

/// Sends the request, and again if it is idempotent and fails in a way that may pass.
pub(super) async fn forward(
    exchange: &Exchange,
    payload: Payload,
) -> Result<Response<Body>, Problem> {
    let whole = match payload {
        Payload::Streamed(body) => return deliver(exchange, body).await,
        Payload::Whole(whole) => whole,
    };
    let budget = &exchange.context.rules.shared.retry_budget;
    let retry = exchange.settings.rules.retry;
    loop {
        let before = exchange.sent.load(Relaxed);
        let result = deliver(exchange, whole.clone().into()).await;
        let sent = exchange.sent.load(Relaxed);
        // A failure to connect has had its own retries.
        let failed = result.as_ref().map_or(sent > before, is_transient_failure);
        let allowed = exchange.route().idempotent && sent < retry.tries;
        if !(failed && allowed && budget.spend(Instant::now())) {
            return result;
        }
        drop(result);
        metrics::retries("request").increment(1);
        let wait = retry.backoff.full_jitter(before, &mut rand::rng());
        tokio::time::sleep(wait).await;
    }
}

/// Writes the request once at most.
pub(super) async fn deliver(exchange: &Exchange, body: Body) -> Result<Response<Body>, Problem> {
    let mut request = outgoing(exchange, body);
    exchange
        .connection
        .client
        .add_forwarded_headers(request.headers_mut(), &exchange.settings.trusted);
    for _ in 0..MAX_UNWRITTEN {
        let lease = lease(exchange).await?;
        match send(exchange, lease, request).await {
            Ok(response) => return Ok(response),
            Err(Unanswered::Unwritten(returned)) => request = returned,
            Err(Unanswered::Broken) => break,
        }
    }
    Err(exchange.failure(Cause::UpstreamUnavailable))
}

/// A response with `Retry-After` is passed on, so that the client waits as the server asks.
fn is_transient_failure(response: &Response<Body>) -> bool {
    let statuses =
        [StatusCode::BAD_GATEWAY, StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT];
    statuses.contains(&response.status()) && !response.headers().contains_key(RETRY_AFTER)
}

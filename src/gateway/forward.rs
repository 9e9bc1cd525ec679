//! Takes a request to the server, and again where that is safe.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, RETRY_AFTER, TE, TRANSFER_ENCODING},
};
use http_body_util::BodyExt;
use hyper::body::Body as _;

use super::{
    body::{Payload, metered},
    connection::Connection,
    exchange::{Exchange, ExchangeContext},
    tunnel,
};
use crate::{
    message::{Cause, Problem},
    net::http::{Body, has_token, strip_hop_headers},
    rules::RequestEvent,
    telemetry::metrics,
    upstream::Lease,
};

/// A request tries this many pooled connections that turn out to be closed, and then fails.
const MAX_UNWRITTEN: u32 = 8;

pub(super) enum Unanswered {
    Unwritten(Box<Request<Body>>),
    /// The server may have seen the request.
    Broken,
}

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

pub(super) async fn lease(exchange: &Exchange) -> Result<Lease, Problem> {
    let (upstream, connection) = (&exchange.context.upstream, &exchange.connection);
    let lease = upstream.lease(
        exchange.player,
        &connection.client,
        &exchange.head.headers,
        &connection.pool,
    );
    lease.await.map_err(|failure| exchange.failure(failure.cause))
}

/// Builds the request for the next hop. It is boxed, or each future on its way would hold a copy.
pub(super) fn outgoing(exchange: &Exchange, body: Body) -> Box<Request<Body>> {
    let mut head = exchange.head.clone();
    head.version = Version::HTTP_11;
    head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    strip_hop_headers(&mut head.headers);
    if exchange.head.headers.contains_key(TRANSFER_ENCODING) {
        // hyper writes no chunks for a body known to be empty, and some servers need a length.
        if body.is_end_stream() {
            head.headers.insert(CONTENT_LENGTH, 0.into());
        } else {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
    }
    if has_token(&exchange.head.headers, TE, "trailers") {
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
        head.headers.insert(CONNECTION, HeaderValue::from_static("TE"));
    }
    if tunnel::is_requested(&exchange.head.method, &exchange.head.headers) {
        tunnel::pass_request(&exchange.head.headers, &mut head.headers);
    }
    Box::new(Request::from_parts(head, body))
}

pub(super) async fn send(
    exchange: &Exchange,
    lease: Lease,
    request: Box<Request<Body>>,
) -> Result<Response<Body>, Unanswered> {
    exchange.sent.fetch_add(1, Relaxed);
    exchange.note(RequestEvent::Sent);
    match lease.send(request).await {
        Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
            if !tunnel::is_requested(&exchange.head.method, &exchange.head.headers) {
                return Err(Unanswered::Broken);
            }
            Ok(response.map(|_| Body::default()))
        }
        Ok(mut response) => {
            *response.version_mut() = Version::HTTP_11;
            let hint = response.headers().get("keep-alive").cloned();
            strip_response_headers(response.headers_mut());
            // An origin's `Keep-Alive` is meant for the client, whose connection ends at the edge.
            if let (Some(hint), true) = (hint, exchange.settings.is_edge()) {
                response.headers_mut().insert("keep-alive", hint);
            }
            Ok(response.map(|body| metered(body.boxed_unsync(), &exchange.connection)))
        }
        Err(error) => {
            tracing::debug!("a request failed: {error}");
            let request = error.unwritten.ok_or(Unanswered::Broken)?;
            exchange.sent.fetch_sub(1, Relaxed);
            Err(Unanswered::Unwritten(request))
        }
    }
}

/// Sends a request of the sidecar's own, to which no rule applies.
pub(super) async fn probe(
    context: &ExchangeContext,
    connection: &Connection,
    mut request: Request<Body>,
) -> Option<Response<()>> {
    let Connection { client, pool, .. } = connection;
    let lease = context.upstream.lease(None, client, &HeaderMap::new(), pool).await.ok()?;
    client.add_forwarded_headers(request.headers_mut(), &context.settings.get().trusted);
    Some(lease.send(request.into()).await.ok()?.map(drop))
}

/// A chunked body stays chunked, since its length is unknown and it may have trailers.
fn strip_response_headers(headers: &mut HeaderMap) {
    let codings: Vec<_> = headers.get_all(TRANSFER_ENCODING).iter().cloned().collect();
    strip_hop_headers(headers);
    headers.extend(codings.into_iter().map(|coding| (TRANSFER_ENCODING, coding)));
}

/// A response with `Retry-After` is passed on, so that the client waits as the server asks.
fn is_transient_failure(response: &Response<Body>) -> bool {
    let statuses =
        [StatusCode::BAD_GATEWAY, StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT];
    statuses.contains(&response.status()) && !response.headers().contains_key(RETRY_AFTER)
}

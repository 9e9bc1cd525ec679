//! Takes a request to the server, and again where that is safe.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, RETRY_AFTER, TE, TRANSFER_ENCODING},
};
use http_body_util::BodyExt;
use hyper::body::Body as _;

use super::{
    Body,
    body::{Payload, metered},
    exchange::Exchange,
    tunnel,
};
use crate::{
    message::{Cause, Problem},
    net::http::{has_token, strip_hop_headers},
    telemetry::metrics,
    upstream::Lease,
};

/// Kept connections that the server has closed are found out one by one, but not without end.
const MOST_UNWRITTEN: u32 = 8;

pub(super) enum Unanswered {
    Unwritten(Box<Request<Body>>),
    /// The server may have seen the request.
    Broken,
}

impl Exchange {
    pub(super) async fn forward(&self, payload: Payload) -> Result<Response<Body>, Problem> {
        let whole = match payload {
            Payload::Streamed(body) => return self.deliver(body).await,
            Payload::Whole(whole) => whole,
        };
        let budget = &self.service().sessions.shared().retry_budget;
        let retry = self.settings.rules.retry;
        loop {
            let before = self.sent.load(Relaxed);
            let result = self.deliver(whole.clone().into()).await;
            let sent = self.sent.load(Relaxed);
            // A failure to connect has had its own retries.
            let failed = result.as_ref().map_or(sent > before, is_passing_failure);
            let allowed = self.route().idempotent && sent < retry.tries;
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
    pub(super) async fn deliver(&self, body: Body) -> Result<Response<Body>, Problem> {
        let mut request = self.request(body);
        self.connection.client.introduce(request.headers_mut(), &self.settings.trusted);
        for _ in 0..MOST_UNWRITTEN {
            let lease = self.lease().await?;
            match self.send(lease, request).await {
                Ok(response) => return Ok(response),
                Err(Unanswered::Unwritten(returned)) => request = returned,
                Err(Unanswered::Broken) => break,
            }
        }
        Err(self.failure(Cause::UpstreamUnavailable))
    }

    pub(super) async fn lease(&self) -> Result<Lease, Problem> {
        let (upstream, connection) = (&self.service().upstream, &self.connection);
        let lease =
            upstream.lease(self.player, &connection.client, &self.head.headers, &connection.pool);
        lease.await.map_err(|failure| self.failure(failure.cause))
    }

    /// The request as the next hop gets it. Boxed, or each future on its way would hold a copy.
    pub(super) fn request(&self, body: Body) -> Box<Request<Body>> {
        let mut head = self.head.clone();
        head.version = Version::HTTP_11;
        head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
        strip_hop_headers(&mut head.headers);
        if self.head.headers.contains_key(TRANSFER_ENCODING) {
            // hyper writes no chunks for a body known to be empty, and some servers need a length.
            match body.is_end_stream() {
                true => head.headers.insert(CONTENT_LENGTH, 0.into()),
                false => {
                    head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"))
                }
            };
        }
        if has_token(&self.head.headers, TE, "trailers") {
            head.headers.insert(TE, HeaderValue::from_static("trailers"));
            head.headers.insert(CONNECTION, HeaderValue::from_static("TE"));
        }
        if tunnel::is_requested(&self.head.method, &self.head.headers) {
            tunnel::pass_request(&self.head.headers, &mut head.headers);
        }
        Box::new(Request::from_parts(head, body))
    }

    pub(super) async fn send(
        &self,
        lease: Lease,
        request: Box<Request<Body>>,
    ) -> Result<Response<Body>, Unanswered> {
        self.sent.fetch_add(1, Relaxed);
        match lease.send(request).await {
            Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                if !tunnel::is_requested(&self.head.method, &self.head.headers) {
                    return Err(Unanswered::Broken);
                }
                Ok(response.map(|_| Body::default()))
            }
            Ok(mut response) => {
                *response.version_mut() = Version::HTTP_11;
                pass_on(response.headers_mut());
                Ok(response.map(|body| metered(body.boxed_unsync(), &self.connection)))
            }
            Err(error) => {
                tracing::debug!("a request failed: {error}");
                let request = error.unwritten.ok_or(Unanswered::Broken)?;
                self.sent.fetch_sub(1, Relaxed);
                Err(Unanswered::Unwritten(request))
            }
        }
    }
}

/// A chunked body stays chunked, since its length is unknown and it may have trailers.
fn pass_on(headers: &mut HeaderMap) {
    let codings: Vec<_> = headers.get_all(TRANSFER_ENCODING).iter().cloned().collect();
    strip_hop_headers(headers);
    headers.extend(codings.into_iter().map(|coding| (TRANSFER_ENCODING, coding)));
}

/// A server that names a time to come back is heeded by passing that on.
fn is_passing_failure(response: &Response<Body>) -> bool {
    let statuses =
        [StatusCode::BAD_GATEWAY, StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT];
    statuses.contains(&response.status()) && !response.headers().contains_key(RETRY_AFTER)
}

//! Sends a request to the next hop, which is the server or an origin.

use std::sync::atomic::Ordering::Relaxed;

use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING},
};
use http_body_util::BodyExt;
use hyper::body::Body as _;

use super::{
    body::metered,
    connection::Connection,
    request::{ExchangeContext, PlainRequest},
    response::{CLOSE_HINT, ask_to_close},
    tunnel,
};
use crate::{
    message::Problem,
    net::http::{Body, has_token, strip_hop_headers},
    rules::RequestEvent,
    upstream::Lease,
};

pub(super) enum Unanswered {
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    Unwritten(Box<Request<Body>>),
    /// The server may have seen the request.
    Broken,
}

pub(super) async fn lease(plain: &PlainRequest) -> Result<Lease, Problem> {
    let (upstream, connection) = (&plain.context.upstream, &plain.connection);
    let lease =
        upstream.lease(plain.player, &connection.client, &plain.head.headers, &connection.pool);
    lease.await.map_err(|failure| plain.failure(failure.cause))
}

/// Builds the request for the next hop. It is boxed, or each future on its way would hold a copy.
pub(super) fn outgoing(plain: &PlainRequest, body: Body) -> Box<Request<Body>> {
    let mut head = plain.head.clone();
    head.version = Version::HTTP_11;
    head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    strip_hop_headers(&mut head.headers);
    if plain.head.headers.contains_key(TRANSFER_ENCODING) {
        // hyper writes no chunks for a body known to be empty, and some servers need a length.
        if body.is_end_stream() {
            head.headers.insert(CONTENT_LENGTH, 0.into());
        } else {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
    }
    if has_token(&plain.head.headers, TE, "trailers") {
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
        head.headers.insert(CONNECTION, HeaderValue::from_static("TE"));
    }
    if tunnel::is_requested(&plain.head.method, &plain.head.headers) {
        tunnel::pass_request(&plain.head.headers, &mut head.headers);
    }
    Box::new(Request::from_parts(head, body))
}

pub(super) async fn send(
    plain: &PlainRequest,
    lease: Lease,
    request: Box<Request<Body>>,
) -> Result<Response<Body>, Unanswered> {
    plain.sent.fetch_add(1, Relaxed);
    plain.note(RequestEvent::Sent);
    let is_linked = lease.is_linked();
    match lease.send(request).await {
        Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
            if !tunnel::is_requested(&plain.head.method, &plain.head.headers) {
                return Err(Unanswered::Broken);
            }
            Ok(response.map(|_| Body::default()))
        }
        Ok(mut response) => {
            *response.version_mut() = Version::HTTP_11;
            let is_last = is_linked && response.headers().get("keep-alive") == Some(&CLOSE_HINT);
            strip_response_headers(response.headers_mut());
            let mut response = response.map(|it| metered(it.boxed_unsync(), &plain.connection));
            if is_last {
                ask_to_close(&mut response, &plain.connection.client);
            }
            Ok(response)
        }
        Err(error) => {
            tracing::debug!("a request failed: {error}");
            let request = error.unwritten.ok_or(Unanswered::Broken)?;
            plain.sent.fetch_sub(1, Relaxed);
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

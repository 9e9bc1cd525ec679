//! Takes a request from an edge to its origin, which applies the rules.

use std::pin::pin;

use http::{HeaderName, Response};

use super::{forward, request::PlainRequest, response::refuse};
use crate::{
    message::{Cause, Outcome, Problem, Terms},
    net::{
        X_FORWARDED_PROTO,
        http::{Body, Closing},
    },
};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

pub(super) async fn relay(plain: &PlainRequest, body: Body) -> Result<Response<Body>, Problem> {
    send(plain, body).await.map_err(|problem| {
        if may_be_duplicate(plain) {
            Problem { outcome: Outcome::Unknown, ..problem }
        } else if is_retried(plain) {
            problem.without_retry()
        } else {
            problem
        }
    })
}

async fn send(plain: &PlainRequest, body: Body) -> Result<Response<Body>, Problem> {
    plain.admit()?;
    // A new connection may bring newer terms, so the timeout is looked up again once there is one.
    let timeout = || {
        let rules = plain.context.upstream.origin_http_rules()?;
        let timeout = rules.timeout(&plain.head.method, plain.head.uri.path())?;
        Some(timeout.saturating_add(Terms::EDGE_MARGIN))
    };
    let failure = |cause| plain.failure(cause);
    let lease = plain.timer.run_while_awake(timeout(), pin!(forward::lease(plain))).await;
    let (lease, mut request) = (lease.map_err(failure)??, forward::outgoing(plain, body));
    let is_direct = !lease.is_linked();
    if is_direct {
        request.headers_mut().remove(X_FORWARDED_PROTO);
    }
    let sending = pin!(forward::send(plain, lease, request));
    let response = plain.timer.run_while_awake(timeout(), sending).await.map_err(failure)?;
    match response {
        Ok(response) => Ok(response),
        // The game's library then does what it would with no edge, which may be to try again.
        Err(_) if is_direct => {
            let mut response = refuse(failure(Cause::UpstreamUnavailable));
            response.extensions_mut().insert(Closing::Unanswered);
            Ok(response)
        }
        Err(_) => Err(failure(Cause::UpstreamUnavailable)),
    }
}

fn is_retried(plain: &PlainRequest) -> bool {
    let rules = plain.context.upstream.origin_http_rules();
    rules.is_some_and(|rules| rules.is_retried(&plain.head.method, plain.head.uri.path()))
}

/// Only the origin has the records that show whether an earlier copy has run. An edge that has never
/// heard its terms goes by the method.
fn may_be_duplicate(plain: &PlainRequest) -> bool {
    let head = &plain.head;
    let is_keyed = head.headers.contains_key(IDEMPOTENCY_KEY) && !head.method.is_safe();
    is_keyed
        || match plain.context.upstream.origin_http_rules() {
            Some(rules) => rules.get(rules.find(&head.method, head.uri.path())).1.dedup.is_some(),
            None => !head.method.is_safe(),
        }
}

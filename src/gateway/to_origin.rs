//! Takes a request from an edge to its origin, which applies the rules.

use std::{pin::pin, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderName, Request, Response};

use super::{
    connection::Connection,
    exchange::{Exchange, ExchangeContext},
    forward,
};
use crate::{
    message::{Cause, Outcome, Problem, Terms},
    net::{X_FORWARDED_PROTO, http::Body},
};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

pub(super) fn start(
    context: &Arc<ExchangeContext>,
    connection: &Arc<Connection>,
    request: Request<Body>,
) -> BoxFuture<'static, Response<Body>> {
    let (exchange, body) = Exchange::new(context, connection, request);
    async move { exchange.conclude_relayed(relay(&exchange, body).await) }.boxed()
}

async fn relay(exchange: &Exchange, body: Body) -> Result<Response<Body>, Problem> {
    send(exchange, body).await.map_err(|problem| {
        if may_be_duplicate(exchange) {
            Problem { outcome: Outcome::Unknown, ..problem }
        } else {
            problem
        }
    })
}

async fn send(exchange: &Exchange, body: Body) -> Result<Response<Body>, Problem> {
    exchange.admit()?;
    // A new connection may bring newer terms, so the timeout is looked up again once there is one.
    let timeout = || {
        let rules = exchange.context.upstream.origin_http_rules()?;
        let timeout = rules.timeout(&exchange.head.method, exchange.head.uri.path())?;
        Some(timeout.saturating_add(Terms::EDGE_MARGIN))
    };
    let failure = |cause| exchange.failure(cause);
    let lease = exchange.timer.run_while_awake(timeout(), pin!(forward::lease(exchange))).await;
    let (lease, mut request) = (lease.map_err(failure)??, forward::outgoing(exchange, body));
    if !lease.is_linked() {
        request.headers_mut().remove(X_FORWARDED_PROTO);
    }
    let sending = pin!(forward::send(exchange, lease, request));
    let response = exchange.timer.run_while_awake(timeout(), sending).await.map_err(failure)?;
    response.map_err(|_| failure(Cause::UpstreamUnavailable))
}

/// Only the origin has the records that show whether an earlier copy has run. An edge that has never
/// heard its terms goes by the method.
fn may_be_duplicate(exchange: &Exchange) -> bool {
    let head = &exchange.head;
    let is_keyed = head.headers.contains_key(IDEMPOTENCY_KEY) && !head.method.is_safe();
    is_keyed
        || match exchange.context.upstream.origin_http_rules() {
            Some(rules) => rules.get(rules.find(&head.method, head.uri.path())).1.dedup.is_some(),
            None => !head.method.is_safe(),
        }
}

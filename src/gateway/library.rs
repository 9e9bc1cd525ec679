//! Serves a plain request inside a game, where each goes to the origin.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};

use super::{
    connection::Connection,
    request::{ExchangeContext, PlainRequest},
    response::refuse,
    to_origin,
};
use crate::{message::Outcome, net::http::Body};

pub(super) fn start(
    context: &Arc<ExchangeContext>,
    connection: &Arc<Connection>,
    request: Request<Body>,
) -> BoxFuture<'static, Response<Body>> {
    let (request, body) = PlainRequest::new(context, connection, request);
    let response = async move {
        to_origin::relay(&request, body).await.unwrap_or_else(|problem| {
            if problem.outcome == Outcome::Unknown {
                request.summary().file(&request.context.dead_letters, problem.reason);
            }
            refuse(problem)
        })
    };
    response.boxed()
}

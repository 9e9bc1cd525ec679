//! Takes a polling client's requests to its session, in a process that an upgrade has replaced.

use std::future::poll_fn;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio_util::task::TaskTracker;

use crate::{
    config::Limits,
    gateway::{connection::Connection, tunnel},
    net::{
        Stream,
        http::{Body, Inbound, Outbound},
    },
};

/// Returns `None` unless the process at the other end of `stream` answers.
pub async fn forward(
    stream: Stream,
    connection: &Connection,
    clients: &TaskTracker,
    mut request: Request<Body>,
) -> Option<Response<Body>> {
    let client = hyper::upgrade::on(&mut request);
    let held = (connection.charge(tunnel::MEMORY), clients.token());
    let response =
        Outbound::handshake(stream).await.ok()?.send(Box::new(request), drop).await.ok()?;
    Some(tunnel::start_if_switched(client, response.map(BodyExt::boxed_unsync), held))
}

/// Answers what a successor forwards.
pub async fn serve(
    stream: Stream,
    limits: Limits,
    respond: impl Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + 'static,
) {
    if let Ok(mut inbound) =
        Inbound::accept(stream, limits.headers, Some(limits.idle), respond).await
    {
        let result = poll_fn(|cx| inbound.poll(cx)).await;
        inbound.close(result);
    }
}

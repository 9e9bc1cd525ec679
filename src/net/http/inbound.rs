//! A client's HTTP connection, served by hyper.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, header::CONNECTION};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as _, Incoming},
    server::conn::http1::UpgradeableConnection,
    service::Service,
};
use hyper_util::rt::TokioIo;

use super::{
    BUFFER, Body, holding, server,
    wire::{Phase, Progress, Wire},
};
use crate::net::{Stream, close_gently};

/// As an extension of a response, this says how its connection is to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    /// The connection closes without the response.
    Unanswered,
    /// The response says `Connection: close`, but the close is left to the client, and so shows that
    /// the client has read it. A close from this end would be answered by any TCP proxy on the way.
    /// A client that sends another request all the same is served.
    ByClient,
}

pub struct Inbound {
    connection: Box<UpgradeableConnection<TokioIo<Wire>, Handler>>,
    progress: Progress,
}

impl Inbound {
    /// Waits for the client's first bytes, so that a silent connection costs no buffers.
    ///
    /// Each request that `respond` gets carries a hook by which hyper's client passes 1xx responses
    /// back to this connection.
    pub async fn accept(
        stream: Stream,
        longest_head: usize,
        idle_timeout: Option<Duration>,
        respond: impl Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + 'static,
    ) -> io::Result<Self> {
        let progress = Progress::default();
        let wire = Wire::from_client(stream, progress.clone(), longest_head).await?;
        let handler = Handler { respond: Box::new(respond), progress: progress.clone() };
        let connection = server()
            .header_read_timeout(idle_timeout)
            .max_header_size(longest_head)
            .max_buf_size(longest_head.max(BUFFER))
            .serve_connection(TokioIo::new(wire), handler)
            .with_upgrades();
        Ok(Self { connection: Box::new(connection), progress })
    }

    /// Serves requests until the connection ends or switches protocols.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.progress.register(cx);
        self.connection.poll_unpin(cx)
    }

    pub fn phase(&self) -> Phase {
        self.progress.phase()
    }

    /// Returns the memory that the connection holds apart from bodies on their way.
    pub fn buffered_bytes(&self) -> usize {
        self.progress.buffered_bytes()
    }

    /// Makes the current response the last. An idle connection ends at its next poll.
    pub fn disable_keep_alive(&mut self) {
        Pin::new(&mut *self.connection).graceful_shutdown();
    }

    /// Closes the stream once [`Inbound::poll`] has given its `result`.
    pub fn close(self, result: hyper::Result<()>) {
        let broke_off = result.is_err_and(|error| error.is_user());
        if broke_off && self.progress.is_http_10() {
            // To an HTTP/1.0 client, an orderly close would pass for the end of the body.
            self.reset();
        } else if let Some(stream) = self.into_stream() {
            // An early refusal leaves the rest of its request unread.
            close_gently(stream);
        }
    }

    /// Aborts the connection, which also destroys what is still on its way to the client.
    pub fn reset(self) {
        if let Some(stream) = self.into_stream() {
            stream.reset_on_drop();
        }
    }

    /// Returns `None` if the connection has switched protocols.
    fn into_stream(self) -> Option<Stream> {
        Some(self.connection.into_parts()?.io.into_inner().into_stream())
    }
}

type Respond = dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send;

struct Handler {
    respond: Box<Respond>,
    progress: Progress,
}

impl Service<Request<Incoming>> for Handler {
    type Response = Response<Body>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Response<Body>>>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let in_flight = self.progress.begin(&mut request);
        let request = request.map(|body| {
            if body.is_end_stream() {
                body.boxed_unsync()
            } else {
                holding(body, in_flight.clone())
            }
        });
        let response = (self.respond)(request).map(move |response| {
            match response.extensions().get() {
                Some(Closing::Unanswered) => return Err(io::ErrorKind::ConnectionAborted.into()),
                Some(Closing::ByClient) if !response.headers().contains_key(CONNECTION) => {
                    in_flight.ask_to_close();
                }
                _ => {}
            }
            in_flight.answer(response.status());
            Ok(response.map(|body| holding(body, in_flight)))
        });
        response.boxed()
    }
}

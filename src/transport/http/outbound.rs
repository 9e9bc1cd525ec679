//! One request to a server. hyper has the stream only until the response ends, so a stream that is
//! kept for the next request holds no buffer and needs no task.

use std::{future::poll_fn, pin::pin, task::Context};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    client::conn::http1::Connection,
};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;

use super::client;
use crate::transport::Stream;

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct SendError<B> {
    pub cause: hyper::Error,
    /// The request, if none of it was written.
    pub unwritten: Option<Box<Request<B>>>,
}

/// Whether a kept stream is still open, with nothing on it that could pass for the next response.
pub fn is_quiet(stream: &mut Stream) -> bool {
    stream.read(&mut [0]).now_or_never().is_none()
}

/// Gives the stream to `keep` if the response leaves it fit for another request.
pub async fn send<B>(
    stream: Stream,
    request: Box<Request<B>>,
    keep: impl FnOnce(Stream) + Send + 'static,
) -> Result<Response<Incoming>, SendError<B>>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + Unpin + 'static,
{
    let handshake = client().handshake(TokioIo::new(stream)).now_or_never();
    let (mut sender, connection) = handshake.and_then(Result::ok).expect("HTTP/1 has no handshake");
    let mut driver = Driver(Some(Box::new(connection)));
    let mut response = pin!(sender.try_send_request(*request));
    let response = poll_fn(|cx| {
        driver.drive(cx);
        response.as_mut().poll(cx)
    });
    let response = response.await.map_err(|mut error| SendError {
        unwritten: error.take_message().map(Box::new),
        cause: error.into_error(),
    })?;
    if sender.is_ready() {
        // A short response has come whole with its head.
        driver.into_stream().map(keep);
    } else if driver.0.is_some() {
        tokio::spawn(async move {
            let ended = poll_fn(|cx| {
                driver.drive(cx);
                sender.poll_ready(cx)
            });
            ended.await.ok().and(driver.into_stream()).map(keep);
        });
    }
    Ok(response)
}

/// hyper's side of the stream, until it is closed.
struct Driver<B: Body + 'static>(Option<Box<Connection<TokioIo<Stream>, B>>>);

impl<B: Body<Error: std::error::Error + Send + Sync> + Unpin + 'static> Driver<B> {
    /// An orderly shutdown would have a link deliver a request that its client gave up on.
    fn drive(&mut self, cx: &mut Context<'_>) {
        self.0.take_if(|connection| connection.poll_without_shutdown(cx).is_ready());
    }

    fn into_stream(self) -> Option<Stream> {
        let parts = self.0?.into_parts();
        parts.read_buf.is_empty().then(|| parts.io.into_inner())
    }
}

//! One request to a server. hyper has the stream only until the response ends, so a stream that is
//! kept for the next request holds no buffer and needs no task.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    client::conn::http1::Connection,
};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncReadExt, time::timeout};

use super::{
    client,
    wire::{Progress, Wire},
};
use crate::transport::Stream;

/// How long the rest of a request may take to leave, once the server has answered it early.
const LONGEST_TAIL: Duration = Duration::from_secs(60);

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
    let progress = Progress::default();
    let wire = Wire::new(stream, Vec::new(), progress.clone());
    let handshake = client().handshake(TokioIo::new(wire)).now_or_never();
    let (mut sender, connection) = handshake.and_then(Result::ok).expect("HTTP/1 has no handshake");
    let mut driver = Driver { connection: Some(Box::new(connection)), progress };
    let mut response = pin!(sender.try_send_request(*request));
    let response = poll_fn(|cx| {
        driver.drive(cx);
        response.as_mut().poll(cx)
    });
    let response = response.await.map_err(|mut error| SendError {
        unwritten: error.take_message().map(Box::new),
        cause: error.into_error(),
    })?;
    if sender.is_ready() && !driver.progress.is_writing() {
        // A short response has come whole with its head.
        driver.into_stream().map(keep);
    } else if driver.connection.is_some() {
        tokio::spawn(async move {
            let ended = poll_fn(|cx| {
                driver.drive(cx);
                sender.poll_ready(cx)
            });
            ended.await.ok()?;
            timeout(LONGEST_TAIL, poll_fn(|cx| driver.poll_written(cx))).await.ok()?;
            driver.into_stream().map(keep)
        });
    }
    Ok(response)
}

/// hyper's side of the stream, until it is closed.
struct Driver<B: Body + 'static> {
    connection: Option<Box<Connection<TokioIo<Wire>, B>>>,
    progress: Progress,
}

impl<B: Body<Error: std::error::Error + Send + Sync> + Unpin + 'static> Driver<B> {
    /// An orderly shutdown would have a link deliver a request that its client gave up on.
    fn drive(&mut self, cx: &mut Context<'_>) {
        let was_writing = self.progress.is_writing();
        self.connection.take_if(|connection| connection.poll_without_shutdown(cx).is_ready());
        if was_writing && !self.progress.is_writing() {
            // Only at its next poll does hyper see that it has room for another request.
            cx.waker().wake_by_ref();
        }
    }

    /// hyper is ready for another request as soon as the last is in its buffer.
    fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.drive(cx);
        let is_writing = self.connection.is_some() && self.progress.is_writing();
        if is_writing { Poll::Pending } else { Poll::Ready(()) }
    }

    fn into_stream(self) -> Option<Stream> {
        let parts = self.connection?.into_parts();
        let (stream, unread) = parts.io.into_inner().into_parts(&parts.read_buf);
        unread.is_empty().then_some(stream)
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;
    use tokio::{io::AsyncWriteExt, sync::oneshot};

    use super::*;

    #[tokio::test]
    async fn an_early_response_does_not_cut_the_request_short() {
        let (stream, mut server) = tokio::io::duplex(1024);
        let request = Box::new(Request::new(Full::new(Bytes::from(vec![b'!'; 40_000]))));
        let (keep, kept) = oneshot::channel();
        let sending = tokio::spawn(send(Box::new(stream), request, |it| drop(keep.send(it))));
        server.read_u8().await.unwrap();
        server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
        assert!(sending.await.unwrap().is_ok());

        let mut rest = String::new();
        let hang_up = async { kept.await.is_ok() };
        let (read, was_kept) = tokio::join!(server.read_to_string(&mut rest), hang_up);
        assert!(read.is_ok() && was_kept);
        assert_eq!(rest.matches('!').count(), 40_000);
    }
}

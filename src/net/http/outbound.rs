//! An HTTP connection to a server, driven by hyper.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll, Waker},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use hyper::{
    body::{Body as _, Incoming},
    client::conn::http1::SendRequest,
};
use hyper_util::rt::TokioIo;

use super::{BUFFER, Body, CONNECTION_MEMORY, client};
use crate::net::Stream;

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct SendError {
    pub cause: hyper::Error,
    /// Holds the request if none of it was written.
    pub unwritten: Option<Box<Request<Body>>>,
}

/// The connection is polled by whoever uses it, so an idle one needs no task. Dropping it aborts
/// the stream, whereas an orderly shutdown would have a link deliver a request that was given up.
pub struct Outbound {
    sender: SendRequest<Body>,
    /// This is `None` once the connection has ended.
    connection: Option<BoxFuture<'static, hyper::Result<()>>>,
    /// hyper's read buffer has grown by about this much, to take the largest response so far.
    growth: usize,
}

impl Outbound {
    pub async fn handshake(stream: Stream) -> hyper::Result<Self> {
        let (sender, connection) = client().handshake(TokioIo::new(stream)).await?;
        Ok(Self { sender, connection: Some(connection.with_upgrades().boxed()), growth: 0 })
    }

    /// Returns the memory that the connection holds between requests.
    pub fn buffered_bytes(&self) -> usize {
        CONNECTION_MEMORY + self.growth
    }

    /// Returns the connection if it is still open, with nothing on it that could pass for the next
    /// response.
    pub fn checked(mut self) -> Option<Self> {
        self.poll_connection(&mut Context::from_waker(Waker::noop()));
        self.connection.is_some().then_some(self)
    }

    /// Shuts an idle connection down in order, as far as that needs no waiting.
    pub fn close(self) {
        // hyper shuts the stream down once it sees that no more requests can come.
        drop(self.sender);
        if let Some(connection) = self.connection {
            connection.now_or_never();
        }
    }

    /// Sends one request, and gives the connection to `keep` once it is ready for another.
    pub async fn send(
        mut self,
        request: Box<Request<Body>>,
        keep: impl FnOnce(Self) + Send + 'static,
    ) -> Result<Response<Incoming>, SendError> {
        let mut response = pin!(self.sender.try_send_request(*request));
        let response = poll_fn(|cx| {
            self.poll_connection(cx);
            response.as_mut().poll(cx)
        });
        let response = response.await.map_err(|mut error| SendError {
            unwritten: error.take_message().map(Box::new),
            cause: error.into_error(),
        })?;
        let length = response.body().size_hint().exact().unwrap_or(u64::MAX);
        self.growth = self.growth.max(length.min(BUFFER as u64) as usize);
        if self.sender.is_ready() {
            // A short response has come whole with its head.
            keep(self);
        } else if self.connection.is_some() {
            tokio::spawn(async move {
                poll_fn(|cx| self.poll_finished(cx)).await;
                if self.connection.is_some() {
                    keep(self);
                }
            });
        }
        Ok(response)
    }

    /// Waits until both bodies have ended, or the connection has.
    fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // A poll that writes the last of a request does not yet report room for the next one.
        for _ in 0..2 {
            self.poll_connection(cx);
            if self.connection.is_none() || self.sender.is_ready() {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    /// hyper hands an error of the connection to the response or to its body.
    fn poll_connection(&mut self, cx: &mut Context<'_>) {
        self.connection.take_if(|connection| connection.poll_unpin(cx).is_ready());
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        sync::oneshot,
    };

    use super::*;
    use crate::net::http::full;

    #[tokio::test]
    async fn an_early_response_does_not_cut_the_request_short() {
        let (stream, mut server) = tokio::io::duplex(1024);
        let request = Box::new(Request::new(full(vec![b'!'; 40_000].into())));
        let (keep, kept) = oneshot::channel();
        let connection = Outbound::handshake(Box::new(stream)).await.unwrap();
        let sending = tokio::spawn(connection.send(request, |it| drop(keep.send(it))));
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

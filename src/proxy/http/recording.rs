//! Keeps a copy of a response while it streams to its client, and plays a copy back.
//!
//! A copy is the response as HTTP/1.1 would carry it, less chunks and trailers.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::{Body, body};
use crate::{config::HttpRoute, limits::Charge, message::Settlement, transport::http::head};

const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// The statuses by which a server says that it did not process a request.
const NOT_PROCESSED: [StatusCode; 4] = [
    StatusCode::UNAUTHORIZED,
    StatusCode::FORBIDDEN,
    StatusCode::REQUEST_TIMEOUT,
    StatusCode::TOO_MANY_REQUESTS,
];

pub(super) struct Recording {
    status: StatusCode,
    copy: Vec<u8>,
    source: Body,
    /// Holds no more than the copy does.
    client: mpsc::UnboundedSender<Body>,
}

impl Recording {
    /// The response's body flows while [`Recording::finish`] runs.
    pub(super) fn start(response: Response<Body>) -> (Self, Response<Body>) {
        let (head, source) = response.into_parts();
        let (client, mut pieces) = mpsc::unbounded_channel();
        let body = body::joined(futures_util::stream::poll_fn(move |cx| pieces.poll_recv(cx)));
        let recording = Self { status: head.status, copy: head::write(&head), source, client };
        (recording, Response::from_parts(head, body))
    }

    /// Reads at the server's pace, whatever the client does. A body that outgrows `limit` or the
    /// memory budget, or outlasts `deadline`, is left to the client.
    pub(super) async fn finish(
        mut self,
        route: &HttpRoute,
        limit: usize,
        deadline: Instant,
        mut charge: Charge,
    ) -> Settlement {
        let start = self.copy.len();
        let is_whole = self.read(limit, deadline, &mut charge).await;
        // A slow client's backlog counts until it has been taken.
        let _ = self.client.send(body::keeping(charge));
        let body = if is_whole { &self.copy[start..] } else { &[] };
        if NOT_PROCESSED.contains(&self.status) || route.releases(self.status, body) {
            return Settlement::Released;
        }
        if is_whole { Settlement::Replied(self.copy.into()) } else { Settlement::Executed }
    }

    async fn read(&mut self, limit: usize, deadline: Instant, charge: &mut Charge) -> bool {
        while self.copy.len() <= limit
            && charge.set(self.copy.capacity() + self.copy.len())
            && let Ok(next) = timeout_at(deadline, self.source.frame()).await
        {
            let Some(frame) = next else { return true };
            let is_broken = frame.is_err();
            let record = |data: Bytes| {
                self.copy.extend_from_slice(&data);
                // However short, the original keeps one of hyper's buffers until the client reads.
                Bytes::copy_from_slice(&data)
            };
            let _ = self.client.send(body::single(frame.map(|frame| frame.map_data(record))));
            if is_broken {
                return false;
            }
        }
        let _ = self.client.send(std::mem::take(&mut self.source));
        false
    }
}

pub(super) fn replay(copy: Bytes) -> Option<Response<Body>> {
    let mut response = head::read(copy)?;
    response.headers_mut().insert(REPLAYED, HeaderValue::from_static("true"));
    Some(response.map(body::full))
}

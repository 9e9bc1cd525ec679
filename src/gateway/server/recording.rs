//! Keeps a copy of a response while it streams to its client, and plays a copy back.
//!
//! A copy is the response as HTTP/1.1 would carry it, less chunks and trailers.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::exchange::Exchange;
use crate::{
    gateway::body,
    limits::Charge,
    message::Settlement,
    net::http::{Body, full, head, holding},
    rules::{RequestEvent, http::did_not_happen},
    telemetry,
};

const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

pub(super) struct Recording {
    status: StatusCode,
    headers: HeaderMap,
    copy: Vec<u8>,
    source: Body,
    /// This channel holds no more than the copy does.
    client: mpsc::UnboundedSender<Body>,
    is_passed_on: bool,
}

pub(super) struct Recorded {
    pub settlement: Settlement,
    /// Whether the client's connection took all of a reply that has a record.
    pub is_passed_on: bool,
}

impl Recording {
    /// The response's body flows while [`Recording::finish`] runs.
    pub(super) fn start(response: Response<Body>) -> (Self, Response<Body>) {
        let (head, source) = response.into_parts();
        let (client, mut pieces) = mpsc::unbounded_channel();
        let body = body::joined(futures_util::stream::poll_fn(move |cx| pieces.poll_recv(cx)));
        let recording = Self {
            status: head.status,
            headers: head.headers.clone(),
            copy: head::write(&head),
            source,
            client,
            is_passed_on: true,
        };
        (recording, Response::from_parts(head, body))
    }

    /// Reads at the server's pace, whatever the client does. A body that outgrows `limits.cache` or
    /// the memory budget, or outlasts `deadline`, is left to the client.
    pub(super) async fn finish(mut self, exchange: &Exchange, deadline: Instant) -> Recorded {
        let (start, mut charge) = (self.copy.len(), exchange.connection.charge(0));
        let is_whole = self.read(exchange.settings.rules.limits.cache, deadline, &mut charge).await;
        // A slow client's backlog counts until it has been taken.
        let _ = self.client.send(holding(Body::default(), charge));
        let body = is_whole.then(|| &self.copy[start..]);
        let is_released = did_not_happen(exchange.route(), self.status, &self.headers, body)
            .inspect_err(|&gap| telemetry::unprotected(gap));
        if is_released == Ok(true) {
            exchange.note(RequestEvent::Released);
        }
        let settlement = match is_released {
            Ok(true) => Settlement::Released,
            _ if is_whole => Settlement::Replied(self.copy.into()),
            _ => Settlement::Executed,
        };
        let is_passed_on = self.is_passed_on && settlement != Settlement::Released;
        Recorded { settlement, is_passed_on }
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
            let sent = self.client.send(body::single(frame.map(|frame| frame.map_data(record))));
            self.is_passed_on &= sent.is_ok() && !is_broken;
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
    Some(response.map(full))
}

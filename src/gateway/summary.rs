//! What a dead letter says of an HTTP request. It keeps none of the connection's buffers alive.

use std::time::Instant;

use bytes::Bytes;

use crate::{
    dead_letters::{DeadLetter, DeadLetters},
    limits::Account,
    message::Outcome,
};

/// The request that a connection has answered last, unless its client is known to have the reply.
#[cfg(feature = "server")]
pub(super) type LastReply = std::sync::Arc<parking_lot::Mutex<Option<RequestSummary>>>;

pub(super) struct RequestSummary {
    pub account: Account,
    /// The `match` of its route.
    pub label: String,
    /// Its method and path.
    pub route: String,
    pub key: Option<String>,
    pub started: Instant,
    pub tries: u32,
    pub payload: Option<Bytes>,
}

impl RequestSummary {
    /// Files the request as one whose client does not know what came of it.
    pub fn file(self, dead_letters: &DeadLetters, reason: &str) {
        dead_letters.file(DeadLetter {
            player: self.account.player,
            address: Some(self.account.address),
            http_label: Some(&self.label),
            route: &self.route,
            id: self.key.as_deref(),
            reason,
            outcome: Outcome::Unknown,
            elapsed: self.started.elapsed(),
            tries: self.tries,
            payload: self.payload.as_deref(),
        });
    }
}

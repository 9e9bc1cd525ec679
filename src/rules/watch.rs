//! What a watcher is told of one request, be it a message or HTTP. It cannot change anything.

use std::{fmt::Debug, sync::Arc};

use web_time::Instant;

use crate::message::{Outcome, Unprotected};

/// A request that is being followed. It is over once the last clone is dropped.
pub type Watched = Arc<dyn RequestWatcher>;

pub trait RequestWatcher: Debug + Send + Sync {
    fn note(&self, event: RequestEvent, now: Instant);
}

#[derive(Clone, Copy, Debug)]
pub enum RequestEvent {
    Unprotected(Unprotected),
    /// It does not run, since an earlier copy runs or has run.
    Duplicate,
    /// A hash of what it asks for, which is equal for equal requests.
    Content(u64),
    /// A hash of the account id that it names.
    Account(u64),
    /// A copy is being written to the server.
    Sent,
    /// The server has answered, on HTTP with this status.
    Replied(ReplyKind, Option<u16>),
    /// The body of the reply has turned out to mean "it did not happen".
    Released,
    /// It is answered with an earlier copy's reply, or is a notification that needs none.
    Replayed,
    /// It is answered with the sidecar's own error, which has this reason.
    Failed(&'static str, Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyKind {
    Success,
    /// The server says that it did not do what was asked.
    Declined,
    /// The server has failed, and may have done it all the same.
    Inconclusive,
}

//! What a session tells its host, besides the frames that it sends.

use std::time::Duration;

use bytes::Bytes;
use web_time::Instant;

use super::{rules::Matched, sequence_record::SequenceUpdate};
use crate::{
    message::{Claim, Delivery, Digest, Failure, Outcome, Settlement, Side, Unprotected},
    protocol::{Address, Id, Packet},
};

/// A report holds at most this much of a message, since every pending request keeps its own copy.
pub const MAX_PAYLOAD: usize = 4096;

#[derive(Debug)]
pub enum Action {
    /// Claim a record in the store, and pass the result to `handle_claim`.
    Claim(CallKey, Claim),
    /// Read a record, and pass the result to `handle_claim`.
    LookUp(CallKey, Claim),
    /// Read a record once it is no longer running, and pass the result to `handle_claim`.
    Wait(CallKey, Claim),
    Settle(Claim, Settlement),
    /// Tell the store whether a record's reply has reached the client.
    Delivery(Claim, Delivery),
    /// Update a sequence record in the store, and pass the checks to `handle_sequence_checks`.
    Sequence(Box<SequenceUpdate>),
    Outbox(Box<OutboxChange>),
    /// Drop this side's connection. The session goes on.
    Drop(Side),
    /// Connect to the server with the client's opening, and pass the result to `handle_dial`.
    Dial,
    /// From now on, a returning client with this key should find this session.
    ResumeKey(Option<Digest>),
    /// Probe the sessions that have this key. Give the first vacant one what `take_client`
    /// returns, or call `handle_session_not_found`.
    FindSession(Digest),
    /// The answer to `probe_client`. A vacant session has lost its client, and can take another.
    Probed {
        vacant: bool,
    },
    /// A request was queued for another try.
    Resent,
    Report(Report),
    Undelivered(Box<Undelivered>),
    /// A message went on without a rule that was meant for it.
    Unprotected(Unprotected),
}

/// Names a call within its session. Later calls have higher keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallKey(pub(super) u64);

/// The result of an [`Action::Dial`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialled {
    Connected,
    Unreachable,
    /// The server is up, and turned this client down.
    Refused,
}

/// What a session makes of a connection that its host offers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewPeer {
    Attached,
    Unwanted,
}

#[derive(Debug)]
pub enum OutboxChange {
    /// Load this outbox, and pass it to `handle_outbox`. The changes that follow apply to it.
    Open(Digest),
    /// The two strings are the route and the request id, which a dead letter would name.
    Add(DurableMessage, String, Option<String>),
    Remove(u64),
}

/// A message on a `durable` route, as the store keeps it.
#[derive(Debug)]
pub struct DurableMessage {
    /// The id also names its ack envelope, so that the server knows a copy from any connection.
    pub id: u64,
    pub saved: Bytes,
    pub time_left: Duration,
}

/// How one request ended, for metrics, traces and dead letters.
#[derive(Clone, Debug)]
pub struct Report {
    pub route: Matched,
    /// A message that expects no answer has none. It is reported only if a rule dropped it.
    pub address: Option<Address>,
    pub verdict: Verdict,
    pub elapsed: Duration,
    /// How many copies this session wrote to the server.
    pub tries: u32,
    /// The start of a failed message, if the session was asked to report payloads.
    pub payload: Option<Box<[u8]>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Answered,
    /// The request was a duplicate, and did not run again.
    Replayed,
    Failed(Failure),
}

impl Verdict {
    pub fn label(self) -> &'static str {
        match self {
            Verdict::Answered => "replied",
            Verdict::Replayed => "replayed",
            Verdict::Failed(failure) => failure.cause.label(),
        }
    }
}

/// A request that has no answer yet.
#[derive(Clone, Debug)]
pub struct Awaited {
    pub id: Id,
    pub route: Matched,
    pub stage: &'static str,
    pub waited: Duration,
    pub tries: u32,
}

/// Messages that a session has given up on, and that no error reply accounts for.
#[derive(Debug)]
pub struct Undelivered {
    pub to: Side,
    pub packets: Vec<Packet>,
    pub reason: &'static str,
    /// The outcome is `Unknown` if they had been sent, and were never confirmed.
    pub outcome: Outcome,
    /// Since when their side had been out of reach.
    pub since: Option<Instant>,
}

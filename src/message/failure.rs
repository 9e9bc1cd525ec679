//! The errors that the sidecar answers a request with.

/// Why a request got the sidecar's answer and not the server's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Timeout,
    RateLimited,
    UpstreamUnavailable,
    /// The same key was used before, with other content.
    Conflict,
    /// The request ran before, and its reply was not kept.
    AlreadyExecuted,
    /// Too many requests are pending, or too many replies are cached.
    Overloaded,
    StoreUnavailable,
    ShuttingDown,
    /// It does not carry the player's current sequence number.
    WrongSequence,
    /// The balance that the player saw is not the server's last.
    StaleBalance,
    /// Another spend of the same resource is in flight.
    Busy,
    /// The server answered its envelope with a NACK.
    Rejected,
}

impl Cause {
    /// The `reason` in error replies, logs and metrics.
    pub fn label(self) -> &'static str {
        match self {
            Cause::Timeout => "timeout",
            Cause::RateLimited => "rate_limited",
            Cause::UpstreamUnavailable => "upstream_unavailable",
            Cause::Conflict => "conflict",
            Cause::AlreadyExecuted => "already_executed",
            Cause::Overloaded => "overloaded",
            Cause::StoreUnavailable => "store_unavailable",
            Cause::ShuttingDown => "shutting_down",
            Cause::WrongSequence => "wrong_sequence",
            Cause::StaleBalance => "stale_balance",
            Cause::Busy => "busy",
            Cause::Rejected => "rejected",
        }
    }
}

/// What the client may assume about a failed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// No copy of the request can have reached the server.
    NotExecuted,
    Unknown,
}

impl Outcome {
    pub fn label(self) -> &'static str {
        match self {
            Outcome::NotExecuted => "not_executed",
            Outcome::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub cause: Cause,
    pub outcome: Outcome,
}

impl Failure {
    pub fn not_executed(cause: Cause) -> Self {
        Self { cause, outcome: Outcome::NotExecuted }
    }

    pub fn unknown(cause: Cause) -> Self {
        Self { cause, outcome: Outcome::Unknown }
    }
}

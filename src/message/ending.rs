//! How a session ends.

/// The last frame from one side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Close {
    /// A WebSocket close frame with no status code.
    Plain,
    /// A WebSocket close frame with a status code. On a byte stream, an orderly end.
    Coded { code: u16, reason: String },
    /// The connection died with no goodbye. The other side's is dropped in the same way.
    Abrupt,
}

/// Why the sidecar itself ended a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.label())]
pub enum Reason {
    MessageTooLarge,
    /// Bytes that break the WebSocket protocol, the game's framing or the link's format.
    Malformed,
    /// A well-formed WebSocket frame whose payload cannot be read: a close reason that is not
    /// UTF-8, or compressed data that does not inflate.
    InvalidPayload,
    /// The other side stayed away for longer than `hold`.
    HoldExpired,
    /// The origin does not know this session, as after a restart.
    SessionLost,
    RateLimited,
    /// A count or a memory budget is used up.
    Overloaded,
    ShuttingDown,
    /// The server could not be reached for a client that had been accepted already.
    UpstreamUnavailable,
    Internal,
    /// Ended through the admin API.
    Operator,
}

impl Reason {
    /// The name used in close frames, logs and metrics.
    pub fn label(self) -> &'static str {
        match self {
            Reason::MessageTooLarge => "message_too_large",
            Reason::Malformed | Reason::InvalidPayload => "malformed",
            Reason::HoldExpired => "hold_expired",
            Reason::SessionLost => "session_lost",
            Reason::RateLimited => "rate_limited",
            Reason::Overloaded => "overloaded",
            Reason::ShuttingDown => "shutting_down",
            Reason::UpstreamUnavailable => "upstream_unavailable",
            Reason::Internal => "internal_error",
            Reason::Operator => "ended_by_operator",
        }
    }

    /// The WebSocket status code, from RFC 6455 and the IANA registry.
    fn code(self) -> u16 {
        match self {
            Reason::HoldExpired => 1001,
            Reason::Malformed => 1002,
            Reason::InvalidPayload => 1007,
            Reason::RateLimited | Reason::Operator => 1008,
            Reason::MessageTooLarge => 1009,
            Reason::Internal => 1011,
            Reason::SessionLost | Reason::ShuttingDown => 1012,
            Reason::Overloaded | Reason::UpstreamUnavailable => 1013,
        }
    }
}

impl From<Reason> for Close {
    fn from(reason: Reason) -> Self {
        Close::Coded { code: reason.code(), reason: format!("tideover: {reason}") }
    }
}

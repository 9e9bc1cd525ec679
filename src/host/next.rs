//! What a host tells its runtime at the end of a turn.

use web_time::Instant;

/// When a host needs its next turn, besides when one of its connections or jobs has something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Now,
    At(Instant),
    Idle,
    /// It is finished, and has closed its connections.
    Never,
}

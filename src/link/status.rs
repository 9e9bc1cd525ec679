//! What a game may show of its link.

use std::time::Duration;

use super::Carrier;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkStatus {
    /// The game reaches its server as it would without tideover.
    Direct,
    /// There is no link, and the game has no connection that needs one.
    Idle,
    /// The link is being made, or waits out an outage.
    Connecting,
    Up {
        carrier: Carrier,
        round_trip: Duration,
    },
}

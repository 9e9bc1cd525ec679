//! What an edge's end asks of its host.

use super::{Carrier, Rejection, Secret};

/// What the edge's end asks of the world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Start another dial, and report how it goes to [`super::EdgeLink::handle_tcp_answered`], and then
    /// [`super::EdgeLink::handle_connected`] or [`super::EdgeLink::handle_dial_failed`].
    Dial(Carrier),
    /// Drop the dials of this kind.
    Cancel(Carrier),
    /// Drop the present carrier.
    HangUp(Option<Rejection>),
    /// Keep this secret for the next run, which closes the sessions that this one leaves behind.
    Remember(Secret),
}

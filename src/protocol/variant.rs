//! The ways in which one protocol's connections talk. A handshake chooses among them, as SignalR's
//! does between JSON and MessagePack.

use std::ops::Range;

use super::{Condition, framer::Framing};
use crate::message::{Format, PerSide, Side};

/// The position of a variant in its protocol. `None` is the description itself, in which every
/// connection starts.
pub type VariantKey = Option<usize>;

#[derive(Debug, Default, PartialEq)]
pub struct Variant {
    /// The side whose handshake chooses it, and what that handshake must meet.
    pub chosen_by: Option<(Side, Condition)>,
    pub framing: PerSide<Framing>,
    /// WebSocket messages of the other format pass unread.
    pub format: Option<Format>,
    /// The positions of each side's shapes in the protocol.
    pub shapes: PerSide<Range<usize>>,
}

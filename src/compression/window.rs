//! How far back the compressed data of one direction may refer.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The base-2 logarithm of its size, from 8 to 15.
    pub(super) bits: u8,
    /// Whether it reaches into earlier messages, which RFC 7692 calls context takeover.
    pub(super) spans_messages: bool,
}

impl Window {
    pub const LARGEST: Self = Self { bits: 15, spans_messages: true };

    pub(super) fn size(self) -> usize {
        1 << self.bits
    }

    /// How many bytes of earlier messages a context keeps.
    pub(super) fn history(self) -> usize {
        if self.spans_messages { self.size() } else { 0 }
    }
}

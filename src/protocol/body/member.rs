//! What every encoding of a body lists, and how one is replaced.

use std::{borrow::Cow, ops::Range};

use crate::protocol::path::Segment;

/// One entry of an object, a list or a protobuf message.
pub struct Member<'a> {
    pub key: Key<'a>,
    /// Where the entry begins, key included.
    pub start: usize,
    pub value: Range<usize>,
}

#[derive(PartialEq)]
pub enum Key<'a> {
    Name(Cow<'a, [u8]>),
    /// A protobuf field's number, or a MessagePack key that is a number.
    Number(u64),
    /// An index in a list.
    Position(u64),
}

impl Key<'_> {
    #[inline]
    pub fn is(&self, segment: &Segment) -> bool {
        match self {
            Key::Name(name) => segment.is_named(name),
            Key::Number(number) | Key::Position(number) => segment.number == Some(*number),
        }
    }
}

pub fn splice(bytes: &[u8], range: Range<usize>, new: &[u8]) -> Vec<u8> {
    [&bytes[..range.start], new, &bytes[range.end..]].concat()
}

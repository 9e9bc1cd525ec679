//! Cuts a stream into messages, by a length prefix or a delimiter.

use std::num::NonZeroU32;

use bytes::BytesMut;
use memchr::memmem;

use super::{
    Description, DescriptionError,
    header::{Encoding, Integer},
};
use crate::message::{Format, Message, Reason, Side};

#[derive(Debug, Default, PartialEq)]
pub enum Framing {
    /// Each WebSocket message is one of the game's.
    #[default]
    Whole,
    Length {
        offset: usize,
        integer: Integer,
        adjustment: i64,
    },
    Delimiter(Vec<u8>),
}

/// What one side has sent and is not yet cut.
#[derive(Debug, Default)]
pub struct Framer {
    /// Messages that lie whole in this are sliced out of it with no copy.
    rest: Option<Message>,
    /// How much of `rest` is known to hold no delimiter.
    searched: usize,
}

impl Framing {
    pub fn new(description: &Description, from: Side) -> Result<Self, DescriptionError> {
        let fault = |key: &str, cause: &str| DescriptionError::from(cause).under([key.into()]);
        let header = description.header(from);
        let own_header = from == Side::Server && description.server_header.is_some();
        let key = if own_header { "server_header" } else { "header" };
        match (header.position("length"), description.delimiter.as_deref()) {
            (None, None) => Ok(Self::Whole),
            (None, Some("")) => Err(fault("delimiter", "the delimiter is empty")),
            (None, Some(delimiter)) => Ok(Self::Delimiter(delimiter.into())),
            (Some(_), Some(_)) => {
                Err(fault("delimiter", "give a delimiter or a `length`, not both"))
            }
            (Some(position), None) => {
                let field = &header.0[position];
                let Encoding::Integer(integer) = field.encoding else {
                    return Err(fault(key, "`length` must be a binary number, such as u32"));
                };
                let widths = header.0[..position].iter().map(|field| field.encoding.fixed_width());
                let offset: Option<usize> = widths.sum();
                let offset = offset
                    .ok_or(fault(key, "what comes before `length` must have a fixed size"))?;
                Ok(Self::Length { offset, integer, adjustment: field.adjustment })
            }
        }
    }

    /// Corrects a message's length prefix. This fails if the message cannot be framed.
    pub fn frame(&self, mut message: Vec<u8>) -> Option<Vec<u8>> {
        match *self {
            Self::Whole => {}
            Self::Length { offset, integer, adjustment } => {
                let end = offset + integer.read(message.get(offset..)?)?.1;
                let mut prefix = Vec::new();
                integer
                    .write((message.len() - end) as i128 - i128::from(adjustment), &mut prefix)?;
                message.splice(offset..end, prefix);
            }
            // A delimiter in a value that was filled in would make two messages of one.
            Self::Delimiter(ref delimiter) => {
                if memmem::find(&message, delimiter)? + delimiter.len() != message.len() {
                    return None;
                }
            }
        }
        Some(message)
    }

    pub fn trailer(&self) -> &[u8] {
        match self {
            Self::Delimiter(delimiter) => delimiter,
            Self::Whole | Self::Length { .. } => &[],
        }
    }
}

/// The largest frame that a message came in.
fn frame_size(message: &Message) -> Option<NonZeroU32> {
    message.largest_frame.or(NonZeroU32::new(message.bytes.len().try_into().ok()?))
}

impl Framer {
    pub fn feed(&mut self, message: Message) {
        let Some(rest) = self.rest.as_mut().filter(|rest| !rest.bytes.is_empty()) else {
            self.rest = Some(message);
            return;
        };
        if rest.format != message.format {
            rest.format = Format::Binary;
        }
        // What came in several WebSocket messages leaves in frames no larger than those.
        rest.largest_frame = frame_size(rest).max(frame_size(&message));
        rest.deflated = None;
        // This copies the old bytes only while an earlier message still shares their buffer.
        let mut joined = BytesMut::from(std::mem::take(&mut rest.bytes));
        joined.extend_from_slice(&message.bytes);
        rest.bytes = joined.freeze();
    }

    pub fn next(&mut self, framing: &Framing, limit: usize) -> Result<Option<Message>, Reason> {
        if self.rest.is_none() || *framing == Framing::Whole {
            return Ok(self.remainder());
        }
        let length = self.length_of_next(framing)?;
        let Some(rest) = &mut self.rest else { return Ok(None) };
        if length.unwrap_or(rest.bytes.len()) > limit {
            return Err(Reason::MessageTooLarge);
        }
        let Some(length) = length.filter(|&length| length <= rest.bytes.len()) else {
            return Ok(None);
        };
        if length == rest.bytes.len() {
            return Ok(self.remainder());
        }
        self.searched = 0;
        let bytes = rest.bytes.split_to(length);
        // A cut through a character leaves two halves that are not text. Text that was broken
        // before it was cut stays text, for its receiver to refuse.
        if rest.format == Format::Text
            && str::from_utf8(&bytes).is_err_and(|error| error.error_len().is_none())
        {
            rest.format = Format::Binary;
        }
        rest.deflated = None;
        Ok(Some(rest.with_bytes(bytes)))
    }

    /// The buffer of a message that came in pieces has grown by doubling.
    pub fn buffered_bytes(&self) -> usize {
        self.rest.as_ref().map_or(0, |rest| rest.bytes.len() * 3 / 2)
    }

    /// Takes all that is left, and lets go of its buffer.
    pub fn remainder(&mut self) -> Option<Message> {
        std::mem::take(self).rest
    }

    fn length_of_next(&mut self, framing: &Framing) -> Result<Option<usize>, Reason> {
        let rest = self.rest.as_ref().map_or(&[][..], |rest| &rest.bytes);
        match *framing {
            Framing::Whole => Ok(Some(rest.len())),
            Framing::Length { offset, integer, adjustment } => {
                let prefix = rest.get(offset..).unwrap_or_default();
                let Some((value, width)) = integer.read(prefix) else {
                    return if prefix.len() < integer.max_width() {
                        Ok(None)
                    } else {
                        Err(Reason::Malformed)
                    };
                };
                let following = value + i128::from(adjustment);
                if value < 0 || following < 0 {
                    return Err(Reason::Malformed);
                }
                Ok(Some(
                    usize::try_from(following + (offset + width) as i128).unwrap_or(usize::MAX),
                ))
            }
            Framing::Delimiter(ref delimiter) => {
                let from = self.searched.saturating_sub(delimiter.len() - 1);
                self.searched = rest.len();
                let found = match delimiter[..] {
                    [byte] => memchr::memchr(byte, &rest[from..]),
                    _ => memmem::find(&rest[from..], delimiter),
                };
                Ok(found.map(|at| from + at + delimiter.len()))
            }
        }
    }
}

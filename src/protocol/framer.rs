//! Cuts a stream into messages, by a length prefix or a delimiter.

use bytes::{Bytes, BytesMut};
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
    format: Option<Format>,
    /// Messages that lie whole in this are sliced out of it with no copy.
    rest: Bytes,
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
                let step = &header.0[position];
                let Encoding::Integer(integer) = step.encoding else {
                    return Err(fault(key, "`length` must be a binary number, such as u32"));
                };
                let widths = header.0[..position].iter().map(|step| step.encoding.fixed_width());
                let offset: Option<usize> = widths.sum();
                let offset = offset
                    .ok_or(fault(key, "what comes before `length` must have a fixed size"))?;
                Ok(Self::Length { offset, integer, adjustment: step.adjustment })
            }
        }
    }

    /// Makes a message's length prefix right. Fails if it cannot be framed.
    pub fn seal(&self, mut message: Vec<u8>) -> Option<Vec<u8>> {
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
                (memmem::find(&message, delimiter)? + delimiter.len() == message.len())
                    .then_some(())?;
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

impl Framer {
    pub fn feed(&mut self, message: Message) {
        if self.rest.is_empty() {
            (self.format, self.rest) = (Some(message.format), message.bytes);
            return;
        }
        if self.format != Some(message.format) {
            self.format = Some(Format::Binary);
        }
        // This copies the old bytes only while an earlier message still shares their buffer.
        let mut joined = BytesMut::from(std::mem::take(&mut self.rest));
        joined.extend_from_slice(&message.bytes);
        self.rest = joined.freeze();
    }

    pub fn next(&mut self, framing: &Framing, limit: usize) -> Result<Option<Message>, Reason> {
        let Some(format) = self.format else { return Ok(None) };
        if *framing == Framing::Whole {
            return Ok(self.remainder());
        }
        let length = self.length_of_next(framing)?;
        if length.unwrap_or(self.rest.len()) > limit {
            return Err(Reason::MessageTooLarge);
        }
        let Some(length) = length.filter(|&length| length <= self.rest.len()) else {
            return Ok(None);
        };
        if length == self.rest.len() {
            return Ok(self.remainder());
        }
        self.searched = 0;
        let is_text = format == Format::Text && str::from_utf8(&self.rest[..length]).is_ok();
        let format = if is_text { Format::Text } else { Format::Binary };
        self.format = Some(format);
        Ok(Some(Message { format, bytes: self.rest.split_to(length) }))
    }

    /// Takes all that is left, and lets go of its buffer.
    pub fn remainder(&mut self) -> Option<Message> {
        let Self { format, rest, .. } = std::mem::take(self);
        Some(Message { format: format?, bytes: rest })
    }

    fn length_of_next(&mut self, framing: &Framing) -> Result<Option<usize>, Reason> {
        match *framing {
            Framing::Whole => Ok(Some(self.rest.len())),
            Framing::Length { offset, integer, adjustment } => {
                let prefix = self.rest.get(offset..).unwrap_or_default();
                let Some((value, width)) = integer.read(prefix) else {
                    return if prefix.len() < integer.longest() {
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
                self.searched = self.rest.len();
                let found = match delimiter[..] {
                    [byte] => memchr::memchr(byte, &self.rest[from..]),
                    _ => memmem::find(&self.rest[from..], delimiter),
                };
                Ok(found.map(|at| from + at + delimiter.len()))
            }
        }
    }
}

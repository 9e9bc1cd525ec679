//! A header and a body, and the one pass over a message that notes where their fields are.

use std::ops::Range;

use super::{
    body::{Body, Key},
    header::{Encoding, Header, measure_rest},
    path::Segment,
};

/// This covers every known header, and is small enough to travel with each packet.
const MAX_SPANS: usize = 16;

/// Shapes that differ only in their conditions share a layout, so that a message is read once.
#[derive(Debug, PartialEq)]
pub struct Layout {
    pub header: Header,
    pub body: Body,
    /// The length of the delimiter after the body.
    pub trailer: usize,
    /// The body's top-level keys that the shapes ask about.
    pub keys: Vec<Segment>,
    /// Whether a shape uses `/*`, the name of the top-level key that is not the id.
    pub wants_key_name: bool,
    /// The top-level key that holds the id, and so is never the key name.
    pub id_key: Option<Segment>,
    /// The numbered keys that have names, in order. If there are any, no other number is the key
    /// name, just as a protobuf reader takes no unknown field for its `oneof`.
    pub named_numbers: Vec<u64>,
}

/// Where a message's fields are: first the header's fields, then the layout's keys.
#[derive(Clone, Debug, Default)]
pub struct Spans {
    pub fields: [Span; MAX_SPANS],
    pub key_name: Span,
    pub body: Span,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    start: u32,
    end: u32,
}

impl Layout {
    pub fn is_binary(&self) -> bool {
        matches!(self.body, Body::Msgpack | Body::Protobuf)
            || self.header.0.iter().any(|field| field.encoding.is_binary())
    }

    /// Whether the header has a literal that no text message would hold, such as a zero byte.
    pub fn has_control_bytes(&self) -> bool {
        let is_control = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
        self.header.0.iter().any(|field| match &field.encoding {
            Encoding::Literal(bytes) => bytes.iter().any(is_control),
            _ => false,
        })
    }

    pub fn fits_spans(&self) -> bool {
        self.header.0.len() + self.keys.len() <= MAX_SPANS
    }

    /// Fails if the message does not have this layout. A body that nothing asks about is not read.
    pub fn read(&self, message: &[u8], spans: &mut Spans) -> Option<()> {
        let end = u32::try_from(message.len().checked_sub(self.trailer)?).ok()? as usize;
        *spans = Spans::default();
        let (in_header, in_body) = spans.fields.split_at_mut(self.header.0.len());
        let mut at = 0;
        for (position, (field, span)) in self.header.0.iter().zip(in_header).enumerate() {
            let width = match &field.encoding {
                Encoding::Rest => measure_rest(&self.header.0[position + 1..], &message[at..end])?,
                encoding => encoding.measure(&message[at..end])?,
            };
            *span = Span::new(at, 0..width);
            at += width;
        }
        spans.body = Span::new(0, at..end);
        if at == end || (self.keys.is_empty() && !self.wants_key_name) {
            return Some(());
        }
        let mut any_repeated = false;
        self.body.scan(&message[at..end], |member| {
            if self.wants_key_name && self.can_be_key_name(&member.key) {
                spans.key_name = Span::new(at, member.start..member.value.end);
            }
            let exact = self.keys.iter().position(|key| member.key.is(key));
            if let Some(position) = exact.or_else(|| self.key_in_other_case(&member.key)) {
                any_repeated |= !in_body[position].range().is_empty();
                in_body[position] = Span::new(at, member.value);
            }
        })?;
        if any_repeated && self.is_ambiguous(message) { None } else { Some(()) }
    }

    /// Whether the message has one of `keys` both as it is spelt and in another letter case, or
    /// has a null in place of its earlier value, which Go ignores. Servers differ on which counts.
    pub fn is_ambiguous(&self, message: &[u8]) -> bool {
        if self.body != Body::CaselessJson {
            return false;
        }
        let unframed = &message[..message.len().saturating_sub(self.trailer)];
        let Some(body) = self.body_of(unframed) else { return false };
        let (mut exact, mut other_case, mut set, mut nulled) = (0u32, 0u32, 0u32, 0u32);
        let scanned = self.body.scan(body, |member| {
            let position = self.keys.iter().position(|key| member.key.is(key));
            let spelling = if position.is_some() { &mut exact } else { &mut other_case };
            let Some(position) = position.or_else(|| self.key_in_other_case(&member.key)) else {
                return;
            };
            *spelling |= 1 << position;
            if body[member.value] == *b"null" {
                nulled |= set & (1 << position);
            } else {
                set |= 1 << position;
            }
        });
        scanned.is_some() && (exact & other_case != 0 || nulled != 0)
    }

    fn key_in_other_case(&self, found: &Key) -> Option<usize> {
        self.keys.iter().position(|key| self.body.matches_ignoring_case(found, key))
    }

    /// What follows the header, if the message has it.
    pub fn body_of<'a>(&self, message: &'a [u8]) -> Option<&'a [u8]> {
        self.header
            .0
            .iter()
            .try_fold(message, |rest, field| rest.get(field.encoding.measure(rest)?..))
    }

    /// The position in `keys` of the value that holds all of this path. In protobuf the rest of a
    /// path may lie in an earlier copy of its first field.
    #[inline]
    pub fn noted_key(&self, path: &[Segment]) -> Option<usize> {
        if path.len() > 1 && self.body == Body::Protobuf {
            return None;
        }
        self.keys.iter().position(|key| key.is_named(path[0].name.as_bytes()))
    }

    /// Whether this key can be the one that `/*` stands for.
    pub fn can_be_key_name(&self, key: &Key) -> bool {
        let eligible = match key {
            Key::Name(_) => true,
            Key::Number(number) => {
                self.named_numbers.is_empty() || self.named_numbers.binary_search(number).is_ok()
            }
            Key::Position(_) => false,
        };
        eligible
            && !self
                .id_key
                .as_ref()
                .is_some_and(|id| key.is(id) || self.body.matches_ignoring_case(key, id))
    }
}

impl Span {
    fn new(offset: usize, range: Range<usize>) -> Self {
        Self { start: (offset + range.start) as u32, end: (offset + range.end) as u32 }
    }

    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

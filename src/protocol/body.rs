//! Finds and replaces values in a message's body, building no document tree.
//!
//! Each encoding can list the members of one container. Paths are followed here, once for all.
//! Where a key comes twice the last one counts, as it does for protobuf and for the usual JSON
//! parsers of JavaScript, Go, Python, Java and .NET, so a client cannot show us one route and the
//! server another.

pub mod json;

use std::{borrow::Cow, ops::Range};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{path::Segment, value::Scalar};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    /// Not read.
    #[default]
    Bytes,
    Json,
}

/// One entry of an object, a list or a protobuf message.
pub struct Member<'a> {
    pub key: Key<'a>,
    /// Where the entry begins, key included.
    pub start: usize,
    pub value: Range<usize>,
}

pub enum Key<'a> {
    Name(Cow<'a, [u8]>),
    /// A place in a list.
    Position(u64),
}

impl Key<'_> {
    pub fn is(&self, segment: &Segment) -> bool {
        match self {
            Key::Name(name) => **name == *segment.name.as_bytes(),
            Key::Position(number) => segment.number == Some(*number),
        }
    }
}

impl Body {
    /// Visits a container's members. Fails, perhaps after some visits, if it is not one.
    pub fn scan<'a>(self, container: &'a [u8], visit: impl FnMut(Member<'a>)) -> Option<()> {
        match self {
            Self::Bytes => None,
            Self::Json => json::scan(container, visit),
        }
    }

    /// Follows a path down from a container.
    pub fn find<'a>(self, container: &'a [u8], path: &[Segment]) -> Option<&'a [u8]> {
        let (first, rest) = path.split_first()?;
        self.descend(&container[self.member(container, first)?.value], rest)
    }

    /// Follows a path down from a value.
    pub fn descend<'a>(self, value: &'a [u8], path: &[Segment]) -> Option<&'a [u8]> {
        if path.is_empty() { Some(value) } else { self.find(value, path) }
    }

    pub fn decode(self, value: &[u8]) -> Scalar<'_> {
        match self {
            Self::Bytes => Scalar::text_or_raw(value),
            Self::Json => json::decode(value),
        }
    }

    /// The key of the member that `member` starts with.
    pub fn decode_key(self, member: &[u8]) -> Option<Scalar<'_>> {
        match self {
            Self::Bytes => None,
            Self::Json => json::decode_key(member),
        }
    }

    /// One spelling for all values that mean the same.
    pub fn normalize(self, value: Scalar<'_>) -> Scalar<'_> {
        match (self, &value) {
            (Self::Json, Scalar::Raw(raw)) => json::normalize(raw).unwrap_or(value),
            _ => value,
        }
    }

    /// Turns a filled-in template into this encoding.
    pub fn transcode(self, text: Vec<u8>) -> Option<Vec<u8>> {
        Some(text)
    }

    /// A copy with the field set, added or (for `None`) removed. Its parent has to exist.
    pub fn patch(
        self,
        container: &[u8],
        path: &[Segment],
        new: Option<&Scalar>,
    ) -> Option<Vec<u8>> {
        let (first, rest) = path.split_first()?;
        let member = self.member(container, first);
        if !rest.is_empty() {
            let value = member?.value;
            let inner = self.patch(&container[value.clone()], rest, new)?;
            return Some(splice(container, value, &inner));
        }
        match (member, new) {
            (Some(member), Some(new)) => Some(splice(container, member.value, &json::encode(new))),
            (None, Some(new)) => json::append(container, first, &json::encode(new)),
            (_, None) => json::remove(container, first),
        }
    }

    fn member<'a>(self, container: &'a [u8], segment: &Segment) -> Option<Member<'a>> {
        let mut found = None;
        self.scan(container, |member| {
            if member.key.is(segment) {
                found = Some(member);
            }
        })?;
        found
    }
}

pub fn splice(bytes: &[u8], range: Range<usize>, new: &[u8]) -> Vec<u8> {
    [&bytes[..range.start], new, &bytes[range.end..]].concat()
}

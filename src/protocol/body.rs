//! Finds and replaces values in a message's body, building no document tree.
//!
//! Each encoding can list the members of one container. Paths are followed here, once for all.
//! Where a key comes twice the last one counts, as it does for protobuf and for the usual JSON
//! parsers of JavaScript, Python and Java. [`Body::is_ambiguous`] finds where others may disagree.

pub mod json;
mod member;
mod msgpack;
mod protobuf;

use serde::{Deserialize, Serialize};

pub use self::{
    member::{Key, Member, splice},
    msgpack::records,
};
use super::{path::Segment, value::Scalar};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Body {
    /// The body is not read.
    #[default]
    Bytes,
    Json,
    /// JSON for a server that takes a key in any letter case. The exact spelling goes first.
    #[serde(skip)]
    CaselessJson,
    Msgpack,
    Protobuf,
}

impl Body {
    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::CaselessJson)
    }

    /// Whether the key is `segment` in any letter case, in a body where that counts.
    #[inline]
    pub fn matches_ignoring_case(self, key: &Key, segment: &Segment) -> bool {
        self == Self::CaselessJson
            && matches!(key, Key::Name(name) if eq_ignoring_case(name, &segment.name))
    }

    /// Visits a container's members. This fails, perhaps after some visits, if it is no container.
    pub fn scan<'a>(self, container: &'a [u8], visit: impl FnMut(Member<'a>)) -> Option<()> {
        match self {
            Self::Bytes => None,
            Self::Json | Self::CaselessJson => json::scan(container, visit),
            Self::Msgpack => msgpack::scan(container, visit),
            Self::Protobuf => protobuf::scan(container, visit),
        }
    }

    /// Follows a path down from a container.
    pub fn find<'a>(self, container: &'a [u8], path: &[Segment]) -> Option<&'a [u8]> {
        let (first, rest) = path.split_first()?;
        if self != Self::Protobuf {
            return self.descend(&container[self.member(container, first)??.value], rest);
        }
        // Protobuf merges a message that comes twice.
        let mut found = None;
        self.scan(container, |member| {
            if member.key.is(first) {
                found = self.descend(&container[member.value], rest).or(found);
            }
        })?;
        found
    }

    /// Follows a path down from a value.
    #[inline]
    pub fn descend<'a>(self, value: &'a [u8], path: &[Segment]) -> Option<&'a [u8]> {
        if path.is_empty() { Some(value) } else { self.find(self.contents(value)?, path) }
    }

    #[inline]
    pub fn decode(self, value: &[u8]) -> Option<Scalar<'_>> {
        match self {
            Self::Bytes => None,
            Self::Json | Self::CaselessJson => Some(json::decode(value)),
            Self::Msgpack => Some(msgpack::decode(value)),
            Self::Protobuf => protobuf::decode(value),
        }
    }

    /// The key of the member that `member` starts with.
    pub fn decode_key(self, member: &[u8]) -> Option<Scalar<'_>> {
        match self {
            Self::Bytes => None,
            Self::Json | Self::CaselessJson => json::decode_key(member),
            Self::Msgpack => msgpack::decode_key(member),
            Self::Protobuf => protobuf::decode_key(member),
        }
    }

    /// Gives one spelling to all values that mean the same.
    #[inline]
    pub fn normalize(self, value: Scalar<'_>) -> Scalar<'_> {
        match &value {
            Scalar::Raw(raw) if self.is_json() => json::normalize(raw).unwrap_or(value),
            _ => value,
        }
    }

    /// Turns a filled-in template into this encoding.
    pub fn transcode(self, text: Vec<u8>) -> Option<Vec<u8>> {
        let json = || serde_json::from_slice(&text).ok();
        match self {
            Self::Bytes | Self::Json | Self::CaselessJson => Some(text),
            Self::Protobuf => protobuf::from_json(&json()?),
            Self::Msgpack => {
                let mut out = Vec::new();
                msgpack::from_json(&json()?, &mut out).map(|()| out)
            }
        }
    }

    /// Makes a copy with the field set, added or (for `None`) removed. Its parent has to exist.
    pub fn patch(
        self,
        container: &[u8],
        path: &[Segment],
        new: Option<&Scalar>,
    ) -> Option<Vec<u8>> {
        let (key, rest) = path.split_first()?;
        let last = self.member(container, key)?;
        let old = last.as_ref().map(|member| &container[member.value.clone()]);
        let value = match (rest, new) {
            ([], None) => {
                let Some(Member { key, .. }) = last else { return Some(container.into()) };
                return self.remove(container, &key);
            }
            ([], Some(new)) => self.encode(key, new, old)?,
            _ => self.enclose(key, self.patch(self.contents(old?)?, rest, new)?)?,
        };
        match (last, self) {
            (Some(member), _) => Some(splice(container, member.value, &value)),
            (None, Self::Json | Self::CaselessJson) => json::append(container, key, &value),
            (None, Self::Msgpack) => msgpack::append(container, key, &value),
            (None, Self::Protobuf | Self::Bytes) => Some([container, &value].concat()),
        }
    }

    /// Whether a key on this path comes with different values, in any letter case. Servers differ
    /// on which counts: Go merges repeated objects, and ignores a null.
    pub fn is_ambiguous(self, container: &[u8], path: &[Segment]) -> bool {
        let (Self::CaselessJson, [key, rest @ ..]) = (self, path) else { return false };
        let (mut first, mut differs) = (None, false);
        self.scan(container, |member| {
            if member.key.is(key) || self.matches_ignoring_case(&member.key, key) {
                let value = &container[member.value];
                differs |= *first.get_or_insert(value) != value;
            }
        });
        differs || first.is_some_and(|value| self.is_ambiguous(value, rest))
    }

    /// The member that counts for a key, if there is one. Fails if this is no container.
    fn member<'a>(self, container: &'a [u8], key: &Segment) -> Option<Option<Member<'a>>> {
        let (mut exact, mut other_case) = (None, None);
        self.scan(container, |member| {
            if member.key.is(key) {
                exact = Some(member);
            } else if self.matches_ignoring_case(&member.key, key) {
                other_case = Some(member);
            }
        })?;
        Some(exact.or(other_case))
    }

    /// The container that a value is or holds.
    fn contents(self, value: &[u8]) -> Option<&[u8]> {
        if self == Self::Protobuf { protobuf::contents(value) } else { Some(value) }
    }

    fn enclose(self, key: &Segment, contents: Vec<u8>) -> Option<Vec<u8>> {
        Some(if self == Self::Protobuf {
            protobuf::delimited(key.number?, &contents)
        } else {
            contents
        })
    }

    fn encode(self, key: &Segment, value: &Scalar, old: Option<&[u8]>) -> Option<Vec<u8>> {
        match self {
            Self::Bytes => None,
            Self::Json | Self::CaselessJson => Some(json::encode(value)),
            Self::Msgpack => msgpack::encode(value),
            Self::Protobuf => Some(protobuf::encode(key.number?, value, old)),
        }
    }

    /// Takes out every member with this key.
    fn remove(self, container: &[u8], key: &Key) -> Option<Vec<u8>> {
        if self.is_json() {
            return json::remove(container, key);
        }
        let (mut out, mut copied, mut removed) = (Vec::new(), 0, 0);
        self.scan(container, |member| {
            if member.key == *key {
                out.extend(&container[copied..member.start]);
                copied = member.value.end;
                removed += 1;
            }
        })?;
        out.extend(&container[copied..]);
        if self == Self::Msgpack { msgpack::recount(&out, -removed) } else { Some(out) }
    }
}

/// Go also takes the long s and the Kelvin sign for the letters `s` and `k`.
#[inline]
fn eq_ignoring_case(key: &[u8], name: &str) -> bool {
    let folded = || String::from_utf8_lossy(key).replace('\u{17f}', "s").replace('\u{212a}', "k");
    key.eq_ignore_ascii_case(name.as_bytes())
        || (key.len() > name.len() && !key.is_ascii() && folded().eq_ignore_ascii_case(name))
}

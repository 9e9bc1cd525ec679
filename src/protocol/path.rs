//! Says where a field is: `cmd`, `/params/key`, `/24/1`, `/*` or `flags & 0x0e`.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize, Serializer};

use super::DescriptionError;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
#[cfg_attr(feature = "server", schemars(with = "String", !try_from))]
pub struct FieldPath {
    pub(super) location: Location,
    /// The bits of a number that count.
    pub(super) mask: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Location {
    /// A field of the header, or a name that the description gives to a field.
    Named(String),
    /// Keys, list positions or protobuf field numbers, from the top of the body down.
    Body(Vec<Segment>),
    /// The name of the body's top-level key that is not the id, or the protobuf `oneof` that is set.
    KeyName,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub name: String,
    pub number: Option<u64>,
}

impl FieldPath {
    pub(super) fn named(name: &str) -> Self {
        Self { location: Location::Named(name.into()), mask: None }
    }

    /// Whether it is a path from the top of a body, such as `/params/key`.
    pub fn is_in_body(&self) -> bool {
        matches!(self.location, Location::Body(_))
    }

    /// The text that parses to this path.
    pub(super) fn source(&self) -> String {
        let escape = |at: &Segment| format!("/{}", at.name.replace('~', "~0").replace('/', "~1"));
        let location = match &self.location {
            Location::Body(segments) => segments.iter().map(escape).collect(),
            Location::Named(_) | Location::KeyName => self.to_string(),
        };
        self.mask.map_or(location.clone(), |mask| format!("{location} & {mask}"))
    }

    pub(super) fn unknown(&self) -> DescriptionError {
        match self.location {
            Location::Named(_) => format!(
                "the protocol names no field `{self}`; a path into the body starts with a slash, \
                 as in `/{self}`"
            ),
            Location::Body(_) | Location::KeyName => format!(
                "`{self}` looks inside a message's body, which needs a protocol whose `body` is \
                 json, msgpack or protobuf"
            ),
        }
        .into()
    }
}

impl Segment {
    pub fn new(name: String) -> Self {
        Self { number: name.parse().ok(), name }
    }

    /// Names are short and mostly differ at once, so a loop beats a call to `memcmp`.
    #[inline]
    pub fn is_named(&self, name: &[u8]) -> bool {
        self.name.len() == name.len() && self.name.bytes().zip(name).all(|(a, b)| a == *b)
    }
}

impl FromStr for FieldPath {
    type Err = DescriptionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let masked = text.rsplit_once('&').and_then(|(rest, mask)| Some((rest, number(mask)?)));
        let (text, mask) = masked.map_or((text, None), |(rest, mask)| (rest, Some(mask)));
        let text = text.trim();
        let location = match text.strip_prefix('/') {
            Some("*") => Location::KeyName,
            Some(pointer) => {
                let unescape = |name: &str| name.replace("~1", "/").replace("~0", "~");
                Location::Body(pointer.split('/').map(unescape).map(Segment::new).collect())
            }
            None if is_name(text) => Location::Named(text.into()),
            None => {
                let forms = "a name, a path such as `/params/key`, or `flags & 0x0f`";
                return Err(format!("`{text}` is not a field: expected {forms}").into());
            }
        };
        Ok(Self { location, mask })
    }
}

impl TryFrom<String> for FieldPath {
    type Error = DescriptionError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Serialize for FieldPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.source())
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Location::Named(name) => f.write_str(name),
            Location::Body(segments) => {
                segments.iter().try_for_each(|at| write!(f, "/{}", at.name))
            }
            Location::KeyName => f.write_str("/*"),
        }
    }
}

pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// A number in decimal, or in hex after `0x`.
pub(super) fn number(text: &str) -> Option<u64> {
    match text.trim().to_ascii_lowercase().strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.trim().parse().ok(),
    }
}

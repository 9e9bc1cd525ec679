//! The value of a field, whatever encoding it came in.

use std::{borrow::Cow, io::Write};

use bytes::Bytes;
use smallvec::SmallVec;

/// A route or an id, which nearly always fits on the stack.
pub(super) type ShortBytes = SmallVec<[u8; 32]>;

/// A value that outlives its message.
pub type Value = Scalar<'static>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i128),
    Text(Cow<'a, str>),
    /// Anything else, such as a fraction, a list or binary data, in its message's encoding.
    Raw(Cow<'a, [u8]>),
}

impl<'a> Scalar<'a> {
    /// Bytes that are equal exactly when the values are.
    pub fn to_bytes(&self) -> Bytes {
        let mut key = Vec::new();
        self.write_key(&mut key);
        key.into()
    }

    pub(super) fn text_or_raw(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes).map_or(Self::Raw(bytes.into()), |text| Self::Text(text.into()))
    }

    pub(super) fn into_owned(self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(value),
            Self::Int(value) => Value::Int(value),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Raw(bytes) => Value::Raw(bytes.into_owned().into()),
        }
    }

    /// A number, also where it is written as text.
    pub fn as_int(&self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(*value),
            Self::Text(text) => text.parse().ok(),
            Self::Null | Self::Bool(_) | Self::Raw(_) => None,
        }
    }

    /// Appends the type and then the text form.
    pub(super) fn write_key(&self, out: &mut impl Write) {
        let tag = match self {
            Self::Null => b"0",
            Self::Bool(_) => b"?",
            Self::Int(_) => b"#",
            Self::Text(_) => b"'",
            Self::Raw(_) => b"=",
        };
        append(out, tag);
        self.write_text(out);
    }

    /// Appends the value with no quotes or escapes.
    pub(super) fn write_text(&self, out: &mut impl Write) {
        match self {
            Self::Null => {}
            Self::Bool(value) => append(out, if *value { b"true" } else { b"false" }),
            Self::Int(value) => append(out, itoa::Buffer::new().format(*value).as_bytes()),
            Self::Text(text) => append(out, text.as_bytes()),
            Self::Raw(bytes) => append(out, bytes),
        }
    }

    pub(super) fn to_text(&self) -> String {
        let mut text = Vec::new();
        self.write_text(&mut text);
        String::from_utf8_lossy(&text).into_owned()
    }
}

fn append(out: &mut impl Write, bytes: &[u8]) {
    out.write_all(bytes).expect("writing to memory cannot fail");
}

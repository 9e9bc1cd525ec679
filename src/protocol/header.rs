//! The fields in front of a message's body, written as in `04 length:u24 id:varint route:text8`.

mod colyseus;
mod encoding;
mod integer;

use data_encoding::HEXLOWER_PERMISSIVE;
use serde::{Deserialize, Serialize, Serializer};

pub use self::{
    encoding::Encoding,
    integer::{Integer, read_varint, write_varint},
};
use super::{DescriptionError, path::is_name};

const MAX_BYTES_AFTER_REST: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
#[cfg_attr(feature = "server", schemars(with = "String", !try_from))]
pub struct Header(pub Vec<HeaderField>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeaderField {
    /// The name is empty for a literal.
    pub name: String,
    pub encoding: Encoding,
    /// What to add to the value of `length` to get the number of bytes after it.
    pub adjustment: i64,
}

impl Header {
    pub fn position(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|field| field.name == name)
    }
}

/// The width of a `rest` field at the start of `bytes`, if the fields `after` it end the message.
/// They are looked for from the end, so the time does not grow with the message.
pub fn measure_rest(after: &[HeaderField], bytes: &[u8]) -> Option<usize> {
    let ends_message = |&start: &usize| {
        let skip =
            |at: usize, field: &HeaderField| Some(at + field.encoding.measure(&bytes[at..])?);
        after.iter().try_fold(start, skip) == Some(bytes.len())
    };
    (bytes.len().saturating_sub(MAX_BYTES_AFTER_REST)..=bytes.len()).rev().find(ends_message)
}

impl TryFrom<String> for Header {
    type Error = DescriptionError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut fields = Vec::new();
        // Every other piece lies between quotes.
        let pieces: Vec<_> = text.split('\'').collect();
        if pieces.len() % 2 == 0 {
            return Err("a quote in this header is not closed".into());
        }
        for (position, piece) in pieces.into_iter().enumerate() {
            if position % 2 == 1 {
                fields.push(HeaderField::literal(piece.into()));
                continue;
            }
            for word in piece.replace(',', " ").replace(": ", ":").split_whitespace() {
                fields.push(HeaderField::parse(word)?);
            }
        }
        Ok(Self(fields))
    }
}

impl Serialize for Header {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let word = |HeaderField { name, encoding, adjustment }: &HeaderField| match encoding {
            Encoding::Literal(bytes) if bytes.is_empty() => "''".to_owned(),
            Encoding::Literal(_) => encoding.name(),
            _ if *adjustment == 0 => format!("{name}:{}", encoding.name()),
            _ => format!("{name}:{}{adjustment:+}", encoding.name()),
        };
        serializer.serialize_str(&Vec::from_iter(self.0.iter().map(word)).join(" "))
    }
}

impl HeaderField {
    fn literal(bytes: Vec<u8>) -> Self {
        Self { name: String::new(), encoding: Encoding::Literal(bytes), adjustment: 0 }
    }

    fn parse(word: &str) -> Result<Self, DescriptionError> {
        let Some((name, rest)) = word.split_once(':').filter(|(name, _)| is_name(name)) else {
            return HEXLOWER_PERMISSIVE
                .decode(word.trim_start_matches("0x").as_bytes())
                .map(Self::literal)
                .map_err(|_| {
                    format!("`{word}` is not `name:type`, bytes in hex, or 'text' in quotes").into()
                });
        };
        let (encoding, adjustment) = rest.split_at(rest.find(['+', '-']).unwrap_or(rest.len()));
        let adjustment = match (name, adjustment) {
            (_, "") => Some(0),
            ("length", number) => number.parse::<i32>().ok(),
            _ => None,
        }
        .ok_or_else(|| format!("`{word}`: only `length` is adjusted, as in `length:u32-4`"))?;
        let encoding = Encoding::parse(&encoding.to_ascii_lowercase()).ok_or_else(|| {
            format!(
                "`{word}` has an unknown type: expected u8, u16, u24, u32, u64 or i8 to i64 (add \
                 `le` for little-endian), varint, digits, text8, text16, varbytes, bytesN or rest"
            )
        })?;
        Ok(Self { name: name.into(), encoding, adjustment: adjustment.into() })
    }
}

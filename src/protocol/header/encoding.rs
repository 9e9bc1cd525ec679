//! The types of a header's fields.

use super::{Integer, colyseus};
use crate::protocol::value::Scalar;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Bytes that must be there.
    Literal(Vec<u8>),
    Integer(Integer),
    /// Decimal digits. With none, the field is absent.
    Digits,
    /// Text or other bytes, after their length.
    Text(Integer),
    Bytes(usize),
    /// Any bytes, as far as the fields that end the message.
    Rest,
    /// Socket.IO's `/name,`, which is left out for the namespace `/`.
    Namespace,
    /// A number or a string, as Colyseus writes them.
    Colyseus,
}

impl Encoding {
    pub fn parse(name: &str) -> Option<Self> {
        if let Some(bits) = name.strip_prefix("text") {
            return Integer::parse(&format!("u{bits}")).map(Self::Text);
        }
        if let Some(count) = name.strip_prefix("bytes") {
            return count.parse::<u16>().ok().map(|count| Self::Bytes(count.into()));
        }
        match name {
            "digits" => Some(Self::Digits),
            "varbytes" => Some(Self::Text(Integer::Varint)),
            "rest" => Some(Self::Rest),
            "namespace" => Some(Self::Namespace),
            "colyseus" => Some(Self::Colyseus),
            _ => Integer::parse(name).map(Self::Integer),
        }
    }

    /// The name that [`Encoding::parse`] reads, or a literal's bytes in hex.
    pub fn name(&self) -> String {
        match self {
            Self::Literal(bytes) => data_encoding::HEXLOWER.encode(bytes),
            Self::Integer(Integer::Varint) => "varint".into(),
            Self::Integer(Integer::Fixed { width, signed, little_endian }) => {
                let (sign, order) =
                    (if *signed { "i" } else { "u" }, if *little_endian { "le" } else { "" });
                format!("{sign}{}{order}", width * 8)
            }
            Self::Digits => "digits".into(),
            Self::Text(Integer::Varint) => "varbytes".into(),
            Self::Rest => "rest".into(),
            Self::Text(length) => Self::Integer(*length).name().replacen('u', "text", 1),
            Self::Bytes(count) => format!("bytes{count}"),
            Self::Namespace => "namespace".into(),
            Self::Colyseus => "colyseus".into(),
        }
    }

    pub fn is_binary(&self) -> bool {
        matches!(self, Self::Integer(_) | Self::Text(_) | Self::Colyseus)
    }

    /// Whether a field of this type can hold what other protocols put in the body.
    pub fn is_payload(&self) -> bool {
        matches!(self, Self::Text(Integer::Varint) | Self::Rest)
    }

    pub fn fixed_width(&self) -> Option<usize> {
        match self {
            Self::Literal(bytes) => Some(bytes.len()),
            Self::Integer(Integer::Fixed { width, .. }) | Self::Bytes(width) => Some(*width),
            _ => None,
        }
    }

    /// The width of the field at the start of `bytes`, if it is there in full.
    pub fn measure(&self, bytes: &[u8]) -> Option<usize> {
        let width = match self {
            Self::Literal(literal) if bytes.iter().take(literal.len()).eq(literal) => literal.len(),
            Self::Literal(_) => return None,
            Self::Integer(Integer::Fixed { width, .. }) | Self::Bytes(width) => *width,
            Self::Integer(integer) => integer.read(bytes)?.1,
            Self::Digits => bytes.iter().take_while(|byte| byte.is_ascii_digit()).count(),
            Self::Text(prefix) => {
                let (length, width) = prefix.read(bytes)?;
                width.checked_add(length.try_into().ok()?)?
            }
            Self::Rest => bytes.len(),
            Self::Colyseus => colyseus::read(bytes)?.0,
            Self::Namespace if !bytes.starts_with(b"/") => 0,
            Self::Namespace => memchr::memchr(b',', bytes).map_or(bytes.len(), |comma| comma + 1),
        };
        (width <= bytes.len()).then_some(width)
    }

    /// The value of a field that `measure` cut out.
    pub fn decode<'a>(&self, field: &'a [u8]) -> Option<Scalar<'a>> {
        Some(match self {
            Self::Literal(_) | Self::Bytes(_) | Self::Rest => Scalar::text_or_raw(field),
            Self::Integer(integer) => Scalar::Int(integer.read(field)?.0),
            Self::Digits => Scalar::Int(str::from_utf8(field).ok()?.parse().ok()?),
            Self::Text(prefix) => Scalar::text_or_raw(&field[prefix.read(field)?.1..]),
            Self::Colyseus => colyseus::read(field)?.1,
            Self::Namespace if field.is_empty() => Scalar::Text("/".into()),
            Self::Namespace => Scalar::text_or_raw(field.strip_suffix(b",").unwrap_or(field)),
        })
    }

    /// Appends a value, or for a null the type's blank. Fails if the value does not fit.
    pub fn encode(&self, value: &Scalar, out: &mut Vec<u8>) -> Option<()> {
        let blank = *value == Scalar::Null;
        let mut text = Vec::new();
        value.write_text(&mut text);
        match self {
            Self::Literal(literal) => out.extend(literal),
            Self::Integer(integer) => {
                integer.write(if blank { 0 } else { value.as_int()? }, out)?
            }
            Self::Digits if text.iter().all(u8::is_ascii_digit) => out.extend(text),
            Self::Digits => return None,
            Self::Text(prefix) => {
                prefix.write(text.len() as i128, out)?;
                out.extend(text);
            }
            Self::Bytes(width) => {
                out.extend(&text);
                out.extend(std::iter::repeat_n(0, width.checked_sub(text.len())?));
            }
            Self::Rest => out.extend(text),
            Self::Colyseus => colyseus::write(value, out)?,
            Self::Namespace if blank || text == b"/" => {}
            Self::Namespace => out.extend(text.iter().chain(b",")),
        }
        Some(())
    }
}

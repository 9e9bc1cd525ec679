//! Scans and edits protobuf, with no schema. A value here includes its tag, which says how to read it.

use super::{Key, Member};
use crate::protocol::{
    header::{read_varint, write_varint},
    value::Scalar,
};

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const GROUP_START: u64 = 3;
const GROUP_END: u64 = 4;
const FIXED_32: u64 = 5;

struct Field<'a> {
    number: u64,
    wire_type: u64,
    data: &'a [u8],
    width: usize,
}

pub fn scan<'a>(message: &'a [u8], mut visit: impl FnMut(Member<'a>)) -> Option<()> {
    let mut start = 0;
    while start < message.len() {
        let Field { number, width, .. } = field(&message[start..])?;
        visit(Member { key: Key::Number(number), start, value: start..start + width });
        start += width;
    }
    Some(())
}

/// The message that a field holds.
pub fn contents(value: &[u8]) -> Option<&[u8]> {
    field(value).filter(|field| field.wire_type == DELIMITED).map(|field| field.data)
}

pub fn decode(value: &[u8]) -> Option<Scalar<'_>> {
    let Field { wire_type, data, .. } = field(value)?;
    let bits = match wire_type {
        DELIMITED => return Some(Scalar::text_or_raw(data)),
        VARINT => read_varint(data)?.0,
        GROUP_START => return None,
        _ => data.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)),
    };
    Some(Scalar::Int((bits as i64).into()))
}

pub fn decode_key(member: &[u8]) -> Option<Scalar<'_>> {
    Some(Scalar::Int((read_varint(member)?.0 >> 3).into()))
}

/// Encodes a field with this value. A number keeps the width of the `old` field, if that was fixed.
pub fn encode(number: u64, value: &Scalar, old: Option<&[u8]>) -> Vec<u8> {
    let bits = match value {
        Scalar::Null => return Vec::new(),
        Scalar::Text(text) => return delimited(number, text.as_bytes()),
        Scalar::Raw(bytes) => return delimited(number, bytes),
        Scalar::Bool(flag) => u64::from(*flag),
        Scalar::Int(whole) => *whole as u64,
    };
    let mut out = Vec::new();
    match old.and_then(field).filter(|old| matches!(old.wire_type, FIXED_32 | FIXED_64)) {
        Some(old) => {
            write_varint(number << 3 | old.wire_type, &mut out);
            out.extend(&bits.to_le_bytes()[..old.data.len()]);
        }
        None => {
            write_varint(number << 3 | VARINT, &mut out);
            write_varint(bits, &mut out);
        }
    }
    out
}

pub fn delimited(number: u64, data: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    write_varint(number << 3 | DELIMITED, &mut out);
    write_varint(data.len() as u64, &mut out);
    out.extend(data);
    out
}

/// An object whose keys are field numbers becomes a message, and a list a repeated field.
pub fn from_json(json: &serde_json::Value) -> Option<Vec<u8>> {
    use serde_json::Value::{Array, Bool, Null, Number, Object, String};
    let mut out = Vec::new();
    for (key, values) in json.as_object()? {
        let number = key.parse().ok().filter(|number| (1..1 << 29).contains(number))?;
        for value in values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice) {
            out.extend(match value {
                Null => continue,
                Bool(flag) => encode(number, &Scalar::Bool(*flag), None),
                Number(whole) => encode(number, &Scalar::Int(whole.as_i128()?), None),
                String(text) => delimited(number, text.as_bytes()),
                Object(_) => delimited(number, &from_json(value)?),
                Array(_) => return None,
            });
        }
    }
    Some(out)
}

/// Servers skip a group, an old form of nested message, so one must not hide the fields beside it.
/// Its end is found with a counter, so depth costs no stack.
fn field(bytes: &[u8]) -> Option<Field<'_>> {
    let mut field = tagged(bytes).filter(|field| field.wire_type != GROUP_END)?;
    let mut depth = usize::from(field.wire_type == GROUP_START);
    while depth > 0 {
        let Field { wire_type, width, .. } = tagged(&bytes[field.width..])?;
        depth = depth + usize::from(wire_type == GROUP_START) - usize::from(wire_type == GROUP_END);
        field.width += width;
    }
    Some(field)
}

/// Reads one tag and its data.
fn tagged(bytes: &[u8]) -> Option<Field<'_>> {
    let (tag, mut start) = read_varint(bytes)?;
    let (number, wire_type) = (tag >> 3, tag & 7);
    let length = match wire_type {
        VARINT => read_varint(&bytes[start..])?.1,
        FIXED_64 => 8,
        FIXED_32 => 4,
        GROUP_START | GROUP_END => 0,
        DELIMITED => {
            let (length, width) = read_varint(&bytes[start..])?;
            start += width;
            length.try_into().ok()?
        }
        _ => return None,
    };
    if number == 0 {
        return None;
    }
    let data = bytes[start..].get(..length)?;
    Some(Field { number, wire_type, data, width: start + length })
}

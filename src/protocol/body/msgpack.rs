//! Scans and edits MessagePack. Nested values are skipped with a counter, so depth costs no stack.

pub mod records;

use rmp::{Marker, encode};

use super::{Key, Member, splice};
use crate::protocol::{header::Integer, path::Segment, value::Scalar};

/// The start of a value: its marker and any length or count.
struct Head {
    width: usize,
    /// Bytes of data after the head.
    data: usize,
    /// Values after the head: a list's items, or a map's keys and values.
    children: u64,
}

pub fn scan<'a>(bytes: &'a [u8], mut visit: impl FnMut(Member<'a>)) -> Option<()> {
    let (is_map, count, mut at) = open(bytes)?;
    for position in 0..count {
        let start = at;
        let mut key = Key::Position(position.into());
        if is_map {
            at = skip(bytes, at)?;
            key = match decode(&bytes[start..at]) {
                Scalar::Int(number) => Key::Number(number as u64),
                _ => Key::Name(bytes[start + head(&bytes[start..])?.width..at].into()),
            };
        }
        let end = skip(bytes, at)?;
        visit(Member { key, start, value: at..end });
        at = end;
    }
    (at == bytes.len()).then_some(())
}

pub fn decode(value: &[u8]) -> Scalar<'_> {
    let decoded = match value.first().copied().map(Marker::from_u8) {
        Some(Marker::Null) => Some(Scalar::Null),
        Some(Marker::True) => Some(Scalar::Bool(true)),
        Some(Marker::False) => Some(Scalar::Bool(false)),
        Some(Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32) => {
            rmp::decode::read_str_from_slice(value).ok().map(|(text, _)| Scalar::Text(text.into()))
        }
        _ => rmp::decode::read_int(&mut &*value).ok().map(Scalar::Int),
    };
    decoded.unwrap_or(Scalar::Raw(value.into()))
}

pub fn decode_key(member: &[u8]) -> Option<Scalar<'_>> {
    Some(decode(&member[..skip(member, 0)?]))
}

pub fn encode(value: &Scalar) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    match value {
        Scalar::Null => encode::write_nil(&mut out).ok()?,
        Scalar::Bool(flag) => encode::write_bool(&mut out, *flag).ok()?,
        Scalar::Int(number @ 0..) => _ = encode::write_uint(&mut out, (*number).try_into().ok()?),
        Scalar::Int(number) => _ = encode::write_sint(&mut out, (*number).try_into().ok()?),
        Scalar::Text(text) => encode::write_str(&mut out, text).ok()?,
        Scalar::Raw(raw) if skip(raw, 0) == Some(raw.len()) => out.extend(&raw[..]),
        Scalar::Raw(raw) => encode::write_bin(&mut out, raw).ok()?,
    }
    Some(out)
}

pub fn from_json(json: &serde_json::Value, out: &mut Vec<u8>) -> Option<()> {
    use serde_json::Value::{Array, Bool, Null, Number, Object, String};
    match json {
        Null => out.extend(encode(&Scalar::Null)?),
        Bool(flag) => out.extend(encode(&Scalar::Bool(*flag))?),
        String(text) => out.extend(encode(&Scalar::Text(text.into()))?),
        Number(number) => match number.as_i128() {
            Some(whole) => out.extend(encode(&Scalar::Int(whole))?),
            None => encode::write_f64(out, number.as_f64()?).ok()?,
        },
        Array(items) => {
            encode::write_array_len(out, items.len() as u32).ok()?;
            items.iter().try_for_each(|item| from_json(item, out))?;
        }
        Object(members) => {
            encode::write_map_len(out, members.len() as u32).ok()?;
            for (key, value) in members {
                encode::write_str(out, key).ok()?;
                from_json(value, out)?;
            }
        }
    }
    Some(())
}

/// Adds a key to a map, or the next item to a list.
pub fn append(container: &[u8], key: &Segment, value: &[u8]) -> Option<Vec<u8>> {
    let (is_map, count, _) = open(container)?;
    let key = match key.number {
        Some(number) if is_map => encode(&Scalar::Int(number.into()))?,
        None if is_map => encode(&Scalar::Text(key.name.as_str().into()))?,
        position if position == Some(count.into()) => Vec::new(),
        _ => return None,
    };
    recount(&[container, &key, value].concat(), 1)
}

/// Changes a container's count of members.
pub fn recount(container: &[u8], change: i32) -> Option<Vec<u8>> {
    let (is_map, count, width) = open(container)?;
    let write = if is_map { encode::write_map_len } else { encode::write_array_len };
    let mut head = Vec::new();
    write(&mut head, count.checked_add_signed(change)?).ok()?;
    Some(splice(container, 0..width, &head))
}

/// Whether a container is a map, its count of members, and where they start.
fn open(container: &[u8]) -> Option<(bool, u32, usize)> {
    let head = head(container)?;
    match Marker::from_u8(container[0]) {
        Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => {
            Some((true, (head.children / 2) as u32, head.width))
        }
        Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
            Some((false, head.children as u32, head.width))
        }
        _ => None,
    }
}

fn skip(bytes: &[u8], mut at: usize) -> Option<usize> {
    let mut left = 1u64;
    while left > 0 {
        let head = head(bytes.get(at..)?)?;
        at = at.checked_add(head.width)?.checked_add(head.data)?;
        left = (left - 1).checked_add(head.children)?;
    }
    (at <= bytes.len()).then_some(at)
}

#[inline]
fn head(value: &[u8]) -> Option<Head> {
    let fixed = |data: u8| Some(Head { width: 1, data: data.into(), children: 0 });
    let count = |width| {
        let count = Integer::Fixed { width, signed: false, little_endian: false };
        count.read(&value[1..]).map(|(count, _)| count as u64)
    };
    let data = |width, type_width: usize| {
        Some(Head { width: 1 + width + type_width, data: count(width)? as usize, children: 0 })
    };
    let children =
        |width, each| Some(Head { width: 1 + width, data: 0, children: count(width)? * each });
    match Marker::from_u8(*value.first()?) {
        Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => {
            fixed(0)
        }
        Marker::FixStr(length) => fixed(length),
        Marker::U8 | Marker::I8 => fixed(1),
        Marker::U16 | Marker::I16 | Marker::FixExt1 => fixed(2),
        Marker::FixExt2 => fixed(3),
        Marker::U32 | Marker::I32 | Marker::F32 => fixed(4),
        Marker::FixExt4 => fixed(5),
        Marker::U64 | Marker::I64 | Marker::F64 => fixed(8),
        Marker::FixExt8 => fixed(9),
        Marker::FixExt16 => fixed(17),
        Marker::Str8 | Marker::Bin8 => data(1, 0),
        Marker::Str16 | Marker::Bin16 => data(2, 0),
        Marker::Str32 | Marker::Bin32 => data(4, 0),
        Marker::Ext8 => data(1, 1),
        Marker::Ext16 => data(2, 1),
        Marker::Ext32 => data(4, 1),
        Marker::FixArray(count) => Some(Head { width: 1, data: 0, children: count.into() }),
        Marker::FixMap(count) => Some(Head { width: 1, data: 0, children: 2 * u64::from(count) }),
        Marker::Array16 => children(2, 1),
        Marker::Array32 => children(4, 1),
        Marker::Map16 => children(2, 2),
        Marker::Map32 => children(4, 2),
        Marker::Reserved => None,
    }
}

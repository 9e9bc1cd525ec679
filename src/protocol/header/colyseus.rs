//! Colyseus's numbers and strings: MessagePack's markers, but little-endian.

use super::Integer;
use crate::protocol::value::Scalar;

/// The width and the value of what `bytes` starts with.
pub fn read(bytes: &[u8]) -> Option<(usize, Scalar<'_>)> {
    let (&marker, rest) = bytes.split_first()?;
    let text = |start: usize, length: usize| {
        let whole = bytes.get(..start.checked_add(length)?)?;
        let text = str::from_utf8(&whole[start..]).map(|text| Scalar::Text(text.into()));
        Some((whole.len(), text.unwrap_or(Scalar::Raw(whole.into()))))
    };
    match marker {
        0..=0x7f | 0xe0.. => Some((1, Scalar::Int((marker as i8).into()))),
        0xa0..=0xbf => text(1, (marker & 0x1f).into()),
        0xca | 0xcb => {
            let float = bytes.get(..if marker == 0xca { 5 } else { 9 })?;
            Some((float.len(), Scalar::Raw(float.into())))
        }
        0xcc..=0xd3 => {
            let (number, width) = integer(marker & 3, marker >= 0xd0).read(rest)?;
            Some((1 + width, Scalar::Int(number)))
        }
        0xd9..=0xdb => {
            let (length, width) = integer(marker - 0xd9, false).read(rest)?;
            text(1 + width, length.try_into().ok()?)
        }
        _ => None,
    }
}

pub fn write(value: &Scalar, out: &mut Vec<u8>) -> Option<()> {
    // Writes the number after the marker of the narrowest type that holds it.
    let mut marked = |first_marker: u8, number: i128| {
        let size = (0..4).find(|&size| number.max(!number) <= integer(size, number < 0).max())?;
        out.push(first_marker + size);
        integer(size, number < 0).write(number, out)
    };
    match value {
        Scalar::Null => out.push(0),
        Scalar::Int(number @ -32..0x80) => out.push(*number as u8),
        Scalar::Int(number) => marked(if *number < 0 { 0xd0 } else { 0xcc }, *number)?,
        Scalar::Text(text) => {
            marked(0xd9, text.len() as i128)?;
            out.extend(text.bytes());
        }
        Scalar::Raw(whole) => out.extend(&whole[..]),
        Scalar::Bool(_) => return None,
    }
    Some(())
}

fn integer(size: u8, signed: bool) -> Integer {
    Integer::Fixed { width: 1 << size, signed, little_endian: true }
}

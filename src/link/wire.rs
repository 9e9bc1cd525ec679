//! The field types of the wire format: LEB128 numbers, durations, counted bytes, and the tagged
//! fields by which the format grows.

use std::time::Duration;

/// Numbers stay far enough below `u64::MAX` that adding to one cannot overflow.
const MAX_NUMBER: u64 = 1 << 62;
/// About 35 years, which any clock can be advanced by.
const MAX_MILLIS: u64 = 1 << 40;

/// Reads fields from the front of a slice. `None` means that the input is malformed.
#[derive(Clone)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Takes the next byte if it is `expected`, and says whether it was.
    pub fn skip(&mut self, expected: u8) -> bool {
        self.0.first() == Some(&expected) && self.byte().is_some()
    }

    pub fn bits(&mut self) -> Option<u128> {
        let mut value = 0;
        for shift in (0..u128::BITS).step_by(7) {
            let byte = self.byte()?;
            value |= u128::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub fn number(&mut self) -> Option<u64> {
        u64::try_from(self.bits()?).ok().filter(|&number| number <= MAX_NUMBER)
    }

    pub fn duration(&mut self) -> Option<Duration> {
        Some(Duration::from_millis(self.number()?.min(MAX_MILLIS)))
    }

    pub fn counted(&mut self) -> Option<&'a [u8]> {
        let length = usize::try_from(self.number()?).ok()?;
        self.0.split_off(..length)
    }

    /// Reads to the end: each field's tag and content. The caller skips tags that it does not know,
    /// and ignores what follows the part of a content that it knows.
    pub fn fields(&mut self) -> Option<impl Iterator<Item = (u64, Reader<'a>)> + use<'a>> {
        let mut fields = self.clone();
        while !self.is_empty() {
            self.field()?;
        }
        Some(std::iter::from_fn(move || fields.field()))
    }

    fn field(&mut self) -> Option<(u64, Reader<'a>)> {
        Some((self.number()?, Reader(self.counted()?)))
    }

    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }
}

/// Appends the fields that [`Reader`] reads.
pub trait Writer {
    fn put_number(&mut self, number: impl Into<u128>);
    fn put_duration(&mut self, duration: Duration);
    fn put_counted(&mut self, bytes: &[u8]);
    /// Appends a tagged field, whose content `write` supplies.
    fn put_field(&mut self, tag: u64, write: impl FnOnce(&mut Vec<u8>));
}

impl Writer for Vec<u8> {
    fn put_number(&mut self, number: impl Into<u128>) {
        let mut rest = number.into();
        while rest >= 0x80 {
            self.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.push(rest as u8);
    }

    fn put_duration(&mut self, duration: Duration) {
        let rounded = (duration.as_micros() + 500) / 1000;
        self.put_number(rounded.min(MAX_MILLIS.into()));
    }

    fn put_counted(&mut self, bytes: &[u8]) {
        self.put_number(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }

    fn put_field(&mut self, tag: u64, write: impl FnOnce(&mut Vec<u8>)) {
        let mut content = Vec::new();
        write(&mut content);
        self.put_number(tag);
        self.put_counted(&content);
    }
}

/// The bytes that [`Writer::put_number`] takes.
pub fn width(number: impl Into<u128>) -> usize {
    (number.into() | 1).ilog2() as usize / 7 + 1
}

//! Whole numbers in binary.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integer {
    Fixed {
        width: usize,
        signed: bool,
        little_endian: bool,
    },
    /// Seven bits to a byte, the lowest first.
    Varint,
}

/// A varint of this many bytes holds 64 bits.
const MAX_VARINT_BYTES: usize = 10;

impl Integer {
    pub fn parse(name: &str) -> Option<Self> {
        if name == "varint" {
            return Some(Self::Varint);
        }
        let little_endian = name.ends_with("le");
        let bits = name.strip_prefix(['u', 'i'])?;
        let bits = bits.strip_suffix("le").or(bits.strip_suffix("be")).unwrap_or(bits);
        let bits = bits.parse().ok().filter(|bits| [8usize, 16, 24, 32, 64].contains(bits))?;
        Some(Self::Fixed { width: bits / 8, signed: name.starts_with('i'), little_endian })
    }

    pub fn max_width(self) -> usize {
        match self {
            Self::Fixed { width, .. } => width,
            Self::Varint => MAX_VARINT_BYTES,
        }
    }

    pub fn max(self) -> i128 {
        match self {
            Self::Fixed { width, signed, .. } => (1 << (8 * width - usize::from(signed))) - 1,
            Self::Varint => u64::MAX.into(),
        }
    }

    /// The number at the start of `bytes`, and its width.
    pub fn read(self, bytes: &[u8]) -> Option<(i128, usize)> {
        let Self::Fixed { width, little_endian, .. } = self else {
            return read_varint(bytes).map(|(value, width)| (value.into(), width));
        };
        let digits = bytes.get(..width)?.iter();
        let push = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        let value = if little_endian { digits.rfold(0, push) } else { digits.fold(0, push) };
        let value = i128::from(value);
        Some((if value > self.max() { value - (1 << (8 * width)) } else { value }, width))
    }

    /// Appends the number, or fails if it does not fit.
    pub fn write(self, value: i128, out: &mut Vec<u8>) -> Option<()> {
        let Self::Fixed { width, signed, little_endian } = self else {
            write_varint(value.try_into().ok()?, out);
            return Some(());
        };
        let min = if signed { -self.max() - 1 } else { 0 };
        if !(min..=self.max()).contains(&value) {
            return None;
        }
        if little_endian {
            out.extend(&value.to_le_bytes()[..width]);
        } else {
            out.extend(&value.to_be_bytes()[16 - width..]);
        }
        Some(())
    }
}

pub fn read_varint(bytes: &[u8]) -> Option<(u64, usize)> {
    let mut value = 0;
    for (position, &byte) in bytes.iter().take(MAX_VARINT_BYTES).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * position);
        if byte < 0x80 {
            return Some((value, position + 1));
        }
    }
    None
}

pub fn write_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

//! Finds the end of a JSON string, list or object, 64 bytes at a time.
//!
//! A block becomes masks with one bit for each byte, so that strings and escapes are told from
//! brackets by arithmetic and not by a branch for each byte. The method is simdjson's.

use std::num::NonZero;

use wide::u8x16;

const BLOCK: usize = 64;
const ODD_BITS: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// The end of the value that `json` starts with, which is a string, a list or an object.
pub fn end_of_value(json: &[u8]) -> Option<usize> {
    let (mut in_string, mut escape_pending, mut depth) = (false, false, 0u32);
    let mut at = 0;
    while at < json.len() {
        let block = Block::new(&json[at..]);
        let backslashes = block.positions(b'\\', 0);
        let quotes = block.positions(b'"', 0) & !escaped(backslashes, &mut escape_pending);
        if in_string && quotes | backslashes == 0 {
            at += BLOCK + memchr::memchr2(b'"', b'\\', json.get(at + BLOCK..)?)?;
            continue;
        }
        // These bits run from each opening quote up to, and not including, its closing one.
        let strings = prefix_xor(quotes) ^ if in_string { !0 } else { 0 };
        in_string = strings >> 63 == 1;
        if json[0] == b'"' {
            if strings != !0 {
                return Some(at + strings.trailing_ones() as usize + 1);
            }
        } else {
            // A bracket and a brace differ in one bit.
            let opens = block.positions(b'{', 0x20) & !strings;
            let mut brackets = opens | block.positions(b'}', 0x20) & !strings;
            while brackets != 0 {
                let position = brackets.trailing_zeros();
                depth = depth + 2 * (opens >> position & 1) as u32 - 1;
                if depth == 0 {
                    return Some(at + position as usize + 1);
                }
                brackets &= brackets - 1;
            }
        }
        at += BLOCK;
    }
    None
}

/// How much of `text` comes before its first quote, if that is near and no backslash is nearer.
/// Keys and most values end before a block would have paid for itself.
#[inline(always)]
pub fn short_text(text: &[u8]) -> Option<usize> {
    let length = match text.first_chunk() {
        Some(&lane) => {
            let is = |byte| u8x16::from_array(lane).simd_eq(u8x16::splat(byte));
            NonZero::new((is(b'"') | is(b'\\')).to_bitmask())?.trailing_zeros() as usize
        }
        None => text.iter().position(|byte| matches!(byte, b'"' | b'\\'))?,
    };
    (text[length] == b'"').then_some(length)
}

struct Block([u8x16; 4]);

impl Block {
    /// The first 64 bytes, padded with zeros.
    #[inline]
    fn new(bytes: &[u8]) -> Self {
        let block = bytes.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; BLOCK];
            padded[..bytes.len()].copy_from_slice(bytes);
            padded
        });
        Self(std::array::from_fn(|lane| u8x16::from_array(block.as_chunks().0[lane])))
    }

    /// The bytes that equal `wanted` once the `ignored` bits are set.
    #[inline]
    fn positions(&self, wanted: u8, ignored: u8) -> u64 {
        self.0.iter().rfold(0, |mask, &lane| {
            let equal = (lane | u8x16::splat(ignored)).simd_eq(u8x16::splat(wanted));
            mask << 16 | u64::from(equal.to_bitmask())
        })
    }
}

/// The bytes that follow an odd run of backslashes. `pending` carries that over a block's end.
fn escaped(backslashes: u64, pending: &mut bool) -> u64 {
    let first = u64::from(*pending);
    let starts = backslashes & !first;
    // The borrow runs through each run of backslashes, and so marks every other one of them.
    let alternating = (starts << 1 | ODD_BITS).wrapping_sub(starts) ^ ODD_BITS;
    *pending = (alternating & backslashes) >> 63 == 1;
    alternating ^ (backslashes | first)
}

fn prefix_xor(bits: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(bits, |bits, shift| bits ^ bits << shift)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
    use serde_json::{Value, json};

    use super::*;

    fn random_value(rng: &mut SmallRng, depth: u32) -> Value {
        let filler = "x".repeat(rng.random_range(0..150));
        let pieces = ["\\", "\\", "\"", "{", "]", "\n", "é", &filler];
        let text: String =
            (0..rng.random_range(0..12)).map(|_| *pieces.choose(rng).unwrap()).collect();
        match rng.random_range(0..=depth.min(2)) {
            0 => json!(text),
            1 => json!({ text: random_value(rng, depth - 1), "n": 1 }),
            _ => (0..rng.random_range(0..4)).map(|_| random_value(rng, depth - 1)).collect(),
        }
    }

    #[test]
    fn finds_the_end_of_what_serde_wrote_and_of_nothing_shorter() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..3000 {
            let value = random_value(&mut rng, 4).to_string();
            let followed = format!(r#"{value},"\"}}"]"#);
            assert_eq!(end_of_value(followed.as_bytes()), Some(value.len()), "{value}");
            assert_eq!(
                end_of_value(&value.as_bytes()[..rng.random_range(0..value.len())]),
                None,
                "{value}"
            );
        }
    }
}

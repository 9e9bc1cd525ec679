//! The last bytes of a stream, which later messages may refer to.

use std::collections::VecDeque;

/// Takes memory only as it fills.
#[derive(Debug)]
pub(super) struct History {
    bytes: VecDeque<u8>,
    limit: usize,
}

impl History {
    pub fn new(limit: usize) -> Self {
        Self { bytes: VecDeque::new(), limit }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let bytes = &bytes[bytes.len().saturating_sub(self.limit)..];
        self.bytes.drain(..(self.bytes.len() + bytes.len()).saturating_sub(self.limit));
        let needed = self.bytes.len() + bytes.len();
        if needed > self.bytes.capacity() {
            self.bytes.reserve_exact(needed.next_power_of_two() - self.bytes.len());
        }
        self.bytes.extend(bytes);
    }

    /// The last `count` bytes, in at most two parts and the older part first.
    pub fn last(&self, count: usize) -> impl Iterator<Item = &[u8]> {
        let (older, newer) = self.bytes.as_slices();
        let older = &older[older.len().saturating_sub(count.saturating_sub(newer.len()))..];
        let newer = &newer[newer.len().saturating_sub(count)..];
        [older, newer].into_iter().filter(|part| !part.is_empty())
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn memory(&self) -> usize {
        self.bytes.capacity()
    }
}

//! The compressed form in which a message arrived.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;

/// Identifies one direction of one compressed connection, and counts the memory of the
/// [`Deflated`] payloads from it that are still queued somewhere.
#[derive(Clone, Debug, Default)]
pub struct DeflateStream(Arc<AtomicUsize>);

impl DeflateStream {
    pub fn retained_bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl PartialEq for DeflateStream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Where a compressed payload stands in its stream, which decides who can inflate it.
#[derive(Clone, Debug)]
pub struct StreamPosition {
    pub stream: DeflateStream,
    /// The inflated bytes of the stream that precede the payload.
    pub offset: u64,
    /// How many of those bytes the payload may refer to.
    pub history: usize,
    /// The longest distance of any reference, including those within the message.
    pub window: usize,
}

/// A payload as its sender compressed it. Passing it on is far cheaper than compressing again.
#[derive(Debug)]
pub struct Deflated {
    position: StreamPosition,
    payload: Bytes,
    inflated: Bytes,
}

impl Deflated {
    pub fn new(position: StreamPosition, payload: Bytes, inflated: Bytes) -> Self {
        position.stream.0.fetch_add(size_of::<Self>() + payload.len(), Relaxed);
        Self { position, payload, inflated }
    }

    pub fn position(&self) -> &StreamPosition {
        &self.position
    }

    /// The payload, if it inflates to exactly these bytes.
    pub fn payload_of(&self, bytes: &[u8]) -> Option<&Bytes> {
        (std::ptr::eq(&self.inflated[..], bytes) || self.inflated == bytes).then_some(&self.payload)
    }
}

impl Drop for Deflated {
    fn drop(&mut self) {
        self.position.stream.0.fetch_sub(size_of::<Self>() + self.payload.len(), Relaxed);
    }
}

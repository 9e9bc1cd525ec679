//! Stored values that are JSON, after a byte for their version.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

const VERSION: u8 = 1;

pub fn encode(value: &impl Serialize) -> Bytes {
    let mut bytes = vec![VERSION];
    serde_json::to_writer(&mut bytes, value).expect("plain data, with no time before 1970");
    bytes.into()
}

/// Returns `None` for what another version wrote.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    serde_json::from_slice(bytes.strip_prefix(&[VERSION])?).ok()
}

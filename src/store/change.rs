//! One compare-and-swap, and how it can end.

use std::{fmt::Display, time::Duration};

use bytes::Bytes;

use crate::message::Digest;

pub struct Change {
    pub key: Digest,
    pub expected: Option<Bytes>,
    pub new: Option<Bytes>,
    pub ttl: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Swap {
    Done,
    /// The store held this and not the expected value, so nothing changed.
    Found(Option<Bytes>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// The store, or the client's share of it, has no room. Nothing changed.
    #[error("the store is full")]
    Full,
    /// A swap that fails in this way may still have happened.
    #[error("{0}")]
    Unavailable(String),
}

impl StoreError {
    pub(super) fn unavailable(cause: impl Display) -> Self {
        Self::Unavailable(cause.to_string())
    }
}

impl Change {
    /// Whether a store that has `used` bytes of its `limit` may replace `old` by the new value.
    pub fn fits(&self, old: Option<&[u8]>, used: u64, limit: u64) -> bool {
        match (old, &self.new) {
            (_, None) => true,
            (None, Some(new)) => used + new.len() as u64 <= limit_for_new_keys(limit),
            (Some(old), Some(new)) => {
                new.len() <= old.len() || used + (new.len() - old.len()) as u64 <= limit
            }
        }
    }
}

/// The last eighth is closed to new keys, so that running requests can still keep their replies.
pub fn limit_for_new_keys(limit: u64) -> u64 {
    limit - limit / 8
}

//! The two operations that every kind of store provides.

use std::time::Duration;

use bytes::Bytes;

use super::{StoreError, Swap, memory::Memory};
#[cfg(feature = "server")]
use super::{redis::Redis, sqlite::Sqlite};
use crate::message::Digest;

/// Ten years: as good as for ever, and no clock overflows.
pub const MAX_TTL: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub enum Backend {
    Memory(Memory),
    #[cfg(feature = "server")]
    Sqlite(Sqlite),
    #[cfg(feature = "server")]
    Redis(Redis),
}

/// One compare-and-swap.
pub struct Change {
    pub key: Digest,
    pub expected: Option<Bytes>,
    pub new: Option<Bytes>,
    pub ttl: Duration,
}

impl Backend {
    pub fn is_shared(&self) -> bool {
        match self {
            #[cfg(feature = "server")]
            Backend::Redis(_) => true,
            _ => false,
        }
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        match self {
            Backend::Memory(memory) => Ok(memory.load(key)),
            #[cfg(feature = "server")]
            Backend::Sqlite(sqlite) => sqlite.load(key).await,
            // Boxed, or every session's task would carry room for the client's large futures.
            #[cfg(feature = "server")]
            Backend::Redis(redis) => Box::pin(redis.load(key)).await,
        }
    }

    pub async fn swap(&self, change: Change) -> Result<Swap, StoreError> {
        match self {
            Backend::Memory(memory) => memory.swap(change),
            #[cfg(feature = "server")]
            Backend::Sqlite(sqlite) => sqlite.swap(change).await,
            #[cfg(feature = "server")]
            Backend::Redis(redis) => Box::pin(redis.swap(change)).await,
        }
    }
}

impl Change {
    /// Whether a store that has `used` bytes of its `limit` may replace `old` by the new value.
    /// The last eighth is closed to new keys, so that running requests can still keep their replies.
    pub fn fits(&self, old: Option<&[u8]>, used: u64, limit: u64) -> bool {
        match (old, &self.new) {
            (_, None) => true,
            (None, Some(new)) => used + new.len() as u64 <= limit - limit / 8,
            (Some(old), Some(new)) => {
                new.len() <= old.len() || used + (new.len() - old.len()) as u64 <= limit
            }
        }
    }
}

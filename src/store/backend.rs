//! The two operations that every kind of store provides.

use bytes::Bytes;

use super::{
    change::{Change, StoreError, Swap},
    memory::InMemory,
    quota::Space,
};
#[cfg(feature = "server")]
use super::{redis::Redis, sqlite::Sqlite};
use crate::message::Digest;

pub enum Backend {
    Memory(InMemory),
    #[cfg(feature = "server")]
    Sqlite(Sqlite),
    #[cfg(feature = "server")]
    Redis(Redis),
}

impl Backend {
    pub fn is_shared(&self) -> bool {
        match self {
            #[cfg(feature = "server")]
            Backend::Redis(_) => true,
            _ => false,
        }
    }

    pub fn in_memory(&self) -> Option<&InMemory> {
        match self {
            Backend::Memory(records) => Some(records),
            #[cfg(feature = "server")]
            _ => None,
        }
    }

    pub fn space(&self) -> &Space {
        match self {
            Backend::Memory(memory) => &memory.space,
            #[cfg(feature = "server")]
            Backend::Sqlite(sqlite) => &sqlite.space,
            #[cfg(feature = "server")]
            Backend::Redis(redis) => &redis.space,
        }
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        match self {
            Backend::Memory(memory) => Ok(memory.load(key)),
            #[cfg(feature = "server")]
            Backend::Sqlite(sqlite) => sqlite.load(key).await,
            // Without the box, every session's task would have room for the client's large futures.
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

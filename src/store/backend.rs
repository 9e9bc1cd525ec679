//! The two operations that every kind of store provides.

use bytes::Bytes;

use super::{
    change::{Change, StoreError, Swap},
    memory::InMemory,
    quota::Space,
    redis::Redis,
    sqlite::Sqlite,
};
use crate::message::Digest;

pub enum Backend {
    Memory(InMemory),
    Sqlite(Sqlite),
    Redis(Redis),
}

impl Backend {
    pub fn is_shared(&self) -> bool {
        matches!(self, Backend::Redis(_))
    }

    pub fn in_memory(&self) -> Option<&InMemory> {
        match self {
            Backend::Memory(records) => Some(records),
            _ => None,
        }
    }

    pub fn space(&self) -> &Space {
        match self {
            Backend::Memory(memory) => &memory.space,
            Backend::Sqlite(sqlite) => &sqlite.space,
            Backend::Redis(redis) => &redis.space,
        }
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        match self {
            Backend::Memory(memory) => Ok(memory.load(key)),
            Backend::Sqlite(sqlite) => sqlite.load(key).await,
            // Without the box, every session's task would have room for the client's large futures.
            Backend::Redis(redis) => Box::pin(redis.load(key)).await,
        }
    }

    pub async fn swap(&self, change: Change) -> Result<Swap, StoreError> {
        match self {
            Backend::Memory(memory) => memory.swap(change),
            Backend::Sqlite(sqlite) => sqlite.swap(change).await,
            Backend::Redis(redis) => Box::pin(redis.swap(change)).await,
        }
    }
}

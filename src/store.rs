//! Records that outlive a session.
//!
//! A backend only loads values and compares-and-swaps them, with expiry. Claims, their owners and
//! waiting are built once, on top of that.

mod backend;
mod claims;
mod held;
mod memory;
mod owner;
mod record;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio_util::task::TaskTracker;

use self::{backend::Backend, held::HeldClaims, memory::Memory, owner::Owner};
use crate::message::Digest;

/// A handle to the process's store. Clones share it.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    backend: Backend,
    owner: Owner,
    held: HeldClaims,
    /// Settlements on their way to the backend.
    writes: TaskTracker,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Swap {
    Done,
    /// The value was not the expected one, but this. Nothing changed.
    Found(Option<Bytes>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// Nothing changed.
    #[error("the store is full")]
    Full,
    /// A swap that ends so may have happened.
    #[error("{0}")]
    Unavailable(String),
}

impl Store {
    /// Keeps up to 256 MiB of records, until the process ends.
    pub fn memory() -> Self {
        Self::new(Backend::Memory(Memory::new(256 << 20)))
    }

    fn new(backend: Backend) -> Self {
        let (owner, held, writes) = (Owner::new(), HeldClaims::default(), TaskTracker::new());
        Self(Arc::new(Shared { backend, owner, held, writes }))
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        self.0.backend.load(key).await
    }

    /// Replaces the value if it is `expected`. `None` stands for no value; `new` lasts for `ttl`.
    pub async fn swap(
        &self,
        key: Digest,
        expected: Option<Bytes>,
        new: Option<Bytes>,
        ttl: Duration,
    ) -> Result<Swap, StoreError> {
        self.0
            .backend
            .swap(backend::Change { key, expected, new, ttl: ttl.min(backend::MAX_TTL) })
            .await
    }

    /// Waits until every settlement has been written. Call it before exiting, under a deadline.
    pub async fn flush(&self) {
        self.0.writes.close();
        self.0.writes.wait().await;
    }
}

//! Records that outlive a session.
//!
//! A backend only loads values and compares-and-swaps them, with expiry. Claims, their owners and
//! waiting are built once, on top of that.

mod backend;
mod claims;
mod deliveries;
mod health;
mod held;
pub mod json;
mod memory;
mod owner;
pub mod private;
mod record;
#[cfg(feature = "server")]
mod redis;
#[cfg(feature = "server")]
mod sqlite;

use std::{fmt::Display, io, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio_util::task::TaskTracker;

use self::{
    backend::{Backend, Change, MAX_TTL},
    deliveries::UnwrittenNews,
    health::Health,
    held::HeldClaims,
    memory::Memory,
    owner::Owner,
};
use crate::message::Digest;

/// Each lost swap means that another writer won one, so a few are plenty.
const UPDATE_TRIES: usize = 16;

/// A handle to the process's store. Clones share it.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    backend: Backend,
    health: Health,
    owner: Owner,
    held: HeldClaims,
    news: UnwrittenNews,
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

impl StoreError {
    fn unavailable(cause: impl Display) -> Self {
        Self::Unavailable(cause.to_string())
    }
}

impl Store {
    /// Keeps up to `limit` bytes of records, until the process ends.
    pub fn memory(limit: u64) -> Self {
        Self::new(Backend::Memory(Memory::new(limit)))
    }

    fn new(backend: Backend) -> Self {
        let (owner, held, writes) = (Owner::new(), HeldClaims::default(), TaskTracker::new());
        Self(Arc::new(Shared {
            backend,
            health: Health::new(),
            owner,
            held,
            news: UnwrittenNews::default(),
            writes,
        }))
    }

    /// Whether sidecars on other machines can see these records.
    pub fn is_shared(&self) -> bool {
        self.0.backend.is_shared()
    }

    /// This machine's address on the way to a shared store, where its other users can reach it too.
    pub async fn local_address(&self) -> io::Result<IpAddr> {
        match &self.0.backend {
            #[cfg(feature = "server")]
            Backend::Redis(redis) => redis.local_address().await,
            _ => Err(io::Error::other("the store is not shared")),
        }
    }

    /// False until a shared store has answered once, so that a wrong address stops a rollout. A
    /// later outage does not count: it would take every replica out, and most traffic needs no store.
    pub fn is_ready(&self) -> bool {
        !self.is_shared() || self.0.health.was_reached()
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        self.0.health.watch(self.0.backend.load(key)).await
    }

    /// Replaces the value if it is `expected`. `None` stands for no value; `new` lasts for `ttl`.
    ///
    /// A cluster client may send a swap twice, and the second then finds the value of the first.
    pub async fn swap(
        &self,
        key: Digest,
        expected: Option<Bytes>,
        new: Option<Bytes>,
        ttl: Duration,
    ) -> Result<Swap, StoreError> {
        let change = Change { key, expected, new, ttl: ttl.min(MAX_TTL) };
        self.0.health.watch(self.0.backend.swap(change)).await
    }

    /// Swaps in what `change` makes of the value, and asks it again if another was quicker.
    pub async fn update<T>(
        &self,
        key: Digest,
        ttl: Duration,
        change: impl Fn(Option<Bytes>) -> (Option<Bytes>, T),
    ) -> Result<T, StoreError> {
        let mut stored = self.load(key).await?;
        for _ in 0..UPDATE_TRIES {
            let (new, result) = change(stored.clone());
            match self.swap(key, stored, new, ttl).await? {
                Swap::Done => return Ok(result),
                Swap::Found(other) => stored = other,
            }
        }
        Err(StoreError::unavailable("too many writers of one value"))
    }

    /// Waits until every settlement has been written. Call it before exiting, under a deadline.
    pub async fn flush(&self) {
        self.0.writes.close();
        self.0.writes.wait().await;
    }
}

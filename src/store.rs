//! Records that outlive a session.
//!
//! A backend only loads values and compares-and-swaps them, with expiry. Claims, their owners and
//! waiting are built once, on top of that.

mod backend;
mod change;
mod claims;
mod deliveries;
mod health;
mod held;
pub mod json;
mod memory;
mod owner;
mod pending;
pub mod private;
mod quota;
mod record;
#[cfg(feature = "server")]
mod redis;
#[cfg(feature = "server")]
mod sqlite;

use std::{
    io,
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

pub use self::change::{StoreError, Swap};
use self::{
    backend::Backend,
    change::Change,
    deliveries::UnwrittenNews,
    health::Health,
    held::HeldClaims,
    memory::InMemory,
    owner::Owner,
    pending::PendingWrites,
    quota::{OverQuota, Quota},
};
use crate::{
    limits::{Account, Charge, Memory},
    message::{Digest, Settlement},
};

/// Ten years is as good as for ever, and overflows no clock.
const MAX_TTL: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// Values above this size take turns, so that small writes never queue behind a crowd of them.
const LARGE_VALUE: usize = 16 * 1024;
const LARGE_BYTES_AT_ONCE: usize = 4 << 20;
/// Each lost swap means that another writer won one, so a few are plenty.
const UPDATE_TRIES: usize = 16;

/// A handle to the process's store. Clones share it.
#[derive(Clone)]
pub struct Store(Arc<Shared>, Option<Account>);

struct Shared {
    backend: Backend,
    health: Health,
    owner: Owner,
    held: HeldClaims,
    news: UnwrittenNews,
    quota: Quota,
    large_writes: Semaphore,
    pending: OnceLock<PendingWrites>,
    /// Settlements on their way to the backend.
    writes: TaskTracker,
}

impl Store {
    /// Keeps up to `limit` bytes of records, until the process ends.
    pub fn memory(limit: u64) -> Self {
        Self::new(Backend::Memory(InMemory::new(limit)))
    }

    /// Keeps up to `limit` bytes of records in `folder`, which is made when it is first needed.
    #[cfg(feature = "server")]
    pub fn sqlite(folder: &std::path::Path, limit: u64) -> Result<Self, StoreError> {
        Ok(Self::new(Backend::Sqlite(sqlite::Sqlite::open(folder, limit)?)))
    }

    /// Connects in the background, and again whenever it has to.
    #[cfg(feature = "server")]
    pub fn redis(url: &str) -> Result<Self, StoreError> {
        let store = Self::new(Backend::Redis(redis::Redis::connect(url)?));
        store.await_first_write();
        Ok(store)
    }

    #[cfg(feature = "server")]
    pub fn check_redis_url(url: &str) -> Result<(), StoreError> {
        redis::parse(url).map(drop)
    }

    fn new(backend: Backend) -> Self {
        let shared = Shared {
            backend,
            health: Health::new(),
            owner: Owner::new(),
            held: HeldClaims::default(),
            news: UnwrittenNews::default(),
            quota: Quota::new(),
            large_writes: Semaphore::new(LARGE_BYTES_AT_ONCE),
            pending: OnceLock::new(),
            writes: TaskTracker::new(),
        };
        Self(Arc::new(shared), None)
    }

    /// Counts what the store keeps in this process against `memory`.
    pub fn within(self, memory: &Arc<Memory>) -> Self {
        self.0.pending.get_or_init(|| PendingWrites::new(memory));
        if let Some(records) = self.0.backend.in_memory() {
            records.count_against(memory);
        }
        self
    }

    /// Changes the limit of a store in memory. No record is dropped for it.
    pub fn resize(&self, limit: u64) {
        if let Some(records) = self.0.backend.in_memory() {
            records.resize(limit);
        }
    }

    /// A handle whose writes count against a client's share of the store. Past that share they fail
    /// with [`StoreError::Full`].
    pub fn charged_to(&self, account: Account) -> Self {
        Self(self.0.clone(), Some(account))
    }

    /// The handle for the process's own records, such as its pulse.
    fn uncharged(&self) -> Self {
        Self(self.0.clone(), None)
    }

    /// Finds out now, and not at the first purchase, whether a folder can be written.
    pub fn verify(&self) {
        #[cfg(feature = "server")]
        if let Backend::Sqlite(sqlite) = &self.0.backend
            && !sqlite.looks_writable()
        {
            self.await_first_write();
        }
    }

    /// The pulse is the write that is tried, once a second, and its failure is logged.
    #[cfg(feature = "server")]
    fn await_first_write(&self) {
        self.0.health.await_first_write();
        self.start_upkeep();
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

    /// This is false until the store has proved writable, so that a wrong setting stops a rollout. A
    /// later outage does not count: it would take every replica out, and most traffic needs no store.
    pub fn is_ready(&self) -> bool {
        self.0.health.is_ready()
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
        let Some(account) = self.1 else { return self.write(change).await };
        let space = self.0.backend.space();
        let has_room = change.expected.is_some()
            || self.0.pending.get().is_none_or(|pending| pending.has_room(account));
        let reserved = if has_room {
            self.0.quota.reserve(account, &change, space, Instant::now())
        } else {
            Err(OverQuota)
        };
        let Ok(reservation) = reserved else { return self.refuse(account, &change).await };
        let swap = self.write(change).await?;
        if swap == Swap::Done {
            reservation.commit();
        }
        Ok(swap)
    }

    /// A client that may not write still hears of the record that is there, so replays go on.
    async fn refuse(&self, account: Account, change: &Change) -> Result<Swap, StoreError> {
        let found = self.load(change.key).await?;
        if found != change.expected {
            return Ok(Swap::Found(found));
        }
        if self.0.backend.space().is_nearly_full() {
            self.0.health.note_full();
        } else {
            self.0.health.note_over_quota(account);
        }
        Err(StoreError::Full)
    }

    async fn write(&self, change: Change) -> Result<Swap, StoreError> {
        let size = change.new.as_ref().map_or(0, Bytes::len).min(LARGE_BYTES_AT_ONCE);
        let mut _turn = None;
        if size > LARGE_VALUE {
            _turn = Some(Box::pin(self.0.large_writes.acquire_many(size as u32)).await);
        }
        let swap = self.0.health.watch(self.0.backend.swap(change)).await?;
        if swap == Swap::Done {
            self.0.health.note_write();
        }
        Ok(swap)
    }

    /// Counts a settlement's memory while it waits to be written. See [`PendingWrites::admit`].
    fn admit_settlement(&self, settlement: &mut Settlement) -> Option<[Charge; 2]> {
        Some(self.0.pending.get()?.admit(self.1?, settlement))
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

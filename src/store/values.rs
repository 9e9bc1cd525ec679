//! Loads and swaps values in the backend, under a deadline and within each client's share.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::sync::Semaphore;

use super::{
    backend::Backend,
    change::{Change, StoreError, Swap},
    health::Health,
    pending::PendingWrites,
    quota::Quota,
};
use crate::{
    limits::{Account, Charge, Memory},
    message::{Digest, Settlement},
};

/// Ten years is as good as for ever, and overflows no clock.
const MAX_TTL: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// Values above this size take turns, so that small writes never queue behind many of them.
const LARGE_VALUE: usize = 16 * 1024;
const LARGE_BYTES_AT_ONCE: usize = 4 << 20;
/// Each lost swap means that another writer won one, so a few are plenty.
pub const UPDATE_TRIES: usize = 16;

/// A handle to the backend. Its writes count against its account, if it has one.
#[derive(Clone)]
pub struct Values {
    shared: Arc<Shared>,
    account: Option<Account>,
}

struct Shared {
    backend: Backend,
    health: Health,
    quota: Quota,
    large_writes: Semaphore,
    pending: OnceLock<PendingWrites>,
}

impl Values {
    pub fn new(backend: Backend) -> Self {
        let shared = Shared {
            backend,
            health: Health::new(),
            quota: Quota::new(),
            large_writes: Semaphore::new(LARGE_BYTES_AT_ONCE),
            pending: OnceLock::new(),
        };
        Self { shared: Arc::new(shared), account: None }
    }

    pub fn charged_to(&self, account: Option<Account>) -> Self {
        Self { shared: self.shared.clone(), account }
    }

    pub fn count_against(&self, memory: &Arc<Memory>) {
        self.shared.pending.get_or_init(|| PendingWrites::new(memory));
        if let Some(records) = self.backend().in_memory() {
            records.count_against(memory);
        }
    }

    pub fn backend(&self) -> &Backend {
        &self.shared.backend
    }

    pub fn health(&self) -> &Health {
        &self.shared.health
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        self.health().watch(self.backend().load(key)).await
    }

    /// A cluster client may send a swap twice, and the second then finds the value of the first.
    pub async fn swap(
        &self,
        key: Digest,
        expected: Option<Bytes>,
        new: Option<Bytes>,
        ttl: Duration,
    ) -> Result<Swap, StoreError> {
        let change = Change { key, expected, new, ttl: ttl.min(MAX_TTL) };
        let Some(account) = self.account else { return self.write(change).await };
        let space = self.backend().space();
        let has_room = change.expected.is_some()
            || self.shared.pending.get().is_none_or(|pending| pending.has_room(account));
        if !has_room {
            return self.refuse(account, &change).await;
        }
        let Some(reservation) = self.shared.quota.reserve(account, &change, space, Instant::now())
        else {
            return self.refuse(account, &change).await;
        };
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
        if self.backend().space().is_nearly_full() {
            self.health().note_full();
        } else {
            self.health().note_over_quota(account);
        }
        Err(StoreError::Full)
    }

    async fn write(&self, change: Change) -> Result<Swap, StoreError> {
        let size = change.new.as_ref().map_or(0, Bytes::len).min(LARGE_BYTES_AT_ONCE);
        let mut _turn = None;
        if size > LARGE_VALUE {
            _turn = Some(Box::pin(self.shared.large_writes.acquire_many(size as u32)).await);
        }
        let swap = self.health().watch(self.backend().swap(change)).await?;
        if swap == Swap::Done {
            self.health().note_write();
        }
        Ok(swap)
    }

    /// Counts a settlement's memory while it waits to be written. See [`PendingWrites::admit`].
    pub fn admit_settlement(&self, settlement: &mut Settlement) -> Option<[Charge; 2]> {
        Some(self.shared.pending.get()?.admit(self.account?, settlement))
    }
}

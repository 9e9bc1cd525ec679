//! Shows other processes that this one lives, and keeps its long-running claims from expiring.

use std::{
    sync::{
        Arc, Once, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{Shared, Store, StoreError, Swap, held::Held, record::Ticket};
use crate::message::Digest;

const BEAT: Duration = Duration::from_secs(1);
/// An owner that is silent for this long counts as dead.
const SILENCE: Duration = Duration::from_secs(4);
/// A running claim lasts for its window and this, so a dead owner's lasts for a whole window.
pub const LEASE: Duration = Duration::from_secs(10);
const RENEWAL: Duration = Duration::from_secs(3);
/// A claim may have expired in an outage, and must be back before a retry finds its key free.
const RENEWAL_AFTER_FAILURE: Duration = Duration::from_millis(50);
const RENEWALS_AT_ONCE: usize = 256;

pub struct Owner {
    id: u128,
    serial: AtomicU64,
    born: Instant,
    /// Until this many milliseconds after `born`, the last beat is fresh enough to claim under.
    fresh_until_ms: AtomicU64,
    upkeep: Once,
}

impl Owner {
    pub fn new() -> Self {
        let (serial, fresh_until_ms) = Default::default();
        Self {
            id: rand::random(),
            serial,
            born: Instant::now(),
            fresh_until_ms,
            upkeep: Once::new(),
        }
    }

    pub fn ticket(&self) -> Ticket {
        Ticket { owner: self.id, serial: self.serial.fetch_add(1, Relaxed) }
    }

    fn age_ms(&self) -> u64 {
        self.born.elapsed().as_millis() as u64
    }
}

impl Store {
    pub(super) fn start_upkeep(&self) {
        self.0.owner.upkeep.call_once(|| {
            tokio::spawn(repeat(Arc::downgrade(&self.0), async |store| {
                // A failure is logged, and the next claim beats for itself.
                let _ = store.beat().await;
                BEAT
            }));
            tokio::spawn(repeat(Arc::downgrade(&self.0), async |store| {
                if store.renew_claims().await { RENEWAL } else { RENEWAL_AFTER_FAILURE }
            }));
        });
    }

    /// Comes before every claim, since a claim whose owner has no pulse reads as a dead one's.
    pub(super) async fn show_life(&self) -> Result<(), StoreError> {
        self.start_upkeep();
        let owner = &self.0.owner;
        if owner.age_ms() < owner.fresh_until_ms.load(Relaxed) {
            return Ok(());
        }
        self.uncharged().beat().await
    }

    /// Names this process to the store's other users.
    pub fn owner(&self) -> u128 {
        self.0.owner.id
    }

    pub async fn is_alive(&self, owner: u128) -> Result<bool, StoreError> {
        Ok(self.load(pulse_key(owner)).await?.is_some())
    }

    async fn beat(&self) -> Result<(), StoreError> {
        let owner = &self.0.owner;
        let (key, pulse, sent_ms) =
            (pulse_key(owner.id), Some(Bytes::from_static(b"alive")), owner.age_ms());
        if let Swap::Found(found) = self.swap(key, pulse.clone(), pulse.clone(), SILENCE).await? {
            self.swap(key, found, pulse, SILENCE).await?;
        }
        owner.fresh_until_ms.fetch_max(sent_ms + (SILENCE / 2).as_millis() as u64, Relaxed);
        Ok(())
    }

    /// Says whether the store answered for all of them.
    async fn renew_claims(&self) -> bool {
        let renewals = stream::iter(self.0.held.older_than(RENEWAL)).map(|held| self.renew(held));
        let results: Vec<_> = renewals.buffer_unordered(RENEWALS_AT_ONCE).collect().await;
        !results.iter().any(|result| matches!(result, Err(StoreError::Unavailable(_))))
    }

    async fn renew(&self, held: Held) -> Result<(), StoreError> {
        let (key, ttl) = (held.claim.key, held.claim.window.saturating_add(LEASE));
        let running = Some(held.record(None).encode());
        let swap = self.swap(key, running.clone(), running.clone(), ttl).await?;
        if swap == Swap::Found(None) && self.0.held.is_running(held) {
            self.swap(key, None, running, ttl).await?;
        }
        Ok(())
    }
}

/// Runs `job` for as long as the store exists. It gives the pause before its next run.
async fn repeat<F: Future<Output = Duration>>(store: Weak<Shared>, job: impl Fn(Store) -> F) {
    while let Some(shared) = store.upgrade() {
        let pause = job(Store(shared, None)).await;
        tokio::time::sleep(pause).await;
    }
}

fn pulse_key(owner: u128) -> Digest {
    Digest::of([b"owner".as_slice(), &owner.to_be_bytes()])
}

//! Shows other processes that this one lives, by a value in the store that it keeps renewing.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    change::{StoreError, Swap},
    record::AttemptId,
    values::Values,
};
use crate::message::Digest;

/// An owner whose liveness record has not been renewed for this long counts as dead.
const LIVENESS_TTL: Duration = Duration::from_secs(4);

pub struct Owner {
    pub id: u128,
    values: Values,
    serial: AtomicU64,
    started: Instant,
    /// Until this many milliseconds after `started`, the liveness record is fresh enough to claim under.
    fresh_until_ms: AtomicU64,
}

impl Owner {
    pub fn new(values: Values) -> Self {
        Self {
            id: rand::random(),
            values,
            serial: 0.into(),
            started: Instant::now(),
            fresh_until_ms: 0.into(),
        }
    }

    pub fn next_attempt(&self) -> AttemptId {
        AttemptId { owner: self.id, serial: self.serial.fetch_add(1, Relaxed) }
    }

    /// This comes before every claim, since a claim whose owner has no liveness record reads as a dead one's.
    pub async fn ensure_liveness(&self) -> Result<(), StoreError> {
        if self.age_ms() < self.fresh_until_ms.load(Relaxed) {
            return Ok(());
        }
        self.renew_liveness().await
    }

    pub async fn renew_liveness(&self) -> Result<(), StoreError> {
        let (key, sent_ms) = (liveness_key(self.id), self.age_ms());
        let value = Some(Bytes::from_static(b"alive"));
        if let Swap::Found(found) =
            self.values.swap(key, value.clone(), value.clone(), LIVENESS_TTL).await?
        {
            self.values.swap(key, found, value, LIVENESS_TTL).await?;
        }
        self.fresh_until_ms.fetch_max(sent_ms + (LIVENESS_TTL / 2).as_millis() as u64, Relaxed);
        Ok(())
    }

    fn age_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }
}

pub async fn is_alive(values: &Values, owner: u128) -> Result<bool, StoreError> {
    Ok(values.load(liveness_key(owner)).await?.is_some())
}

fn liveness_key(owner: u128) -> Digest {
    Digest::of([b"owner".as_slice(), &owner.to_be_bytes()])
}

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

/// An owner whose pulse has not been renewed for this long counts as dead.
const PULSE_TTL: Duration = Duration::from_secs(4);

pub struct Owner {
    pub id: u128,
    values: Values,
    serial: AtomicU64,
    started: Instant,
    /// Until this many milliseconds after `started`, the pulse is fresh enough to claim under.
    fresh_until_ms: AtomicU64,
}

impl Owner {
    pub fn new(values: Values) -> Self {
        let (serial, fresh_until_ms) = Default::default();
        Self { id: rand::random(), values, serial, started: Instant::now(), fresh_until_ms }
    }

    pub fn next_attempt(&self) -> AttemptId {
        AttemptId { owner: self.id, serial: self.serial.fetch_add(1, Relaxed) }
    }

    /// This comes before every claim, since a claim whose owner has no pulse reads as a dead one's.
    pub async fn ensure_pulse(&self) -> Result<(), StoreError> {
        if self.age_ms() < self.fresh_until_ms.load(Relaxed) {
            return Ok(());
        }
        self.renew_pulse().await
    }

    pub async fn renew_pulse(&self) -> Result<(), StoreError> {
        let (key, sent_ms) = (pulse_key(self.id), self.age_ms());
        let pulse = Some(Bytes::from_static(b"alive"));
        if let Swap::Found(found) =
            self.values.swap(key, pulse.clone(), pulse.clone(), PULSE_TTL).await?
        {
            self.values.swap(key, found, pulse, PULSE_TTL).await?;
        }
        self.fresh_until_ms.fetch_max(sent_ms + (PULSE_TTL / 2).as_millis() as u64, Relaxed);
        Ok(())
    }

    fn age_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }
}

pub async fn is_alive(values: &Values, owner: u128) -> Result<bool, StoreError> {
    Ok(values.load(pulse_key(owner)).await?.is_some())
}

fn pulse_key(owner: u128) -> Digest {
    Digest::of([b"owner".as_slice(), &owner.to_be_bytes()])
}

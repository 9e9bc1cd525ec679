//! Writes into a record whether its reply reached the client.
//!
//! Deliveries are written in the background, in order for each key. A claim waits for those of its
//! key, since the very message that confirms a reply may be the next equal request.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    change::{StoreError, Swap},
    record::Record,
    values::{UPDATE_TRIES, Values},
};
use crate::message::{Claim, Delivery, Digest, RepeatPeriod, Settlement};

/// A key's channel closes once all of its deliveries are written.
#[derive(Default)]
pub struct UnwrittenDeliveries(Mutex<HashMap<Digest, Queue>>);

type Queue = (Vec<Timed>, watch::Sender<()>);

/// A delivery and its Unix time.
type Timed = (Delivery, Duration);

/// The duty to call [`UnwrittenDeliveries::write_all`] for a key.
pub struct Writer(Claim);

impl UnwrittenDeliveries {
    /// Queues a delivery. The caller becomes the key's writer unless it has one.
    pub fn push(&self, claim: Claim, delivery: Delivery) -> Option<Writer> {
        let mut table = self.0.lock();
        let has_writer = table.contains_key(&claim.key);
        table.entry(claim.key).or_default().0.push((delivery, unix_time()));
        (!has_writer).then_some(Writer(claim))
    }

    pub async fn write_all(&self, values: &Values, Writer(claim): Writer) {
        while let Some(deliveries) = self.take(claim.key) {
            // A lost delivery errs on the safe side: the next equal request gets the same reply.
            let _ = write(values, claim, &deliveries).await;
        }
    }

    pub async fn written(&self, key: Digest) {
        let receiver = self.0.lock().get(&key).map(|(_, sender)| sender.subscribe());
        if let Some(mut receiver) = receiver {
            let _closed = receiver.changed().await;
        }
    }

    /// Takes a key's deliveries, and forgets a key that has none.
    fn take(&self, key: Digest) -> Option<Vec<Timed>> {
        let mut table = self.0.lock();
        let deliveries = std::mem::take(&mut table.get_mut(&key)?.0);
        if deliveries.is_empty() {
            table.remove(&key);
            return None;
        }
        Some(deliveries)
    }
}

pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

async fn write(values: &Values, claim: Claim, deliveries: &[Timed]) -> Result<(), StoreError> {
    let mut stored = values.load(claim.key).await?;
    for _ in 0..UPDATE_TRIES {
        let Some(mut record) = stored.clone().and_then(Record::decode) else { break };
        if !matches!(record.settlement, Some(Settlement::Replied(_) | Settlement::Executed)) {
            break;
        }
        let period = deliveries.iter().fold(record.repeats, |period, &(delivery, time)| {
            RepeatPeriod::after(period, delivery, time).or(period)
        });
        let Some(period) = period.filter(|period| Some(*period) != record.repeats) else { break };
        record.repeats = Some(period);
        let ttl = period.time_to_live(claim.window, unix_time());
        let new = (ttl >= Duration::from_millis(1)).then(|| record.encode());
        match values.swap(claim.key, stored, new, ttl).await? {
            Swap::Done => break,
            Swap::Found(other) => stored = other,
        }
    }
    Ok(())
}

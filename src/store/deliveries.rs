//! Writes into a record whether its reply reached the client.
//!
//! News is written in the background, in order for each key. A claim waits for the news of its
//! key, since the very message that confirms a reply may be the next equal request.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Store, StoreError, Swap, UPDATE_TRIES, held::Phase, record::Record};
use crate::message::{Claim, Delivery, Digest, RepeatPeriod, Settlement};

/// The news that is not written yet. A key's channel closes once all of it is.
#[derive(Default)]
pub struct UnwrittenNews(Mutex<HashMap<Digest, (Vec<News>, watch::Sender<()>)>>);

/// With its Unix time.
type News = (Delivery, Duration);

impl UnwrittenNews {
    pub async fn written(&self, key: Digest) {
        let receiver = self.0.lock().get(&key).map(|(_, sender)| sender.subscribe());
        if let Some(mut receiver) = receiver {
            let _closed = receiver.changed().await;
        }
    }

    /// Takes a key's news, and forgets a key that has none.
    fn take(&self, key: Digest) -> Option<Vec<News>> {
        let mut table = self.0.lock();
        let news = std::mem::take(&mut table.get_mut(&key)?.0);
        if news.is_empty() {
            table.remove(&key);
            return None;
        }
        Some(news)
    }
}

pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Queues the news, and starts a writer for its key unless one is running.
pub fn note(store: &Store, claim: Claim, delivery: Delivery) {
    // With no runtime left the process is ending, and the reply stays unconfirmed.
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
    let news = (delivery, unix_time());
    match store.0.news.0.lock().entry(claim.key) {
        Entry::Occupied(mut entry) => return entry.get_mut().0.push(news),
        Entry::Vacant(entry) => entry.insert((vec![news], watch::Sender::new(()))),
    };
    runtime.spawn(store.0.writes.track_future(write_all(store.clone(), claim)));
}

async fn write_all(store: Store, claim: Claim) {
    if let Some(mut rival) = store.0.held.rival(claim.key) {
        // The reply itself may still be on its way to the backend.
        let _written = rival.phase.wait_for(|phase| !matches!(phase, Phase::Settled(_))).await;
    }
    while let Some(news) = store.0.news.take(claim.key) {
        // News that is lost errs on the safe side: the next equal request gets the same reply.
        let _ = write(&store, claim, &news).await;
    }
}

async fn write(store: &Store, claim: Claim, news: &[News]) -> Result<(), StoreError> {
    let mut stored = store.load(claim.key).await?;
    for _ in 0..UPDATE_TRIES {
        let Some(mut record) = stored.clone().and_then(Record::decode) else { break };
        if !matches!(record.settlement, Some(Settlement::Replied(_) | Settlement::Executed)) {
            break;
        }
        let period = news.iter().fold(record.repeats, |period, &(delivery, time)| {
            RepeatPeriod::after(period, delivery, time).or(period)
        });
        let Some(period) = period.filter(|period| Some(*period) != record.repeats) else { break };
        record.repeats = Some(period);
        let ttl = period.time_to_live(claim.window, unix_time());
        let new = (ttl >= Duration::from_millis(1)).then(|| record.encode());
        match store.swap(claim.key, stored, new, ttl).await? {
            Swap::Done => break,
            Swap::Found(other) => stored = other,
        }
    }
    Ok(())
}

//! Lists the processes that write the history, so that a search can tell when one was killed with
//! rows in its queue. Each renews its entry while it runs, and removes it when it exits in order.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use super::layout::{Span, unix_millis};
use crate::{
    message::Digest,
    store::{Store, StoreError, json},
};

const RENEW_EVERY: Duration = Duration::from_secs(2);
/// A process counts as dead once its entry is this many milliseconds old.
const SILENCE: u64 = 5000;
/// Past this many entries the oldest are forgotten, as in a long crash loop.
const MAX_ENTRIES: usize = 256;

/// Holds the Unix milliseconds at which each process last renewed its entry.
type Entries = BTreeMap<String, u64>;

/// Keeps this process on the list for as long as this runs.
pub async fn stay_listed(store: &Store, keep: Duration) {
    store.created().await;
    loop {
        update(store, keep, Some(unix_millis(SystemTime::now()))).await;
        tokio::time::sleep(RENEW_EVERY).await;
    }
}

pub async fn unlist(store: &Store, keep: Duration) {
    update(store, keep, None).await;
}

/// Returns the times around which processes have died.
pub async fn deaths(store: &Store) -> Result<Vec<Span>, StoreError> {
    let mut entries = decode(store.load(key()).await?.as_deref());
    entries.remove(&store.owner().to_string());
    let spans =
        entries.into_values().map(|last| Span(last.saturating_sub(SILENCE), last + SILENCE));
    Ok(spans.filter(|span| span.1 < unix_millis(SystemTime::now())).collect())
}

async fn update(store: &Store, keep: Duration, renewed: Option<u64>) {
    let oldest_kept = unix_millis(SystemTime::now() - keep);
    let update = store.update(key(), keep, |stored| {
        let mut entries = decode(stored.as_deref());
        let mut times = Vec::from_iter(entries.values().copied());
        times.sort_unstable();
        let oldest = times.into_iter().nth_back(MAX_ENTRIES).unwrap_or(0).max(oldest_kept);
        entries.retain(|_, last| *last > oldest);
        match renewed {
            Some(now) => entries.insert(store.owner().to_string(), now),
            None => entries.remove(&store.owner().to_string()),
        };
        (Some(json::encode(&entries)), ())
    });
    // The store has logged the cause of a failure.
    let _ = update.await;
}

fn decode(stored: Option<&[u8]>) -> Entries {
    stored.and_then(json::decode).unwrap_or_default()
}

fn key() -> Digest {
    Digest::of(["history writers"])
}

//! The history as the rest of the process sees it.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    layout::{Stream, unix_millis},
    queue::Queue,
    row::Row,
    search::{self, Found, Gap, Query},
    writer::Writer,
    writers,
};
use crate::{config, limits::Memory, store::Store};

/// Rows wait this long, so that most are written only once, with their reply. A crash loses them.
const WRITE_DELAY: Duration = Duration::from_millis(50);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// A search waits this long for the rows that are queued.
const SEARCH_DELAY: Duration = Duration::from_secs(3);

pub struct History {
    pub settings: config::History,
    store: Store,
    shared: Arc<Shared>,
    /// It starts at random, which keeps the rows of different processes apart.
    last_number: AtomicU64,
    /// When the process started, in Unix milliseconds.
    started: u64,
    _writer: AbortOnDropHandle<()>,
    listing: AbortOnDropHandle<()>,
}

struct Shared {
    queue: Mutex<Queue>,
    has_rows: Notify,
    /// The [`Queue::received`] up to which all is in the store, or is noted there as lost.
    written: watch::Sender<u64>,
}

impl History {
    pub fn start(settings: config::History, store: &Store, memory: &Arc<Memory>) -> Arc<Self> {
        let queue = Mutex::new(Queue::new(memory));
        let shared =
            Arc::new(Shared { queue, has_rows: Notify::new(), written: watch::Sender::new(0) });
        let started = unix_millis(SystemTime::now());
        let writer =
            tokio::spawn(write(shared.clone(), Writer::new(store.clone(), settings, started)));
        let listing = tokio::spawn({
            let store = store.clone();
            async move { writers::stay_listed(&store, settings.keep).await }
        });
        Arc::new(Self {
            listing: AbortOnDropHandle::new(listing),
            settings,
            store: store.clone(),
            shared,
            last_number: AtomicU64::new(rand::random::<u64>() >> 8),
            started,
            _writer: AbortOnDropHandle::new(writer),
        })
    }

    /// Writes the last rows, and notes that none was lost. Call it under a deadline.
    pub async fn close(&self) {
        self.flush().await;
        self.listing.abort();
        // No folder is made for this alone.
        if self.store.created().now_or_never().is_some() {
            writers::unlist(&self.store, self.settings.keep).await;
        }
    }

    /// Waits until the rows so far are in the store.
    async fn flush(&self) {
        let received = self.shared.queue.lock().received;
        let _ = self.shared.written.subscribe().wait_for(|written| *written >= received).await;
    }

    pub async fn search(&self, query: &Query<'_>) -> Found {
        let is_flushed = timeout(SEARCH_DELAY, self.flush()).await.is_ok();
        let mut found = search::search(&self.store, self.settings, self.started, query).await;
        found.gaps.extend((!is_flushed).then_some(Gap::Unwritten));
        found
    }

    pub(super) fn next_number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed)
    }

    /// Queues a row, or a new version of it. It never waits.
    pub(super) fn record(&self, stream: &Stream, network: IpAddr, row: Row) {
        self.shared.queue.lock().push(stream, network, row);
        self.shared.has_rows.notify_one();
    }
}

async fn write(shared: Arc<Shared>, mut writer: Writer) {
    loop {
        shared.has_rows.notified().await;
        sleep(WRITE_DELAY).await;
        let received = shared.queue.lock().received;
        // The store has logged the cause of a failure.
        if writer.write(&shared.queue).await.is_ok() {
            shared.written.send_replace(received);
        } else {
            sleep(RETRY_DELAY).await;
            shared.has_rows.notify_one();
        }
    }
}

//! Times each call to the backend, and refuses calls quickly while the backend fails.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::StoreError;

/// A backend that takes longer than this counts as absent.
const DEADLINE: Duration = Duration::from_secs(2);
/// While the backend fails, one call at a time tries it. The others wait this long for good news.
const PATIENCE_WHILE_FAILING: Duration = Duration::from_millis(100);
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_millis(50);

pub struct Health {
    successes: AtomicU64,
    failing: AtomicBool,
    last_failure: Mutex<String>,
    trial: Mutex<()>,
    complained: Mutex<Option<Instant>>,
    /// The log's last word is that the store is unavailable.
    owes_good_news: AtomicBool,
    seconds: Histogram,
    up: Gauge,
    unavailable: Counter,
    full: Counter,
}

impl Health {
    pub fn new() -> Self {
        let up = gauge!("tideover_store_up");
        up.set(1);
        Self {
            successes: AtomicU64::new(0),
            failing: AtomicBool::new(false),
            last_failure: Mutex::default(),
            trial: Mutex::default(),
            complained: Mutex::default(),
            owes_good_news: AtomicBool::new(false),
            seconds: histogram!("tideover_store_seconds"),
            up,
            unavailable: counter!("tideover_store_errors_total", "cause" => "unavailable"),
            full: counter!("tideover_store_errors_total", "cause" => "full"),
        }
    }

    pub fn was_reached(&self) -> bool {
        self.successes.load(Relaxed) > 0
    }

    /// How long it is worth waiting for another task's call.
    pub fn patience(&self) -> Duration {
        if self.failing.load(Relaxed) { PATIENCE_WHILE_FAILING } else { DEADLINE }
    }

    pub async fn watch<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let mut trial = None;
        if self.failing.load(Relaxed) {
            let Ok(turn) = timeout(PATIENCE_WHILE_FAILING, self.trial.lock()).await else {
                self.unavailable.increment(1);
                return Err(StoreError::unavailable(self.last_failure.lock().await));
            };
            trial = self.failing.load(Relaxed).then_some(turn);
        }
        let (began, successes) = (Instant::now(), self.successes.load(Relaxed));
        let result = timeout(DEADLINE, call)
            .await
            .unwrap_or_else(|_| Err(StoreError::unavailable("no answer within 2 s")));
        self.seconds.record(began.elapsed());
        match &result {
            Ok(_) => self.note_success(),
            Err(StoreError::Full) => self.note_full(),
            Err(StoreError::Unavailable(cause)) => {
                self.note_failure(cause, successes).await;
                if trial.is_some() {
                    sleep(PAUSE_BETWEEN_TRIES).await;
                }
            }
        }
        result
    }

    fn note_success(&self) {
        self.successes.fetch_add(1, Relaxed);
        if self.failing.load(Relaxed) && self.failing.swap(false, Relaxed) {
            self.up.set(1);
            if self.owes_good_news.swap(false, Relaxed) {
                tracing::info!("the store works again");
            }
        }
    }

    fn note_full(&self) {
        self.note_success();
        self.full.increment(1);
        if self.may_complain() {
            tracing::error!("the store is full: new requests that need it are refused");
        }
    }

    async fn note_failure(&self, cause: &str, successes_before: u64) {
        self.unavailable.increment(1);
        cause.clone_into(&mut *self.last_failure.lock().await);
        // If other calls got through meanwhile, only a part is away, such as one shard of a cluster.
        if self.successes.load(Relaxed) == successes_before {
            self.failing.store(true, Relaxed);
            self.up.set(0);
        }
        if self.may_complain() {
            self.owes_good_news.store(true, Relaxed);
            tracing::error!("the store is unavailable: {cause}");
        }
    }

    fn may_complain(&self) -> bool {
        let Ok(mut last) = self.complained.try_lock() else { return false };
        let is_due = last.is_none_or(|at| at.elapsed() > COMPLAIN_EVERY);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}

//! Times each call to the backend, refuses calls quickly while it fails, and tells the operator.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::change::StoreError;
use crate::{limits::Account, telemetry::metrics};

/// A backend that takes longer than this counts as absent.
const DEADLINE: Duration = Duration::from_secs(2);
/// While the backend fails, one call at a time tries it. The others wait this long for its result.
const WAIT_WHILE_FAILING: Duration = Duration::from_millis(100);
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_millis(50);
const LOG_EVERY: Duration = Duration::from_secs(10);
/// A full disk takes a write now and then, so the store has recovered only after this long without
/// a failure.
const RECOVERY_TIME: Duration = Duration::from_secs(2);

pub struct Health {
    successes: AtomicU64,
    /// Calls take turns while this is set.
    is_failing: AtomicBool,
    trial: tokio::sync::Mutex<()>,
    /// This is set from a failure until writes work again. Reads prove nothing, since they also
    /// succeed on a full disk and on a read replica.
    is_impaired: AtomicBool,
    is_ready: AtomicBool,
    history: Mutex<History>,
    seconds: metrics::Histogram,
}

#[derive(Default)]
struct History {
    last_failure: Option<(Instant, String)>,
    logged_failure: Option<Instant>,
    logged_full: Option<Instant>,
    logged_quota: Option<Instant>,
}

impl Health {
    pub fn new() -> Self {
        metrics::store_up().set(1);
        // An alert on a rate needs the series to exist before its first error.
        for cause in ["unavailable", "full", "quota"] {
            metrics::store_errors(cause).increment(0);
        }
        Self {
            successes: AtomicU64::new(0),
            is_failing: AtomicBool::new(false),
            trial: Default::default(),
            is_impaired: AtomicBool::new(false),
            is_ready: AtomicBool::new(true),
            history: Mutex::default(),
            seconds: metrics::store_seconds(),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }

    /// The cause of the last failure, until writes work again.
    pub fn fault(&self) -> Option<String> {
        self.history.lock().last_failure.clone().map(|(_, cause)| cause)
    }

    /// Makes the store count as not ready until it has taken a write.
    pub fn await_first_write(&self) {
        self.is_ready.store(false, Relaxed);
    }

    /// How long it is worth waiting for another task's call.
    pub fn wait_timeout(&self) -> Duration {
        if self.is_failing.load(Relaxed) { WAIT_WHILE_FAILING } else { DEADLINE }
    }

    pub async fn watch<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let mut trial = None;
        if self.is_failing.load(Relaxed) {
            let Ok(turn) = timeout(WAIT_WHILE_FAILING, self.trial.lock()).await else {
                metrics::store_errors("unavailable").increment(1);
                let (_, cause) = self.history.lock().last_failure.clone().unzip();
                return Err(StoreError::Unavailable(cause.unwrap_or_default()));
            };
            trial = self.is_failing.load(Relaxed).then_some(turn);
        }
        let (began, successes) = (Instant::now(), self.successes.load(Relaxed));
        let result = timeout(DEADLINE, call)
            .await
            .unwrap_or_else(|_| Err(StoreError::unavailable("no answer within 2 s")));
        self.seconds.record(began.elapsed());
        match &result {
            Ok(_) => self.note_answer(),
            Err(StoreError::Full) => self.note_full(),
            Err(StoreError::Unavailable(cause)) => {
                self.note_failure(cause, successes);
                if trial.is_some() {
                    sleep(PAUSE_BETWEEN_TRIES).await;
                }
            }
        }
        result
    }

    pub fn note_write(&self) {
        self.is_ready.store(true, Relaxed);
        if !self.is_impaired.load(Relaxed) {
            return;
        }
        let mut history = self.history.lock();
        if history.last_failure.take_if(|(at, _)| at.elapsed() >= RECOVERY_TIME).is_some() {
            self.is_impaired.store(false, Relaxed);
            metrics::store_up().set(1);
            history.logged_failure = None;
            tracing::info!("the store works again");
        }
    }

    pub fn note_over_quota(&self, account: Account) {
        metrics::store_errors("quota").increment(1);
        if take_turn_to_log(&mut self.history.lock().logged_quota) {
            tracing::warn!(
                address = %account.network(),
                player = account.player.map(display),
                "a client has used up its share of the store, and its new records are refused. \
                 If this address is a balancer, list it in `trusted`"
            );
        }
    }

    fn note_answer(&self) {
        self.successes.fetch_add(1, Relaxed);
        self.is_failing.store(false, Relaxed);
    }

    /// A full store is set up correctly and still replays, so it does not hold up a rollout.
    pub fn note_full(&self) {
        self.note_answer();
        self.is_ready.store(true, Relaxed);
        metrics::store_errors("full").increment(1);
        if take_turn_to_log(&mut self.history.lock().logged_full) {
            tracing::error!("the store is full: new requests that need it are refused");
        }
    }

    fn note_failure(&self, cause: &str, successes_before: u64) {
        metrics::store_errors("unavailable").increment(1);
        let mut history = self.history.lock();
        history.last_failure = Some((Instant::now(), cause.to_owned()));
        self.is_impaired.store(true, Relaxed);
        metrics::store_up().set(0);
        // If other calls got through meanwhile, only a part is away, such as one shard of a cluster.
        if self.successes.load(Relaxed) == successes_before {
            self.is_failing.store(true, Relaxed);
        }
        if take_turn_to_log(&mut history.logged_failure) {
            tracing::error!("the store is unavailable: {cause}");
        }
    }
}

fn take_turn_to_log(last: &mut Option<Instant>) -> bool {
    let is_due = last.is_none_or(|at| at.elapsed() > LOG_EVERY);
    if is_due {
        *last = Some(Instant::now());
    }
    is_due
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_write_well_after_the_last_failure_is_a_recovery() {
        let health = Health::new();
        let _ = health.watch(async { Err::<(), _>(StoreError::unavailable("disk full")) }).await;
        health.watch(async { Ok("a read") }).await.unwrap();
        health.note_write();
        assert!(health.is_impaired.load(Relaxed) && !health.is_failing.load(Relaxed));

        health.history.lock().last_failure.as_mut().unwrap().0 -= RECOVERY_TIME;
        health.watch(async { Ok("a read") }).await.unwrap();
        assert!(health.is_impaired.load(Relaxed));
        health.note_write();
        assert!(!health.is_impaired.load(Relaxed));
    }
}

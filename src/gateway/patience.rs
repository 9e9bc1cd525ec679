//! A request's timeout. It runs from the last piece of the body, so an upload may take its time.

use std::{pin::Pin, sync::Arc, time::Duration};

use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Body;
use crate::{host::clock, message::Cause};

pub(super) struct Patience {
    progress: Arc<Mutex<Instant>>,
    stopping: CancellationToken,
}

impl Patience {
    pub(super) fn watch(body: Body, stopping: CancellationToken) -> (Self, Body) {
        let progress = Arc::new(Mutex::new(Instant::now()));
        let patience = Self { progress: progress.clone(), stopping };
        (patience, body.inspect_frame(move |_| *progress.lock() = Instant::now()).boxed_unsync())
    }

    /// The work's result, unless the time of the request or of the process runs out first. The work
    /// is borrowed, since each future that took it by value would double its size.
    pub(super) async fn bound<T>(
        &self,
        timeout: Option<Duration>,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Cause> {
        let overdue = async {
            while let Some(left) = self.left_of(timeout.unwrap_or(Duration::MAX)) {
                sleep(left).await;
            }
        };
        tokio::select! {
            biased;
            result = work => Ok(result),
            () = self.stopping.cancelled() => Err(Cause::ShuttingDown),
            () = overdue => Err(Cause::Timeout),
        }
    }

    /// As [`Patience::bound`], but time for which the device was suspended does not count.
    pub(super) async fn bound_awake<T>(
        &self,
        timeout: Option<Duration>,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Cause> {
        let overdue = async {
            let Some(timeout) = timeout else { return std::future::pending().await };
            while let Some(left) = self.left_of(timeout) {
                let before = Instant::now();
                sleep(left.min(clock::TICK)).await;
                let mut progress = self.progress.lock();
                *progress = Instant::now().min(*progress + clock::suspended_in(before.elapsed()));
            }
        };
        tokio::select! {
            biased;
            result = self.bound(None, work) => result,
            () = overdue => Err(Cause::Timeout),
        }
    }

    fn left_of(&self, timeout: Duration) -> Option<Duration> {
        timeout.checked_sub(self.progress.lock().elapsed())
    }
}

//! A request's timeout. It runs from the last piece of the body, so an upload may take its time.

use std::{pin::Pin, sync::Arc, time::Duration};

use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{host::clock, message::Cause, net::http::Body};

pub(super) struct RequestTimeout {
    progress: Arc<Mutex<Instant>>,
    stopping: CancellationToken,
}

impl RequestTimeout {
    pub(super) fn watch(body: Body, stopping: CancellationToken) -> (Self, Body) {
        let progress = Arc::new(Mutex::new(Instant::now()));
        let timer = Self { progress: progress.clone(), stopping };
        (timer, body.inspect_frame(move |_| *progress.lock() = Instant::now()).boxed_unsync())
    }

    /// Returns the work's result, unless the request times out or the drain runs out of time first.
    /// The work
    /// is borrowed, since each future that took it by value would double its size.
    pub(super) async fn run<T>(
        &self,
        timeout: Option<Duration>,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Cause> {
        let overdue = async {
            while let Some(left) = self.remaining(timeout.unwrap_or(Duration::MAX)) {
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

    /// Works as [`RequestTimeout::run`] does, but time for which the device was suspended does not count.
    pub(super) async fn run_while_awake<T>(
        &self,
        timeout: Option<Duration>,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Cause> {
        let overdue = async {
            let Some(timeout) = timeout else { return std::future::pending().await };
            while let Some(left) = self.remaining(timeout) {
                let before = Instant::now();
                sleep(left.min(clock::TICK)).await;
                let mut progress = self.progress.lock();
                *progress = Instant::now().min(*progress + clock::suspended_in(before.elapsed()));
            }
        };
        tokio::select! {
            biased;
            result = self.run(None, work) => result,
            () = overdue => Err(Cause::Timeout),
        }
    }

    fn remaining(&self, timeout: Duration) -> Option<Duration> {
        timeout.checked_sub(self.progress.lock().elapsed())
    }
}

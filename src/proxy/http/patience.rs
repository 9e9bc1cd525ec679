//! A request's timeout. It runs from the last piece of the body, so an upload may take its time.

use std::{sync::Arc, time::Duration};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use super::Body;
use crate::message::Cause;

pub(super) struct Patience {
    progress: Arc<watch::Sender<Instant>>,
    stopping: CancellationToken,
}

impl Patience {
    pub(super) fn watch(body: Incoming, stopping: CancellationToken) -> (Self, Body) {
        let progress = Arc::new(watch::Sender::new(Instant::now()));
        let patience = Self { progress: progress.clone(), stopping };
        let body = body.inspect_frame(move |_| _ = progress.send_replace(Instant::now()));
        (patience, body.boxed_unsync())
    }

    /// The work's result, unless the time of the request or of the process runs out first.
    pub(super) async fn bound<T>(
        &self,
        timeout: Option<Duration>,
        work: impl Future<Output = T>,
    ) -> Result<T, Cause> {
        let work = self.stopping.run_until_cancelled(work);
        let mut work = std::pin::pin!(async { work.await.ok_or(Cause::ShuttingDown) });
        let Some(timeout) = timeout else { return work.await };
        loop {
            let waited = self.progress.borrow().elapsed();
            let left = timeout.checked_sub(waited).ok_or(Cause::Timeout)?;
            if let Ok(result) = tokio::time::timeout(left, &mut work).await {
                return result;
            }
        }
    }
}

//! A request's timeout. It runs from the last piece of the body, so an upload may take its time.

use std::{sync::Arc, time::Duration};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{sync::watch, time::Instant};

use super::Body;

pub(super) struct Patience {
    progress: Arc<watch::Sender<Instant>>,
}

impl Patience {
    pub(super) fn watch(body: Incoming) -> (Self, Body) {
        let progress = Arc::new(watch::Sender::new(Instant::now()));
        let patience = Self { progress: progress.clone() };
        let body = body.inspect_frame(move |_| _ = progress.send_replace(Instant::now()));
        (patience, body.boxed_unsync())
    }

    /// The work's result, or `None` if the time runs out first.
    pub(super) async fn bound<T>(
        &self,
        timeout: Option<Duration>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let Some(timeout) = timeout else { return Some(work.await) };
        let mut work = std::pin::pin!(work);
        loop {
            let waited = self.progress.borrow().elapsed();
            let left = timeout.checked_sub(waited)?;
            if let Ok(result) = tokio::time::timeout(left, &mut work).await {
                return Some(result);
            }
        }
    }
}

//! A queue of dead letters in front of the file or the webhook, which is bounded in bytes.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc::UnboundedSender};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{limits::Charge, telemetry::metrics};

/// Lost messages, and the letters of a client that is over its allowance, are of low priority. They
/// get half of each queue and file, so that they never push out the letter of a purchase.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    High,
    Low,
}

pub struct Outlet {
    name: &'static str,
    capacity: usize,
    room: Arc<Semaphore>,
    high: UnboundedSender<Queued>,
    low: UnboundedSender<Queued>,
}

/// One letter as JSON. A drain waits for it, and it counts against `memory`, until it is dropped.
pub struct Line {
    pub json: Bytes,
    pub for_log: String,
    pub priority: Priority,
    pub _pending: (TaskTrackerToken, Charge),
}

/// A line, and its room in one outlet.
pub type Queued = (Arc<Line>, OwnedSemaphorePermit);

impl Outlet {
    pub fn new(
        name: &'static str,
        capacity: usize,
        [high, low]: [UnboundedSender<Queued>; 2],
    ) -> Self {
        Self { name, capacity, room: Arc::new(Semaphore::new(capacity)), high, low }
    }

    /// Queues a line, or counts it as lost if there is no room.
    pub fn push(&self, line: &Arc<Line>) {
        let (queue, kept_free) = match line.priority {
            Priority::High => (&self.high, 0),
            Priority::Low => (&self.low, self.capacity / 2),
        };
        let size = (line.json.len() + line.for_log.len()).min(self.capacity);
        if self.room.available_permits() >= kept_free
            && let Ok(room) = self.room.clone().try_acquire_many_owned(size as u32)
        {
            drop(queue.send((line.clone(), room)));
        } else {
            metrics::dead_letters_lost(self.name).increment(1);
        }
    }
}

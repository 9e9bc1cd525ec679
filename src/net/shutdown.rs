//! Tells tasks that the process is shutting down, and lets it wait for them.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[derive(Clone, Default)]
pub struct Shutdown {
    /// This is cancelled when the drain starts.
    pub draining: CancellationToken,
    /// This is cancelled when the drain is out of time.
    pub stopping: CancellationToken,
    /// The drain waits for these tasks.
    pub tasks: TaskTracker,
}

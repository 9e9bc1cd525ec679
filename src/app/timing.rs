//! The fixed waits of a drain.

use std::time::Duration;

/// A drain first reads for this long what clients wrote just before it, such as a last save.
pub(super) const READ_GRACE: Duration = Duration::from_millis(50);
/// A drain waits this long for closes to reach their peers, and for the store's last writes.
pub(super) const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

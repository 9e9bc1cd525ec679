//! Where a proxy reports how its requests ended.

use std::sync::Arc;

use crate::{dead_letters::DeadLetters, telemetry::journal::Journal};

pub(crate) struct Reporter {
    /// All the proxies of a process share these.
    pub dead_letters: Arc<DeadLetters>,
    pub journal: Journal,
}

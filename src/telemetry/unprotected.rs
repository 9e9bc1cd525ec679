//! Tells the operator about traffic that a rule could not protect.

use parking_lot::Mutex;

use crate::{message::Unprotected, telemetry::metrics};

/// The reasons that the log has explained. Clients cause them, so each is logged only once.
static EXPLAINED: Mutex<Vec<Unprotected>> = Mutex::new(Vec::new());

/// Counts one request, message or connection. The first for each reason is also logged.
pub fn unprotected(reason: Unprotected) {
    metrics::unprotected(reason.label()).increment(1);
    let mut explained = EXPLAINED.lock();
    if !explained.contains(&reason) {
        explained.push(reason);
        tracing::warn!(reason = reason.label(), "unprotected: {}", reason.advice());
    }
}

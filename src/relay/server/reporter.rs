//! Where a proxy reports how its requests ended.

use std::sync::Arc;

use tracing::field::display;

use crate::{
    dead_letters::DeadLetters,
    message::Digest,
    protocol::Id,
    telemetry::{journal::Journal, metrics, watch::Watchers},
};

pub(crate) struct Reporter {
    /// All the proxies of a process share these.
    pub dead_letters: Arc<DeadLetters>,
    pub journal: Journal,
    /// There are none unless an admin port shows what they see.
    pub watchers: Option<Arc<dyn Watchers>>,
}

/// Counts a request in observe mode. `outcome` is what the rules would have made of it, unless they
/// would have let it pass.
pub(crate) fn count_observed(
    route: &str,
    id: Option<&Id>,
    player: Option<Digest>,
    outcome: Option<&'static str>,
) {
    if let Some(outcome) = outcome {
        let (id, player) = (id.map(display), player.map(display));
        tracing::info!(route, id, player, "observed: {outcome}");
    }
    metrics::observed(route.to_owned(), outcome.unwrap_or("replied")).increment(1);
}

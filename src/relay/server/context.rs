//! The parts that a proxy's session tasks work with.

use std::sync::Arc;

use super::{
    forward::Replicas, outbox::Outboxes, permit::SessionLimiter, registry::Sessions,
    reporter::Reporter, rule_state::RuleState,
};
use crate::{
    cluster::Cluster,
    config::{self, Live},
    limits::Memory,
    net::Shutdown,
    upstream::Upstream,
};

/// Outside this module it is only good for opening sessions.
pub struct SessionContext {
    pub(super) settings: Live<config::Proxy>,
    pub(super) upstream: Arc<Upstream>,
    pub(super) rules: Arc<RuleState>,
    pub(super) reporter: Arc<Reporter>,
    pub(super) shutdown: Shutdown,
    pub(super) sessions: Arc<Sessions>,
    pub(super) limiter: SessionLimiter,
    pub(super) outboxes: Arc<Outboxes>,
    pub(super) replicas: Option<Arc<Replicas>>,
}

impl SessionContext {
    pub(crate) fn start(
        settings: Live<config::Proxy>,
        upstream: Arc<Upstream>,
        rules: Arc<RuleState>,
        reporter: Arc<Reporter>,
        memory: &Arc<Memory>,
        cluster: Option<Arc<Cluster>>,
        shutdown: &Shutdown,
    ) -> Self {
        let (sessions, scope) = (Arc::<Sessions>::default(), rules.shared.scope);
        let replicas = |cluster| Replicas::new(cluster, scope, sessions.clone(), settings.clone());
        let dead_letters = reporter.dead_letters.clone();
        Self {
            replicas: cluster.map(replicas).map(Arc::new),
            limiter: SessionLimiter::new(memory, shutdown),
            outboxes: Outboxes::start(&settings, &rules, dead_letters, memory, shutdown),
            shutdown: shutdown.clone(),
            settings,
            upstream,
            rules,
            reporter,
            sessions,
        }
    }

    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        Some(&self.replicas.as_ref()?.cluster)
    }

    pub fn sessions(&self) -> &Arc<Sessions> {
        &self.sessions
    }
}

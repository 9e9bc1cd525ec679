//! What the connections of one `[[proxy]]` share.

use std::{path::Path, sync::Arc};

use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{StartError, backing::Backing};
use crate::{
    cluster::Cluster,
    config::{self, TlsFiles},
    gateway::{Cors, Pollers},
    limits::{Charge, ConnectionLimiter, Memory},
    message::Digest,
    net::tls::{self, TlsError},
    relay::{Command, Sessions},
    rules::{Players, http::RecentKeys},
    store::Store,
    telemetry::{dead_letters::DeadLetters, journal::Journal},
    upstream::{Plan, Upstream},
};

/// The table of players may take one of this many parts of `memory`.
const PLAYERS_PART: usize = 16;

pub struct Service {
    pub upstream: Upstream,
    pub store: Store,
    pub sessions: Sessions,
    pub journal: Journal,
    /// Cancelled when the process starts to shut down.
    pub draining: CancellationToken,
    /// Cancelled when the drain is out of time.
    pub(crate) stopping: CancellationToken,
    /// The work that a drain waits for.
    pub tasks: TaskTracker,
    pub(crate) dead_letters: Arc<DeadLetters>,
    /// Only with a shared store.
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) connection_limiter: Arc<ConnectionLimiter>,
    pub(crate) session_limiter: Arc<ConnectionLimiter>,
    pub memory: Arc<Memory>,
    /// The records that `mode = "observe"` has seen.
    pub(crate) observed: Store,
    pub(crate) recent_keys: RecentKeys,
    /// What the table of players takes.
    players_charge: Mutex<Charge>,
    pub(crate) pollers: Pollers,
    pub(crate) cors: Cors,
    settings: watch::Sender<Arc<config::Proxy>>,
    acceptor: watch::Sender<Option<Arc<ServerConfig>>>,
    link_acceptor: watch::Sender<Option<Arc<ServerConfig>>>,
}

/// New settings with their certificates loaded, so that applying them cannot fail.
pub(crate) struct Update {
    settings: Arc<config::Proxy>,
    acceptor: Option<Arc<ServerConfig>>,
    link_acceptor: Option<Arc<ServerConfig>>,
    plan: Plan,
}

impl Service {
    pub(super) fn new(
        name: &str,
        settings: config::Proxy,
        backing: &Backing,
    ) -> Result<Self, StartError> {
        let settings = Arc::new(settings);
        let sessions = Sessions::new(Digest::of(["proxy", name]));
        Ok(Self {
            upstream: Upstream::start(
                &settings,
                &sessions.shared().retry_budget,
                &backing.config.state,
                &backing.memory,
            )?,
            store: backing.store.clone(),
            dead_letters: backing.dead_letters.clone(),
            cluster: backing.cluster.clone(),
            sessions,
            journal: Journal::default(),
            draining: CancellationToken::new(),
            tasks: TaskTracker::new(),
            connection_limiter: Arc::default(),
            session_limiter: Arc::default(),
            memory: backing.memory.clone(),
            observed: backing.observed.clone(),
            stopping: CancellationToken::new(),
            recent_keys: RecentKeys::default(),
            players_charge: Mutex::new(backing.memory.charge_shared(0)),
            pollers: Pollers::default(),
            cors: Cors::default(),
            acceptor: watch::Sender::new(acceptor(&settings.tls, None)?),
            link_acceptor: watch::Sender::new(link_acceptor(&settings)?),
            settings: watch::Sender::new(settings),
        })
    }

    /// The table of players, which is kept within its part of `memory` and counted against it.
    pub(crate) fn players(&self) -> &Players {
        let players = &self.sessions.shared().players;
        players.set_limit(self.memory.limit() / PLAYERS_PART);
        self.players_charge.lock().set(players.bytes());
        players
    }

    /// The current settings. A reload replaces them.
    pub fn settings(&self) -> Arc<config::Proxy> {
        self.settings.borrow().clone()
    }

    pub(crate) fn acceptor(&self) -> Option<Arc<ServerConfig>> {
        self.acceptor.borrow().clone()
    }

    pub(crate) fn link_acceptor(&self) -> Option<Arc<ServerConfig>> {
        self.link_acceptor.borrow().clone()
    }

    pub(crate) fn prepare(&self, settings: config::Proxy) -> Result<Update, StartError> {
        let settings = Arc::new(settings);
        let plan = self.upstream.prepare(&settings, &self.sessions.shared().retry_budget)?;
        let link_acceptor = link_acceptor(&settings)?;
        Ok(Update { acceptor: acceptor(&settings.tls, None)?, link_acceptor, plan, settings })
    }

    pub(crate) fn apply(&self, update: Update) {
        self.upstream.apply(update.plan);
        self.acceptor.send_replace(update.acceptor);
        self.link_acceptor.send_replace(update.link_acceptor);
        self.settings.send_replace(update.settings);
        self.sessions.tell_all(&Command::Reload);
    }
}

/// On an origin, `trust` names the edges that are points of presence.
fn link_acceptor(settings: &config::Proxy) -> Result<Option<Arc<ServerConfig>>, TlsError> {
    acceptor(&settings.link, settings.link.trust.as_deref())
}

fn acceptor(
    files: &TlsFiles,
    clients: Option<&Path>,
) -> Result<Option<Arc<ServerConfig>>, TlsError> {
    files.identity().map(|files| tls::server_config(files, clients).map(Arc::new)).transpose()
}

//! What the connections of one `[[proxy]]` share.

use std::{path::Path, sync::Arc};

use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    StartError, Upstream,
    backing::Backing,
    http::{Cors, Pollers},
    session::{Command, Sessions},
    upstream::Plan,
};
use crate::{
    cluster::Cluster,
    config::{self, TlsFiles},
    limits::{Charge, ConnectionLimiter, Memory},
    message::Digest,
    rules::{Players, http::RecentKeys},
    store::Store,
    telemetry::{dead_letters::DeadLetters, journal::Journal},
    transport::tls::{self, Identity, TlsError},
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
    pub(super) stopping: CancellationToken,
    /// The work that a drain waits for.
    pub tasks: TaskTracker,
    pub(super) dead_letters: Arc<DeadLetters>,
    /// Only with a shared store.
    pub(super) cluster: Option<Arc<Cluster>>,
    pub(super) connection_limiter: Arc<ConnectionLimiter>,
    pub(super) session_limiter: Arc<ConnectionLimiter>,
    pub memory: Arc<Memory>,
    /// The records that `mode = "observe"` has seen.
    pub(super) observed: Store,
    pub(super) recent_keys: RecentKeys,
    /// What the table of players takes.
    players_charge: Mutex<Charge>,
    pub(super) pollers: Pollers,
    pub(super) cors: Cors,
    settings: watch::Sender<Arc<config::Proxy>>,
    acceptor: watch::Sender<Option<Arc<ServerConfig>>>,
    link_acceptor: watch::Sender<Option<Arc<ServerConfig>>>,
}

/// New settings with their certificates loaded, so that applying them cannot fail.
pub(super) struct Update {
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
    pub(super) fn players(&self) -> &Players {
        let players = &self.sessions.shared().players;
        players.set_limit(self.memory.limit() / PLAYERS_PART);
        self.players_charge.lock().set(players.bytes());
        players
    }

    /// The current settings. A reload replaces them.
    pub fn settings(&self) -> Arc<config::Proxy> {
        self.settings.borrow().clone()
    }

    pub(super) fn acceptor(&self) -> Option<Arc<ServerConfig>> {
        self.acceptor.borrow().clone()
    }

    pub(super) fn link_acceptor(&self) -> Option<Arc<ServerConfig>> {
        self.link_acceptor.borrow().clone()
    }

    pub(super) fn prepare(&self, settings: config::Proxy) -> Result<Update, StartError> {
        let settings = Arc::new(settings);
        let plan = self.upstream.prepare(&settings, &self.sessions.shared().retry_budget)?;
        let link_acceptor = link_acceptor(&settings)?;
        Ok(Update { acceptor: acceptor(&settings.tls, None)?, link_acceptor, plan, settings })
    }

    pub(super) fn apply(&self, update: Update) {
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
    identity(files).map(|files| tls::server_config(files, clients).map(Arc::new)).transpose()
}

pub(super) fn identity(files: &TlsFiles) -> Option<Identity<'_>> {
    Some(Identity { cert: files.cert.as_deref()?, key: files.key.as_deref()? })
}

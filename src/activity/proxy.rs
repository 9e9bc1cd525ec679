//! What the watchers of one proxy share.

use std::{
    hash::{BuildHasher, Hash},
    sync::Arc,
    time::Instant,
};

use foldhash::quality::RandomState;
use parking_lot::Mutex;

use super::{
    doubles::Doubles,
    figures::Summary,
    history::History,
    routes::{Name, Routes},
};
use crate::{
    config::{self, Live},
    limits::Memory,
    message::Digest,
};

pub struct Activity {
    /// The scope keeps this proxy's history apart from that of others in the same store.
    pub scope: Digest,
    pub(super) settings: Live<config::Proxy>,
    pub(super) routes: Mutex<Routes>,
    pub(super) doubles: Mutex<Doubles>,
    pub(super) history: Option<Arc<History>>,
    /// Its key is random, so no client can choose hashes that are equal to another's.
    pub(super) hasher: RandomState,
    started: Instant,
}

impl Activity {
    pub fn new(
        scope: Digest,
        settings: &Live<config::Proxy>,
        history: Option<Arc<History>>,
        memory: &Arc<Memory>,
    ) -> Arc<Self> {
        let started = Instant::now();
        Arc::new(Self {
            scope,
            settings: settings.clone(),
            routes: Mutex::new(Routes::new(memory)),
            doubles: Mutex::new(Doubles::new(memory, started)),
            // An edge cannot tell a reply that the server gave from one that its origin replayed.
            history: if settings.get().is_edge() { None } else { history },
            hasher: RandomState::default(),
            started,
        })
    }

    /// The figures of each route. Those that the table has no room for are summed up under `None`.
    pub fn routes(&self) -> Vec<(Option<Name>, Summary)> {
        self.routes.lock().summaries(self.second(Instant::now()))
    }

    pub(super) fn second(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.started).as_secs()
    }

    pub(super) fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }
}

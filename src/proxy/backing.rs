//! What all the proxies of a process rest on: the store, the memory budget, the dead letters and
//! the fleet.

use std::sync::Arc;

use super::{StartError, fleet::Fleet, memory::Memory, reports::Reports};
use crate::{
    config::{Config, State},
    store::Store,
};

pub(super) struct Backing {
    pub store: Store,
    pub memory: Arc<Memory>,
    pub reports: Arc<Reports>,
    pub fleet: Option<Arc<Fleet>>,
    /// Without its proxies.
    pub config: Config,
}

impl Backing {
    pub async fn open(config: &Config) -> Result<Self, StartError> {
        let store = match &config.state {
            #[cfg(feature = "server")]
            State::Folder(folder) => Store::sqlite(folder, config.state_limit)?,
            State::Memory => Store::memory(config.state_limit),
            #[cfg(feature = "server")]
            State::Redis(url) => Store::redis(url.expose())?,
            // An edge keeps no records that matter: its origin enforces the rules.
            #[cfg(not(feature = "server"))]
            _ => Store::memory(config.state_limit),
        };
        Ok(Self {
            reports: Arc::new(Reports::start(&config.reports)?),
            fleet: Fleet::start(&store, config.fleet.as_ref()).await?,
            store,
            memory: Memory::new(config.memory),
            config: Config { proxies: Vec::new(), ..config.clone() },
        })
    }

    /// Fails if `new` asks for something else than was opened.
    pub fn check_unchanged(&self, new: &Config) -> Result<(), StartError> {
        let old = &self.config;
        let changes = [
            ("`state`", new.state != old.state),
            ("`state_limit`", new.state_limit != old.state_limit),
            ("[reports]", new.reports != old.reports),
            ("[fleet]", new.fleet != old.fleet),
        ];
        let change = changes.into_iter().find(|(_, is_changed)| *is_changed);
        change.map_or(Ok(()), |(key, _)| Err(StartError::NeedsRestart(key)))
    }

    pub async fn flush(&self) {
        tokio::join!(self.store.flush(), self.reports.flush());
    }
}

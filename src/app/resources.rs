//! What all the proxies of a process share: the store, the memory budget, the dead letters and
//! the cluster.

use std::sync::Arc;

use super::{error::StartError, inheritance::Inheritance};
use crate::{
    activity::history::History,
    cluster::Cluster,
    config::{Config, Proxy, State},
    dead_letters::DeadLetters,
    limits::Memory,
    net::{Ports, Shutdown},
    store::Store,
};

pub(super) struct Resources {
    pub store: Store,
    /// Holds the records of `mode = "observe"`, which must not meet real ones should the mode change.
    pub dry_run_store: Store,
    pub memory: Arc<Memory>,
    pub dead_letters: Arc<DeadLetters>,
    /// It is kept only where an admin port can search it.
    pub history: Option<Arc<History>>,
    pub cluster: Option<Arc<Cluster>>,
    pub ports: Ports,
    pub shutdown: Shutdown,
    /// This is the configuration at the start, without its proxies.
    pub config: Config,
}

impl Resources {
    pub async fn open(config: &Config, inheritance: Inheritance) -> Result<Self, StartError> {
        let store = match &config.state {
            State::Folder(folder) => Store::sqlite(folder, config.state_limit)?,
            State::Memory => Store::memory(config.state_limit),
            State::Redis(url) => Store::redis(url.expose())?,
        };
        let memory = Memory::new(config.memory);
        let store = store.within(&memory);
        if config.proxies.iter().any(Proxy::may_store) {
            store.verify();
        }
        let (Inheritance { ports, predecessors, fleet }, shutdown) =
            (inheritance, Shutdown::default());
        let mut cluster = None;
        if predecessors.is_some() || store.is_shared() {
            let (fleet, predecessors) =
                ((config.fleet.as_ref(), fleet), predecessors.unwrap_or_default());
            let started = Cluster::start(&store, fleet, predecessors, &ports, &shutdown).await;
            cluster = Some(started.map_err(StartError::Replicas)?);
        }
        Ok(Self {
            dead_letters: Arc::new(DeadLetters::start(&config.reports, &memory)?),
            history: (config.admin.is_some() && !config.history.keep.is_zero())
                .then(|| History::start(config.history, &store, &memory)),
            cluster,
            ports,
            shutdown,
            store,
            dry_run_store: Store::memory(config.memory as u64 / 8).within(&memory),
            memory,
            config: Config { proxies: Vec::new(), ..config.clone() },
        })
    }

    /// Fails if `new` asks for something else than was opened.
    pub fn check_unchanged(&self, new: &Config) -> Result<(), StartError> {
        let old = &self.config;
        let changes = [
            ("`state`", new.state != old.state),
            ("`state_limit`", new.state_limit != old.state_limit && new.state != State::Memory),
            (
                "[history]",
                new.history.keep != old.history.keep
                    || new.history.size != old.history.size && new.state_limit == old.state_limit,
            ),
            ("[reports]", new.reports != old.reports),
            ("[fleet]", new.fleet != old.fleet),
        ];
        let change = changes.into_iter().find(|(_, is_changed)| *is_changed);
        change.map_or(Ok(()), |(key, _)| Err(StartError::NeedsRestart(key)))
    }

    pub fn resize(&self, config: &Config) {
        self.memory.set_limit(config.memory);
        self.store.resize(config.state_limit);
        self.dry_run_store.resize(config.memory as u64 / 8);
    }

    pub async fn flush(&self) {
        let history = async {
            if let Some(history) = &self.history {
                history.close().await;
            }
        };
        tokio::join!(self.store.flush(), self.dead_letters.flush(), history);
    }
}

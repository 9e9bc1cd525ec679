//! The life of a configuration: start, reload and drain.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    error::StartError,
    inheritance::Inheritance,
    names,
    proxy::Proxy,
    resources::Resources,
    timing::{FLUSH_TIMEOUT, READ_GRACE},
};
use crate::{
    activity::history::History,
    cluster::Cluster,
    config::{Config, Drain, Endpoint, Scheme},
    limits::Memory,
    net::{self, Ports, Shutdown, tls},
    relay::Command,
    session::Rules,
    store::Store,
};

/// Dropping it closes the listeners, and starts a drain that nobody waits for.
pub struct Running {
    proxies: Arc<[Proxy]>,
    names: Vec<String>,
    addresses: Vec<Endpoint>,
    resources: Resources,
    _tasks: JoinSet<()>,
}

/// What the admin port shows of a running configuration.
pub struct Status {
    pub proxies: Arc<[Proxy]>,
    pub memory: Arc<Memory>,
    pub cluster: Option<Arc<Cluster>>,
    pub store: Store,
    pub history: Option<Arc<History>>,
    /// These are the rules at the start, until a reload has replaced them.
    first_rules: Vec<Weak<Rules>>,
    leaving: CancellationToken,
}

/// Binds every listener and starts to serve.
pub async fn start(config: Config) -> Result<Running, StartError> {
    start_with(config, Inheritance::default()).await
}

/// Binds the listeners that it does not inherit, and serves once its ports are opened.
pub async fn start_with(config: Config, inheritance: Inheritance) -> Result<Running, StartError> {
    let resources = Resources::open(&config, inheritance).await?;
    let (mut proxies, mut addresses, mut tasks) = (Vec::new(), Vec::new(), JoinSet::new());
    let named =
        names::resolve(&config.proxies, &resources.store, &mut tasks, &resources.shutdown).await;
    let (names, stores): (Vec<_>, Vec<_>) = named.into_iter().unzip();
    for ((name, store), settings) in names.iter().zip(stores).zip(config.proxies) {
        let proxy = Proxy::new(name, store, settings, &resources)?;
        for (position, endpoint) in proxy.settings().listen.iter().enumerate() {
            let bound = proxy.listen(position, &resources, &mut tasks).await;
            addresses.push(
                bound.map_err(|cause| StartError::Listen { endpoint: endpoint.clone(), cause })?,
            );
        }
        proxies.push(proxy);
    }
    Ok(Running { proxies: proxies.into(), names, addresses, resources, _tasks: tasks })
}

/// Loads every certificate that [`start`] would, and binds nothing.
pub fn check(config: &Config) -> Result<(), StartError> {
    if let crate::config::State::Redis(url) = &config.state {
        Store::check_redis_url(url.expose())?;
    }
    for proxy in &config.proxies {
        let dials = |wanted: fn(Scheme) -> bool| proxy.upstream.iter().any(|to| wanted(to.scheme));
        let uses = [(&proxy.tls, dials(Scheme::is_tls)), (&proxy.link, proxy.is_edge())];
        for (files, dials) in uses {
            if let Some(identity) = files.identity() {
                tls::server_config(identity, None)?;
            }
            if dials || files.trust.is_some() {
                tls::client_config(files.trust.as_deref(), None)?;
            }
        }
    }
    Ok(())
}

impl Running {
    /// Lists the listeners with their real ports, in the order of the file.
    pub fn addresses(&self) -> &[Endpoint] {
        &self.addresses
    }

    pub fn proxies(&self) -> &[Proxy] {
        &self.proxies
    }

    /// Lists the names under which the proxies' records are stored.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn ports(&self) -> &Ports {
        &self.resources.ports
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.resources.cluster.as_deref()
    }

    pub fn status(&self) -> Status {
        Status {
            proxies: self.proxies.clone(),
            memory: self.resources.memory.clone(),
            cluster: self.resources.cluster.clone(),
            store: self.resources.store.clone(),
            history: self.resources.history.clone(),
            first_rules: self
                .proxies
                .iter()
                .map(|it| Arc::downgrade(&it.settings().rules))
                .collect(),
            leaving: self.resources.shutdown.leaving.clone(),
        }
    }

    /// Applies all of a new configuration or none of it. No session is dropped.
    pub fn reload(&mut self, mut config: Config) -> Result<(), StartError> {
        let running: Vec<_> = self.proxies.iter().map(Proxy::settings).collect();
        let running: Vec<_> = running.iter().map(Arc::as_ref).collect();
        let positions =
            names::match_running(&running, &config.proxies).map_err(StartError::NeedsRestart)?;
        self.resources.check_unchanged(&config)?;
        let mut updates = Vec::new();
        for (position, settings) in positions.into_iter().zip(config.proxies.drain(..)) {
            let proxy = &self.proxies[position];
            if settings.edges != proxy.settings().edges {
                return Err(StartError::NeedsRestart("`edges`"));
            }
            updates.push((proxy, proxy.prepare(settings)?));
        }
        for (proxy, update) in updates {
            proxy.apply(update);
        }
        self.resources.resize(&config);
        Ok(())
    }

    /// Leaves new connections to the process that has taken over. Those that are here go on.
    pub fn hand_over(&self) {
        self.resources.ports.hand_over();
        self.resources.shutdown.replaced.cancel();
    }

    /// Waits until no link, session, connection or request is left.
    pub async fn emptied(&self) {
        let Shutdown { links, clients, tasks, .. } = &self.resources.shutdown;
        // A handshake becomes a connection, and that a link or a session.
        while let Some(busy) = [links, clients, tasks].into_iter().find(|it| !it.is_empty()) {
            busy.close();
            busy.wait().await;
        }
    }

    /// Goes through the stages of a drain. The listeners stay open to the end, since a dropped
    /// player may come back for a reply.
    pub async fn drain(&self, stages: Drain) {
        let shutdown = &self.resources.shutdown;
        if !stages.accept.is_zero() {
            shutdown.leaving.cancel();
            tokio::time::sleep(stages.accept).await;
        }
        if !stages.sessions.is_zero() {
            shutdown.refusing.cancel();
            shutdown.clients.close();
            let sessions = async {
                // The players of a replaced process make their HTTP requests here.
                if let Some(cluster) = self.cluster() {
                    cluster.predecessors().exited().await;
                }
                shutdown.clients.wait().await;
            };
            let _ = timeout(stages.sessions, sessions).await;
        }
        self.finish(stages.requests).await;
    }

    /// The last stage of a drain: refuses new work, and waits up to `limit` for the rest.
    pub async fn finish(&self, limit: Duration) {
        let shutdown = &self.resources.shutdown;
        shutdown.draining.cancel();
        tokio::time::sleep(READ_GRACE).await;
        self.begin_drain();
        if timeout(limit, shutdown.tasks.wait()).await.is_err() {
            tracing::warn!("the drain ran out of time with work left");
            shutdown.stopping.cancel();
            self.tell_sessions(&Command::Stop);
            let _ = timeout(FLUSH_TIMEOUT, shutdown.tasks.wait()).await;
        }
        let flush = async { tokio::join!(self.resources.flush(), net::lingering()) };
        let _ = timeout(FLUSH_TIMEOUT, flush).await;
    }

    fn begin_drain(&self) {
        self.resources.shutdown.draining.cancel();
        self.tell_sessions(&Command::Drain);
        self.resources.shutdown.tasks.close();
    }

    fn tell_sessions(&self, command: &Command) {
        for proxy in self.proxies() {
            proxy.sessions().tell_all(command);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.begin_drain();
    }
}

impl Status {
    pub fn is_draining(&self) -> bool {
        self.leaving.is_cancelled()
    }

    /// The error says why the process should get no new clients.
    pub async fn readiness(&self) -> Result<(), &'static str> {
        if self.is_draining() {
            return Err("draining");
        }
        self.startup()?;
        for proxy in self.proxies.iter() {
            if !proxy.upstream().is_ready().await {
                return Err("no upstream takes connections");
            }
        }
        Ok(())
    }

    /// The error names what has not worked since the start. A later fault does not count, since it
    /// would take every replica out at once.
    pub fn startup(&self) -> Result<(), &'static str> {
        if !self.store.is_ready() {
            return Err("the store has not taken a write yet; see the log");
        }
        if self.proxies.iter().any(|proxy| proxy.store().is_locked()) {
            return Err("the store has not confirmed whose records are whose; see the log");
        }
        let lacks_keys = |(proxy, first): (&Proxy, &Weak<Rules>)| {
            let settings = proxy.settings();
            first.as_ptr() == Arc::as_ptr(&settings.rules)
                && !settings.token_verifiers().all(|verifier| verifier.has_keys())
        };
        if self.proxies.iter().zip(&self.first_rules).any(lacks_keys) {
            return Err("the keys of `jwks` have not been fetched yet; see the log");
        }
        Ok(())
    }
}

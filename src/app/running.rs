//! The life of a configuration: start, reload and drain.

use std::{sync::Arc, time::Duration};

use tokio::task::JoinSet;

use super::{Service, StartError, backing::Backing, names};
use crate::{
    accept,
    carrier::Origin,
    config::{Config, Endpoint, Scheme},
    net::{self, tcp, tls},
    relay::{Command, file_expired_messages},
};

/// Time to read what clients wrote just before a drain, such as an embedding game's last save.
const LAST_READS: Duration = Duration::from_millis(50);
/// How long a drain waits for closes to reach their peers, and for the store's last writes.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Dropping it closes the listeners, and starts a drain that nobody waits for.
pub struct Running {
    services: Vec<Arc<Service>>,
    addresses: Vec<Endpoint>,
    backing: Backing,
    listeners: JoinSet<()>,
}

/// Binds every listener and starts to serve.
pub async fn start(config: Config) -> Result<Running, StartError> {
    let mut running = Running {
        services: Vec::new(),
        addresses: Vec::new(),
        backing: Backing::open(&config).await?,
        listeners: JoinSet::new(),
    };
    let names = names::resolve(&config.proxies, &running.backing.store).await;
    for (name, settings) in names.iter().zip(config.proxies) {
        let service = Arc::new(Service::new(name, settings, &running.backing)?);
        running.services.push(service.clone());
        tokio::spawn(file_expired_messages(Arc::downgrade(&service)));
        for endpoint in &service.settings().listen {
            running.listen(&service, endpoint).await?;
        }
    }
    Ok(running)
}

/// Loads every certificate that [`start`] would, and binds nothing.
pub fn check(config: &Config) -> Result<(), StartError> {
    #[cfg(feature = "server")]
    if let crate::config::State::Redis(url) = &config.state {
        crate::store::Store::check_redis_url(url.expose())?;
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
    /// The listeners with their real ports, in the order of the file.
    pub fn addresses(&self) -> &[Endpoint] {
        &self.addresses
    }

    pub fn services(&self) -> &[Arc<Service>] {
        &self.services
    }

    /// Applies all of a new configuration or none of it. No session is dropped.
    pub fn reload(&mut self, mut config: Config) -> Result<(), StartError> {
        let running: Vec<_> = self.services.iter().map(|service| service.settings()).collect();
        let running: Vec<_> = running.iter().map(Arc::as_ref).collect();
        let positions =
            names::match_running(&running, &config.proxies).map_err(StartError::NeedsRestart)?;
        self.backing.check_unchanged(&config)?;
        let services: Vec<_> = positions.iter().map(|&position| &self.services[position]).collect();
        let updates = services.iter().zip(std::mem::take(&mut config.proxies));
        let updates: Result<Vec<_>, _> = updates.map(|(old, new)| old.prepare(new)).collect();
        for (service, update) in services.iter().zip(updates?) {
            service.apply(update);
        }
        self.backing.resize(&config);
        Ok(())
    }

    /// Refuses new work, and waits up to `patience` for the rest. The listeners stay open, since a
    /// dropped player may come back for a reply.
    pub async fn drain(&self, patience: Duration) {
        self.services.iter().for_each(|service| service.draining.cancel());
        tokio::time::sleep(LAST_READS).await;
        self.begin_drain();
        let finished = async || {
            for service in &self.services {
                service.tasks.wait().await;
            }
        };
        if tokio::time::timeout(patience, finished()).await.is_err() {
            tracing::warn!("the drain ran out of time with work left");
            for service in &self.services {
                service.stopping.cancel();
                service.sessions.tell_all(&Command::Stop);
            }
            let _ = tokio::time::timeout(LAST_WORDS, finished()).await;
        }
        let last_words = async { tokio::join!(self.backing.flush(), net::lingering()) };
        let _ = tokio::time::timeout(LAST_WORDS, last_words).await;
    }

    fn begin_drain(&self) {
        for service in &self.services {
            service.draining.cancel();
            service.sessions.tell_all(&Command::Drain);
            service.tasks.close();
        }
    }

    async fn listen(
        &mut self,
        service: &Arc<Service>,
        endpoint: &Endpoint,
    ) -> Result<(), StartError> {
        let failed = |cause| StartError::Listen { endpoint: endpoint.clone(), cause };
        if endpoint.scheme == Scheme::Link {
            let origin = Origin::bind(service.clone(), endpoint).await.map_err(failed)?;
            self.addresses.push(Endpoint::at(endpoint.scheme, origin.address()));
            self.listeners.spawn(origin.serve());
            return Ok(());
        }
        let socket = tcp::bind(&endpoint.host, endpoint.port).await.map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        self.addresses.push(Endpoint::at(endpoint.scheme, address));
        self.listeners.spawn(accept::run(service.clone(), socket, address, endpoint.scheme));
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.begin_drain();
    }
}

//! Starts and stops the edges inside a game. They have no store, cluster, origin or reload.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    error::StartError,
    listener::Listener,
    timing::{FLUSH_TIMEOUT, READ_GRACE},
};
use crate::{
    accept::Acceptor,
    config::{Config, Endpoint, Live},
    dead_letters::DeadLetters,
    gateway::{ExchangeContext, Gateway},
    limits::Memory,
    message::Digest,
    net::{self, Shutdown, tcp},
    relay::SessionContext,
    session::Shared,
    upstream::Upstream,
};

/// Dropping it closes the listeners.
pub struct Running {
    proxies: Vec<Proxy>,
    addresses: Vec<Endpoint>,
    dead_letters: Arc<DeadLetters>,
    shutdown: Shutdown,
    _listeners: JoinSet<()>,
}

pub struct Proxy {
    upstream: Arc<Upstream>,
}

/// Binds every listener and starts to serve. Each proxy must be an edge.
pub async fn start(config: Config) -> Result<Running, StartError> {
    let (memory, shutdown) = (Memory::new(config.memory), Shutdown::default());
    let dead_letters = Arc::new(DeadLetters::start(&config.reports, &memory)?);
    let (mut proxies, mut addresses, mut listeners) = (Vec::new(), Vec::new(), JoinSet::new());
    for proxy in config.proxies.into_iter().map(Arc::new) {
        let (settings, shared) = (Live::new(proxy.clone()), Shared::new(Digest::of(["edge"])));
        let upstream =
            Arc::new(Upstream::start(&proxy, &shared.retry_budget, &config.state, &memory)?);
        let sessions = Arc::new(SessionContext {
            rules: proxy.rules.clone(),
            shared: Arc::new(shared),
            upstream: upstream.clone(),
            dead_letters: dead_letters.clone(),
            shutdown: shutdown.clone(),
        });
        let exchanges = ExchangeContext {
            settings: settings.clone(),
            upstream: upstream.clone(),
            dead_letters: dead_letters.clone(),
            shutdown: shutdown.clone(),
        };
        let gateway = Gateway::new(&settings, sessions.clone(), exchanges, &memory, &shutdown);
        let listener = Arc::new(Listener {
            acceptor: Acceptor::new(settings.clone()),
            settings,
            tls: None,
            memory: memory.clone(),
            gateway: Arc::new(gateway),
            sessions,
            shutdown: shutdown.clone(),
        });
        for endpoint in &proxy.listen {
            let failed = |cause| StartError::Listen { endpoint: endpoint.clone(), cause };
            if endpoint.scheme.is_tls() {
                let cause = "inside a game, a listener is ws://, http:// or tcp://";
                return Err(failed(io::Error::other(cause)));
            }
            let socket = tcp::bind(&endpoint.host, endpoint.port).await.map_err(failed)?;
            let address = socket.local_addr().map_err(failed)?;
            listeners.spawn(listener.clone().run(socket, address, endpoint.scheme));
            addresses.push(Endpoint::at(endpoint.scheme, address));
        }
        proxies.push(Proxy { upstream });
    }
    Ok(Running { proxies, addresses, dead_letters, shutdown, _listeners: listeners })
}

impl Running {
    /// Lists the listeners with their real ports, in the order of the config.
    pub fn addresses(&self) -> &[Endpoint] {
        &self.addresses
    }

    pub fn proxies(&self) -> &[Proxy] {
        &self.proxies
    }

    /// Refuses new work, and waits up to `limit` for the rest.
    pub async fn finish(&self, limit: Duration) {
        let Shutdown { draining, stopping, tasks, .. } = &self.shutdown;
        sleep(READ_GRACE).await;
        draining.cancel();
        tasks.close();
        if timeout(limit, tasks.wait()).await.is_err() {
            stopping.cancel();
            let _ = timeout(FLUSH_TIMEOUT, tasks.wait()).await;
        }
        let flush = async { tokio::join!(self.dead_letters.flush(), net::lingering()) };
        let _ = timeout(FLUSH_TIMEOUT, flush).await;
    }
}

impl Proxy {
    pub fn upstream(&self) -> &Arc<Upstream> {
        &self.upstream
    }
}

//! Chooses among the addresses behind `upstream`, and fails over when one is down.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use http::HeaderMap;
use rustls::ClientConfig;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::{
    Lease, Pool,
    server::{Condition, Server},
};
use crate::{
    config::{self, Endpoint, ProxyVersion},
    limits::{Memory, network},
    message::{Cause, Digest, Failure},
    net::{
        Client, Stream, proxy_header,
        tls::{self, TlsError},
    },
    policy::RetryBudget,
    telemetry::metrics,
};

/// One of several servers may take this long to connect, which leaves time for one lost SYN.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// A server that has just come up needs at least this long to be found.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Servers {
    pub settings: Arc<config::Proxy>,
    budget: Arc<RetryBudget>,
    memory: Arc<Memory>,
    tls: Option<Arc<ClientConfig>>,
    /// This is `None` until the names have been looked up.
    list: watch::Sender<Option<Arc<[Arc<Server>]>>>,
    /// Says for each name in `upstream` whether its last look-up failed.
    unresolved: Vec<AtomicBool>,
    turns: AtomicUsize,
}

/// Decides among equally healthy servers: by the player if there is one, or else in turn.
#[derive(Clone, Copy)]
pub(super) struct Affinity {
    player: Option<Digest>,
    turn: usize,
}

impl Servers {
    pub(super) fn new(
        settings: &Arc<config::Proxy>,
        budget: &Arc<RetryBudget>,
        memory: &Arc<Memory>,
    ) -> Result<Self, TlsError> {
        let secure = settings.upstream.iter().any(|endpoint| endpoint.scheme.is_tls());
        let tls = secure.then(|| tls::client_config(settings.tls.trust.as_deref(), None));
        Ok(Self {
            settings: settings.clone(),
            budget: budget.clone(),
            memory: memory.clone(),
            tls: tls.transpose()?.map(Arc::new),
            list: watch::Sender::new(None),
            unresolved: settings.upstream.iter().map(|_| false.into()).collect(),
            turns: AtomicUsize::new(0),
        })
    }

    pub(super) fn speak_http(&self) -> bool {
        self.settings.upstream[0].scheme.is_web()
    }

    pub(super) fn are_several(&self) -> bool {
        self.settings.upstream.len() > 1 || self.list().len() > 1
    }

    pub(super) fn affinity(&self, player: Option<Digest>) -> Affinity {
        Affinity { player, turn: self.turns.fetch_add(1, Relaxed) }
    }

    /// A client's HTTP requests and its WebSocket often belong together, as when the first reserves
    /// a seat for the second. So where no player is named, the client's address stands for one.
    pub(super) fn web_affinity(
        &self,
        mut player: Option<Digest>,
        client: &Client,
        headers: &HeaderMap,
    ) -> Affinity {
        if player.is_none() && self.are_several() {
            let address = network(client.affinity_address(headers, &self.settings.trusted));
            player = Some(Digest::of(["address", &address.to_string()]));
        }
        self.affinity(player)
    }

    /// Moves on to another server at once. With none left it backs off and tries again, within the
    /// tries, the deadline and the retry budget.
    pub(super) async fn dial(
        &self,
        mut affinity: Affinity,
        client: &Client,
    ) -> Result<(Arc<Server>, Stream), Failure> {
        let config::Proxy { limits, rules, connect_tries, .. } = &*self.settings;
        let deadline = Instant::now() + limits.connect;
        let proxy_header = self.proxy_header(Some(client));
        let _ = timeout(limits.connect, self.resolved()).await;
        self.budget.record_first_try();
        let (mut next, mut retries) = (self.pick(affinity), 0);
        loop {
            if let Some(server) = &next {
                match server.connect(&proxy_header, self.try_deadline(deadline)).await {
                    Ok(stream) => return Ok((server.clone(), stream)),
                    Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => {
                        return Err(Failure::not_executed(Cause::Overloaded));
                    }
                    Err(_) => {}
                }
            }
            let failed = next.map(|server| server.address);
            next = self.pick(affinity).filter(|server| {
                server.condition() > Condition::Unreachable && Some(server.address) != failed
            });
            if Instant::now() >= deadline || next.is_none() && retries + 1 >= *connect_tries {
                return Err(Failure::not_executed(Cause::UpstreamUnavailable));
            }
            if next.is_none() {
                let wait = rules.retry.backoff.full_jitter(retries, &mut rand::rng());
                sleep_until(deadline.min(Instant::now() + wait)).await;
                (retries, affinity.turn) = (retries + 1, affinity.turn.wrapping_add(1));
                next = self.pick(affinity).filter(|server| self.take_retry(server));
            }
            if next.is_some() {
                metrics::retries("connect").increment(1);
            }
        }
    }

    pub(super) async fn lease(
        &self,
        affinity: Affinity,
        client: &Client,
        private: Option<&Arc<Pool>>,
    ) -> Result<Lease, Failure> {
        let kept = match private {
            Some(pool) => pool.take(),
            None => self.pick(affinity).and_then(|server| {
                server.pool.close_expired();
                server.pool.take()
            }),
        };
        if let Some(lease) = kept {
            self.budget.record_first_try();
            return Ok(lease);
        }
        // The future is boxed, or every request would reserve space for a TLS handshake.
        let (server, stream) = Box::pin(self.dial(affinity, client)).await?;
        // A PROXY header ties its connection to one client.
        let shared = self.settings.proxy_protocol.send.is_none().then_some(&server.pool);
        Lease::over(stream, &server.endpoint, private.or(shared)).await
    }

    pub(super) fn list(&self) -> Arc<[Arc<Server>]> {
        self.list.borrow().clone().unwrap_or_default()
    }

    /// Waits for the first look-up.
    pub(super) async fn resolved(&self) {
        let _ = self.list.subscribe().wait_for(Option::is_some).await;
    }

    /// Returns the PROXY header, if the servers expect one.
    pub(super) fn proxy_header(&self, client: Option<&Client>) -> Vec<u8> {
        let addresses = client.map(|client| (client.address, client.dialled));
        match self.settings.proxy_protocol.send {
            Some(ProxyVersion::V1) => proxy_header::text(addresses),
            Some(ProxyVersion::V2) => proxy_header::binary(addresses),
            None => Vec::new(),
        }
    }

    /// Looks the names up again. A name that fails keeps the addresses that it had.
    pub(super) async fn resolve(&self) {
        let names = self.settings.upstream.iter().zip(&self.unresolved);
        let found = join_all(names.map(|(name, failed)| self.look_up(name, failed))).await;
        self.list.send_replace(Some(found.into_iter().flatten().collect()));
    }

    async fn look_up(&self, endpoint: &Endpoint, failed: &AtomicBool) -> Vec<Arc<Server>> {
        let list = self.list();
        let known = || list.iter().filter(|server| server.endpoint == *endpoint).cloned();
        let found = tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port)).await;
        let failed_before = failed.swap(found.is_err(), Relaxed);
        match found {
            Ok(addresses) => addresses
                .map(|address| {
                    let server = known().find(|server| server.address == address);
                    server.unwrap_or_else(|| {
                        Arc::new(Server::new(endpoint, address, &self.tls, Pool::new(&self.memory)))
                    })
                })
                .collect(),
            Err(error) => {
                if !failed_before {
                    tracing::warn!("cannot look up {endpoint}: {error}");
                }
                known().collect()
            }
        }
    }

    fn pick(&self, Affinity { player, turn }: Affinity) -> Option<Arc<Server>> {
        let list = self.list();
        if let [only] = &*list {
            return Some(only.clone());
        }
        let mut best: Vec<_> = list.iter().map(|server| (server.condition(), server)).collect();
        let top = best.iter().map(|(condition, _)| *condition).max()?;
        best.retain(|(condition, _)| *condition == top);
        let chosen = match player {
            Some(player) if top > Condition::Unreachable => {
                best.iter().max_by_key(|(_, server)| server.score(player))?
            }
            _ => &best[turn % best.len()],
        };
        Some(chosen.1.clone())
    }

    /// Spends from the budget that protects a server which is down. Once another client has
    /// reached the server again, a retry is free.
    fn take_retry(&self, server: &Server) -> bool {
        server.condition() > Condition::Unreachable || self.budget.spend(Instant::now().into_std())
    }

    fn try_deadline(&self, deadline: Instant) -> Instant {
        let now = Instant::now();
        let latest =
            if self.list().len() > 1 { deadline.min(now + FAILOVER_TIMEOUT) } else { deadline };
        latest.max(now + MIN_CONNECT_TIMEOUT)
    }
}

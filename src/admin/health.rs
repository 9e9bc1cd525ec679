//! `GET /status`: the health of the servers, the store and the configuration.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::watch, time::timeout};

use crate::app::{Proxy, Status};

/// However many pages are open, a server is probed only this often, and never while none is.
const PROBE_EVERY: Duration = Duration::from_secs(2);
/// A server that drops packets must not make the sidecar itself look frozen.
const PROBE_WAIT: Duration = Duration::from_millis(300);
/// An older result is not shown.
const PROBE_LIFETIME: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Health {
    /// Why the changed file was rejected.
    pub config_fault: Mutex<Option<String>>,
    probe_started: Mutex<Option<Instant>>,
    /// When the last probe ended, and whether each proxy found a server.
    probed: watch::Sender<Option<(Instant, Vec<bool>)>>,
}

impl Health {
    pub async fn report(&self, status: &Status) -> Value {
        let servers = self.servers(&status.proxies).await;
        let proxies = status.proxies.iter().enumerate().map(|(position, proxy)| {
            let settings = proxy.settings();
            let server = match servers.as_ref().map(|servers| servers[position]) {
                Some(true) => "up",
                Some(false) => "down",
                None => "unknown",
            };
            json!({
                "name": label(&status.proxies, position),
                "server": server,
                "mode": if settings.rules.observe { "observe" } else { "enforce" },
                "reads_messages": !settings.rules.protocol.is_opaque(),
                "names_players": settings.rules.player.is_some(),
                "sessions": proxy.sessions().count(),
            })
        });
        let keep = status.history.as_ref().map(|history| history.settings.keep.as_secs());
        json!({
            "draining": status.is_draining(),
            "replaced_processes": status.cluster.as_ref().map_or(0, |it| it.predecessors().living().count()),
            "proxies": proxies.collect::<Value>(),
            "store_fault": status.store.fault(),
            "config_fault": *self.config_fault.lock(),
            "history_seconds": keep,
        })
    }

    async fn servers(&self, proxies: &Arc<[Proxy]>) -> Option<Vec<bool>> {
        let mut probed = self.probed.subscribe();
        if self.take_turn_to_probe() {
            let (proxies, result) = (proxies.clone(), self.probed.clone());
            tokio::spawn(async move {
                let servers = join_all(proxies.iter().map(|it| it.upstream().is_ready())).await;
                result.send_replace(Some((Instant::now(), servers)));
            });
            let _ = timeout(PROBE_WAIT, probed.changed()).await;
        }
        let (time, servers) = probed.borrow().clone()?;
        (time.elapsed() < PROBE_LIFETIME).then_some(servers)
    }

    fn take_turn_to_probe(&self) -> bool {
        let mut started = self.probe_started.lock();
        let is_due = started.is_none_or(|time| time.elapsed() >= PROBE_EVERY);
        if is_due {
            *started = Some(Instant::now());
        }
        is_due
    }
}

/// What the admin port calls a proxy. No two are called the same.
pub fn label(proxies: &[Proxy], position: usize) -> String {
    let settings = proxies[position].settings();
    settings
        .name
        .clone()
        .unwrap_or_else(|| format!("proxy {} ({})", position + 1, settings.listen[0]))
}

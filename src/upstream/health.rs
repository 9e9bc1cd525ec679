//! Keeps a list of servers current: looks names up, checks health, and closes idle connections.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use http::{Request, uri::PathAndQuery};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    Lease,
    server::{Condition, Server},
    servers::Servers,
};
use crate::net::{Stream, http::Body};

/// The system's resolver tells no time to live.
const RESOLVE_EVERY: Duration = Duration::from_secs(5);
/// When no server can be reached, the name may well have a new address.
const RESOLVE_EVERY_WHILE_DOWN: Duration = Duration::from_secs(1);
/// This leaves time for one lost SYN.
const READINESS_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts tasks that run until the servers are dropped.
pub(super) fn watch(servers: &Arc<Servers>) {
    tokio::spawn(follow_names(Arc::downgrade(servers)));
    tokio::spawn(follow_health(Arc::downgrade(servers), servers.settings.health.every));
}

async fn follow_names(servers: Weak<Servers>) {
    let mut resolved: Option<Instant> = None;
    while let Some(servers) = servers.upgrade() {
        let list = servers.list();
        let down = list.iter().all(|server| server.condition() == Condition::Unreachable);
        if down || resolved.is_none_or(|then| then.elapsed() >= RESOLVE_EVERY) {
            servers.resolve().await;
            resolved = Some(Instant::now());
        }
        for server in list.iter() {
            server.pool.close_expired();
        }
        drop(servers);
        sleep(RESOLVE_EVERY_WHILE_DOWN).await;
    }
}

async fn follow_health(servers: Weak<Servers>, every: Duration) {
    while let Some(servers) = servers.upgrade() {
        servers.resolved().await;
        let list = servers.list();
        // A lone server gets every client whatever its health, so it is spared the probes.
        if list.len() > 1 {
            join_all(list.iter().map(|server| check(&servers, server))).await;
        }
        drop(servers);
        sleep(every).await;
    }
}

/// Without a `path`, clients' own connections show that a server is up, and only one that is down
/// is probed.
async fn check(servers: &Servers, server: &Server) {
    if servers.settings.health.path.is_some() || server.condition() != Condition::Healthy {
        probe(servers, server, Instant::now() + servers.settings.limits.connect).await;
    }
}

/// Probes every server now, for a readiness check.
pub(super) async fn any_is_healthy(servers: &Servers) -> bool {
    let deadline = Instant::now() + READINESS_TIMEOUT;
    let _ = timeout_at(deadline, servers.resolved()).await;
    let list = servers.list();
    join_all(list.iter().map(|server| probe(servers, server, deadline))).await;
    list.iter().any(|server| server.condition() == Condition::Healthy)
}

async fn probe(servers: &Servers, server: &Server, deadline: Instant) {
    let path = servers.settings.health.path.as_ref();
    let connected = server.connect(&servers.proxy_header(None), deadline).await;
    if let (Ok(stream), Some(path)) = (connected, path) {
        let answer = timeout_at(deadline, passes_check(stream, server, path)).await;
        server.record_check(answer == Ok(Some(true)));
    }
}

async fn passes_check(stream: Stream, server: &Server, path: &PathAndQuery) -> Option<bool> {
    let mut request = Request::new(Body::default());
    *request.uri_mut() = path.clone().into();
    let lease = Lease::over(stream, &server.endpoint, None).await.ok()?;
    Some(lease.send(request.into()).await.ok()?.status().is_success())
}

//! What a session takes up: its place under `limits.sessions`, and its memory.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::mailbox::{Command, Mail, Mailbox};
use crate::{
    config,
    limits::{Charge, ConnectionLimiter, ConnectionPermit, Memory, Seniority},
    message::{Opening, Reason},
    net::{Client, Shutdown, Via},
    telemetry::metrics,
};

/// What an idle session counts for.
const IDLE: usize = 8 * 1024;
/// Buffers count in steps of this size, so that small traffic touches nothing shared.
const STEP: usize = 4 * 1024;

pub(super) struct SessionPermit {
    _permit: Arc<ConnectionPermit>,
    _client: TaskTrackerToken,
    /// The client that the session is charged to, behind any trusted balancer.
    pub address: SocketAddr,
    /// The size of the request that opened the session.
    pub opening_bytes: usize,
    charge: Charge,
    held_since: Option<Instant>,
}

/// What became of a session when its memory was counted.
#[derive(PartialEq, Eq)]
pub(super) enum Charged {
    Kept,
    Shed,
}

/// Admits new sessions within `limits.sessions` and `memory`, until a drain refuses them.
pub(super) struct SessionLimiter {
    counts: Arc<ConnectionLimiter>,
    memory: Arc<Memory>,
    shutdown: Shutdown,
}

impl SessionLimiter {
    pub fn new(memory: &Arc<Memory>, shutdown: &Shutdown) -> Self {
        Self { counts: Arc::default(), memory: memory.clone(), shutdown: shutdown.clone() }
    }

    pub fn has_spare_memory(&self) -> bool {
        self.memory.has_spare()
    }

    pub fn admit(
        &self,
        settings: &config::Proxy,
        opening: &Opening,
        client: &Client,
    ) -> Result<SessionPermit, Reason> {
        let refuse = |cause: &'static str, reason| {
            metrics::refused_connections(cause).increment(1);
            Err(reason)
        };
        let (mut address, mut opening_bytes) = (client.address, 0);
        if let Opening::WebSocket(upgrade) = opening {
            address.set_ip(client.behind_proxies(&upgrade.headers, &settings.trusted));
            opening_bytes = upgrade.head_size();
        }
        // An edge cannot go elsewhere while its link has a session here.
        let Shutdown { refusing, draining, clients, .. } = &self.shutdown;
        let stage = if client.via == Via::Edge { draining } else { refusing };
        if stage.is_cancelled() {
            return refuse("draining", Reason::ShuttingDown);
        }
        if !self.memory.make_room(address.ip(), Seniority::Newcomer) {
            return refuse("memory", Reason::Overloaded);
        }
        let is_balancer = settings.trusted.contains(address.ip());
        let permit = match self.counts.admit(settings.limits.sessions) {
            Some(permit) if is_balancer || permit.assign(address.ip(), None) => permit,
            _ => return refuse("sessions", Reason::Overloaded),
        };
        // The request is copied on its way to the server.
        let charge = self.memory.charge(address.ip(), IDLE + 2 * opening_bytes / STEP * STEP);
        Ok(SessionPermit {
            _permit: permit,
            _client: clients.token(),
            address,
            opening_bytes,
            charge,
            held_since: None,
        })
    }
}

impl SessionPermit {
    /// Counts the session's buffers. If it ever has to go, it finds [`Command::Shed`] in its mailbox.
    pub fn update(
        &mut self,
        buffered: usize,
        held_since: Option<Instant>,
        mailbox: &Arc<Mailbox>,
    ) -> Charged {
        let bytes = IDLE + buffered / STEP * STEP;
        if (bytes, held_since) == (self.charge.bytes(), self.held_since) {
            return Charged::Kept;
        }
        self.held_since = held_since;
        if bytes == IDLE && held_since.is_none() {
            self.charge.set(bytes);
            return Charged::Kept;
        }
        let mailbox = mailbox.clone();
        let shed = move || mailbox.post(Mail::Command(Command::Shed));
        if self.charge.set_sheddable(bytes, held_since, shed) {
            Charged::Kept
        } else {
            Charged::Shed
        }
    }
}

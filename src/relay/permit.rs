//! What a session takes up: its place under `limits.sessions`, and its memory.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use super::mailbox::{Command, Mail, Mailbox};
use crate::{
    app::Service,
    limits::{Charge, ConnectionPermit, Seniority},
    message::{Opening, Reason},
    net::Client,
    telemetry::metrics,
};

/// What an idle session counts for.
const IDLE: usize = 8 * 1024;
/// Buffers count in steps of this size, so that small traffic touches nothing shared.
const STEP: usize = 4 * 1024;

pub(super) struct SessionPermit {
    _permit: Arc<ConnectionPermit>,
    /// The client that the session is charged to, behind any trusted balancer.
    pub address: SocketAddr,
    /// The size of the request that opened the session.
    pub opening_bytes: usize,
    charge: Charge,
    held_since: Option<Instant>,
}

impl SessionPermit {
    pub fn take(service: &Service, opening: &Opening, client: &Client) -> Result<Self, Reason> {
        let refuse = |cause: &'static str, reason| {
            metrics::refused_connections(cause).increment(1);
            Err(reason)
        };
        let (settings, mut address, mut opening_bytes) = (service.settings(), client.address, 0);
        if let Opening::WebSocket(upgrade) = opening {
            address.set_ip(client.behind_proxies(&upgrade.headers, &settings.trusted));
            opening_bytes = upgrade.head_size();
        }
        if service.draining.is_cancelled() {
            return refuse("draining", Reason::ShuttingDown);
        }
        if !service.memory.make_room(address.ip(), Seniority::Newcomer) {
            return refuse("memory", Reason::Overloaded);
        }
        let is_balancer = settings.trusted.contains(address.ip());
        let permit = match service.session_limiter.admit(settings.limits.sessions) {
            Some(permit) if is_balancer || permit.assign(address.ip(), None) => permit,
            _ => return refuse("sessions", Reason::Overloaded),
        };
        // The request is copied on its way to the server.
        let charge = service.memory.charge(address.ip(), IDLE + 2 * opening_bytes / STEP * STEP);
        Ok(Self { _permit: permit, address, opening_bytes, charge, held_since: None })
    }

    /// A session that has to go finds [`Command::Shed`] in its mailbox. This returns false if that
    /// has happened just now.
    pub fn update(
        &mut self,
        buffered: usize,
        held_since: Option<Instant>,
        mailbox: &Arc<Mailbox>,
    ) -> bool {
        let bytes = IDLE + buffered / STEP * STEP;
        if (bytes, held_since) == (self.charge.bytes(), self.held_since) {
            return true;
        }
        self.held_since = held_since;
        if bytes == IDLE && held_since.is_none() {
            self.charge.set(bytes);
            return true;
        }
        let mailbox = mailbox.clone();
        let shed = move || mailbox.post(Mail::Command(Command::Shed));
        self.charge.set_sheddable(bytes, held_since, shed)
    }
}

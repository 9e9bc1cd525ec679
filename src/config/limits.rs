//! The `limits` table, which bounds both the listeners and each session.

use std::time::Duration;

use serde::Deserialize;

use super::units::{Count, Period, Size};
use crate::session;

/// The limits that listeners enforce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub sessions: usize,
    pub sessions_per_link: usize,
    pub headers: usize,
    pub handshake: Duration,
    pub idle: Duration,
    pub connect: Duration,
    /// This takes the place of `connect` on an edge whose origin does not answer at all.
    pub connect_in_outage: Duration,
    pub connections: usize,
    pub connections_per_address: Option<usize>,
}

impl Default for Limits {
    fn default() -> Self {
        LimitsTable::default().for_listeners()
    }
}

/// Past a limit one connection is refused or ended, and the others carry on.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { message = "4MiB" }"#)]
pub(super) struct LimitsTable {
    /// Sessions at once, held ones included.
    sessions: Option<Count>,
    /// Sessions on one edge's connection.
    sessions_per_link: Option<Count>,
    /// The head of an HTTP request or a WebSocket upgrade.
    headers: Option<Size>,
    /// The time that a new connection has for TLS and its first request's head.
    handshake: Option<Period>,
    /// How long a client's HTTP connection is kept between requests. A balancer must close first.
    idle: Option<Period>,
    /// The time for reaching the server, retries included. On an edge, for reaching the origin.
    connect: Option<Period>,
    /// Open connections from clients.
    connections: Option<Count>,
    /// Open connections from one address. Off unless set, since a balancer hides addresses.
    connections_per_address: Option<Count>,
    /// One message.
    message: Option<Size>,
    /// What one session queues for each side.
    buffer: Option<Size>,
    /// Unanswered requests in one session.
    pending: Option<Count>,
    /// Cached replies in one session.
    cache: Option<Size>,
}

impl LimitsTable {
    pub fn for_listeners(&self) -> Limits {
        Limits {
            sessions: self.sessions.map_or(100_000, Count::get),
            sessions_per_link: self.sessions_per_link.map_or(64, Count::get),
            headers: self.headers.map_or(64 << 10, |size| size.0),
            handshake: self.handshake.map_or(Duration::from_secs(10), |time| time.0),
            // Most balancers keep an idle connection for a minute.
            idle: self.idle.map_or(Duration::from_secs(75), |time| time.0),
            connect: self.connect.map_or(Duration::from_secs(5), |time| time.0),
            connect_in_outage: self.connect.map_or(Duration::from_secs(60), |time| time.0),
            connections: self.connections.map_or(200_000, Count::get),
            connections_per_address: self.connections_per_address.map(Count::get),
        }
    }

    pub fn for_sessions(&self) -> session::Limits {
        let default = session::Limits::default();
        session::Limits {
            message: self.message.map_or(default.message, |size| size.0),
            buffer: self.buffer.map_or(default.buffer, |size| size.0),
            pending: self.pending.map_or(default.pending, Count::get),
            cache: self.cache.map_or(default.cache, |size| size.0),
        }
    }
}

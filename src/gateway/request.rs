//! One plain request on its way to the next hop, on an edge and on a server alike.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Instant,
};

use http::{Request, request::Parts};

use super::{
    body::metered, connection::Connection, summary::RequestSummary, timeout::RequestTimeout,
};
use crate::{
    config::{self, Live},
    dead_letters::DeadLetters,
    limits::Account,
    message::{Cause, Digest, Failure, Problem, Reason},
    net::{Shutdown, http::Body},
    rules::{RequestEvent, Watched},
    upstream::Upstream,
};
#[cfg(feature = "server")]
use crate::{
    relay::{Reporter, RuleState},
    rules::http::RecentKeys,
};

/// The parts that a proxy's plain requests work with.
pub(crate) struct ExchangeContext {
    pub settings: Live<config::Proxy>,
    pub upstream: Arc<Upstream>,
    pub dead_letters: Arc<DeadLetters>,
    pub shutdown: Shutdown,
    #[cfg(feature = "server")]
    pub rules: Arc<RuleState>,
    #[cfg(feature = "server")]
    pub reporter: Arc<Reporter>,
    #[cfg(feature = "server")]
    pub recent_keys: RecentKeys,
}

pub(super) struct PlainRequest {
    pub context: Arc<ExchangeContext>,
    pub connection: Arc<Connection>,
    /// These are the settings as they were when the request came.
    pub settings: Arc<config::Proxy>,
    pub head: Parts,
    pub address: IpAddr,
    /// The position of its route, if one matches.
    pub position: Option<usize>,
    pub timer: RequestTimeout,
    /// Counts the copies that may have reached the server.
    pub sent: AtomicU32,
    pub started: Instant,
    /// Only a server finds the player, and gives the request a watcher.
    pub player: Option<Digest>,
    pub watched: Option<Watched>,
}

impl PlainRequest {
    pub fn new(
        context: &Arc<ExchangeContext>,
        connection: &Arc<Connection>,
        request: Request<Body>,
    ) -> (Self, Body) {
        let (head, body) = request.into_parts();
        let stopping = context.shutdown.stopping.clone();
        let (timer, body) = RequestTimeout::watch(metered(body, connection), stopping);
        let settings = context.settings.get();
        let request = Self {
            context: context.clone(),
            connection: connection.clone(),
            address: connection.address(),
            position: settings.http.find(&head.method, head.uri.path()),
            settings,
            head,
            timer,
            sent: AtomicU32::new(0),
            started: Instant::now(),
            player: None,
            watched: None,
        };
        (request, body)
    }

    /// Tells the request's watcher, if it has one.
    pub fn note(&self, event: RequestEvent) {
        if let Some(watched) = &self.watched {
            watched.note(event, Instant::now());
        }
    }

    /// Refuses the request if no memory can be freed for it. Where rules are enforced, a drain is
    /// left to the guards, so that a retry still gets its stored reply.
    pub fn admit(&self) -> Result<(), Reason> {
        let enforces_rules = !self.settings.is_edge() && !self.settings.rules.observe;
        if !enforces_rules && self.context.shutdown.draining.is_cancelled() {
            Err(Reason::ShuttingDown)
        } else if self.connection.make_room() {
            Ok(())
        } else {
            Err(Reason::Overloaded)
        }
    }

    pub fn label(&self) -> &str {
        self.settings.http.get(self.position).0
    }

    pub fn account(&self) -> Account {
        self.connection.account(self.address, self.player)
    }

    pub fn failure(&self, cause: Cause) -> Problem {
        let is_sent = self.sent.load(Relaxed) > 0;
        if is_sent { Failure::unknown(cause) } else { Failure::not_executed(cause) }.into()
    }

    /// Describes the request for a dead letter, without its key and its body.
    pub fn summary(&self) -> RequestSummary {
        RequestSummary {
            account: self.account(),
            label: self.label().to_owned(),
            route: format!("{} {}", self.head.method, self.head.uri.path()),
            key: None,
            started: self.started,
            tries: self.sent.load(Relaxed),
            payload: None,
        }
    }
}

//! One plain request on an edge inside a game, where it has no route, record or journal entry.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Instant,
};

use http::{Request, Response, request::Parts};

use super::{
    body::metered, connection::Connection, response::refuse, summary::RequestSummary,
    timeout::RequestTimeout,
};
use crate::{
    config::{self, Live},
    dead_letters::DeadLetters,
    message::{Cause, Digest, Failure, Outcome, Problem, Reason},
    net::{Shutdown, http::Body},
    rules::RequestEvent,
    upstream::Upstream,
};

pub(crate) struct ExchangeContext {
    pub settings: Live<config::Proxy>,
    pub upstream: Arc<Upstream>,
    pub dead_letters: Arc<DeadLetters>,
    pub shutdown: Shutdown,
}

pub(super) struct Exchange {
    pub context: Arc<ExchangeContext>,
    pub connection: Arc<Connection>,
    pub settings: Arc<config::Proxy>,
    pub head: Parts,
    /// Only the origin knows the player.
    pub player: Option<Digest>,
    pub timer: RequestTimeout,
    /// Counts the copies that may have reached the server.
    pub sent: AtomicU32,
    started: Instant,
}

impl Exchange {
    pub(super) fn new(
        context: &Arc<ExchangeContext>,
        connection: &Arc<Connection>,
        request: Request<Body>,
    ) -> (Self, Body) {
        let (head, body) = request.into_parts();
        let stopping = context.shutdown.stopping.clone();
        let (timer, body) = RequestTimeout::watch(metered(body, connection), stopping);
        let exchange = Self {
            context: context.clone(),
            connection: connection.clone(),
            settings: context.settings.get(),
            head,
            player: None,
            timer,
            sent: AtomicU32::new(0),
            started: Instant::now(),
        };
        (exchange, body)
    }

    /// A game has no status page to tell.
    pub(super) fn note(&self, _: RequestEvent) {}

    pub(super) fn admit(&self) -> Result<(), Reason> {
        if self.context.shutdown.draining.is_cancelled() {
            Err(Reason::ShuttingDown)
        } else {
            Ok(())
        }
    }

    pub(super) fn failure(&self, cause: Cause) -> Problem {
        let is_sent = self.sent.load(Relaxed) > 0;
        if is_sent { Failure::unknown(cause) } else { Failure::not_executed(cause) }.into()
    }

    /// Makes a response of the origin's answer, or of the lack of one.
    pub(super) fn conclude_relayed(
        &self,
        answer: Result<Response<Body>, Problem>,
    ) -> Response<Body> {
        answer.unwrap_or_else(|problem| {
            if problem.outcome == Outcome::Unknown {
                self.summary().file(&self.context.dead_letters, problem.reason);
            }
            refuse(problem)
        })
    }

    fn summary(&self) -> RequestSummary {
        RequestSummary {
            account: self.connection.account(self.connection.address(), None),
            label: self.settings.http.get(None).0.to_owned(),
            route: format!("{} {}", self.head.method, self.head.uri.path()),
            key: None,
            started: self.started,
            tries: self.sent.load(Relaxed),
            payload: None,
        }
    }
}

//! One plain request: its route, who sent it, its rate, and its one answer.

use std::{
    net::IpAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{
    HeaderName, Request, Response, StatusCode,
    header::{AUTHORIZATION, COOKIE},
    request::Parts,
};
use hyper::body::Incoming;

use super::{Body, Connection, body::Payload, guarded, keys, last, patience::Patience, refuse};
use crate::{
    config::{self, HttpRoute},
    message::{Cause, Digest, Failure, Outcome, Reason},
    proxy::{Entry, Problem, Service, gate::subscriber, reports::DeadLetter},
    session::OverRate,
};

/// What an edge adds to its origin's timeout, so that the origin's own answer comes first.
const EDGE_SLACK: Duration = Duration::from_secs(1);

pub(super) struct Exchange {
    pub connection: Arc<Connection>,
    /// As they were when the request came.
    pub settings: Arc<config::Proxy>,
    pub head: Parts,
    pub player: Option<Digest>,
    pub patience: Patience,
    /// The copies that may have reached the server.
    pub sent: AtomicU32,
    /// For a dead letter.
    payload: OnceLock<Bytes>,
    address: IpAddr,
    position: Option<usize>,
    started: Instant,
}

pub(super) enum Answer {
    Replied(Response<Body>),
    Replayed(Response<Body>),
}

impl Exchange {
    pub(super) fn start(
        connection: Arc<Connection>,
        address: IpAddr,
        request: Request<Incoming>,
    ) -> BoxFuture<'static, Response<Body>> {
        let (head, body) = request.into_parts();
        let (patience, body) = Patience::watch(body);
        let settings = connection.service.settings();
        let source = settings.rules.player.as_ref().zip(head.uri.path_and_query());
        let exchange = Self {
            player: source.and_then(|(source, target)| source.identify(target, &head.headers)),
            position: settings.http.find(&head.method, head.uri.path()),
            connection,
            settings,
            head,
            patience,
            sent: AtomicU32::new(0),
            payload: OnceLock::new(),
            address,
            started: Instant::now(),
        };
        if exchange.service().draining.is_cancelled() {
            let response = last(exchange.conclude(Err(Reason::ShuttingDown.into())));
            return std::future::ready(response).boxed();
        }
        if exchange.settings.is_edge() {
            return async move { exchange.conclude(exchange.relay(body).await) }.boxed();
        }
        if keys::apply_to(&exchange) {
            return guarded::start(exchange, body);
        }
        async move { exchange.conclude(exchange.pass(body).await) }.boxed()
    }

    pub(super) fn service(&self) -> &Service {
        &self.connection.service
    }

    pub(super) fn route(&self) -> &HttpRoute {
        self.settings.http.get(self.position).1
    }

    /// What tells this caller from the others, if anything does.
    pub(super) fn credential(&self) -> Option<Digest> {
        let header = |name: HeaderName| {
            let values = || self.head.headers.get_all(&name).iter().map(|value| value.as_bytes());
            let given = values().any(|value| !value.is_empty());
            given.then(|| Digest::of([name.as_str().as_bytes()].into_iter().chain(values())))
        };
        self.player.or_else(|| header(AUTHORIZATION)).or_else(|| header(COOKIE))
    }

    /// Runs `work` within the route's timeout.
    pub(super) async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let result = self.patience.bound(self.route().timeout, work).await;
        result.unwrap_or_else(|| Err(self.failure(Cause::Timeout)))
    }

    pub(super) fn failure(&self, cause: Cause) -> Problem {
        let sent = self.sent.load(Relaxed) > 0;
        Failure { cause, outcome: if sent { Outcome::Unknown } else { Outcome::NotExecuted } }
            .into()
    }

    pub(super) async fn read(&self, body: Body) -> Result<Payload, Problem> {
        let payload = Payload::read(body, self.settings.rules.limits.message).await;
        if let Ok(Payload::Whole(whole)) = &payload
            && self.service().reports.has_payloads
        {
            self.payload.get_or_init(|| whole.bytes.clone());
        }
        payload.map_err(|_| {
            Problem::refused(StatusCode::BAD_REQUEST, "malformed", "The body broke off.")
        })
    }

    /// Takes a token from the caller's bucket for this route.
    pub(super) async fn pay(&self) -> Result<(), Problem> {
        let Some((limit, position)) = self.route().rate.zip(self.position) else { return Ok(()) };
        let anonymous = || Digest::of(["address", &subscriber(self.address).to_string()]);
        let caller = self.credential().unwrap_or_else(anonymous);
        let caller = self.service().http_callers.get(caller, Instant::now());
        while let Err(wait) = caller.take(position, limit.rate, Instant::now()) {
            let due = self.started.elapsed() + wait;
            let in_time = self.route().timeout.is_none_or(|timeout| due < timeout);
            if limit.over != OverRate::Delay || !in_time {
                return Err(self.failure(Cause::RateLimited).retry_after(wait));
            }
            tokio::time::sleep(wait).await;
        }
        Ok(())
    }

    /// Counts the answer, and makes a response of it.
    pub(super) fn conclude(&self, answer: Result<Answer, Problem>) -> Response<Body> {
        let closes = self.route().rate.is_some_and(|limit| limit.over == OverRate::Close);
        let failed = answer.as_ref().err().map(|problem| problem.outcome);
        let (outcome, response) = match answer {
            Ok(Answer::Replied(response)) => ("replied", response),
            Ok(Answer::Replayed(response)) => ("replayed", response),
            Err(problem) if closes && problem.status == StatusCode::TOO_MANY_REQUESTS => {
                (problem.reason, last(refuse(problem)))
            }
            Err(problem) => (problem.reason, refuse(problem)),
        };
        let route = self.settings.http.get(self.position).0.to_owned();
        metrics::histogram!("tideover_request_seconds", "route" => route.clone())
            .record(self.started.elapsed());
        metrics::counter!("tideover_requests_total", "route" => route, "outcome" => outcome)
            .increment(1);
        self.record(outcome, failed);
        if failed == Some(Outcome::Unknown) {
            self.file_dead_letter(outcome);
        }
        response
    }

    fn file_dead_letter(&self, reason: &str) {
        self.service().reports.file(DeadLetter {
            player: self.credential(),
            route: &format!("{} {}", self.head.method, self.head.uri.path()),
            id: keys::key(self).ok().flatten(),
            reason,
            outcome: Outcome::Unknown,
            elapsed: self.started.elapsed(),
            tries: self.sent.load(Relaxed),
            payload: self.payload.get().map(AsRef::as_ref),
        });
    }

    fn record(&self, state: &'static str, outcome: Option<Outcome>) {
        let (journal, key) = (&self.service().journal, keys::key(self).ok().flatten());
        let notable = self.position.is_some() || key.is_some() || outcome.is_some();
        journal.record(notable, journal.is_traced(None, self.player), || Entry {
            session: None,
            player: self.player,
            id: key.map(|key| Digest::of([key]).to_string()),
            route: self.settings.http.get(self.position).0.to_owned(),
            state,
            outcome,
            started: SystemTime::now() - self.started.elapsed(),
            elapsed: self.started.elapsed(),
            tries: self.sent.load(Relaxed),
        });
    }

    /// A request that has no duplicates. It lasts only as long as its client waits.
    async fn pass(&self, body: Body) -> Result<Answer, Problem> {
        let work = async {
            self.pay().await?;
            let resendable = self.route().idempotent;
            let payload = if resendable { self.read(body).await? } else { Payload::Streamed(body) };
            self.forward(payload).await
        };
        self.in_time(work).await.map(Answer::Replied)
    }

    /// On an edge, the rules are the origin's to apply.
    async fn relay(&self, body: Body) -> Result<Answer, Problem> {
        let lease = self.lease().await?;
        let timeout = lease.origin().and_then(|rules| {
            rules.get(rules.find(&self.head.method, self.head.uri.path())).1.timeout
        });
        let timeout = timeout.map(|timeout| timeout.saturating_add(EDGE_SLACK));
        match self.patience.bound(timeout, self.send(lease, self.request(body))).await {
            Some(Ok(response)) => Ok(Answer::Replied(response)),
            Some(Err(_)) => Err(self.failure(Cause::UpstreamUnavailable)),
            None => Err(self.failure(Cause::Timeout)),
        }
    }
}

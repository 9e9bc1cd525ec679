//! One plain request: its route, who sent it, its rate, and its one answer.

mod conclusion;
mod observe;

use std::{
    net::IpAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{
    HeaderName, Request, Response,
    header::{AUTHORIZATION, COOKIE},
    request::Parts,
};
use hyper::body::Incoming;

use super::{Body, Connection, body::Payload, guarded, keys, last, patience::Patience};
use crate::{
    config::{self, HttpRoute},
    message::{Cause, Digest, Failure, Outcome, Reason},
    proxy::{Problem, Service, gate::subscriber},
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
    /// The store has said that no earlier copy ran.
    pub is_first: AtomicBool,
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
        let (patience, body) = Patience::watch(body, connection.service.stopping.clone());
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
            is_first: AtomicBool::new(false),
            payload: OnceLock::new(),
            address,
            started: Instant::now(),
        };
        let draining = exchange.service().draining.is_cancelled().then_some(Reason::ShuttingDown);
        if let Some(reason) =
            draining.or(exchange.connection.is_surplus.then_some(Reason::Overloaded))
        {
            return std::future::ready(last(exchange.conclude(Err(reason.into())))).boxed();
        }
        let (relays, observes) = (exchange.settings.is_edge(), exchange.settings.rules.observe);
        if !relays && !observes && keys::apply_to(&exchange) {
            return guarded::start(exchange, body);
        }
        async move {
            let answer = match (relays, observes) {
                (true, _) => exchange.relay(body).await,
                (_, true) => exchange.observe(body).await,
                _ => exchange.pass(body).await,
            };
            exchange.conclude(answer)
        }
        .boxed()
    }

    pub(super) fn service(&self) -> &Service {
        &self.connection.service
    }

    pub(super) fn route(&self) -> &HttpRoute {
        self.settings.http.get(self.position).1
    }

    pub(super) fn label(&self) -> &str {
        self.settings.http.get(self.position).0
    }

    /// What tells this caller from the others, if anything does.
    pub(super) fn credential(&self) -> Option<Digest> {
        let header = |name: HeaderName| {
            let values = || self.head.headers.get_all(&name).iter().map(|value| value.as_bytes());
            let given = values().any(|value| !value.is_empty());
            given.then(|| Digest::of([name.as_str().as_bytes()].into_iter().chain(values())))
        };
        let scheme = self.head.headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().get(..6));
        let is_basic = scheme.is_some_and(|scheme| scheme.eq_ignore_ascii_case(b"basic "));
        self.player.or_else(|| match (header(AUTHORIZATION), header(COOKIE)) {
            // Often one password for a whole site or app, with the player in a cookie.
            (Some(password), Some(cookie)) if is_basic => Some(Digest::of([password, cookie])),
            (authorization, cookie) => authorization.or(cookie),
        })
    }

    /// Runs `work` within the route's timeout.
    pub(super) async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let result = self.patience.bound(self.route().timeout, work).await;
        result.map_err(|cause| self.failure(cause))?
    }

    pub(super) fn failure(&self, cause: Cause) -> Problem {
        let sent = self.sent.load(Relaxed) > 0;
        Failure { cause, outcome: if sent { Outcome::Unknown } else { Outcome::NotExecuted } }
            .into()
    }

    pub(super) async fn read(&self, body: Body) -> Result<Payload, Problem> {
        let limit = self.settings.rules.limits.message;
        let payload = Payload::read(body, limit, &self.service().memory).await?;
        if let Payload::Whole(whole) = &payload
            && self.service().reports.has_payloads
        {
            self.payload.get_or_init(|| whole.bytes.clone());
        }
        Ok(payload)
    }

    /// Takes a token from the caller's bucket for this route, or says how long it is until one.
    pub(super) fn take_token(&self) -> Result<(), Duration> {
        let Some((limit, position)) = self.route().rate.zip(self.position) else { return Ok(()) };
        let anonymous = || Digest::of(["address", &subscriber(self.address).to_string()]);
        let (caller, now) = (self.credential().unwrap_or_else(anonymous), Instant::now());
        self.service().http_callers.get(caller, now).take(position, limit.rate, now)
    }

    pub(super) async fn pay(&self) -> Result<(), Problem> {
        let delays = self.route().rate.is_some_and(|limit| limit.over == OverRate::Delay);
        while let Err(wait) = self.take_token() {
            let due = self.started.elapsed() + wait;
            let in_time = self.route().timeout.is_none_or(|timeout| due < timeout);
            if !delays || !in_time {
                return Err(self.failure(Cause::RateLimited).retry_after(wait));
            }
            tokio::time::sleep(wait).await;
        }
        Ok(())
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
            Ok(Ok(response)) => Ok(Answer::Replied(response)),
            Ok(Err(_)) => Err(self.failure(Cause::UpstreamUnavailable)),
            Err(cause) => Err(self.failure(cause)),
        }
    }
}

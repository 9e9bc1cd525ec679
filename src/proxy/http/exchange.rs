//! One plain request: its route, who sent it, its rate, and its one answer.

mod conclusion;
mod observe;

use std::{
    net::IpAddr,
    pin::{Pin, pin},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Instant,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, request::Parts};

pub(super) use self::observe::count_observed;
use super::{
    Body, Connection,
    body::{Payload, metered},
    caller::{Caller, Key},
    guarded, keys, last,
    patience::Patience,
    relay::relay,
    toll::Toll,
};
use crate::{
    config::{self, HttpRoute},
    limits::Account,
    message::{Cause, Digest, Failure, Outcome},
    proxy::{Problem, Service},
};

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
        request: Request<Body>,
    ) -> BoxFuture<'static, Response<Body>> {
        let (head, body) = request.into_parts();
        let body = metered(body, &connection);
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
        if exchange.settings.is_edge() {
            async move { exchange.conclude(relay(&exchange, body).await.map(Answer::Replied)) }
                .boxed()
        } else if let Some(reason) = exchange.connection.objection() {
            std::future::ready(last(exchange.conclude(Err(reason.into())))).boxed()
        } else if exchange.settings.rules.observe {
            async move { exchange.conclude(exchange.observe(body).await) }.boxed()
        } else if keys::apply_to(&exchange) {
            guarded::start(exchange, body)
        } else {
            async move { exchange.conclude(exchange.pass(body).await) }.boxed()
        }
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

    pub(super) fn caller(&self) -> Caller<'_> {
        Caller { player: self.player, headers: &self.head.headers }
    }

    pub(super) fn account(&self) -> Account {
        self.connection.account(self.address, self.credential())
    }

    pub(super) fn credential(&self) -> Option<Digest> {
        self.caller().credential(Key::Guessable)
    }

    /// Runs `work` within the route's timeout.
    pub(super) async fn in_time<T>(
        &self,
        work: Pin<&mut impl Future<Output = Result<T, Problem>>>,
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
        let payload = Payload::read(body, limit, &self.connection).await?;
        if let Payload::Whole(whole) = &payload
            && self.service().reports.has_payloads
        {
            self.payload.get_or_init(|| whole.bytes.clone());
        }
        Ok(payload)
    }

    fn toll(&self) -> Option<Toll<'_>> {
        Toll::of(self.service(), &self.settings.http, self.position, self.caller(), self.address)
    }

    pub(super) async fn pay(&self) -> Result<(), Problem> {
        let Some(toll) = self.toll() else { return Ok(()) };
        toll.pay().await
    }

    /// A request that has no duplicates. It lasts only as long as its client waits.
    async fn pass(&self, body: Body) -> Result<Answer, Problem> {
        let work = pin!(async {
            self.pay().await?;
            let resendable = self.route().idempotent;
            let payload = if resendable { self.read(body).await? } else { Payload::Streamed(body) };
            self.forward(payload).await
        });
        self.in_time(work).await.map(Answer::Replied)
    }
}

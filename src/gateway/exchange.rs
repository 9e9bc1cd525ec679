//! One plain request: its route, who sent it, and its one answer, with the metrics, the journal
//! entry and, if need be, the dead letter of that answer.

use std::{
    net::IpAddr,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Instant, SystemTime},
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, request::Parts};

use super::{
    body::{Payload, metered},
    connection::Connection,
    response::{last, refuse},
    summary::RequestSummary,
    timeout::RequestTimeout,
};
use crate::{
    config::{self, Live},
    limits::{Account, network},
    message::{Cause, Digest, Failure, Outcome, Problem, Reason},
    net::{Shutdown, http::Body},
    relay::{Reporter, RuleState},
    rules::{
        Guards, RateCheck, RequestEvent, Route, Watched, Window,
        http::{HttpRequest, RecentKeys, Records, reply_kind},
    },
    telemetry::{self, journal::Entry, metrics},
    upstream::Upstream,
};

/// The parts that a proxy's plain requests work with.
pub(crate) struct ExchangeContext {
    pub settings: Live<config::Proxy>,
    pub upstream: Arc<Upstream>,
    pub rules: Arc<RuleState>,
    pub reporter: Arc<Reporter>,
    pub shutdown: Shutdown,
    pub recent_keys: RecentKeys,
}

pub(super) struct Exchange {
    pub context: Arc<ExchangeContext>,
    pub connection: Arc<Connection>,
    /// These are the settings as they were when the request came.
    pub settings: Arc<config::Proxy>,
    pub head: Parts,
    pub player: Option<Digest>,
    pub timer: RequestTimeout,
    /// Counts the copies that may have reached the server.
    pub sent: AtomicU32,
    /// This is the request's place among the requests of its connection.
    pub number: u64,
    pub started: Instant,
    rate: Option<RateCheck>,
    /// Until the store has been asked, a retry's earlier copy may have run.
    earlier_copies_ruled_out: AtomicBool,
    /// The body is kept for a dead letter.
    payload: OnceLock<Bytes>,
    address: IpAddr,
    position: Option<usize>,
    watched: Option<Watched>,
}

pub(super) enum Answer {
    Replied(Response<Body>),
    Replayed(Response<Body>),
}

impl Exchange {
    pub(super) fn new(
        context: &Arc<ExchangeContext>,
        connection: &Arc<Connection>,
        request: Request<Body>,
    ) -> (Self, Body) {
        let (head, body) = request.into_parts();
        let body = metered(body, connection);
        let address = connection.address();
        // A client that asks again on its connection has had the last reply.
        if let Some(last_reply) = &connection.last_reply {
            *last_reply.lock() = None;
        }
        let (timer, body) = RequestTimeout::watch(body, context.shutdown.stopping.clone());
        let (settings, started) = (context.settings.get(), Instant::now());
        let identity = settings.rules.player.as_ref().zip(head.uri.path_and_query());
        let presented = identity.and_then(|(it, target)| it.presented(target, &head.headers));
        let position = settings.http.find(&head.method, head.uri.path());
        let rate = settings.http.get(position).1.rate.map(|limit| {
            let players = context.rules.charge_players();
            RateCheck::for_http(players, limit, presented, network(address), started)
        });
        let mut exchange = Self {
            player: presented.and_then(|presented| presented.player),
            number: connection.replies.request_came(),
            context: context.clone(),
            connection: connection.clone(),
            settings,
            head,
            rate,
            timer,
            sent: AtomicU32::new(0),
            started,
            earlier_copies_ruled_out: AtomicBool::new(false),
            payload: OnceLock::new(),
            address,
            position,
            watched: None,
        };
        let Some(watchers) = &context.reporter.watchers else { return (exchange, body) };
        let watcher = connection.watcher.get_or_init(|| watchers.clone().for_http());
        let label = position.map(|_| exchange.label());
        let (watched, body) = watcher.received(exchange.rules(), label, address, body);
        exchange.watched = Some(watched);
        (exchange, body)
    }

    /// Tells the request's watcher, if it has one.
    pub(super) fn note(&self, event: RequestEvent) {
        if let Some(watched) = &self.watched {
            watched.note(event, Instant::now());
        }
    }

    pub(super) fn note_reply(&self, status: StatusCode) {
        self.note(RequestEvent::Replied(reply_kind(status), Some(status.as_u16())));
    }

    /// Refuses the request if no memory can be freed for it. Where rules are enforced, a drain is
    /// left to the guards, so that a retry still gets its stored reply.
    pub(super) fn admit(&self) -> Result<(), Reason> {
        let enforces_rules = !self.settings.is_edge() && !self.settings.rules.observe;
        if !enforces_rules && self.context.shutdown.draining.is_cancelled() {
            Err(Reason::ShuttingDown)
        } else if self.connection.make_room() {
            Ok(())
        } else {
            Err(Reason::Overloaded)
        }
    }

    pub(super) fn guards(&self) -> Guards {
        Guards::for_http(self.rate.clone(), self.context.shutdown.draining.is_cancelled())
    }

    pub(super) fn route(&self) -> &Route {
        self.settings.http.get(self.position).1
    }

    pub(super) fn label(&self) -> &str {
        self.settings.http.get(self.position).0
    }

    pub(super) fn account(&self) -> Account {
        self.connection.account(self.address, self.player)
    }

    /// Returns the request as the rules see it.
    pub(super) fn rules(&self) -> HttpRequest<'_> {
        let scope = self.context.rules.shared.scope;
        let identity = self.settings.rules.player.as_ref();
        HttpRequest { scope, route: self.route(), head: &self.head, player: self.player, identity }
    }

    /// Names the request's records, and counts each rule that cannot protect it.
    pub(super) fn records(&self, body: Option<&[u8]>) -> Records {
        let records = self.rules().records(body, &self.context.recent_keys);
        for &gap in &records.gaps {
            telemetry::unprotected(gap);
            self.note(RequestEvent::Unprotected(gap));
        }
        if let (Some(watcher), Some(watched), Some(body)) =
            (self.connection.watcher.get(), &self.watched, body)
        {
            watcher.body_read(watched, self.rules(), body);
        }
        records
    }

    /// Lets an error say `not_executed`, though the request may be a retry.
    pub(super) fn rule_out_earlier_copies(&self) {
        self.earlier_copies_ruled_out.store(true, Relaxed);
    }

    /// Runs `work` within the route's timeout.
    pub(super) async fn in_time<T>(
        &self,
        work: Pin<&mut impl Future<Output = Result<T, Problem>>>,
    ) -> Result<T, Problem> {
        let result = self.timer.run(self.route().timeout, work).await;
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
            && self.context.reporter.dead_letters.has_payloads
        {
            self.payload.get_or_init(|| whole.bytes.clone());
        }
        Ok(payload)
    }

    /// Counts the answer, and makes a response of it.
    pub(super) fn conclude(&self, mut answer: Result<Answer, Problem>) -> Response<Body> {
        match (&mut answer, &self.rate) {
            (Ok(Answer::Replied(response)), Some(rate)) => {
                rate.note_status(response.status(), Instant::now());
            }
            (Err(problem), _) => {
                let ruled_out = self.earlier_copies_ruled_out.load(Relaxed);
                problem.outcome = self.rules().outcome(problem.outcome, ruled_out);
            }
            (Ok(_), _) => {}
        }
        match &answer {
            Ok(Answer::Replied(response)) => self.note_reply(response.status()),
            Ok(Answer::Replayed(_)) => self.note(RequestEvent::Replayed),
            Err(problem) => self.note(RequestEvent::Failed(problem.reason, problem.outcome)),
        }
        let failed = answer.as_ref().err().map(|problem| problem.outcome);
        let (outcome, mut response) = match answer {
            Ok(Answer::Replied(response)) => ("replied", response),
            Ok(Answer::Replayed(response)) => ("replayed", response),
            Err(problem) if problem.closes_connection => (problem.reason, last(refuse(problem))),
            Err(problem) => (problem.reason, refuse(problem)),
        };
        // A pool's idle connection looks like one that lost the reply. A client that follows this
        // hint closes it at once, which shows that the reply arrived.
        if self.route().dedup.as_ref().is_some_and(|dedup| dedup.window == Window::UntilSeen) {
            response.headers_mut().insert("keep-alive", HeaderValue::from_static("timeout=1"));
        }
        metrics::request_seconds(self.label().to_owned()).record(self.started.elapsed());
        metrics::requests(self.label().to_owned(), outcome).increment(1);
        self.write_journal(outcome, failed);
        match (failed, &self.connection.last_reply) {
            (Some(Outcome::Unknown), _) => {
                self.summary().file(&self.context.reporter.dead_letters, outcome);
            }
            // An idle connection keeps no body.
            (None, Some(last_reply)) => {
                *last_reply.lock() = Some(RequestSummary { payload: None, ..self.summary() })
            }
            _ => {}
        }
        response
    }

    /// Makes a response of the origin's answer, or of the lack of one.
    pub(super) fn conclude_relayed(
        &self,
        answer: Result<Response<Body>, Problem>,
    ) -> Response<Body> {
        self.conclude(answer.map(Answer::Replied))
    }

    fn summary(&self) -> RequestSummary {
        RequestSummary {
            account: self.account(),
            label: self.label().to_owned(),
            route: format!("{} {}", self.head.method, self.head.uri.path()),
            key: self.rules().key().ok().flatten().map(str::to_owned),
            started: self.started,
            tries: self.sent.load(Relaxed),
            payload: self.payload.get().cloned(),
        }
    }

    fn write_journal(&self, state: &'static str, outcome: Option<Outcome>) {
        let (journal, key) = (&self.context.reporter.journal, self.rules().key().ok().flatten());
        let notable = self.position.is_some() || key.is_some() || outcome.is_some();
        journal.record(notable, journal.is_traced(None, self.player), || Entry {
            session: None,
            player: self.player,
            id: key.map(|key| Digest::of([key]).to_string()),
            route: self.label().to_owned(),
            state,
            outcome,
            started: SystemTime::now() - self.started.elapsed(),
            elapsed: self.started.elapsed(),
            tries: self.sent.load(Relaxed),
        });
    }
}

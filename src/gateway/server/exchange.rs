//! What a server adds to a plain request: its player, its rules and its one answer, with the
//! metrics, the journal entry and, if need be, the dead letter of that answer.

use std::{
    ops::Deref,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Instant, SystemTime},
};

use bytes::Bytes;
use http::{Request, Response, StatusCode};

use crate::{
    gateway::{
        body::Payload,
        connection::Connection,
        request::{ExchangeContext, PlainRequest},
        response::{ask_to_close, last, refuse},
        summary::RequestSummary,
    },
    limits::network,
    message::{Digest, Outcome, Problem},
    net::http::Body,
    rules::{
        Guards, RateCheck, RequestEvent, Route, Window,
        http::{HttpRequest, Records, reply_kind},
    },
    telemetry::{self, journal::Entry, metrics},
};

pub(super) struct Exchange {
    request: PlainRequest,
    /// This is the request's place among the requests of its connection.
    pub number: u64,
    rate: Option<RateCheck>,
    /// Until the store has been asked, a retry's earlier copy may have run.
    earlier_copies_ruled_out: AtomicBool,
    /// The body is kept for a dead letter.
    payload: OnceLock<Bytes>,
}

pub(super) enum Answer {
    Replied(Response<Body>),
    Replayed(Response<Body>),
}

impl Deref for Exchange {
    type Target = PlainRequest;

    fn deref(&self) -> &PlainRequest {
        &self.request
    }
}

impl Exchange {
    pub(super) fn new(
        context: &Arc<ExchangeContext>,
        connection: &Arc<Connection>,
        request: Request<Body>,
    ) -> (Self, Body) {
        let (mut request, body) = PlainRequest::new(context, connection, request);
        // A client that asks again on its connection has had the last reply.
        if let Some(last_reply) = &connection.last_reply {
            *last_reply.lock() = None;
        }
        let PlainRequest { ref settings, ref head, address, position, started, .. } = request;
        let identity = settings.rules.player.as_ref().zip(head.uri.path_and_query());
        let presented = identity.and_then(|(it, target)| it.presented(target, &head.headers));
        let rate = settings.http.get(position).1.rate.map(|limit| {
            let players = context.rules.meter_players();
            RateCheck::for_http(players, limit, presented, network(address), started)
        });
        let client = &connection.client;
        let is_proxied = !client.is_linked() && client.is_proxied(&head.headers, &settings.trusted);
        request.player = presented.and_then(|presented| presented.player);
        let mut exchange = Self {
            request,
            number: connection.replies.request_came(is_proxied),
            rate,
            earlier_copies_ruled_out: AtomicBool::new(false),
            payload: OnceLock::new(),
        };
        let Some(watchers) = &context.reporter.watchers else { return (exchange, body) };
        let watcher = connection.watcher.get_or_init(|| watchers.clone().for_http());
        let label = position.map(|_| exchange.label());
        let (watched, body) = watcher.received(exchange.request_rules(), label, address, body);
        exchange.request.watched = Some(watched);
        (exchange, body)
    }

    pub(super) fn note_reply(&self, status: StatusCode) {
        self.note(RequestEvent::Replied(reply_kind(status), Some(status.as_u16())));
    }

    pub(super) fn guards(&self) -> Guards {
        Guards::for_http(self.rate.clone(), self.context.shutdown.draining.is_cancelled())
    }

    pub(super) fn route(&self) -> &Route {
        self.settings.http.get(self.position).1
    }

    /// Returns the request as the rules see it.
    pub(super) fn request_rules(&self) -> HttpRequest<'_> {
        let scope = self.context.rules.shared.scope;
        let identity = self.settings.rules.player.as_ref();
        HttpRequest { scope, route: self.route(), head: &self.head, player: self.player, identity }
    }

    /// Names the request's records, and counts each rule that cannot protect it.
    pub(super) fn name_and_report_records(&self, body: Option<&[u8]>) -> Records {
        let records = self.request_rules().records(body, &self.context.recent_keys);
        for &gap in &records.gaps {
            telemetry::unprotected(gap);
            self.note(RequestEvent::Unprotected(gap));
        }
        if let (Some(watcher), Some(watched), Some(body)) =
            (self.connection.watcher.get(), &self.watched, body)
        {
            watcher.body_read(watched, self.request_rules(), body);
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

    pub(super) async fn read(&self, body: Body) -> Result<Payload, Problem> {
        let limit = self.settings.rules.limits.message;
        let payload = Payload::read(body, limit, &self.connection).await?;
        if let Payload::Whole(whole) = &payload
            && self.context.dead_letters.has_payloads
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
                problem.outcome = self.request_rules().outcome(problem.outcome, ruled_out);
                if self.would_run_twice_on_retry() {
                    *problem = problem.without_retry();
                }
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
        // A pool's idle connection looks like one that lost the reply, whereas a close shows that
        // the reply arrived. A 401 may be a step of NTLM, which needs its connection.
        if self.route().dedup.as_ref().is_some_and(|dedup| dedup.window == Window::UntilSeen)
            && failed.is_none()
            && !matches!(
                response.status(),
                StatusCode::UNAUTHORIZED | StatusCode::SWITCHING_PROTOCOLS
            )
            && !self.settings.rules.observe
        {
            ask_to_close(&mut response, &self.connection.client);
        }
        metrics::request_seconds(self.label().to_owned()).record(self.started.elapsed());
        metrics::requests(self.label().to_owned(), outcome).increment(1);
        self.write_journal(outcome, failed);
        match (failed, &self.connection.last_reply) {
            (Some(Outcome::Unknown), _) => {
                self.summary().file(&self.context.dead_letters, outcome);
            }
            // An idle connection keeps no body.
            (None, Some(last_reply)) => {
                *last_reply.lock() = Some(RequestSummary { payload: None, ..self.summary() })
            }
            _ => {}
        }
        response
    }

    /// Whether the client answers a 5xx status with a retry that no rule makes harmless.
    fn would_run_twice_on_retry(&self) -> bool {
        let can_have_record = !self.settings.rules.observe && self.request_rules().needs_body();
        self.settings.http.is_retried(&self.head.method, self.head.uri.path())
            && !(can_have_record || self.route().idempotent)
    }

    fn summary(&self) -> RequestSummary {
        RequestSummary {
            key: self.request_rules().key().ok().flatten().map(str::to_owned),
            payload: self.payload.get().cloned(),
            ..self.request.summary()
        }
    }

    fn write_journal(&self, state: &'static str, outcome: Option<Outcome>) {
        let (journal, key) =
            (&self.context.reporter.journal, self.request_rules().key().ok().flatten());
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

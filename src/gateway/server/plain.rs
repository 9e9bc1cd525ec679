//! Serves a plain request under the rules of its route.
//!
//! A request that has records runs in a task of its own, which goes on if the client leaves.

use std::{pin::pin, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    admission::{self, Claims},
    exchange::{Answer, Exchange},
    observe::observe,
    recording::{self, Recording},
    retry::forward,
};
use crate::{
    gateway::{
        body::{Payload, Whole},
        connection::Connection,
        request::ExchangeContext,
        response::{last, refuse},
        to_origin,
    },
    message::{Cause, Failure, Outcome, Problem, Settlement},
    net::http::Body,
    relay::pass_guards,
    rules::{Decision, LATE_REPLY_WAIT, RequestEvent},
};

pub fn start(
    context: &Arc<ExchangeContext>,
    connection: &Arc<Connection>,
    request: Request<Body>,
) -> BoxFuture<'static, Response<Body>> {
    let (exchange, body) = Exchange::new(context, connection, request);
    if exchange.settings.is_edge() {
        let relayed = async move {
            exchange.conclude(to_origin::relay(&exchange, body).await.map(Answer::Replied))
        };
        relayed.boxed()
    } else if let Err(reason) = exchange.admit() {
        std::future::ready(last(exchange.conclude(Err(reason.into())))).boxed()
    } else if exchange.settings.rules.observe {
        observe(exchange, body).boxed()
    } else if let Err(error) = exchange.request_rules().check_required_key() {
        exchange.rule_out_earlier_copies();
        std::future::ready(exchange.conclude(Err(admission::key_problem(error)))).boxed()
    } else if exchange.request_rules().needs_body() {
        spawn(exchange, body)
    } else {
        exchange.name_and_report_records(None);
        async move { exchange.conclude(pass(&exchange, Payload::Streamed(body)).await) }.boxed()
    }
}

/// Serves a request that has no record. It lasts only as long as its client waits.
async fn pass(exchange: &Exchange, payload: Payload) -> Result<Answer, Problem> {
    let work = pin!(async {
        pass_guards(exchange.route(), exchange.guards()).await?;
        let payload = match payload {
            Payload::Streamed(body) if exchange.route().idempotent => exchange.read(body).await?,
            payload => payload,
        };
        forward(exchange, payload).await
    });
    exchange.in_time(work).await.map(Answer::Replied)
}

/// Takes the response back to a client, which may have left.
struct Responder {
    response: oneshot::Sender<Response<Body>>,
    left: CancellationToken,
}

impl Responder {
    /// A client that has left needs no answer.
    fn answer(self, response: Response<Body>) {
        let _ = self.response.send(response);
    }
}

fn spawn(exchange: Exchange, body: Body) -> BoxFuture<'static, Response<Body>> {
    let ((response, answered), left) = (oneshot::channel(), CancellationToken::new());
    let presence = left.clone().drop_guard();
    exchange.context.shutdown.tasks.clone().spawn(run(
        exchange,
        body,
        Responder { response, left },
    ));
    let lost = |_| refuse(Problem::from(Failure::unknown(Cause::UpstreamUnavailable)));
    let response = async move {
        let response = answered.await;
        presence.disarm();
        response.unwrap_or_else(lost)
    };
    response.boxed()
}

async fn run(exchange: Exchange, body: Body, client: Responder) {
    let payload = match exchange.in_time(pin!(exchange.read(body))).await {
        Ok(Payload::Streamed(_)) if exchange.request_rules().requires_key() => {
            exchange.rule_out_earlier_copies();
            return client.answer(exchange.conclude(Err(admission::too_large())));
        }
        Ok(payload) => payload,
        Err(problem) => return client.answer(exchange.conclude(Err(problem))),
    };
    let records = exchange.name_and_report_records(payload.bytes());
    let whole = match payload {
        Payload::Whole(whole) if !records.names.is_empty() => whole,
        payload => {
            let passing = Box::pin(pass(&exchange, payload));
            if let Some(answer) = client.left.run_until_cancelled(passing).await {
                client.answer(exchange.conclude(answer));
            }
            return;
        }
    };
    let store = exchange.context.rules.store.charged_to(exchange.account());
    let mut claims = Claims::new(store, records.names, exchange.guards());
    let decision = admission::admit(&exchange, &mut claims, &client.left).await;
    if records.are_conclusive && decision.is_ok() {
        exchange.rule_out_earlier_copies();
    }
    // With no decision, it has waited in vain for a copy that is running.
    if decision.as_ref().ok().is_none_or(Decision::is_for_duplicate) {
        exchange.note(RequestEvent::Duplicate);
    }
    let answer = match decision {
        Ok(Decision::Run) => return execute(&exchange, whole, claims, client).await,
        Ok(Decision::Replay(saved)) => recording::replay(saved)
            .map(Answer::Replayed)
            .ok_or(Failure::unknown(Cause::AlreadyExecuted).into()),
        Ok(Decision::Refuse(rejection)) => Err(rejection.into()),
        Err(problem) => Err(problem),
    };
    let is_delivered = answer.is_ok() && !client.left.is_cancelled();
    client.answer(exchange.conclude(answer));
    if is_delivered {
        claims.settle_as_sent(&exchange);
    }
}

async fn execute(exchange: &Exchange, whole: Whole, mut claims: Claims, client: Responder) {
    if !exchange.route().idempotent {
        claims.settlement = Settlement::Unknown;
    }
    let mut forwarding = pin!(forward(exchange, Payload::Whole(whole)));
    let in_time = tokio::select! {
        result = exchange.timer.run(exchange.route().timeout, forwarding.as_mut()) => result,
        () = client.left.cancelled() => Err(Cause::Timeout),
    };
    let deadline = Instant::now() + LATE_REPLY_WAIT;
    let is_awaited = matches!(in_time, Ok(Ok(_))) && !client.left.is_cancelled();
    let recording = match in_time {
        Ok(Ok(response)) => {
            let (recording, response) = Recording::start(response);
            client.answer(exchange.conclude(Ok(Answer::Replied(response))));
            recording
        }
        // A request runs to its end even if its client has left, and its reply is kept for a retry.
        Err(Cause::Timeout) if client.left.is_cancelled() => {
            let rest = pin!(timeout_at(deadline, forwarding));
            let result = match exchange.timer.run(None, rest).await {
                Ok(Ok(result)) => result,
                Ok(Err(_)) => Err(exchange.failure(Cause::Timeout)),
                Err(cause) => Err(exchange.failure(cause)),
            };
            let response = match result {
                Ok(response) => response,
                Err(problem) => return drop(fail(exchange, &mut claims, problem)),
            };
            let (recording, response) = Recording::start(response);
            exchange.conclude(Ok(Answer::Replied(response)));
            recording
        }
        Err(Cause::Timeout) if exchange.failure(Cause::Timeout).outcome == Outcome::Unknown => {
            client.answer(fail(exchange, &mut claims, exchange.failure(Cause::Timeout)));
            let Ok(Ok(late)) = timeout_at(deadline, forwarding).await else { return };
            exchange.note_reply(late.status());
            Recording::start(late).0
        }
        Ok(Err(problem)) => return client.answer(fail(exchange, &mut claims, problem)),
        Err(cause) => return client.answer(fail(exchange, &mut claims, exchange.failure(cause))),
    };
    let recorded = recording.finish(exchange, deadline).await;
    claims.settlement = recorded.settlement;
    if is_awaited && recorded.is_passed_on {
        claims.settle_as_sent(exchange);
    }
}

/// A request that never reached the server leaves its records free for a retry.
fn fail(exchange: &Exchange, claims: &mut Claims, problem: Problem) -> Response<Body> {
    if problem.outcome == Outcome::NotExecuted {
        claims.settlement = Settlement::Released;
    }
    exchange.conclude(Err(problem))
}

//! One request, from its arrival until nobody waits for it, as the table and the history see it.

use std::{
    fmt,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    connection::Connection,
    doubles::{Answer, Run},
    history::{Delivery, Double, Entry, Fate, Labels},
    proxy::Activity,
    routes::{Introducer, SharedFigures, Transport},
};
use crate::{
    limits::network,
    message::{CLIENT_TIMEOUT, Outcome},
    rules::{ReplyKind, RequestEvent, RequestWatcher, Route},
    telemetry::metrics,
};

/// A request that is given up sooner was not waited for.
const MIN_WAIT: Duration = Duration::from_millis(100);

/// What is known of a request when it arrives.
pub(super) struct Arrival<'a> {
    pub transport: Transport,
    pub name: &'a str,
    pub route: &'a Route,
    pub expects: Expects,
    pub sender: Sender,
    /// The protocol itself says that running it twice does no harm.
    pub is_harmless: bool,
    pub content: Option<u64>,
    pub guard: Option<Guard<'a>>,
    pub connection: &'a Arc<Connection>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expects {
    Reply,
    /// The server decides whether to answer.
    MaybeReply,
    Nothing,
}

/// Who sent a request, as far as can be told. This serves the counts, and never a rule.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub address: IpAddr,
    pub client: u64,
    /// For a session with no player, what it has in common with its client's earlier sessions.
    pub caller: Option<u64>,
    /// It names no player and has no credential, so `client` may stand for many.
    pub is_anonymous: bool,
}

impl Sender {
    /// The requests of different players must not look like one's steady repeats. So where they
    /// cannot be told apart, each content counts as a client of its own.
    fn key_for(self, content: u64) -> u64 {
        if self.is_anonymous { self.client ^ content } else { self.client }
    }
}

/// What the history needs of a request that a rule guards.
pub(super) struct Guard<'a> {
    /// The `match` of its route, or `other`.
    pub label: &'a str,
    pub labels: Labels,
    pub id: Option<String>,
}

pub(super) struct Request {
    activity: Arc<Activity>,
    figures: SharedFigures,
    connection: Arc<Connection>,
    transport: Transport,
    expects: Expects,
    sender: Sender,
    /// The hash of its route's name, unless it cannot be a double.
    route: Option<u64>,
    /// It is kept in the store, so it may run after it has failed.
    is_durable: bool,
    received: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    content: Option<u64>,
    sent: Option<Instant>,
    /// The second since which its route counts it as waiting.
    waiting: Option<u64>,
    reply: Option<(ReplyKind, Instant)>,
    failure: Option<Outcome>,
    is_duplicate: bool,
    is_unprotected: bool,
    /// The `route` of the metrics, if a rule guards it.
    label: Option<Box<str>>,
    entry: Option<Box<Entry>>,
}

impl Request {
    /// A request takes about this much memory.
    pub const BYTES: usize = size_of::<Self>() + 64;

    pub fn new(activity: &Arc<Activity>, arrival: Arrival, now: Instant) -> Arc<Self> {
        let Arrival { transport, name, route, mut expects, sender, content, guard, .. } = arrival;
        let introducer = Introducer { network: network(sender.address), client: sender.client };
        let figures =
            activity.routes.lock().note_request(transport, name, introducer, activity.second(now));
        if expects == Expects::MaybeReply && figures.lock().is_usually_answered() {
            expects = Expects::Reply;
        }
        let mut state = State { content, ..State::default() };
        if let Some(Guard { label, labels, id }) = guard {
            state.label = Some(label.into());
            state.entry = (activity.history.as_ref()).map(|history| {
                Entry::new(history, activity.scope, label, labels, sender.address, name, id)
            });
        }
        let is_harmless = arrival.is_harmless || route.idempotent || route.login;
        Arc::new(Self {
            activity: activity.clone(),
            figures,
            connection: arrival.connection.clone(),
            transport,
            expects,
            sender,
            route: (!is_harmless).then(|| activity.hash(name)),
            is_durable: route.durable.is_some(),
            received: now,
            state: Mutex::new(state),
        })
    }

    fn note_sent(&self, state: &mut State, now: Instant) {
        state.sent = Some(now);
        if self.expects == Expects::Reply && state.failure.is_none() {
            state.waiting = Some(self.figures.lock().start_waiting(self.activity.second(now)));
        }
        self.look_for_double(state);
    }

    /// This needs the content, which on HTTP may be known only after the request's head has left.
    fn look_for_double(&self, state: &mut State) {
        let (Some(route), Some(content), Some(sent)) = (self.route, state.content, state.sent)
        else {
            return;
        };
        let answer = match state.reply {
            Some((ReplyKind::Declined, _)) => return,
            Some((_, replied)) => Answer::SentAt(replied),
            None if self.expects == Expects::Reply => Answer::Missing,
            None => Answer::NotExpected,
        };
        let run = Run { route, content, sent, answer, connection: self.connection.clone() };
        let (client, caller) = (self.sender.key_for(content), self.sender.caller);
        let finding = self.activity.doubles.lock().note_run(client, caller, run);
        if finding == Default::default() {
            return;
        }
        let counts = &mut self.figures.lock().counts;
        // The route may have left the table and come back since they were counted.
        counts.retries = counts.retries.saturating_sub(finding.taken_back.retries);
        counts.double_taps = counts.double_taps.saturating_sub(finding.taken_back.double_taps);
        counts.steady_repeats += finding.steady_repeats;
        match finding.double {
            Some(Double::Retry) => counts.retries += 1,
            Some(Double::Tap) => counts.double_taps += 1,
            None => {}
        }
        if let Some(entry) = &mut state.entry {
            entry.row.double = finding.double;
        }
    }

    fn note_reply(&self, state: &mut State, kind: ReplyKind, status: Option<u16>, now: Instant) {
        let Some(sent) = state.sent else { return };
        state.reply = Some((kind, now));
        let is_late = state.failure.is_some() || now >= self.received + CLIENT_TIMEOUT;
        let mut figures = self.figures.lock();
        if let Some(since) = state.waiting.take() {
            figures.stop_waiting(since);
        }
        if state.failure.is_none() {
            figures.latency.record(now - sent);
        }
        figures.counts.replies += 1;
        figures.counts.late_replies += u64::from(is_late);
        match status {
            Some(500..) => figures.counts.server_errors += 1,
            Some(400..) => figures.counts.client_errors += 1,
            None if kind != ReplyKind::Success => figures.counts.server_errors += 1,
            _ => {}
        }
        drop(figures);
        let answer = match kind {
            ReplyKind::Declined => None,
            ReplyKind::Inconclusive => Some(Answer::Missing),
            _ if state.failure.is_some() => Some(Answer::Missing),
            // An HTTP client that gives up closes its connection, so lateness alone shows nothing.
            _ if is_late && self.transport == Transport::Message => Some(Answer::Missing),
            _ => Some(Answer::SentAt(now)),
        };
        self.note_answer(state, sent, answer);
        if let Some(entry) = &mut state.entry {
            entry.row.status = status;
        }
    }

    fn note_answer(&self, state: &State, sent: Instant, answer: Option<Answer>) {
        if let (Some(_), Some(content)) = (self.route, state.content) {
            self.activity.doubles.lock().note_answer(
                self.sender.key_for(content),
                content,
                sent,
                answer,
            );
        }
    }

    fn note_duplicate(&self, state: &mut State) {
        if !std::mem::replace(&mut state.is_duplicate, true) {
            self.figures.lock().counts.duplicates_stopped += 1;
            metrics::duplicates(state.label.as_deref().unwrap_or("other").to_owned()).increment(1);
        }
    }

    fn note_failure(&self, state: &mut State, reason: &str, outcome: Outcome, now: Instant) {
        state.failure = Some(outcome);
        if state.sent.is_none() && !state.is_duplicate {
            self.figures.lock().counts.refused += 1;
        }
        self.give_up(state, reason == "timeout", now);
        if let Some(entry) = &mut state.entry {
            entry.row.reason = Some(reason.into());
        }
    }

    /// A wait that was cut short soon says nothing of the server's speed, and would lower the mean.
    fn give_up(&self, state: &mut State, has_timed_out: bool, now: Instant) {
        let (Some(since), Some(sent)) = (state.waiting.take(), state.sent) else { return };
        let mut figures = self.figures.lock();
        figures.stop_waiting(since);
        figures.counts.unanswered += 1;
        if has_timed_out || now - sent >= figures.latency.mean().unwrap_or_default().max(MIN_WAIT) {
            figures.latency.record(now - sent);
        }
    }

    fn fate(&self, state: &State) -> Option<Fate> {
        Some(match (state.reply, state.sent, state.failure) {
            (Some((ReplyKind::Success, _)), ..) => Fate::Ran,
            (Some((ReplyKind::Declined, _)), ..) => Fate::Declined,
            (Some((ReplyKind::Inconclusive, _)), ..) => Fate::Unknown,
            (None, Some(_), _) if self.expects == Expects::Nothing => Fate::Ran,
            (None, Some(_), Some(Outcome::NotExecuted)) => Fate::Refused,
            (None, Some(_), _) => Fate::Unknown,
            (None, None, _) if state.is_duplicate => Fate::Duplicate,
            (None, None, Some(Outcome::Unknown)) if self.is_durable => Fate::Unknown,
            (None, None, Some(_)) => Fate::Refused,
            (None, None, None) => return None,
        })
    }

    /// Brings its row in the history up to date. `is_answered` if a reply goes to the client now.
    fn save(&self, state: &mut State, is_answered: bool, now: Instant) {
        let (Some(fate), Some(entry)) = (self.fate(state), &mut state.entry) else { return };
        (entry.row.fate, entry.row.content) = (fate, state.content);
        if self.expects == Expects::Nothing {
            entry.row.delivery = Delivery::NotExpected;
        } else if is_answered {
            entry.row.millis = Some((now - self.received).as_millis() as u64);
            entry.row.delivery = match state.failure {
                Some(_) => Delivery::AfterError,
                None => self.connection.delivery(self.received, now),
            };
            if matches!(entry.row.delivery, Delivery::Delivered | Delivery::Late) {
                self.connection.await_confirmation(entry.clone(), now);
            }
        }
        entry.save();
    }
}

impl RequestWatcher for Request {
    fn note(&self, event: RequestEvent, now: Instant) {
        let state = &mut *self.state.lock();
        let mut is_answered = false;
        match event {
            RequestEvent::Unprotected(_) if !state.is_unprotected => {
                state.is_unprotected = true;
                self.figures.lock().counts.unprotected += 1;
            }
            RequestEvent::Content(content) if state.content.is_none() => {
                state.content = Some(content);
                self.look_for_double(state);
            }
            RequestEvent::Account(account) => {
                if let Some(entry) = &mut state.entry {
                    entry.stream.labels.account.get_or_insert(account);
                }
            }
            RequestEvent::Sent if state.sent.is_none() => self.note_sent(state, now),
            RequestEvent::Replied(kind, status) if state.reply.is_none() => {
                self.note_reply(state, kind, status, now);
                is_answered = true;
            }
            RequestEvent::Released => {
                let (Some(sent), Some((kind, _))) = (state.sent, &mut state.reply) else { return };
                *kind = ReplyKind::Declined;
                self.note_answer(state, sent, None);
            }
            RequestEvent::Duplicate if state.sent.is_none() => self.note_duplicate(state),
            RequestEvent::Replayed if state.sent.is_none() => {
                self.note_duplicate(state);
                // The client has its reply now, so an equal request is no longer a retry.
                self.note_answer(state, now, None);
                is_answered = true;
            }
            RequestEvent::Failed(reason, outcome) if state.failure.is_none() => {
                self.note_failure(state, reason, outcome, now);
            }
            _ => return,
        }
        if state.entry.is_some() {
            self.save(state, is_answered, now);
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.state.get_mut().waiting.is_some() {
            self.give_up(&mut self.state.lock(), false, Instant::now());
        }
        // It stays in the outbox, and a later session may send it.
        if self.is_durable
            && self.fate(&self.state.lock()).is_none()
            && let Some(entry) = &self.state.get_mut().entry
        {
            entry.save();
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").finish_non_exhaustive()
    }
}

//! How a request ends: its response, its metrics, its journal entry and, if need be, a dead letter.

use std::{sync::atomic::Ordering::Relaxed, time::SystemTime};

use http::{Response, StatusCode};

use super::{Answer, Exchange};
use crate::{
    message::{Digest, Outcome},
    proxy::{
        Entry, Problem,
        http::{Body, keys, last, refuse},
        reports::DeadLetter,
    },
    rules::OverRate,
};

impl Exchange {
    /// Counts the answer, and makes a response of it.
    pub(in crate::proxy::http) fn conclude(
        &self,
        answer: Result<Answer, Problem>,
    ) -> Response<Body> {
        let answer = answer.map_err(|problem| self.with_earlier_copies(problem));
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
        let route = self.label().to_owned();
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

    /// Until a key has been claimed, nobody knows whether an earlier copy of its request has run.
    fn with_earlier_copies(&self, problem: Problem) -> Problem {
        let is_unchecked = !self.is_first.load(Relaxed) && matches!(keys::key(self), Ok(Some(_)));
        if is_unchecked && problem.status.is_server_error() {
            return Problem { outcome: Outcome::Unknown, ..problem };
        }
        problem
    }

    fn file_dead_letter(&self, reason: &str) {
        self.service().reports.file(DeadLetter {
            player: self.credential(),
            address: Some(self.account().address),
            http_label: Some(self.label()),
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
            route: self.label().to_owned(),
            state,
            outcome,
            started: SystemTime::now() - self.started.elapsed(),
            elapsed: self.started.elapsed(),
            tries: self.sent.load(Relaxed),
        });
    }
}

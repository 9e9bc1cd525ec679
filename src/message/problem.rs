//! The sidecar's own HTTP errors, as `application/problem+json` (RFC 9457).

use std::time::Duration;

use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};

use crate::message::{Cause, Failure, Outcome, Reason, Refusal};

#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub status: StatusCode,
    /// Also the label in metrics.
    pub reason: &'static str,
    pub outcome: Outcome,
    pub detail: &'static str,
    pub retry_after: Option<Duration>,
    pub closes_connection: bool,
}

impl Problem {
    /// For a request that the server never saw.
    pub fn refused(status: StatusCode, reason: &'static str, detail: &'static str) -> Self {
        let outcome = Outcome::NotExecuted;
        Self { status, reason, outcome, detail, retry_after: None, closes_connection: false }
    }

    /// For a client that would answer a 5xx status with a retry, which nothing would stop from
    /// running the request twice.
    pub fn without_retry(self) -> Self {
        if self.outcome == Outcome::Unknown && self.status.is_server_error() {
            Self { status: StatusCode::FAILED_DEPENDENCY, retry_after: None, ..self }
        } else {
            self
        }
    }
}

impl From<Failure> for Problem {
    fn from(Failure { cause, outcome }: Failure) -> Self {
        let unavailable = StatusCode::SERVICE_UNAVAILABLE;
        let (status, detail) = match cause {
            Cause::Timeout => (StatusCode::GATEWAY_TIMEOUT, "The server did not answer in time."),
            Cause::RateLimited => (StatusCode::TOO_MANY_REQUESTS, "This route's rate is used up."),
            Cause::UpstreamUnavailable if outcome == Outcome::Unknown => {
                (StatusCode::BAD_GATEWAY, "The server's answer never came.")
            }
            Cause::UpstreamUnavailable => (unavailable, "The server cannot be reached."),
            Cause::Conflict => {
                (StatusCode::UNPROCESSABLE_ENTITY, "This key was used with other content.")
            }
            Cause::AlreadyExecuted => {
                (StatusCode::CONFLICT, "This request has run, and its reply was not kept.")
            }
            Cause::Overloaded => (unavailable, "The sidecar is at one of its limits."),
            Cause::ShuttingDown => (unavailable, "The sidecar is shutting down."),
            Cause::WrongSequence | Cause::StaleBalance | Cause::Busy | Cause::Rejected => {
                (StatusCode::CONFLICT, "A guard refused this request.")
            }
            Cause::StoreUnavailable => (unavailable, "Keys cannot be checked at the moment."),
        };
        let retry_after = (status == unavailable).then_some(Duration::from_secs(1));
        Self {
            status,
            reason: cause.label(),
            outcome,
            detail,
            retry_after,
            closes_connection: false,
        }
    }
}

/// For work that is turned away before it starts.
impl From<Reason> for Problem {
    fn from(reason: Reason) -> Self {
        let detail = "The sidecar takes no new work at the moment.";
        Self {
            retry_after: Some(Duration::from_secs(1)),
            ..Self::refused(StatusCode::SERVICE_UNAVAILABLE, reason.label(), detail)
        }
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        if let Some(wait) = problem.retry_after {
            headers.insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
        }
        let body = serde_json::json!({
            "title": problem.status.canonical_reason(),
            "status": problem.status.as_u16(),
            "detail": problem.detail,
            "reason": problem.reason,
            "outcome": problem.outcome.label(),
        });
        Self { status: problem.status, headers, body: body.to_string().into() }
    }
}

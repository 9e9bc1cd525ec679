//! The responses of the admin port.

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header};
use http_body_util::Full;

use super::query::Answer;

/// The page runs its own script and nothing else.
const PAGE_POLICY: &str =
    "default-src 'self'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";

pub type Response = http::Response<Full<Bytes>>;

pub fn content(kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, PAGE_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn json(answer: Answer) -> Response {
    match answer {
        Ok(value) => content("application/json", format!("{value:#}\n")),
        Err((status, cause)) => text(status, &cause),
    }
}

pub fn text(status: StatusCode, line: &str) -> Response {
    let mut response = content("text/plain; charset=utf-8", format!("{line}\n"));
    *response.status_mut() = status;
    response
}

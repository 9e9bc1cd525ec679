//! Builds the responses that the sidecar makes itself.

use http::{HeaderValue, Response, StatusCode, header::CONNECTION};

use super::cors::OwnError;
use crate::{
    message::Refusal,
    net::http::{Body, full},
};

pub(super) fn refuse(refusal: impl Into<Refusal>) -> Response<Body> {
    let Refusal { status, headers, body } = refusal.into();
    let mut response = Response::new(full(body));
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    if status.is_client_error() || status.is_server_error() {
        response.extensions_mut().insert(OwnError);
    }
    response
}

pub(super) fn last_unless_switching(response: Response<Body>) -> Response<Body> {
    if response.status() == StatusCode::SWITCHING_PROTOCOLS { response } else { last(response) }
}

/// Closes the connection after this response.
pub(super) fn last(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

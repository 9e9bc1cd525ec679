//! Builds the responses that the sidecar makes itself.

use http::{HeaderValue, Response, StatusCode, header::CONNECTION};

use super::cors::OwnError;
use crate::{
    message::Refusal,
    net::{
        Client,
        http::{Body, Closing, full},
    },
};

/// With this `Keep-Alive`, an origin has its edge [`ask_to_close`].
pub(super) const CLOSE_HINT: HeaderValue = HeaderValue::from_static("timeout=0");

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

/// Asks the client to close its connection once it has read this response.
pub(super) fn ask_to_close(response: &mut Response<Body>, client: &Client) {
    if client.is_linked() {
        // An edge would close as soon as it had the response itself.
        response.headers_mut().insert("keep-alive", CLOSE_HINT);
    } else {
        response.extensions_mut().insert(Closing::ByClient);
    }
}

/// Closes the connection after this response.
pub(super) fn last(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

//! Tells the replies that mean "it did not happen", after which a retry runs.

use std::cell::{Cell, LazyCell};

use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};

use super::encoding::{Sender, decode};
use crate::{
    message::Unprotected,
    protocol::{Document, Value},
    rules::{route::Route, watch::ReplyKind},
};

/// The statuses by which a server says that it did not process a request. A server that handles keys
/// itself answers 409 while an earlier copy runs. Any 5xx but 503 may come after the work was done.
const NOT_PROCESSED: [StatusCode; 10] = [
    StatusCode::TEMPORARY_REDIRECT,
    StatusCode::PERMANENT_REDIRECT,
    StatusCode::UNAUTHORIZED,
    StatusCode::FORBIDDEN,
    StatusCode::REQUEST_TIMEOUT,
    StatusCode::CONFLICT,
    StatusCode::MISDIRECTED_REQUEST,
    StatusCode::TOO_EARLY,
    StatusCode::TOO_MANY_REQUESTS,
    StatusCode::SERVICE_UNAVAILABLE,
];

/// What a status alone says of a request.
pub fn reply_kind(status: StatusCode) -> ReplyKind {
    if status.is_client_error() || NOT_PROCESSED.contains(&status) {
        ReplyKind::Declined
    } else if status.is_server_error() {
        ReplyKind::Inconclusive
    } else {
        ReplyKind::Success
    }
}

/// `body` is `None` if it was not kept whole. Fails if `release` needs a body that cannot be read.
/// The request must then be taken to have happened.
pub fn did_not_happen(
    route: &Route,
    status: StatusCode,
    headers: &HeaderMap,
    body: Option<&[u8]>,
) -> Result<bool, Unprotected> {
    if NOT_PROCESSED.contains(&status) {
        return Ok(true);
    }
    let Some(release) = &route.release else { return Ok(false) };
    let is_msgpack = (headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()))
        .is_some_and(|content_type| content_type.contains("msgpack"));
    let decoded = LazyCell::new(|| decode(headers, body?, Sender::Server));
    let is_unreadable = Cell::new(false);
    let holds = release.matches_fields(|path| {
        if !path.is_in_body() {
            return Some(Value::Int(status.as_u16().into()));
        }
        let read = if is_msgpack { Document::msgpack } else { Document::json };
        let document = decoded.as_deref().and_then(read);
        is_unreadable.set(document.is_none() && body.is_none_or(|body| !body.is_empty()));
        document?.field(path)
    });
    if is_unreadable.get() { Err(Unprotected::ReplyUnreadable) } else { Ok(holds) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Condition;

    #[test]
    fn release_reads_a_reply_as_it_reads_a_message_and_says_when_it_cannot() {
        let table =
            toml::toml! { status = 200 "/error" = { present = true } "/code" = { not = 0 } };
        let route = Route { release: Condition::try_from(table).ok(), ..Route::default() };
        let released = |body: Option<&str>| {
            did_not_happen(&route, StatusCode::OK, &HeaderMap::new(), body.map(str::as_bytes))
        };
        assert_eq!(released(Some(r#"{"error":"busy","code":7}"#)), Ok(true));
        assert_eq!(released(Some(r#"{"error":null,"code":7}"#)), Ok(false));
        assert_eq!(released(Some("")), Ok(false));
        assert_eq!(
            [released(Some("<html>")), released(None)],
            [Err(Unprotected::ReplyUnreadable); 2]
        );
    }
}

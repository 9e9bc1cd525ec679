//! HTTP/1 for a proxy: what comes in goes out the same, except for hop-by-hop headers.

pub mod head;
mod inbound;
mod outbound;
mod wire;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE},
};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{client, server};
use hyper_util::rt::TokioTimer;

pub use self::{
    inbound::Inbound,
    outbound::{Outbound, SendError},
    wire::{Phase, Wire},
};

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// hyper's default of 100 would refuse messages that the game's own ends accept. Each parse fills
/// 32 bytes for each, and at 256 those would share, and make resident, the pages of its buffers.
const MOST_HEADERS: usize = 200;
/// A connection holds this much with hyper's buffers at their first size.
pub const CONNECTION_MEMORY: usize = 20 * 1024;
/// hyper buffers this much in each direction at most. It also bounds a response's head.
pub const BUFFER: usize = 64 * 1024;
static HOP_HEADERS: [HeaderName; 6] = [
    CONNECTION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

pub fn server() -> server::conn::http1::Builder {
    let mut builder = server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .max_headers(MOST_HEADERS);
    builder
}

pub fn client() -> client::conn::http1::Builder {
    let mut builder = client::conn::http1::Builder::new();
    builder
        .preserve_header_case(true)
        .title_case_headers(true)
        .max_headers(MOST_HEADERS)
        .max_buf_size(BUFFER)
        // Bodies are then queued, and not copied into a buffer that would stay large.
        .writev(true)
        // A proxy mends these two (RFC 9112, sections 5.1 and 5.2).
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true);
    builder
}

pub fn full(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

/// Returns a body that keeps `guard` alive for as long as the body itself is.
pub fn holding(
    body: impl hyper::body::Body<Data = Bytes, Error = hyper::Error> + Send + 'static,
    guard: impl Send + 'static,
) -> Body {
    body.inspect_frame(move |_| _ = &guard).boxed_unsync()
}

/// Removes the headers that describe one connection (RFC 9110, section 7.6.1).
pub fn strip_hop_headers(headers: &mut HeaderMap) {
    if !headers.keys().any(|name| HOP_HEADERS.contains(name)) {
        return;
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let named: Vec<HeaderName> =
        tokens(headers, CONNECTION).filter_map(|name| name.parse().ok()).collect();
    for name in HOP_HEADERS.iter().chain(&named) {
        headers.remove(name);
    }
}

/// A copy that shares nothing. A parsed value keeps the whole of hyper's buffer alive.
pub fn detached(value: &HeaderValue) -> HeaderValue {
    HeaderValue::from_bytes(value.as_bytes()).expect("the bytes of a header value")
}

/// Whether a request's body has no transfer coding but `chunked`. Servers disagree on where any
/// other ends, and could take the rest of it for the next player's request.
pub fn is_plainly_framed(headers: &HeaderMap) -> bool {
    let mut lines = headers.get_all(TRANSFER_ENCODING).iter();
    lines.next().is_none_or(|line| line.as_bytes().eq_ignore_ascii_case(b"chunked"))
        && lines.next().is_none()
}

/// The items of a header that is a comma-separated list. One that is not text reads as empty, and
/// does not hide those that a proxy has appended to its line.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl DoubleEndedIterator<Item = &str> {
    let lines = headers.get_all(name).into_iter();
    let items = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    items.map(|item| str::from_utf8(item.trim_ascii()).unwrap_or_default())
}

pub fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|item| item.eq_ignore_ascii_case(token))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_not_text_hide_no_later_item() {
        let name = HeaderName::from_static("x-forwarded-for");
        let lines = [&b"192.0.2.66"[..], b"\xff, 192.0.2.7"];
        let lines = lines.map(|line| (name.clone(), HeaderValue::from_bytes(line).unwrap()));
        let headers = HeaderMap::from_iter(lines);
        assert_eq!(tokens(&headers, name).collect::<Vec<_>>(), ["192.0.2.66", "", "192.0.2.7"]);
    }
}

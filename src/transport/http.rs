//! HTTP/1 as a go-between speaks it: what comes in goes out the same, less one hop's headers.

use http::{
    HeaderMap, HeaderName,
    header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE},
};
use hyper::{client, server};
use hyper_util::rt::TokioTimer;

/// hyper's default of 100 would refuse messages that the game's own ends accept.
const MOST_HEADERS: usize = 256;
/// Bounds a response's head, and what is read ahead for a slow client.
const RESPONSE_BUFFER: usize = 128 * 1024;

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
    builder.preserve_header_case(true).title_case_headers(true).max_headers(MOST_HEADERS);
    builder.max_buf_size(RESPONSE_BUFFER);
    builder
}

/// Removes the headers that describe one connection (RFC 9110, section 7.6.1).
pub fn strip_hop_headers(headers: &mut HeaderMap) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let named: Vec<HeaderName> =
        tokens(headers, CONNECTION).filter_map(|name| name.parse().ok()).collect();
    let legacy = ["keep-alive", "proxy-connection"].map(HeaderName::from_static);
    for name in [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE].into_iter().chain(legacy).chain(named)
    {
        headers.remove(name);
    }
}

/// The items of a header that is a comma-separated list.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl DoubleEndedIterator<Item = &str> {
    let lines = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

pub fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|item| item.eq_ignore_ascii_case(token))
}

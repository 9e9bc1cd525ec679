//! Reads and filters header fields.

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE},
};

static HOP_HEADERS: [HeaderName; 6] = [
    CONNECTION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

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

/// Returns a copy that shares nothing. A parsed value keeps the whole of hyper's buffer alive.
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

/// Splits a header that is a comma-separated list. An item that is not text reads as empty, and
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

//! Converts a response's head to the bytes of HTTP/1.1 and back.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, response::Parts};
use hyper::ext::ReasonPhrase;

/// Writes the head of a response that is to be stored. Header names are in lower case.
pub fn write(head: &Parts) -> Vec<u8> {
    let mut headers = head.headers.clone();
    // The stored body has no chunks.
    headers.remove(http::header::TRANSFER_ENCODING);
    serialize(head.status, head.extensions.get(), &headers)
}

pub(super) fn serialize(
    status: StatusCode,
    reason: Option<&ReasonPhrase>,
    headers: &HeaderMap,
) -> Vec<u8> {
    let usual_reason = status.canonical_reason().unwrap_or_default().as_bytes();
    let mut bytes = format!("HTTP/1.1 {} ", status.as_str()).into_bytes();
    bytes.extend(reason.map_or(usual_reason, ReasonPhrase::as_bytes));
    for (name, value) in headers {
        bytes.extend([b"\r\n", name.as_str().as_bytes(), b": ", value.as_bytes()].concat());
    }
    bytes.extend(b"\r\n\r\n");
    bytes
}

/// Parses a head that was stored. The bytes after it become the body.
pub fn read(mut bytes: Bytes) -> Option<Response<Bytes>> {
    let head = bytes.split_to(memchr::memmem::find(&bytes, b"\r\n\r\n")? + 4);
    let mut lines = head.trim_ascii_end().split(|&byte| byte == b'\n');
    let (status, reason) = lines.next()?.strip_prefix(b"HTTP/1.1 ")?.split_at_checked(3)?;
    let mut response = Response::new(bytes);
    *response.status_mut() = StatusCode::from_bytes(status).ok()?;
    response.extensions_mut().insert(ReasonPhrase::try_from(reason.trim_ascii()).ok()?);
    for line in lines {
        let colon = memchr::memchr(b':', line)?;
        let name = HeaderName::from_bytes(&line[..colon]).ok()?;
        let value = HeaderValue::from_bytes(line[colon + 1..].trim_ascii()).ok()?;
        response.headers_mut().try_append(name, value).ok()?;
    }
    Some(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_keeps_its_reason_and_every_value() {
        let head = "HTTP/1.1 201 Bought it\r\nETAG: 1\r\nset-cookie: A\r\nSet-COOKIE: b:c\r\n\
                    Transfer-Encoding: chunked\r\n\r\n";
        let (parts, body) = read(format!("{head}\r\n\r\n").into()).unwrap().into_parts();
        let written =
            "HTTP/1.1 201 Bought it\r\netag: 1\r\nset-cookie: A\r\nset-cookie: b:c\r\n\r\n";
        assert_eq!((&write(&parts)[..], &body[..]), (written.as_bytes(), &b"\r\n\r\n"[..]));
    }
}

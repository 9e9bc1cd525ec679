//! A response's head as bytes, and back. hyper alone knows how header names were spelled, and
//! neither tells nor learns it but over a connection, so here it is given one in memory.

use std::{cell::Cell, convert::Infallible, future::ready};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response, StatusCode, response::Parts};
use http_body_util::Empty;
use hyper::{body::Incoming, ext::ReasonPhrase, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::join;

use super::server;

/// Its response keeps a `Content-Length`, and loses what is said of chunks.
const REQUEST_LINE: &[u8] = b"HEAD / HTTP/1.1\r\n";

pub fn write(head: &Parts) -> Vec<u8> {
    answer(b"\r\n", |_| Response::from_parts(head.clone(), Empty::new()))
}

/// The response whose head `bytes` start with. Its body is the rest.
pub fn read(mut bytes: Bytes) -> Option<Response<Bytes>> {
    let head = bytes.split_to(memchr::memmem::find(&bytes, b"\r\n\r\n")? + 4);
    let (line, fields) = head.split_at(memchr::memchr(b'\n', &head)? + 1);
    let (status, reason) = line.strip_prefix(b"HTTP/1.1 ")?.split_at_checked(3)?;
    let parsed = Cell::new(None);
    answer(fields, |request| {
        parsed.set(Some(request.into_parts().0));
        Response::default()
    });
    let (parsed, mut response) = (parsed.take()?, Response::new(bytes));
    *response.status_mut() = StatusCode::from_bytes(status).ok()?;
    (*response.headers_mut(), *response.extensions_mut()) = (parsed.headers, parsed.extensions);
    response.extensions_mut().insert(ReasonPhrase::try_from(reason.trim_ascii()).ok()?);
    Some(response)
}

/// What hyper's server writes for a request with these header lines.
fn answer(fields: &[u8], respond: impl Fn(Request<Incoming>) -> Response<Empty<Bytes>>) -> Vec<u8> {
    let (request, mut written) = ([REQUEST_LINE, fields].concat(), Vec::new());
    let handler = service_fn(|request| ready(Ok::<_, Infallible>(respond(request))));
    let wire = TokioIo::new(join(&request[..], &mut written));
    let mut server = server();
    server.header_read_timeout(None).half_close(true);
    server.serve_connection(wire, handler).now_or_never();
    written
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_keeps_its_spelling() {
        let head = "HTTP/1.1 201 Bought it\r\nETAG: 1\r\nset-cookie: a\r\nSet-COOKIE: b\r\n\
                    Content-length: 4\r\n\r\n";
        let (parts, body) = read(format!("{head}\r\n\r\n").into()).unwrap().into_parts();
        assert_eq!((&write(&parts)[..], &body[..]), (head.as_bytes(), &b"\r\n\r\n"[..]));
    }
}

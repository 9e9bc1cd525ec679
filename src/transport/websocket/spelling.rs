//! Header names have no case, but hand-written WebSocket code often looks for the RFC's spelling.

use std::{cell::Cell, convert::Infallible, future::pending, sync::LazyLock};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Extensions, Request, Response};
use http_body_util::Empty;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{join, sink};

use crate::transport::http::server;

const SAMPLE: &[u8] = b"GET / HTTP/1.1\r\nSec-WebSocket-Accept:\r\nSec-WebSocket-Key:\r\n\
    Sec-WebSocket-Protocol:\r\nSec-WebSocket-Version:\r\n\r\n";

/// Makes hyper write `Sec-WebSocket-*`. It learns spellings only from a message that it has parsed.
pub(super) static AS_IN_THE_RFC: LazyLock<Extensions> = LazyLock::new(|| {
    let learnt = Cell::new(Extensions::new());
    let learn = service_fn(|request: Request<Incoming>| {
        learnt.set(request.into_parts().0.extensions);
        pending::<Result<Response<Empty<Bytes>>, Infallible>>()
    });
    let sample = TokioIo::new(join(SAMPLE, sink()));
    server().header_read_timeout(None).serve_connection(sample, learn).now_or_never();
    learnt.take()
});

//! The one type of body that requests and responses have here.

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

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

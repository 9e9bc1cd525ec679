//! Bodies: streamed as a rule, and read whole where a request may have to be compared or resent.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;

pub(in crate::proxy) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

pub(super) fn full(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

pub(super) fn single(frame: hyper::Result<Frame<Bytes>>) -> Body {
    StreamBody::new(stream::iter([frame])).boxed_unsync()
}

/// One body after another.
pub(super) fn joined(bodies: impl futures_util::Stream<Item = Body> + Send + 'static) -> Body {
    StreamBody::new(bodies.flat_map(BodyStream::new)).boxed_unsync()
}

/// Keeps `guard` for as long as the body lives.
pub(super) fn keeping(
    body: impl hyper::body::Body<Data = Bytes, Error = hyper::Error> + Send + 'static,
    guard: impl Send + 'static,
) -> Body {
    body.map_err(move |error| (&guard, error).1).boxed_unsync()
}

/// A request's body.
pub(super) enum Payload {
    Whole(Whole),
    Streamed(Body),
}

#[derive(Clone)]
pub(super) struct Whole {
    pub bytes: Bytes,
    trailers: Option<HeaderMap>,
}

impl Payload {
    /// Reads the body whole, unless it is longer than `limit`.
    pub(super) async fn read(mut body: Body, limit: usize) -> hyper::Result<Self> {
        if hyper::body::Body::size_hint(&body).lower() > limit as u64 {
            return Ok(Self::Streamed(body));
        }
        let (mut bytes, mut trailers) = (Vec::new(), None);
        while let Some(frame) = body.frame().await {
            match frame?.into_data() {
                Ok(data) => bytes.extend_from_slice(&data),
                Err(frame) => trailers = frame.into_trailers().ok(),
            }
            if bytes.len() > limit {
                return Ok(Self::Streamed(joined(stream::iter([full(bytes.into()), body]))));
            }
        }
        Ok(Self::Whole(Whole { bytes: bytes.into(), trailers }))
    }
}

impl From<Whole> for Body {
    fn from(Whole { bytes, trailers }: Whole) -> Self {
        match trailers {
            None => full(bytes),
            Some(map) => joined(stream::iter([full(bytes), single(Ok(Frame::trailers(map)))])),
        }
    }
}

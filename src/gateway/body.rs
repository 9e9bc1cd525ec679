//! Bodies are streamed as a rule, and read whole where a request may have to be compared or resent.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use crate::{
    limits::Charge,
    message::{Problem, Reason},
    net::http::{BUFFER, Body, full, holding},
};

/// A request with a task of its own counts for this much, besides its bodies.
const OVERHEAD: usize = 32 * 1024;
/// A body up to this long fits the buffers that its request already counts for.
const SHORT: u64 = 8 * 1024;

pub(super) fn single(frame: hyper::Result<Frame<Bytes>>) -> Body {
    StreamBody::new(stream::iter([frame])).boxed_unsync()
}

/// Joins bodies one after another.
pub(super) fn joined(bodies: impl futures_util::Stream<Item = Body> + Send + 'static) -> Body {
    StreamBody::new(bodies.flat_map(BodyStream::new)).boxed_unsync()
}

/// Counts a body against `memory`. hyper's buffers grow with the pieces that they carry,
/// and stay full for a slow reader.
pub(super) fn metered(body: Body, connection: &Connection) -> Body {
    if body.size_hint().upper().is_some_and(|length| length <= SHORT) {
        return body;
    }
    let mut charge = connection.charge(0);
    let count = move |frame: &Frame<Bytes>| {
        // One piece is being read, one is handed over, and up to 16 wait to be written.
        let piece = frame.data_ref().map_or(0, Bytes::len);
        let buffers = 2 * piece + (16 * piece).min(BUFFER);
        charge.set(buffers.max(charge.bytes()));
    };
    body.inspect_frame(count).boxed_unsync()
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
    _charge: Arc<Charge>,
}

impl Payload {
    #[cfg(feature = "server")]
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Whole(whole) => Some(&whole.bytes),
            Self::Streamed(_) => None,
        }
    }

    /// Reads the body whole, unless it is longer than `limit`.
    pub(super) async fn read(
        mut body: Body,
        limit: usize,
        connection: &Connection,
    ) -> Result<Self, Problem> {
        if body.size_hint().lower() > limit as u64 {
            return Ok(Self::Streamed(body));
        }
        let (mut bytes, mut trailers) = (Vec::new(), None);
        let mut charge = connection.charge(OVERHEAD);
        let broken =
            |_| Problem::refused(StatusCode::BAD_REQUEST, "malformed", "The body broke off.");
        let shed = CancellationToken::new();
        while let Some(frame) =
            shed.run_until_cancelled(body.frame()).await.ok_or(Reason::Overloaded)?
        {
            match frame.map_err(broken)?.into_data() {
                Ok(data) => bytes.extend_from_slice(&data),
                Err(frame) => trailers = frame.into_trailers().ok(),
            }
            if bytes.len() as u64 > SHORT {
                let shed = shed.clone();
                if !charge.set_sheddable(OVERHEAD + bytes.capacity(), None, move || shed.cancel())
                    || !connection.make_room()
                {
                    return Err(Reason::Overloaded.into());
                }
            }
            if bytes.len() > limit {
                charge.set(bytes.capacity());
                let start = [full(bytes.into()), holding(Body::default(), charge), body];
                return Ok(Self::Streamed(joined(stream::iter(start))));
            }
        }
        charge.set(OVERHEAD + bytes.capacity());
        Ok(Self::Whole(Whole { bytes: bytes.into(), trailers, _charge: charge.into() }))
    }
}

impl From<Payload> for Body {
    fn from(payload: Payload) -> Self {
        match payload {
            Payload::Whole(whole) => whole.into(),
            Payload::Streamed(body) => body,
        }
    }
}

impl From<Whole> for Body {
    fn from(Whole { bytes, trailers, .. }: Whole) -> Self {
        match trailers {
            None => full(bytes),
            Some(map) => joined(stream::iter([full(bytes), single(Ok(Frame::trailers(map)))])),
        }
    }
}

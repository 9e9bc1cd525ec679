//! The headers of a handshake that pass from one hop to the next.

use http::{
    HeaderMap,
    header::{CONTENT_LENGTH, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION},
};

use crate::net::http::{detached, strip_hop_headers};

/// Keeps `Sec-WebSocket-Extensions`, so that each hop compresses as the game's own ends agree to.
pub(super) fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    strip_hop_headers(&mut headers);
    for name in [CONTENT_LENGTH, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION] {
        headers.remove(name);
    }
    // A session may keep these for its whole life.
    headers.values_mut().for_each(|value| *value = detached(value));
    headers
}

//! Carries a connection that the server has switched to a protocol other than WebSocket.

use http::{
    HeaderMap, HeaderValue, Method, Response, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    limits::Charge,
    net::{
        close_gently,
        http::{Body, Wire, has_token, tokens},
    },
};

/// A tunnel's two buffers and its two streams take this much.
pub(super) const MEMORY: usize = 32 * 1024;
/// These protocols would carry requests or messages past the rules. A client that asks for one
/// goes on with HTTP/1.1 when the server ignores it.
const BYPASSES: [&str; 5] = ["h2", "h2c", "http", "tls", "websocket"];

/// Whether a request asks for an upgrade that the server may be asked for.
pub(super) fn is_requested(method: &Method, headers: &HeaderMap) -> bool {
    let is_bypass = |protocol: &str| {
        let name = protocol.split('/').next().unwrap_or_default();
        name.is_empty() || BYPASSES.iter().any(|bypass| name.eq_ignore_ascii_case(bypass))
    };
    method == Method::GET
        && headers.contains_key(UPGRADE)
        && has_token(headers, CONNECTION, "upgrade")
        && !tokens(headers, UPGRADE).any(is_bypass)
}

/// Repeats a client's request for an upgrade to the next hop.
pub(super) fn pass_request(from: &HeaderMap, to: &mut HeaderMap) {
    to.extend(from.get_all(UPGRADE).iter().map(|protocols| (UPGRADE, protocols.clone())));
    to.append(CONNECTION, HeaderValue::from_static("Upgrade"));
}

/// Starts to copy if `response` is the server's 101. `held` is kept until the tunnel ends.
pub(super) fn start_if_switched(
    client: OnUpgrade,
    mut response: Response<Body>,
    held: (Charge, TaskTrackerToken),
) -> Response<Body> {
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(run(client, server, held));
    }
    response
}

/// Copies bytes in both directions until both have ended or one fails.
async fn run(client: OnUpgrade, server: OnUpgrade, _held: (Charge, TaskTrackerToken)) {
    let (Ok(client), Ok(server)) = tokio::join!(client, server) else { return };
    let ((mut client, early), mut server) = (Wire::take_back(client), TokioIo::new(server));
    let copy = async {
        server.write_all(&early).await?;
        copy_bidirectional(&mut client, &mut server).await
    };
    match copy.await {
        Ok(_) => close_gently(client),
        Err(_) => client.reset_on_drop(),
    }
}

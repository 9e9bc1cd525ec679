//! The server's part of a WebSocket handshake (RFC 6455, section 4.2).

use data_encoding::BASE64;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version,
    header::{
        CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_KEY,
        SEC_WEBSOCKET_VERSION, UPGRADE,
    },
};
use hyper::{body::Body as _, upgrade::OnUpgrade};
use tokio_tungstenite::tungstenite::{handshake::derive_accept_key, protocol::Role};

use super::{framing::WebSocket, headers::end_to_end};
use crate::{
    compression::{Agreement, keep_known_offers},
    message::Upgrade,
    net::{
        Peer,
        http::{Body, Wire, has_token, tokens},
        socket::Socket,
    },
};

const KEY_BYTES: usize = 16;

/// Whether a request asks for a WebSocket, validly or not.
pub fn is_offer(headers: &HeaderMap) -> bool {
    has_token(headers, UPGRADE, "websocket")
}

/// A client's request for an upgrade, not yet answered.
pub struct Offer {
    proof: HeaderValue,
    /// The extensions that it offers.
    extensions: HeaderMap,
    upgrade: OnUpgrade,
}

impl Offer {
    /// Returns `None` unless the request is a valid offer. It must come from an `Inbound`.
    pub fn read(mut request: Request<Body>) -> Option<(Upgrade, Self)> {
        let proof = derive_accept_key(valid_key(&request)?.as_bytes()).try_into().ok()?;
        let upgrade = hyper::upgrade::on(&mut request);
        // A copy, since a session may keep it, and the original shares hyper's buffer.
        let target = request.uri().path_and_query()?.as_str().parse().ok()?;
        let mut headers = end_to_end(request.into_parts().0.headers);
        keep_known_offers(&mut headers);
        let offers = headers.get_all(SEC_WEBSOCKET_EXTENSIONS).iter();
        let extensions = offers.map(|offer| (SEC_WEBSOCKET_EXTENSIONS, offer.clone())).collect();
        Some((Upgrade { target, headers }, Self { proof, extensions, upgrade }))
    }

    /// The 101 to send, with the server's headers added. If those agree to compression, so does
    /// the 101, as far as this client's offer allows. The server may have seen another offer.
    pub fn accept(self, mut added: HeaderMap) -> (Response<()>, Switch) {
        let servers = Agreement::read(&added).unwrap_or_default();
        let agreement = servers.and_then(|servers| servers.answer_to(&self.extensions));
        match agreement {
            Some(_) if agreement == servers => {}
            Some(own) => _ = added.insert(SEC_WEBSOCKET_EXTENSIONS, own.header_value()),
            None => _ = added.remove(SEC_WEBSOCKET_EXTENSIONS),
        }
        let mut response = Response::new(());
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        let headers = response.headers_mut();
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        headers.insert(SEC_WEBSOCKET_ACCEPT, self.proof);
        headers.extend(end_to_end(added));
        (response, Switch { upgrade: self.upgrade, agreement })
    }
}

/// tungstenite's own check reads only a header's first line, takes `Upgrade` for one word, and
/// lets a body pass, whose bytes could be taken for frames.
fn valid_key(request: &Request<Body>) -> Option<&str> {
    let headers = request.headers();
    let mut keys = tokens(headers, SEC_WEBSOCKET_KEY);
    let (Some(key), None) = (keys.next(), keys.next()) else { return None };
    let is_valid = request.method() == Method::GET
        && request.version() == Version::HTTP_11
        && request.body().is_end_stream()
        && is_offer(headers)
        && has_token(headers, CONNECTION, "upgrade")
        && tokens(headers, SEC_WEBSOCKET_VERSION).eq(["13"])
        && BASE64.decode(key.as_bytes()).is_ok_and(|nonce| nonce.len() == KEY_BYTES);
    is_valid.then_some(key)
}

/// A connection that becomes a WebSocket once its 101 is written.
pub struct Switch {
    upgrade: OnUpgrade,
    agreement: Option<Agreement>,
}

impl Switch {
    /// Takes the stream back from hyper, so that none of its buffers outlives the handshake.
    pub async fn peer(self, limit: usize) -> hyper::Result<Box<dyn Peer>> {
        let (mut stream, early) = Wire::take_back(self.upgrade.await?);
        let stream = stream.leave_http().unwrap_or(stream);
        Ok(Box::new(Socket::new(
            stream,
            &early,
            WebSocket::new(Role::Server, limit, self.agreement),
        )))
    }
}

//! WebSocket handshakes. The peers that they give answer neither pings nor closes by themselves.

mod framing;
mod headers;
mod offer;

use std::{future::poll_fn, sync::mpsc};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode,
    header::{
        CONNECTION, HOST, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
    },
};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::tungstenite::{
    handshake::{client::generate_key, derive_accept_key},
    protocol::Role,
};

pub use self::offer::{Offer, Switch, is_offer};
use self::{framing::WebSocket, headers::end_to_end};
use super::{
    Peer, Stream,
    http::{Body, Inbound, Wire, client, has_token, strip_hop_headers},
    socket::Socket,
};
use crate::{
    compression::{Agreement, InvalidAnswer, keep_known_offers},
    message::{Acceptance, Refusal, Upgrade},
};

/// This is ample for an upgrade that only sidecars ask for.
const MAX_HEAD: usize = 16 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum UpgradeError {
    #[error("the upgrade was refused with status {}", .0.status)]
    Refused(Box<Refusal>),
    #[error("the WebSocket handshake failed: {0}")]
    Failed(Box<dyn std::error::Error + Send + Sync>),
}

impl From<hyper::Error> for UpgradeError {
    fn from(error: hyper::Error) -> Self {
        Self::Failed(error.into())
    }
}

/// Asks a server for an upgrade. `host` is used if the upgrade has no `Host` of its own, and
/// `limit` caps each message and the body of a refusal.
pub async fn connect(
    stream: Stream,
    host: &str,
    upgrade: Upgrade,
    limit: usize,
) -> Result<(Acceptance, Box<dyn Peer>), UpgradeError> {
    connect_with(stream, host, upgrade, HeaderMap::new(), limit).await
}

/// As [`connect`], and adds headers that are meant for the next hop alone.
pub async fn connect_with(
    stream: Stream,
    host: &str,
    upgrade: Upgrade,
    hop_headers: HeaderMap,
    limit: usize,
) -> Result<(Acceptance, Box<dyn Peer>), UpgradeError> {
    let key = generate_key();
    let value = |text| HeaderValue::from_str(text).map_err(|e| UpgradeError::Failed(e.into()));
    let mut request = Request::new(Empty::<Bytes>::new());
    *request.uri_mut() = upgrade.target.into();
    let headers = request.headers_mut();
    *headers = end_to_end(upgrade.headers);
    headers.extend(hop_headers);
    keep_known_offers(headers);
    let offers_deflate = Agreement::is_offered(headers);
    headers.entry(HOST).or_insert(value(host)?);
    headers.insert(CONNECTION, value("Upgrade")?);
    headers.insert(UPGRADE, value("websocket")?);
    headers.insert(SEC_WEBSOCKET_VERSION, value("13")?);
    headers.insert(SEC_WEBSOCKET_KEY, value(&key)?);

    let wire = TokioIo::new(Wire::for_handshake(stream));
    let (mut sender, connection) = client().handshake(wire).await?;
    let exchange = async {
        let mut response = sender.send_request(request).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(refusal(response, limit).await);
        }
        verify(response.headers(), &key).map_err(|fault| UpgradeError::Failed(fault.into()))?;
        let agreement = match Agreement::read(response.headers()) {
            Ok(agreement) if offers_deflate || agreement.is_none() => agreement,
            _ => return Err(UpgradeError::Failed(InvalidAnswer.into())),
        };
        let (stream, early) = Wire::take_back(hyper::upgrade::on(&mut response).await?);
        let framing = WebSocket::new(Role::Client, limit, agreement);
        let peer: Box<dyn Peer> = Box::new(Socket::new(stream, &early, framing));
        Ok((Acceptance { headers: end_to_end(response.into_parts().0.headers), terms: None }, peer))
    };
    let run_connection = async {
        // A failed connection fails the exchange too.
        let _ = connection.with_upgrades().await;
        std::future::pending().await
    };
    tokio::select! { result = exchange => result, never = run_connection => never }
}

/// Checks what RFC 6455 asks of a 101. The subprotocol is left for the client to judge.
fn verify(headers: &HeaderMap, key: &str) -> Result<(), &'static str> {
    let expected = derive_accept_key(key.as_bytes());
    if !has_token(headers, UPGRADE, "websocket") || !has_token(headers, CONNECTION, "upgrade") {
        return Err("the 101 lacks its Upgrade or Connection header");
    }
    if headers.get(SEC_WEBSOCKET_ACCEPT).is_none_or(|key| key != &expected) {
        return Err("wrong Sec-WebSocket-Accept");
    }
    Ok(())
}

/// Accepts an upgrade on a stream that serves nothing else.
pub async fn accept(
    stream: Stream,
    limit: usize,
) -> Result<(Upgrade, Box<dyn Peer>), UpgradeError> {
    accept_with(stream, HeaderMap::new(), limit).await
}

/// Works as [`accept`] does, with these headers in the 101.
pub async fn accept_with(
    stream: Stream,
    headers: HeaderMap,
    limit: usize,
) -> Result<(Upgrade, Box<dyn Peer>), UpgradeError> {
    let (accept, accepted) = mpsc::channel();
    let respond = move |request| {
        let response = match Offer::read(request) {
            Some((upgrade, offer)) => {
                let (response, switch) = offer.accept(headers.clone());
                let _ = accept.send((upgrade, switch));
                response
            }
            None => {
                let mut refusal = Response::new(());
                *refusal.status_mut() = StatusCode::BAD_REQUEST;
                refusal.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                refusal
            }
        };
        std::future::ready(response.map(|()| Body::default())).boxed()
    };
    let inbound = Inbound::accept(stream, MAX_HEAD, None, respond).await;
    let mut inbound = inbound.map_err(|error| UpgradeError::Failed(error.into()))?;
    let result = poll_fn(|cx| inbound.poll(cx)).await;
    inbound.close(result);
    let unasked = |_| UpgradeError::Failed("the request was not for a WebSocket".into());
    let (upgrade, switch) = accepted.try_recv().map_err(unasked)?;
    Ok((upgrade, switch.peer(limit).await?))
}

async fn refusal(response: Response<Incoming>, limit: usize) -> UpgradeError {
    let (mut head, body) = response.into_parts();
    strip_hop_headers(&mut head.headers);
    match Limited::new(body, limit).collect().await {
        Ok(body) => UpgradeError::Refused(Box::new(Refusal {
            status: head.status,
            headers: head.headers,
            body: body.to_bytes(),
        })),
        Err(error) => UpgradeError::Failed(error),
    }
}

//! WebSocket handshakes. The peers that they give answer neither pings nor closes by themselves.

mod framing;
mod spelling;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode,
    header::{
        CONNECTION, CONTENT_LENGTH, HOST, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_EXTENSIONS,
        SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
    },
    uri::PathAndQuery,
};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{body::Incoming, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_tungstenite::tungstenite::{
    self,
    handshake::{client::generate_key, derive_accept_key, server::create_response_with_body},
    protocol::Role,
};

use self::{framing::WebSocket, spelling::AS_IN_THE_RFC};
use super::{
    Peer, Stream,
    http::{client, has_token, server, strip_hop_headers},
    socket::Socket,
};
use crate::message::{Acceptance, Refusal, Upgrade};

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
    let key = generate_key();
    let value = |text| HeaderValue::from_str(text).map_err(|e| UpgradeError::Failed(e.into()));
    let mut request = Request::new(Empty::<Bytes>::new());
    *request.uri_mut() = upgrade.target.into();
    request.extensions_mut().clone_from(&AS_IN_THE_RFC);
    let headers = request.headers_mut();
    *headers = end_to_end(upgrade.headers);
    headers.entry(HOST).or_insert(value(host)?);
    headers.insert(CONNECTION, value("Upgrade")?);
    headers.insert(UPGRADE, value("websocket")?);
    headers.insert(SEC_WEBSOCKET_VERSION, value("13")?);
    headers.insert(SEC_WEBSOCKET_KEY, value(&key)?);

    let (mut sender, connection) = client().handshake(TokioIo::new(stream)).await?;
    let exchange = async {
        let mut response = sender.send_request(request).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(refusal(response, limit).await);
        }
        let expected = derive_accept_key(key.as_bytes());
        if response.headers().get(SEC_WEBSOCKET_ACCEPT).is_none_or(|key| key != &expected) {
            return Err(UpgradeError::Failed("wrong Sec-WebSocket-Accept".into()));
        }
        let peer = peer(hyper::upgrade::on(&mut response), Role::Client, limit).await?;
        Ok((Acceptance { headers: end_to_end(response.into_parts().0.headers), terms: None }, peer))
    };
    let drive = async {
        // A failed connection fails the exchange too.
        let _ = connection.with_upgrades().await;
        std::future::pending().await
    };
    tokio::select! { result = exchange => result, never = drive => never }
}

/// Accepts an upgrade on a stream that serves nothing else.
pub async fn accept(
    stream: Stream,
    limit: usize,
) -> Result<(Upgrade, Box<dyn Peer>), UpgradeError> {
    let accepted = Mutex::new(None);
    let service = service_fn(|request| {
        std::future::ready(Offer::read(request).map(|(upgrade, offer)| {
            let (response, switch) = offer.accept(HeaderMap::new());
            *accepted.lock() = Some((upgrade, switch));
            response.map(|()| Empty::<Bytes>::new())
        }))
    });
    server().serve_connection(TokioIo::new(stream), service).with_upgrades().await?;
    let accepted = accepted.into_inner();
    let (upgrade, switch) = accepted.ok_or(UpgradeError::Failed("no request came".into()))?;
    Ok((upgrade, switch.peer(limit).await?))
}

/// Whether a request asks for a WebSocket, validly or not.
pub fn is_offer(headers: &HeaderMap) -> bool {
    has_token(headers, UPGRADE, "websocket")
}

/// A client's request for an upgrade, not yet answered.
pub struct Offer {
    response: Response<()>,
    switch: Switch,
}

impl Offer {
    /// The request must come from a connection served over a `TokioIo<Stream>`.
    pub fn read(mut request: Request<Incoming>) -> Result<(Upgrade, Self), tungstenite::Error> {
        let response = create_response_with_body(&request, || ())?;
        let switch = Switch(hyper::upgrade::on(&mut request));
        let (head, _) = request.into_parts();
        let target = head.uri.into_parts().path_and_query.unwrap_or(PathAndQuery::from_static("/"));
        Ok((Upgrade { target, headers: end_to_end(head.headers) }, Self { response, switch }))
    }

    /// The 101 to send, with these headers added.
    pub fn accept(mut self, headers: HeaderMap) -> (Response<()>, Switch) {
        self.response.headers_mut().extend(end_to_end(headers));
        self.response.extensions_mut().clone_from(&AS_IN_THE_RFC);
        (self.response, self.switch)
    }
}

/// A connection that becomes a WebSocket once its 101 is written.
pub struct Switch(OnUpgrade);

impl Switch {
    pub async fn peer(self, limit: usize) -> hyper::Result<Box<dyn Peer>> {
        peer(self.0, Role::Server, limit).await
    }
}

/// Takes the stream back from hyper, so that none of its buffers outlives the handshake.
async fn peer(upgrade: OnUpgrade, role: Role, limit: usize) -> hyper::Result<Box<dyn Peer>> {
    let parts = upgrade.await?.downcast::<TokioIo<Stream>>().expect("served over a Stream");
    Ok(Box::new(Socket::new(parts.io.into_inner(), &parts.read_buf, WebSocket::new(role, limit))))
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

/// Extensions belong to one hop too, and none is negotiated: rules need uncompressed messages.
fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    strip_hop_headers(&mut headers);
    for name in [
        CONTENT_LENGTH,
        SEC_WEBSOCKET_ACCEPT,
        SEC_WEBSOCKET_EXTENSIONS,
        SEC_WEBSOCKET_KEY,
        SEC_WEBSOCKET_VERSION,
    ] {
        headers.remove(name);
    }
    headers
}

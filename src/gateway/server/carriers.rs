//! Takes the carriers that edges make to a web listener with `edges`, and gives them to the origin.
//!
//! A browser's link carries one session. Its first carrier's request is the game's own, with every
//! header that the browser would have sent, and opens that session. So a page never gets to write a
//! header, and cannot forge `Origin` or `Cookie`.
//!
//! Any other edge may send every path and header over its link, where no balancer could deny or
//! replace them. So behind an HTTP proxy it is refused such a link, and has to do as a browser does.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{
        ACCESS_CONTROL_ALLOW_ORIGIN, CACHE_CONTROL, ORIGIN, SEC_WEBSOCKET_EXTENSIONS,
        SEC_WEBSOCKET_PROTOCOL, SET_COOKIE, TE,
    },
    uri::PathAndQuery,
};
use tokio::{
    sync::oneshot,
    time::{Sleep, sleep},
};

use super::sockets::Sockets;
use crate::{
    carrier::{FirstSession, NewChannel, Origin, PACKET_LIMIT},
    config::{self, Live},
    gateway::{
        body::{Payload, Whole},
        connection::Connection,
        polling,
    },
    link::{self, BrowserRequest, EDGE_HEADER, LINK_PATH, ONE_HOP_TOKEN, SUBPROTOCOL},
    message::{Close, Frame, Message, Opening, PeerEvent, Problem, Refusal, Upgrade},
    net::{
        Client, Peer, Via,
        http::{Body, has_token, tokens},
        websocket::{self, Offer},
    },
};

/// Browsers send no larger beacon.
const BEACON_LIMIT: usize = 64 * 1024;
/// A beacon's packets may have to be passed to another replica, which this leaves time for.
const BEACON_LINGER: Duration = Duration::from_secs(1);
const REFUSED: &str = "The connection was refused.";

pub struct Carriers {
    pub settings: Live<config::Proxy>,
    pub origin: Origin,
    pub sockets: Arc<Sockets>,
}

pub fn is_for_link(request: &Request<Body>) -> bool {
    request.uri().path().ends_with(LINK_PATH)
}

impl Carriers {
    pub async fn respond(
        self: Arc<Self>,
        connection: Arc<Connection>,
        request: Request<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let permit = connection.permit.clone().ok_or(refused("A link cannot carry another."))?;
        let client = connection.client;
        let trusted = &self.settings.get().trusted;
        let [page, app] =
            [Via::Page, Via::Edge].map(|via| client.as_edge(via, request.headers(), trusted));
        if !websocket::is_offer(request.headers()) {
            if request.method() == Method::POST {
                let body = Payload::read(request.into_body(), BEACON_LIMIT, &connection).await?;
                let Payload::Whole(body) = body else { return Err(refused("It is too large.")) };
                let (alive, dropped) = oneshot::channel();
                let beacon = Beacon { body, linger: Box::pin(sleep(BEACON_LINGER)), _alive: alive };
                self.origin.admit(Box::new(beacon), page, permit, None);
                // The answer waits, so that a connection is only one carrier at a time.
                let _ = dropped.await;
            }
            return Ok(proof_of_origin());
        }

        // A client can add the signs of a proxy, but cannot make a proxy pass `TE` on.
        let is_direct = has_token(request.headers(), TE, ONE_HOP_TOKEN)
            && !client.is_proxied(request.headers(), trusted);
        let (upgrade, offer) = Offer::read(request).ok_or(refused("The upgrade is invalid."))?;
        let mut headers = HeaderMap::new();
        let (edge, first_session) = match upgrade.headers.get(EDGE_HEADER) {
            Some(mark) if !upgrade.headers.contains_key(ORIGIN) => {
                headers.insert(EDGE_HEADER, mark.clone());
                if !is_direct {
                    let mut refusal = refused("Behind a proxy, each socket needs its own link.");
                    refusal.headers.extend(headers);
                    return Err(refusal);
                }
                (app, None)
            }
            _ => {
                headers.insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(SUBPROTOCOL));
                let first_session = match page_request(&upgrade.headers)? {
                    Some(request) => {
                        Some(self.open(upgrade, &request, client, &mut headers).await?)
                    }
                    None => None,
                };
                (page, first_session)
            }
        };
        let (response, switch) = offer.accept(headers);
        tokio::spawn(async move {
            if let Ok(peer) = switch.peer(PACKET_LIMIT).await {
                self.origin.admit(peer, edge, permit, first_session);
            }
        });
        Ok(response.map(|()| Body::default()))
    }

    /// Opens a page's session, and adds the server's headers to those of the carrier's 101.
    /// Over the link the page hears only what its own WebSocket would have shown it.
    async fn open(
        &self,
        Upgrade { target, mut headers }: Upgrade,
        request: &BrowserRequest,
        client: Client,
        answer: &mut HeaderMap,
    ) -> Result<FirstSession, Refusal> {
        let prefix = target.path().strip_suffix(LINK_PATH).unwrap_or_default();
        let target: PathAndQuery =
            request.target(prefix).parse().map_err(|_| refused("The query is invalid."))?;
        let is_polling = polling::is_upgrade(&target.clone().into());
        headers.remove(SEC_WEBSOCKET_PROTOCOL);
        if !request.subprotocols.is_empty() {
            let offered = HeaderValue::try_from(&request.subprotocols);
            let offered = offered.map_err(|_| refused("A subprotocol is invalid."))?;
            headers.insert(SEC_WEBSOCKET_PROTOCOL, offered);
        }
        let opening = Opening::WebSocket(Upgrade { target, headers });
        let mut verdict = self.sockets.open(opening, Client { via: Via::Page, ..client }).await;

        let agreed = [SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_EXTENSIONS];
        let headers = match &mut verdict {
            Ok((acceptance, _)) => {
                let headers = acceptance.headers.iter();
                let others = headers.filter(|it| it.0 != SET_COOKIE && !agreed.contains(it.0));
                answer.extend(others.map(|(name, value)| (name.clone(), value.clone())));
                &mut acceptance.headers
            }
            // Another process may take it: the next that a balancer tries, or else the one that the
            // browser's own socket reaches. The server's answer stays hidden, since a balancer has
            // allowed only a longer path than the one that it is for.
            Err(refusal) if refusal.status.is_server_error() => {
                return Err(
                    Problem::refused(refusal.status, "upstream_unavailable", REFUSED).into()
                );
            }
            Err(_) if is_polling => return Err(refused(REFUSED)),
            Err(refusal) => &mut refusal.headers,
        };
        let cookies = headers.get_all(SET_COOKIE).iter();
        let cookies = cookies.map(|cookie| request.scope_cookie(cookie.as_bytes()));
        answer.extend(cookies.filter_map(|cookie| Some((SET_COOKIE, cookie.try_into().ok()?))));
        *headers = agreed
            .into_iter()
            .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())))
            .collect();
        let verdict = verdict.map_err(|_| refused(REFUSED));
        let sockets = self.sockets.clone();
        let start = Box::new(move |channel: NewChannel| sockets.answer(channel, verdict));
        Ok(FirstSession { hello: request.hello(), start })
    }
}

/// Only a link's first carrier has a request. Later ones offer nothing but the subprotocol.
fn page_request(headers: &HeaderMap) -> Result<Option<BrowserRequest>, Refusal> {
    match Vec::from_iter(tokens(headers, SEC_WEBSOCKET_PROTOCOL))[..] {
        [SUBPROTOCOL] => Ok(None),
        [request, SUBPROTOCOL] => BrowserRequest::from_subprotocol(request)
            .map(Some)
            .ok_or(refused("The edge speaks another version of the link.")),
        _ => Err(refused("This path is for tideover's edges.")),
    }
}

/// A page whose carrier gets no answer asks this way whether there is an origin at all.
fn proof_of_origin() -> Response<Body> {
    let mut response = Response::new(Body::default());
    *response.status_mut() = StatusCode::ACCEPTED;
    response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn refused(detail: &'static str) -> Refusal {
    Problem::refused(StatusCode::BAD_REQUEST, "malformed", detail).into()
}

/// The last carrier of a page that has closed. Its packets came in one request, and it takes none.
struct Beacon {
    body: Whole,
    linger: Pin<Box<Sleep>>,
    _alive: oneshot::Sender<()>,
}

impl Peer for Beacon {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        if reading && let Some(packet) = link::take_packet(&mut self.body.bytes) {
            return Poll::Ready(PeerEvent::Frame(Frame::Data(Message::binary(packet))));
        }
        self.linger.poll_unpin(cx).map(|()| PeerEvent::Frame(Frame::Close(Close::Abrupt)))
    }

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn send(&mut self, _: Frame) {}

    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
}

//! Tells what a request is: malformed, a polling client's, an upgrade or a plain one.

use std::{future::ready, net::IpAddr, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{HOST, SEC_WEBSOCKET_VERSION},
};

use super::{
    Body, Connection, alias::Alias, cors::PageRequest, last, plain, polling, refuse, tunnel,
};
use crate::{
    accept::Rejection,
    message::{Opening, Problem, Reason, Refusal, Unprotected},
    net::{
        http::is_plainly_framed,
        websocket::{self, Offer},
    },
    relay, telemetry,
};

impl Connection {
    pub(super) fn respond_with_cors(
        self: &Arc<Self>,
        request: Request<Body>,
    ) -> BoxFuture<'static, Response<Body>> {
        let page = match PageRequest::of(&request) {
            // A browser applies no CORS to a WebSocket.
            Some(page) if !websocket::is_offer(request.headers()) => page,
            _ => return self.respond(request),
        };
        let (connection, response) = (self.clone(), self.respond(request));
        Box::pin(async move {
            let ask_server = async |probe| Box::pin(connection.probe(probe)).await;
            connection.service.cors.complete(&page, response.await, ask_server).await
        })
    }

    /// Sends a request of the sidecar's own, to which no rule applies.
    async fn probe(&self, mut request: Request<Body>) -> Option<Response<()>> {
        let lease = self
            .service
            .upstream
            .lease(None, &self.client, &HeaderMap::new(), &self.pool)
            .await
            .ok()?;
        self.client.introduce(request.headers_mut(), &self.service.settings().trusted);
        Some(lease.send(request.into()).await.ok()?.map(drop))
    }

    /// Not `async`: hyper drops the future unpolled if the client has left, and a keyed request has
    /// to start all the same.
    fn respond(self: &Arc<Self>, mut request: Request<Body>) -> BoxFuture<'static, Response<Body>> {
        let admitted = check(&mut request).and_then(|()| self.admit(&request));
        let alias = Alias::apply(&self.service.settings(), &self.client, request.headers_mut());
        let response = match admitted {
            Err(problem) => ready(last(refuse(problem))).boxed(),
            Ok(address) if polling::claims(&self.service, &request) => {
                polling::respond(self.clone(), address, request).boxed()
            }
            Ok(_) if websocket::is_offer(request.headers()) => {
                let upgrade = self.clone().upgrade(request);
                upgrade.map(|answer| answer.unwrap_or_else(|refusal| last(refuse(refusal)))).boxed()
            }
            Ok(address) if tunnel::is_requested(request.method(), request.headers()) => {
                let client = hyper::upgrade::on(&mut request);
                let charge = self.charge(tunnel::MEMORY);
                let response = plain::start(self.clone(), address, request).map(|mut response| {
                    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                        let tunnel = tunnel::run(client, hyper::upgrade::on(&mut response));
                        tokio::spawn(tunnel.map(move |()| drop(charge)));
                    }
                    response
                });
                response.boxed()
            }
            Ok(address) => {
                self.count_if_unprotected(&request);
                plain::start(self.clone(), address, request)
            }
        };
        let Some(alias) = alias else { return response };
        Box::pin(response.map(move |mut response| {
            alias.rewrite_response(response.headers_mut());
            response
        }))
    }

    /// Counts a request that carries messages past their routes, unless an HTTP route covers it.
    fn count_if_unprotected(&self, request: &Request<Body>) {
        let settings = self.service.settings();
        let (method, path) = (request.method(), request.uri().path());
        let query = request.uri().query().unwrap_or_default();
        if settings.rules.is_bypassed_by(method.as_str(), path, query)
            && settings.http.find(method, path).is_none()
        {
            telemetry::unprotected(Unprotected::MessagesOverHttp);
        }
    }

    /// The address that the request is from.
    fn admit(&self, request: &Request<Body>) -> Result<IpAddr, Problem> {
        let settings = self.service.settings();
        let address = self.client.behind_proxies(request.headers(), &settings.trusted);
        let most = settings.limits.connections_per_address;
        if address != self.client.address.ip()
            && self.permit.as_ref().is_some_and(|permit| !permit.assign(address, most))
        {
            Rejection::ConnectionsPerAddress.count(self.client.address);
            return Err(Reason::Overloaded.into());
        }
        *self.address.lock() = address;
        Ok(address)
    }

    async fn upgrade(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Refusal> {
        let (upgrade, offer) = Offer::read(request).ok_or_else(|| {
            let detail = "This is not a valid request for a WebSocket of version 13.";
            let mut refusal = Refusal::from(malformed(StatusCode::BAD_REQUEST, detail));
            refusal.headers.insert(SEC_WEBSOCKET_VERSION, 13.into());
            refusal
        })?;
        let opening = Opening::WebSocket(upgrade);
        let (acceptance, opened) = relay::open(&self.service, opening, self.client).await?;
        let (response, switch) = offer.accept(acceptance.headers);
        let tasks = self.service.tasks.clone();
        let limit = self.service.settings().rules.limits.message;
        self.service.tasks.spawn(async move {
            if let Ok(peer) = switch.peer(limit).await {
                // In a task of its own, the session carries nothing of the handshake.
                tasks.spawn(opened.run(peer));
            }
        });
        Ok(response.map(|()| Body::default()))
    }
}

/// Refuses what the sidecar and the server could read differently. A target that is a whole URL
/// overrules `Host` (RFC 9112, section 3.2.2).
fn check(request: &mut Request<Body>) -> Result<(), Problem> {
    if request.method() == Method::CONNECT {
        return Err(malformed(StatusCode::NOT_IMPLEMENTED, "The sidecar opens no tunnels."));
    }
    if !is_plainly_framed(request.headers()) {
        let detail = "The only Transfer-Encoding of a request is `chunked`.";
        return Err(malformed(StatusCode::NOT_IMPLEMENTED, detail));
    }
    if request.headers().get_all(HOST).iter().nth(1).is_some() {
        return Err(malformed(StatusCode::BAD_REQUEST, "A request has one Host header at most."));
    }
    if let Some(authority) = request.uri().authority() {
        let is_url = request.uri().scheme().is_some() && !authority.as_str().contains('@');
        let host = HeaderValue::from_str(authority.as_str()).ok().filter(|_| is_url);
        let detail = "The target is neither a path nor a URL without a user.";
        request.headers_mut().insert(HOST, host.ok_or(malformed(StatusCode::BAD_REQUEST, detail))?);
    }
    Ok(())
}

fn malformed(status: StatusCode, detail: &'static str) -> Problem {
    Problem::refused(status, "malformed", detail)
}

//! Hands each request to the part that serves its kind.

use std::{future::ready, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{HOST, SEC_WEBSOCKET_VERSION},
};
use tokio_util::task::TaskTracker;

#[cfg(feature = "server")]
use super::server::{
    carriers::{self, Carriers},
    sockets::Sockets,
};
use super::{
    alias::Alias,
    connection::Connection,
    cors::{Cors, PageRequest},
    forward, plain,
    polling::{self, PollingClients, Served},
    request::ExchangeContext,
    response::{last, refuse},
    tunnel,
};
#[cfg(feature = "server")]
use crate::carrier::Origin;
use crate::{
    config::{self, Live},
    message::{Opening, Problem, Refusal, Unprotected},
    net::{
        Client,
        http::{Body, is_plainly_framed},
        websocket::{self, Offer},
    },
    relay::{self, SessionContext},
    telemetry,
};

pub(super) struct Dispatcher {
    settings: Live<config::Proxy>,
    sessions: Arc<SessionContext>,
    exchanges: Arc<ExchangeContext>,
    polling: Arc<PollingClients>,
    #[cfg(feature = "server")]
    pub carriers: Arc<Carriers>,
    cors: Cors,
    tasks: TaskTracker,
}

impl Dispatcher {
    pub fn new(
        settings: &Live<config::Proxy>,
        sessions: Arc<SessionContext>,
        exchanges: Arc<ExchangeContext>,
        #[cfg(feature = "server")] origin: Origin,
        tasks: &TaskTracker,
    ) -> Self {
        let polling = Arc::new(PollingClients::new(settings, &sessions, &exchanges, tasks));
        Self {
            settings: settings.clone(),
            #[cfg(feature = "server")]
            carriers: Arc::new(Carriers {
                settings: settings.clone(),
                origin,
                sockets: Arc::new(Sockets {
                    settings: settings.clone(),
                    sessions: sessions.clone(),
                    polling: polling.clone(),
                    tasks: tasks.clone(),
                }),
            }),
            polling,
            cors: Cors::default(),
            tasks: tasks.clone(),
            sessions,
            exchanges,
        }
    }

    /// This is not `async`, because hyper drops the future unpolled if the client has left, and a
    /// keyed request has to start all the same.
    pub fn respond(
        self: &Arc<Self>,
        connection: &Arc<Connection>,
        request: Request<Body>,
    ) -> BoxFuture<'static, Response<Body>> {
        let page = match PageRequest::of(&request) {
            // The link's path is not the server's.
            #[cfg(feature = "server")]
            Some(_) if carriers::is_for_link(&request) => {
                return self.dispatch_with_key(connection, request);
            }
            // A browser applies no CORS to a WebSocket.
            Some(page) if !websocket::is_offer(request.headers()) => page,
            _ => return self.dispatch_with_key(connection, request),
        };
        let response = self.dispatch_with_key(connection, request);
        let (this, connection) = (self.clone(), connection.clone());
        Box::pin(async move {
            let ask_server =
                async |probe| Box::pin(forward::probe(&this.exchanges, &connection, probe)).await;
            this.cors.complete(&page, response.await, ask_server).await
        })
    }

    /// Holds a request back while the key of its token is being fetched.
    fn dispatch_with_key(
        self: &Arc<Self>,
        connection: &Arc<Connection>,
        request: Request<Body>,
    ) -> BoxFuture<'static, Response<Body>> {
        let fetch = self
            .settings
            .get()
            .rules
            .player
            .as_ref()
            .zip(request.uri().path_and_query())
            .and_then(|(it, target)| it.fetch_key(target, request.headers()));
        let Some(fetch) = fetch else { return self.dispatch(connection, request) };
        let (this, connection) = (self.clone(), connection.clone());
        fetch.then(move |()| this.dispatch(&connection, request)).boxed()
    }

    fn dispatch(
        self: &Arc<Self>,
        connection: &Arc<Connection>,
        mut request: Request<Body>,
    ) -> BoxFuture<'static, Response<Body>> {
        let settings = self.settings.get();
        let admitted =
            check(&mut request).and_then(|()| connection.assign(request.headers(), &settings));
        let alias = Alias::apply(&settings, &connection.client, request.headers_mut());
        let response = match admitted {
            Err(problem) => ready(last(refuse(problem))).boxed(),
            #[cfg(feature = "server")]
            Ok(()) if settings.edges.is_some() && carriers::is_for_link(&request) => {
                let carrier = self.carriers.clone().respond(connection.clone(), request);
                carrier.map(|answer| answer.unwrap_or_else(|refusal| last(refuse(refusal)))).boxed()
            }
            Ok(())
                if settings.rules.protocol.is_engine_io() && polling::is_for_polling(&request) =>
            {
                self.clone().poll(connection.clone(), request).boxed()
            }
            Ok(()) if settings.is_edge() && polling::is_for_polling(&request) => {
                self.clone().poll_on_edge(connection.clone(), request).boxed()
            }
            Ok(()) => self.pass_on(connection, request, &settings),
        };
        let Some(alias) = alias else { return response };
        Box::pin(response.map(move |mut response| {
            alias.rewrite_response(response.headers_mut());
            response
        }))
    }

    async fn poll(
        self: Arc<Self>,
        connection: Arc<Connection>,
        request: Request<Body>,
    ) -> Response<Body> {
        match self.polling.clone().respond(connection.clone(), request).await {
            Served::Answered(response) => response,
            Served::PassOn(request) => {
                let settings = self.settings.get();
                // Observed rules refuse nothing, so they miss these messages.
                if settings.rules.acts_on_messages() {
                    telemetry::unprotected(Unprotected::MessagesOverHttp);
                }
                self.pass_on(&connection, request, &settings).await
            }
        }
    }

    /// An edge with no `protocol` learns from its origin whether polling ends here.
    async fn poll_on_edge(
        self: Arc<Self>,
        connection: Arc<Connection>,
        request: Request<Body>,
    ) -> Response<Body> {
        let target = request.uri().clone();
        if self.polling.ends_at_edge(&target, &connection.client).await {
            return self.poll(connection, request).await;
        }
        self.pass_on(&connection, request, &self.settings.get()).await
    }

    /// Serves a request that goes on to the next hop in the form in which it came.
    fn pass_on(
        self: &Arc<Self>,
        connection: &Arc<Connection>,
        mut request: Request<Body>,
        settings: &config::Proxy,
    ) -> BoxFuture<'static, Response<Body>> {
        if websocket::is_offer(request.headers()) {
            let upgrade = self.clone().open_websocket(connection.client, request);
            upgrade.map(|answer| answer.unwrap_or_else(|refusal| last(refuse(refusal)))).boxed()
        } else if tunnel::is_requested(request.method(), request.headers()) {
            let (client, charge) =
                (hyper::upgrade::on(&mut request), connection.charge(tunnel::MEMORY));
            let held = (charge, self.exchanges.shutdown.clients.token());
            let response = plain::start(&self.exchanges, connection, request);
            response.map(|response| tunnel::start_if_switched(client, response, held)).boxed()
        } else {
            count_if_unprotected(&request, settings);
            plain::start(&self.exchanges, connection, request)
        }
    }

    async fn open_websocket(
        self: Arc<Self>,
        client: Client,
        request: Request<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let (upgrade, offer) = Offer::read(request).ok_or_else(|| {
            let detail = "This is not a valid request for a WebSocket of version 13.";
            let mut refusal = Refusal::from(malformed(StatusCode::BAD_REQUEST, detail));
            refusal.headers.insert(SEC_WEBSOCKET_VERSION, 13.into());
            refusal
        })?;
        let (acceptance, opened) =
            relay::open(&self.sessions, Opening::WebSocket(upgrade), client).await?;
        let (response, switch) = offer.accept(acceptance.headers);
        let (tasks, limit) = (self.tasks.clone(), self.settings.get().rules.limits.message);
        self.tasks.spawn(async move {
            if let Ok(peer) = switch.peer(limit).await {
                // In a task of its own, the session carries nothing of the handshake.
                tasks.spawn(opened.run(peer));
            }
        });
        Ok(response.map(|()| Body::default()))
    }
}

/// Counts a request that carries messages past their routes, unless an HTTP route covers it.
fn count_if_unprotected(request: &Request<Body>, settings: &config::Proxy) {
    if settings.rules.is_bypassed_by(request.method(), request.uri(), &settings.http) {
        telemetry::unprotected(Unprotected::MessagesOverHttp);
    }
}

/// Refuses what the sidecar and the server could read differently. A target that is a whole URL
/// overrules `Host` (RFC 9112, section 3.2.2).
fn check(request: &mut Request<Body>) -> Result<(), Problem> {
    if request.method() == Method::CONNECT {
        return Err(malformed(
            StatusCode::NOT_IMPLEMENTED,
            "The sidecar does not pass CONNECT on.",
        ));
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
        let (true, Ok(host)) = (is_url, HeaderValue::from_str(authority.as_str())) else {
            let detail = "The target is neither a path nor a URL without a user.";
            return Err(malformed(StatusCode::BAD_REQUEST, detail));
        };
        request.headers_mut().insert(HOST, host);
    }
    Ok(())
}

fn malformed(status: StatusCode, detail: &'static str) -> Problem {
    Problem::refused(status, "malformed", detail)
}

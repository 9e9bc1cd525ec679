//! Engine.IO clients that start on HTTP long-polling. Polling ends here, and the server gets a
//! WebSocket from the start, so the session's rules apply from the first request.
//!
//! That cannot be done for Engine.IO 3, nor for a server that takes no WebSockets. Such polling is
//! passed on as plain HTTP, unless it would get past a rule.

use std::{borrow::Cow, collections::HashMap, future::poll_fn, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{
        ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN,
        ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, CACHE_CONTROL, CONTENT_TYPE,
        ORIGIN, SEC_WEBSOCKET_EXTENSIONS, VARY, X_CONTENT_TYPE_OPTIONS,
    },
    request::Parts,
};
use parking_lot::Mutex;
use tokio::sync::{
    Semaphore,
    oneshot::{self, error::TryRecvError},
};
use tokio_util::task::TaskTracker;

use super::{
    body::Payload,
    connection::Connection,
    plain,
    request::ExchangeContext,
    response::{last, refuse},
};
#[cfg(feature = "server")]
use crate::message::Acceptance;
use crate::{
    compression::BROWSER_OFFER,
    config::{self, Live},
    message::{Close, Frame, Opening, PeerEvent, Reason, Refusal, Upgrade},
    net::{
        Client, Peer,
        http::{Body, detached},
        polling::{self, PollingHandle},
        websocket::{self, Offer},
    },
    relay::{self, SessionContext},
};
#[cfg(feature = "server")]
use {
    super::server::predecessor,
    crate::{message::Digest, net::Stream},
    futures_util::FutureExt,
};

/// Engine.IO's errors, by the codes that its clients know.
const UNKNOWN_SESSION: (u8, &str) = (1, "Session ID unknown");
const BAD_REQUEST: (u8, &str) = (3, "Bad request");
const UNSUPPORTED_VERSION: (u8, &str) = (5, "Unsupported protocol version");

pub(super) struct PollingClients {
    /// The keys are the secret session ids.
    clients: Mutex<HashMap<String, Listed>>,
    settings: Live<config::Proxy>,
    sessions: Arc<SessionContext>,
    exchanges: Arc<ExchangeContext>,
    tasks: TaskTracker,
}

pub(super) enum Served {
    Answered(Response<Body>),
    /// The request is handed back, and goes to the server as it came.
    PassOn(Request<Body>),
}

#[derive(Clone)]
enum Listed {
    Polling(Arc<Poller>),
    Upgraded,
}

struct Poller {
    handle: PollingHandle,
    /// These headers say what the server allows the page that opened the session.
    cors: HeaderMap,
    /// The server's answer on compression is kept for when the client upgrades.
    extensions: Option<HeaderValue>,
    /// It has one permit, so that one session has one body in memory.
    posting: Semaphore,
}

impl PollingClients {
    pub fn new(
        settings: &Live<config::Proxy>,
        sessions: &Arc<SessionContext>,
        exchanges: &Arc<ExchangeContext>,
        tasks: &TaskTracker,
    ) -> Self {
        Self {
            clients: Mutex::default(),
            settings: settings.clone(),
            sessions: sessions.clone(),
            exchanges: exchanges.clone(),
            tasks: tasks.clone(),
        }
    }

    /// Whether a polling request ends at this edge, which has no protocol of its own.
    pub async fn ends_at_edge(&self, target: &Uri, client: &Client) -> bool {
        match session_id(target) {
            Some(id) => self.clients.lock().contains_key(&*id),
            None => self.exchanges.upstream.origin_is_engine_io(client).await,
        }
    }

    pub async fn respond(
        self: Arc<Self>,
        connection: Arc<Connection>,
        request: Request<Body>,
    ) -> Served {
        if !values(request.uri(), "EIO").any(|version| version == "4") {
            return self.pass_on_or_refuse(request, UNSUPPORTED_VERSION);
        }
        let Some(id) = session_id(request.uri()) else {
            return self.handshake(&connection, request).await;
        };
        let Some(listed) = self.clients.lock().get(&*id).cloned() else {
            #[cfg(feature = "server")]
            if let Some(stream) = self.find_predecessor(&id, &connection).await {
                let clients = &self.exchanges.shutdown.clients;
                let answer = Box::pin(predecessor::forward(stream, &connection, clients, request));
                return Served::Answered(answer.await.unwrap_or_else(|| error(UNKNOWN_SESSION)));
            }
            return self.pass_on_or_refuse(request, UNKNOWN_SESSION);
        };
        Served::Answered(self.serve_listed(listed, &connection, request).await)
    }

    /// Whether polling that cannot end here has to be refused.
    pub fn is_guarded(&self) -> bool {
        let rules = &self.settings.get().rules;
        rules.acts_on_messages() && !rules.observe
    }

    fn pass_on_or_refuse(&self, request: Request<Body>, refusal: (u8, &str)) -> Served {
        if self.is_guarded() { Served::Answered(error(refusal)) } else { Served::PassOn(request) }
    }

    async fn serve_listed(
        &self,
        listed: Listed,
        connection: &Connection,
        request: Request<Body>,
    ) -> Response<Body> {
        connection.mark_playing();
        if websocket::is_offer(request.headers()) {
            return self.upgrade(listed, request);
        }
        let Listed::Polling(poller) = listed else { return error(BAD_REQUEST) };
        let mut response = match *request.method() {
            Method::GET => payload(poller.handle.poll().await),
            Method::POST => self.post(connection, &poller, request.into_body()).await,
            _ => error(BAD_REQUEST),
        };
        response.headers_mut().extend(poller.cors.clone());
        response
    }

    /// A process that an upgrade has replaced may still hold the session.
    #[cfg(feature = "server")]
    async fn find_predecessor(&self, id: &str, connection: &Connection) -> Option<Stream> {
        let predecessors = self.sessions.cluster()?.predecessors();
        Box::pin(predecessors.connect(cluster_name(id), connection.client)).await
    }

    async fn handshake(
        self: Arc<Self>,
        connection: &Arc<Connection>,
        request: Request<Body>,
    ) -> Served {
        let Some(upgrade) = as_upgrade(&request) else {
            return Served::Answered(error(BAD_REQUEST));
        };
        let (head, body) = request.into_parts();
        let opening = relay::open(&self.sessions, Opening::WebSocket(upgrade), connection.client);
        let (opened, cors) = tokio::join!(opening, self.ask_cors(connection, head.clone()));
        let mut response = match opened {
            Ok((mut acceptance, opened)) => {
                let extensions = acceptance.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
                let id = format!("{:032x}", rand::random::<u128>());
                let limit = self.settings.get().rules.limits.message;
                let (peer, handle, ended) = polling::open(id.clone(), limit);
                self.tasks.spawn(opened.run(peer));
                let poller = Poller {
                    handle: handle.clone(),
                    cors: cors.clone(),
                    extensions,
                    posting: Semaphore::new(1),
                };
                self.clone().register(connection, id, poller, ended);

                let mut response = payload(handle.poll().await);
                let own = std::mem::replace(response.headers_mut(), acceptance.headers);
                response.headers_mut().extend(own);
                // Otherwise one connection could open any number of sessions.
                let is_capped = self.settings.get().limits.connections_per_address.is_some();
                if is_capped { last(response) } else { response }
            }
            Err(refusal) => {
                if refusal.status == StatusCode::BAD_REQUEST {
                    if !self.is_guarded() {
                        return Served::PassOn(Request::from_parts(head, body));
                    }
                    tracing::warn!(
                        "a polling client was refused: does the server allow WebSockets?"
                    );
                }
                refuse(refusal)
            }
        };
        response.headers_mut().extend(cors);
        Served::Answered(response)
    }

    /// Which pages may poll is for the server to say, so it is asked as a browser would ask.
    async fn ask_cors(&self, connection: &Arc<Connection>, head: Parts) -> HeaderMap {
        let mut request = Request::from_parts(head, Body::default());
        if !request.headers().contains_key(ORIGIN) {
            return HeaderMap::new();
        }
        *request.method_mut() = Method::OPTIONS;
        request
            .headers_mut()
            .insert(ACCESS_CONTROL_REQUEST_METHOD, HeaderValue::from_static("GET"));
        let answer = plain::start(&self.exchanges, connection, request).await;
        let mut cors = HeaderMap::new();
        for name in [
            ACCESS_CONTROL_ALLOW_ORIGIN,
            ACCESS_CONTROL_ALLOW_CREDENTIALS,
            ACCESS_CONTROL_EXPOSE_HEADERS,
            VARY,
        ] {
            let values = answer.headers().get_all(&name).iter();
            cors.extend(values.map(|value| (name.clone(), detached(value))));
        }
        cors
    }

    /// Lists a session until its client is gone. While it polls, it counts as the connection that
    /// opened it.
    fn register(
        self: Arc<Self>,
        connection: &Connection,
        id: String,
        poller: Poller,
        mut ended: oneshot::Receiver<()>,
    ) {
        let poller = Arc::new(poller);
        let permit = connection.permit.clone();
        self.clients.lock().insert(id.clone(), Listed::Polling(poller.clone()));
        #[cfg(feature = "server")]
        let registration = self.sessions.cluster().map(|cluster| {
            let (this, memory) = (self.clone(), connection.memory.clone());
            cluster.register_for_successors(cluster_name(&id), move |stream, client| {
                let (this, limits) = (this.clone(), this.settings.get().limits);
                let connection = Arc::new(Connection::new(client, None, &memory));
                let respond = move |request| {
                    let served = this.clone().respond(connection.clone(), request);
                    let response = served.map(|served| match served {
                        Served::Answered(response) => response,
                        Served::PassOn(_) => error(UNKNOWN_SESSION),
                    });
                    response.boxed()
                };
                tokio::spawn(predecessor::serve(stream, limits, respond));
            })
        });
        tokio::spawn(async move {
            poller.handle.closed().await;
            drop((poller, permit));
            #[cfg(feature = "server")]
            drop(registration);
            if ended.try_recv() == Err(TryRecvError::Empty) {
                self.clients.lock().insert(id.clone(), Listed::Upgraded);
                let _ = ended.await;
            }
            self.clients.lock().remove(&id);
        });
    }

    async fn post(&self, connection: &Connection, poller: &Poller, body: Body) -> Response<Body> {
        const TOO_LARGE: PeerEvent = PeerEvent::Failed(Reason::MessageTooLarge);
        let limit = self.settings.get().rules.limits.message;
        let permit = poller.posting.try_acquire();
        let reading = async {
            permit.as_ref().map_err(|_| PeerEvent::Failed(Reason::Malformed))?;
            match Payload::read(body, limit, connection).await {
                Ok(Payload::Whole(whole)) => Ok(whole),
                Ok(Payload::Streamed(_)) => Err(TOO_LARGE),
                Err(problem) if problem.status.is_client_error() => Err(polling::GONE),
                Err(_) => Err(PeerEvent::Failed(Reason::Overloaded)),
            }
        };
        let body = tokio::select! {
            body = reading => body,
            () = poller.handle.closed() => return last(error(UNKNOWN_SESSION)),
        };
        match body {
            Ok(whole) => {
                payload(poller.handle.post(whole.bytes.clone()).await.map(|()| "ok".into()))
            }
            Err(end) => {
                let mut response = last(error(BAD_REQUEST));
                if end == TOO_LARGE {
                    *response.status_mut() = StatusCode::PAYLOAD_TOO_LARGE;
                }
                poller.handle.end(end).await;
                response
            }
        }
    }

    fn upgrade(&self, listed: Listed, request: Request<Body>) -> Response<Body> {
        let Some((_, offer)) = Offer::read(request) else { return last(error(BAD_REQUEST)) };
        let settings = self.settings.get();
        let upgrade = PollingUpgrade { listed, timeout: settings.limits.handshake };
        let (response, switch) = offer.accept(upgrade.headers());
        upgrade.start(async move { switch.peer(settings.rules.limits.message).await.ok() });
        response.map(|()| Body::default())
    }

    /// Accepts an upgrade that an edge has sent over its link.
    #[cfg(feature = "server")]
    pub fn upgrade_over_link(&self, target: &Uri) -> Result<(Acceptance, PollingUpgrade), Refusal> {
        let listed = session_id(target).and_then(|id| self.clients.lock().get(&*id).cloned());
        let listed = listed.ok_or_else(|| refusal(UNKNOWN_SESSION))?;
        let settings = self.settings.get();
        let upgrade = PollingUpgrade { listed, timeout: settings.limits.handshake };
        Ok((
            Acceptance { headers: upgrade.headers(), terms: Some(settings.rules.terms()) },
            upgrade,
        ))
    }
}

/// A polling session whose client has asked for a WebSocket.
pub(super) struct PollingUpgrade {
    listed: Listed,
    timeout: Duration,
}

impl PollingUpgrade {
    fn headers(&self) -> HeaderMap {
        let Listed::Polling(poller) = &self.listed else { return HeaderMap::new() };
        poller.extensions.iter().map(|agreed| (SEC_WEBSOCKET_EXTENSIONS, agreed.clone())).collect()
    }

    /// Moves the session to the socket, if the client goes through with the upgrade.
    pub fn start(self, socket: impl Future<Output = Option<Box<dyn Peer>>> + Send + 'static) {
        let upgrade = async move {
            let socket = socket.await?;
            let mut unwanted = match self.listed {
                Listed::Polling(poller) => poller.handle.upgrade(socket).await.err()?,
                Listed::Upgraded => socket,
            };
            unwanted.send(Frame::Close(Close::Plain));
            poll_fn(|cx| unwanted.poll_flush(cx)).await;
            Some(())
        };
        tokio::spawn(tokio::time::timeout(self.timeout, upgrade));
    }
}

/// Whether this is a polling request, or the upgrade of a polling session. A preflight is the
/// server's to answer.
pub(super) fn is_for_polling(request: &Request<Body>) -> bool {
    let is_poll = values(request.uri(), "transport").any(|value| value == "polling");
    request.method() != Method::OPTIONS && (is_poll || is_upgrade(request.uri()))
}

pub(super) fn is_upgrade(target: &Uri) -> bool {
    values(target, "transport").any(|value| value == "websocket") && session_id(target).is_some()
}

/// Builds the request that the client would have made had it started on a WebSocket.
fn as_upgrade(request: &Request<Body>) -> Option<Upgrade> {
    if request.method() != Method::GET {
        return None;
    }
    let uri = request.uri();
    let is_transport = |pair: &str| pairs(pair).any(|(name, _)| name == "transport");
    let query = uri.query()?.split('&');
    let query: Vec<_> =
        query.map(|pair| if is_transport(pair) { "transport=websocket" } else { pair }).collect();
    let target = format!("{}?{}", uri.path(), query.join("&")).parse().ok()?;
    // What the client will offer when it upgrades is not known yet.
    let mut headers = request.headers().clone();
    headers.insert(SEC_WEBSOCKET_EXTENSIONS, BROWSER_OFFER);
    Some(Upgrade { target, headers })
}

/// `None` is the answer of a session that has left polling.
fn payload(body: Option<Bytes>) -> Response<Body> {
    body.map_or(error(UNKNOWN_SESSION), |body| {
        refuse(answer(StatusCode::OK, "text/plain; charset=UTF-8", body))
    })
}

fn error(error: (u8, &str)) -> Response<Body> {
    refuse(refusal(error))
}

fn refusal((code, message): (u8, &str)) -> Refusal {
    let body = serde_json::json!({ "code": code, "message": message });
    answer(StatusCode::BAD_REQUEST, "application/json", body.to_string().into())
}

fn answer(status: StatusCode, content_type: &'static str, body: Bytes) -> Refusal {
    let headers = [
        (CONTENT_TYPE, content_type),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    Refusal { status, headers: headers.into_iter().collect(), body }
}

#[cfg(feature = "server")]
fn cluster_name(id: &str) -> Digest {
    Digest::of(["polling", id])
}

fn session_id(uri: &Uri) -> Option<Cow<'_, str>> {
    values(uri, "sid").find(|id| !id.is_empty())
}

fn values<'a>(uri: &'a Uri, wanted: &str) -> impl Iterator<Item = Cow<'a, str>> {
    let query = pairs(uri.query().unwrap_or_default());
    query.filter(move |(name, _)| name == wanted).map(|(_, value)| value)
}

fn pairs(query: &str) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(query.as_bytes())
}

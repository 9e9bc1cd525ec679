//! Serves one client's HTTP connection: plain requests, and the upgrade that ends it.

mod body;
mod exchange;
mod forward;
mod guarded;
mod keys;
mod patience;
mod polling;
mod recording;

use std::{
    convert::Infallible,
    net::IpAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{CONNECTION, SEC_WEBSOCKET_VERSION},
};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;

use self::exchange::Exchange;
pub(super) use self::{body::Body, polling::Pollers};
use super::{Client, Problem, Service, gate::Seat, listener::Rejection, session, upstream::Pool};
use crate::{
    message::{Opening, Reason, Refusal},
    transport::{
        Stream, close_gently,
        http::{is_plainly_framed, server},
        websocket::{self, Offer},
    },
};

/// Longer than the minute for which balancers keep an idle connection, so that they close first.
const KEEP_ALIVE: Duration = Duration::from_secs(75);
/// What hyper buffers in each direction, unless a request's head may be longer.
const BUFFER: usize = 64 * 1024;

struct Connection {
    service: Arc<Service>,
    client: Client,
    seat: Option<Arc<Seat>>,
    /// On an edge, this client's streams to the origin.
    pool: Arc<Pool>,
    /// It came while memory was tight, so it is served only if it is a player's return.
    is_surplus: bool,
    has_spoken: AtomicBool,
    is_upgrading: AtomicBool,
}

/// Serves a stream that came over a link, to its end.
pub async fn serve(service: Arc<Service>, stream: Stream, client: Client) {
    serve_seated(service, stream, client, None).await;
}

pub(super) async fn serve_seated(
    service: Arc<Service>,
    stream: Stream,
    client: Client,
    seat: Option<Arc<Seat>>,
) {
    let limits = service.settings().limits;
    let _charge = service.memory.charge(body::OVERHEAD);
    let connection = Arc::new(Connection {
        service: service.clone(),
        client,
        seat,
        pool: Arc::default(),
        is_surplus: service.memory.is_tight(),
        has_spoken: AtomicBool::new(false),
        is_upgrading: AtomicBool::new(false),
    });
    let handler = service_fn(|request| connection.respond(request).map(Ok::<_, Infallible>));
    // A link may be down for longer than any of these times, and has limits of its own.
    let mut serving = server()
        .max_header_size(limits.headers)
        .max_buf_size(limits.headers.max(BUFFER))
        .header_read_timeout((!client.linked).then_some(KEEP_ALIVE))
        .serve_connection(TokioIo::new(stream), handler)
        .with_upgrades();
    let mut first_request = pin!(tokio::time::sleep(limits.handshake));
    // A connection that comes during a drain is served, since it may be a player's return.
    let mut before_drain = !service.draining.is_cancelled();
    let _work = before_drain.then(|| service.tasks.token());
    let mut draining = pin!(service.draining.cancelled());
    let served = loop {
        let silent = || !client.linked && !connection.has_spoken.load(Relaxed);
        tokio::select! {
            biased;
            served = &mut serving => break served,
            () = &mut first_request, if silent() => if silent() {
                return Rejection::HandshakeTime.count(client.address);
            },
            () = &mut draining, if before_drain => {
                before_drain = false;
                if !connection.is_upgrading.load(Relaxed) {
                    std::pin::Pin::new(&mut serving).graceful_shutdown();
                }
            }
        }
    };
    // An early refusal leaves the rest of its request unread.
    let was_answered = served.err().is_none_or(|error| error.is_parse());
    if let Some(parts) = serving.into_parts().filter(|_| was_answered) {
        close_gently(parts.io.into_inner());
    }
}

impl Connection {
    /// Not `async`: hyper drops the future unpolled if the client has left, and a keyed request has
    /// to start all the same.
    fn respond(self: &Arc<Self>, request: Request<Incoming>) -> BoxFuture<'static, Response<Body>> {
        self.has_spoken.store(true, Relaxed);
        let is_upgrade = websocket::is_offer(request.headers());
        self.is_upgrading.store(is_upgrade, Relaxed);
        match self.admit(&request) {
            Err(problem) => std::future::ready(last(refuse(problem))).boxed(),
            Ok(address) if polling::claims(&self.service, &request) => {
                polling::respond(self.clone(), address, request).boxed()
            }
            Ok(_) if is_upgrade => {
                let upgrade = self.clone().upgrade(request);
                upgrade.map(|answer| answer.unwrap_or_else(|refusal| last(refuse(refusal)))).boxed()
            }
            Ok(address) => Exchange::start(self.clone(), address, request),
        }
    }

    /// The address that the request is from.
    fn admit(&self, request: &Request<Incoming>) -> Result<IpAddr, Problem> {
        if request.method() == Method::CONNECT {
            let detail = "The sidecar opens no tunnels.";
            return Err(Problem::refused(StatusCode::NOT_IMPLEMENTED, "malformed", detail));
        }
        if !is_plainly_framed(request.headers()) {
            let detail = "The only Transfer-Encoding of a request is `chunked`.";
            return Err(Problem::refused(StatusCode::NOT_IMPLEMENTED, "malformed", detail));
        }
        let settings = self.service.settings();
        let address = self.client.behind_proxies(request.headers(), &settings.trusted);
        let most = settings.limits.connections_per_address;
        if address != self.client.address.ip()
            && self.seat.as_ref().is_some_and(|seat| !seat.assign(address, most))
        {
            Rejection::ConnectionsPerAddress.count(self.client.address);
            return Err(Reason::Overloaded.into());
        }
        Ok(address)
    }

    async fn upgrade(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Refusal> {
        let (upgrade, offer) = Offer::read(request).map_err(|_| {
            let detail = "This is not a valid request for a WebSocket of version 13.";
            let mut refusal =
                Refusal::from(Problem::refused(StatusCode::BAD_REQUEST, "malformed", detail));
            refusal.headers.insert(SEC_WEBSOCKET_VERSION, 13.into());
            refusal
        })?;
        let opening = Opening::WebSocket(upgrade);
        let (acceptance, opened) = session::open(&self.service, opening, self.client).await?;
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

fn refuse(refusal: impl Into<Refusal>) -> Response<Body> {
    let Refusal { status, headers, body } = refusal.into();
    let mut response = Response::new(body::full(body));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

/// Closes the connection after this response.
fn last(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

//! Serves one client's HTTP connection: plain requests, and the upgrade that ends it.

mod body;
mod caller;
mod dispatch;
mod exchange;
mod forward;
mod guarded;
mod keys;
mod patience;
mod polling;
mod recording;
mod toll;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderValue, Response, StatusCode, header::CONNECTION};
use tokio::time::{sleep, timeout};

use self::exchange::Exchange;
pub(super) use self::{body::Body, polling::Pollers, toll::pay_for_upgrade};
use super::{Client, Service, gate::Seat, listener::Rejection, memory::Charge, upstream::Pool};
use crate::{
    message::{Reason, Refusal},
    transport::{Stream, http::Inbound},
};

/// Longer than the minute for which balancers keep an idle connection, so that they close first.
const KEEP_ALIVE: Duration = Duration::from_secs(75);
/// How long a client may lag behind its response while memory is tight.
const LAG: Duration = Duration::from_secs(2);
/// What a connection counts for between requests, and with one under way.
const RESTING: usize = 2 * 1024;
const BUSY: usize = 64 * 1024;

struct Connection {
    service: Arc<Service>,
    client: Client,
    seat: Option<Arc<Seat>>,
    /// On an edge, this client's streams to the origin.
    pool: Arc<Pool>,
    /// A drain waits for it, and ends it. One that comes during a drain may be a player's return.
    is_older_than_drain: bool,
    /// It has been served before, so the last of the memory is for it too.
    is_playing: AtomicBool,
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
    let is_older_than_drain = !service.draining.is_cancelled();
    let _work = is_older_than_drain.then(|| service.tasks.token());
    let mut charge = service.memory.charge(0);
    let (pool, is_playing) = Default::default();
    let connection =
        Arc::new(Connection { service, client, seat, pool, is_older_than_drain, is_playing });
    let mut inbound = Inbound::new(stream, limits.headers);
    let (mut patience, mut overdue) = (limits.handshake, Rejection::HandshakeTime);
    loop {
        // A link may be down for longer than any such time, and has limits of its own.
        let time = if client.linked { Duration::MAX } else { patience };
        let head = timeout(time, connection.await_head(&mut inbound, &mut charge)).await;
        match head.unwrap_or(Err(overdue)) {
            Ok(()) => {}
            Err(Rejection::Gone) => return inbound.close(),
            Err(rejection) => return rejection.count(client.address),
        }
        charge.set(BUSY + inbound.buffered_bytes());
        // Boxed, so that a resting connection's task has no room for hyper.
        let serving = Box::pin(
            inbound.serve(|request| connection.respond(request), || connection.bear_lag()),
        );
        let Some(rested) = serving.await else { return };
        (inbound, patience, overdue) = (rested, KEEP_ALIVE, Rejection::Gone);
        charge.set(RESTING + inbound.buffered_bytes());
        connection.is_playing.store(true, Relaxed);
    }
}

impl Connection {
    async fn await_head(
        &self,
        inbound: &mut Inbound,
        charge: &mut Charge,
    ) -> Result<(), Rejection> {
        while !inbound.has_head() {
            if inbound.buffered_bytes() > 0 {
                charge.set(RESTING + inbound.buffered_bytes());
                if !self.has_room() {
                    return Err(Rejection::Memory);
                }
            }
            tokio::select! {
                biased;
                read = inbound.read() => read.map_err(|_| Rejection::Gone)?,
                () = self.service.draining.cancelled(), if self.is_older_than_drain => {
                    return Err(Rejection::Gone);
                }
            }
        }
        Ok(())
    }

    /// A client that falls behind its response keeps hyper's buffers full, until they are needed.
    async fn bear_lag(&self) {
        loop {
            sleep(LAG).await;
            let _room_for_a_newcomer = self.service.memory.charge(2 * BUSY);
            if self.service.memory.is_tight() {
                return Rejection::Memory.count(self.client.address);
            }
        }
    }

    /// Why a plain request may not start.
    fn objection(&self) -> Option<Reason> {
        let draining = self.service.draining.is_cancelled().then_some(Reason::ShuttingDown);
        draining.or((!self.has_room()).then_some(Reason::Overloaded))
    }

    fn has_room(&self) -> bool {
        let memory = &self.service.memory;
        !memory.is_tight() || self.is_playing.load(Relaxed) && !memory.is_full()
    }

    /// Tells the client in time that a drain will close this connection.
    fn mark_if_last(&self, response: Response<Body>) -> Response<Body> {
        let is_last = self.is_older_than_drain
            && self.service.draining.is_cancelled()
            && response.status() != StatusCode::SWITCHING_PROTOCOLS;
        if is_last { last(response) } else { response }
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

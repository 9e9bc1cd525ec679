//! Serves one client's HTTP connection: plain requests, and the upgrade that ends it.

mod admission;
mod alias;
mod body;
mod cors;
mod dispatch;
mod exchange;
mod forward;
mod observe;
mod patience;
mod plain;
mod polling;
mod recording;
mod relay;
mod replies;
mod tunnel;

use std::{
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use futures_util::FutureExt;
use http::{HeaderValue, Response, header::CONNECTION};
use parking_lot::Mutex;
use tokio::time::sleep;

use self::replies::{Replies, Watched};
pub(crate) use self::{admission::admit_upgrade, cors::Cors, polling::Pollers};
use crate::{
    accept::Rejection,
    app::Service,
    limits::{Account, Charge, ConnectionPermit, Seniority},
    message::{Digest, Reason, Refusal},
    net::{
        Client, Stream,
        http::{BUFFER, Body, Inbound, Phase},
    },
    rules::ConnectionEnd,
    upstream::Pool,
};

/// Longer than the minute for which balancers keep an idle connection, so that they close first.
const KEEP_ALIVE: Duration = Duration::from_secs(75);
/// How long a client may lag behind its response while memory is tight.
const LAG: Duration = Duration::from_secs(2);
/// A connection counts for this much more while a request is in flight.
const IN_FLIGHT_MEMORY: usize = 44 * 1024;

struct Connection {
    service: Arc<Service>,
    client: Client,
    /// The client that its memory is charged to. A balancer's connection changes hands.
    address: Mutex<IpAddr>,
    permit: Option<Arc<ConnectionPermit>>,
    /// On an edge, this client's streams to the origin.
    pool: Arc<Pool>,
    /// It has been served before, so the last of the memory is for it too.
    is_playing: AtomicBool,
    replies: Arc<Replies>,
}

/// Serves a stream that came over a link, to its end.
pub async fn serve(service: Arc<Service>, stream: Stream, client: Client) {
    serve_counted(service, stream, client, None).await;
}

pub(crate) async fn serve_counted(
    service: Arc<Service>,
    stream: Stream,
    client: Client,
    permit: Option<Arc<ConnectionPermit>>,
) {
    let (pool, is_playing) = (Pool::new(&service.memory), AtomicBool::new(false));
    let address = Mutex::new(client.address.ip());
    let connection = Arc::new(Connection {
        service,
        client,
        address,
        permit,
        pool,
        is_playing,
        replies: Arc::default(),
    });
    let stream = connection.watch_end(stream);
    if let Err(rejection) = connection.run(stream).await {
        rejection.count(client.address);
    }
}

impl Connection {
    async fn run(self: Arc<Self>, stream: Stream) -> Result<(), Rejection> {
        let (service, limits) = (&self.service, self.service.settings().limits);
        // A drain waits for the connections that are older than it, and ends them. One that comes
        // during a drain may be a player's return.
        let is_older_than_drain = !service.draining.is_cancelled();
        let _work = is_older_than_drain.then(|| service.tasks.token());
        let mut drain = pin!(service.draining.cancelled().fuse());
        // A link may be down for longer than either timeout, and has limits of its own.
        let (handshake_timeout, idle_timeout) = if self.client.linked {
            (Duration::MAX, None)
        } else {
            (limits.handshake, Some(KEEP_ALIVE))
        };
        let mut first_head = pin!(sleep(handshake_timeout));

        let connection = self.clone();
        let respond = move |request| connection.respond_with_cors(request);
        let mut inbound = tokio::select! {
            biased;
            inbound = Inbound::accept(stream, limits.headers, idle_timeout, respond) => {
                inbound.map_err(|_| Rejection::Gone)?
            }
            () = &mut drain, if is_older_than_drain => return Ok(()),
            () = &mut first_head => return Err(Rejection::HandshakeTime),
        };

        let mut charge = self.charge(0);
        let (mut has_had_request, mut slow_reader) = (false, None);
        let ended = poll_fn(|cx| {
            if let Poll::Ready(result) = inbound.poll(cx) {
                return Poll::Ready(Ok(result));
            }
            if is_older_than_drain && drain.as_mut().poll(cx).is_ready() {
                inbound.disable_keep_alive();
                cx.waker().wake_by_ref();
            }
            let phase = inbound.phase();
            let is_in_flight = matches!(phase, Phase::InFlight | Phase::Blocked);
            charge.assign(*self.address.lock());
            charge.set(inbound.buffered_bytes() + if is_in_flight { IN_FLIGHT_MEMORY } else { 0 });
            has_had_request |= phase != Phase::PartialHead;
            if phase != Phase::Blocked {
                slow_reader = None;
            }
            match phase {
                Phase::Idle => self.is_playing.store(true, Relaxed),
                Phase::PartialHead if !self.make_room() => {
                    return Poll::Ready(Err(Rejection::Memory));
                }
                Phase::PartialHead if !has_had_request => {
                    return first_head.as_mut().poll(cx).map(|()| Err(Rejection::HandshakeTime));
                }
                Phase::PartialHead | Phase::InFlight => {}
                Phase::Blocked => {
                    let wait = slow_reader.get_or_insert_with(|| self.memory_needed().boxed());
                    return wait.poll_unpin(cx).map(|()| Err(Rejection::Memory));
                }
            }
            Poll::Pending
        });
        match ended.await {
            Ok(result) => inbound.close(result),
            Err(rejection) => {
                if inbound.phase() == Phase::Blocked {
                    inbound.reset();
                }
                return Err(rejection);
            }
        }
        Ok(())
    }

    /// Follows the stream to its end, where that shows whether the client saw its last replies.
    fn watch_end(&self, stream: Stream) -> Stream {
        let settings = self.service.settings();
        if settings.is_edge() {
            // The origin judges by how the streams to it end. Unless they are closed, they abort.
            let pool = self.pool.clone();
            return Box::new(Watched::new(stream, self.client.secure, move |end| {
                if end == ConnectionEnd::Orderly {
                    pool.close_idle();
                }
            }));
        }
        if !settings.http.awaits_deliveries() {
            return stream;
        }
        // Some balancers reset their connections as a matter of course.
        let is_balancer =
            !self.client.linked && settings.trusted.contains(self.client.address.ip());
        let replies = self.replies.clone();
        Box::new(Watched::new(stream, self.client.secure, move |end| {
            replies.connection_ended(if is_balancer { ConnectionEnd::Orderly } else { end });
        }))
    }

    /// A client that falls behind its response keeps hyper's buffers full, until they are needed.
    async fn memory_needed(&self) {
        loop {
            sleep(LAG).await;
            let _room_for_a_newcomer = self.charge(2 * BUFFER);
            if !self.service.memory.has_room(*self.address.lock(), Seniority::Newcomer) {
                return;
            }
        }
    }

    /// Why a plain request may not start.
    fn objection(&self) -> Option<Reason> {
        let draining = self.service.draining.is_cancelled().then_some(Reason::ShuttingDown);
        draining.or((!self.make_room()).then_some(Reason::Overloaded))
    }

    fn make_room(&self) -> bool {
        let is_playing = self.is_playing.load(Relaxed);
        let seniority = if is_playing { Seniority::Playing } else { Seniority::Newcomer };
        self.service.memory.make_room(*self.address.lock(), seniority)
    }

    fn charge(&self, bytes: usize) -> Charge {
        self.service.memory.charge(*self.address.lock(), bytes)
    }

    /// Who is charged for a request from `address`, in the store and in the dead letters.
    fn account(&self, address: IpAddr, player: Option<Digest>) -> Account {
        Account::new(SocketAddr::new(address, self.client.address.port()), player)
    }
}

fn refuse(refusal: impl Into<Refusal>) -> Response<Body> {
    let Refusal { status, headers, body } = refusal.into();
    let mut response = Response::new(body::full(body));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    if status.is_client_error() || status.is_server_error() {
        response.extensions_mut().insert(cors::OwnError);
    }
    response
}

/// Closes the connection after this response.
fn last(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

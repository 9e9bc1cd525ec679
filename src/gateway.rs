//! Serves clients' HTTP connections: plain requests, long-polling, and upgrades.

mod alias;
mod body;
mod client_stream;
mod connection;
mod cors;
mod dispatch;
mod forward;
#[cfg(not(feature = "server"))]
mod library;
mod polling;
mod request;
mod response;
#[cfg(feature = "server")]
mod server;
mod summary;
mod timeout;
mod to_origin;
mod tunnel;

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use futures_util::FutureExt;
use tokio::time::sleep;

#[cfg(not(feature = "server"))]
use self::library as plain;
pub(crate) use self::request::ExchangeContext;
#[cfg(feature = "server")]
use self::server::{edge_channel::EdgeChannel, plain};
use self::{connection::Connection, dispatch::Dispatcher, response::last_unless_switching};
use crate::{
    accept::Rejection,
    config::{self, Live},
    limits::{ConnectionPermit, Memory},
    net::{
        Client, Shutdown, Stream,
        http::{Inbound, Phase},
    },
    relay::SessionContext,
};
#[cfg(feature = "server")]
use crate::{
    carrier::{NewChannel, Origin},
    message::{Opening, Problem},
    net::{PeerStream, Via},
};

/// A connection counts for this much more while a request is in flight.
const IN_FLIGHT_MEMORY: usize = 44 * 1024;

/// Keeps each connection within its timeouts and its memory, and ends it in a drain.
pub struct Gateway {
    settings: Live<config::Proxy>,
    memory: Arc<Memory>,
    shutdown: Shutdown,
    #[cfg(feature = "server")]
    exchanges: Arc<ExchangeContext>,
    dispatcher: Arc<Dispatcher>,
}

impl Gateway {
    pub(crate) fn new(
        settings: &Live<config::Proxy>,
        sessions: Arc<SessionContext>,
        exchanges: ExchangeContext,
        #[cfg(feature = "server")] origin: Origin,
        memory: &Arc<Memory>,
        shutdown: &Shutdown,
    ) -> Self {
        let exchanges = Arc::new(exchanges);
        Self {
            #[cfg(feature = "server")]
            exchanges: exchanges.clone(),
            settings: settings.clone(),
            memory: memory.clone(),
            shutdown: shutdown.clone(),
            dispatcher: Arc::new(Dispatcher::new(
                settings,
                sessions,
                exchanges,
                #[cfg(feature = "server")]
                origin,
                &shutdown.tasks,
            )),
        }
    }

    /// Serves a connection until it ends or switches protocols.
    pub async fn serve(
        self: Arc<Self>,
        stream: Stream,
        client: Client,
        permit: Option<Arc<ConnectionPermit>>,
    ) {
        self.serve_connection(Arc::new(Connection::new(client, permit, &self.memory)), stream)
            .await;
    }

    async fn serve_connection(&self, connection: Arc<Connection>, stream: Stream) {
        let address = connection.client.address;
        let stream = connection.watch_end(stream, &self.settings.get());
        if let Err(rejection) = self.run(connection, stream).await {
            rejection.count(address);
        }
    }

    /// Serves a connection that an edge has opened over its link.
    #[cfg(feature = "server")]
    pub(crate) async fn serve_channel(
        self: Arc<Self>,
        channel: NewChannel,
        opening: Opening,
        client: Client,
    ) {
        if client.via == Via::Page {
            // The page would have written the headers, and a server may take them for the browser's.
            let detail = "A browser's link carries only the session that it was made for.";
            channel
                .refuse(Problem::refused(http::StatusCode::FORBIDDEN, "malformed", detail).into());
        } else if opening == Opening::Http {
            let mut connection = Connection::new(client, None, &self.memory);
            let last_reply = connection.last_reply.insert(Arc::default()).clone();
            let channel = EdgeChannel::accept(channel, &self.exchanges, last_reply);
            let stream = Box::new(PeerStream::new(Box::new(channel)));
            self.serve_connection(Arc::new(connection), stream).await;
        } else {
            let sockets = &self.dispatcher.carriers.sockets;
            sockets.answer(channel, sockets.open(opening, client).await);
        }
    }

    async fn run(&self, connection: Arc<Connection>, stream: Stream) -> Result<(), Rejection> {
        let (shutdown, limits) = (&self.shutdown, self.settings.get().limits);
        // A drain waits for the connections that are older than it, and ends them. One that comes
        // during a drain may be a player's return.
        let is_older_than_drain = !shutdown.draining.is_cancelled();
        let _work = is_older_than_drain.then(|| shutdown.tasks.token());
        let mut drain = pin!(shutdown.draining.cancelled().fuse());
        // A link may be down for longer than either timeout, and has limits of its own.
        let (handshake_timeout, idle_timeout) = if connection.client.is_linked() {
            (Duration::MAX, None)
        } else {
            (limits.handshake, Some(limits.idle))
        };
        let mut first_head = pin!(sleep(handshake_timeout));

        let (dispatcher, handler) = (self.dispatcher.clone(), connection.clone());
        let stage = shutdown.clone();
        let respond = move |request| {
            let response = dispatcher.respond(&handler, request);
            // Closing an idle connection would race with its next request, so the client is told.
            if stage.is_leaving() { response.map(last_unless_switching).boxed() } else { response }
        };
        let mut inbound = tokio::select! {
            biased;
            inbound = Inbound::accept(stream, limits.headers, idle_timeout, respond) => {
                inbound.map_err(|_| Rejection::Gone)?
            }
            () = &mut drain, if is_older_than_drain => return Ok(()),
            () = &mut first_head => return Err(Rejection::HandshakeTime),
        };

        let mut charge = connection.charge(0);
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
            charge.assign(connection.address());
            charge.set(inbound.buffered_bytes() + if is_in_flight { IN_FLIGHT_MEMORY } else { 0 });
            has_had_request |= phase != Phase::PartialHead;
            if phase != Phase::Blocked {
                slow_reader = None;
            }
            match phase {
                Phase::Idle => connection.mark_playing(),
                Phase::PartialHead if !connection.make_room() => {
                    return Poll::Ready(Err(Rejection::Memory));
                }
                Phase::PartialHead if !has_had_request => {
                    return first_head.as_mut().poll(cx).map(|()| Err(Rejection::HandshakeTime));
                }
                Phase::PartialHead | Phase::InFlight => {}
                Phase::Blocked => {
                    let wait =
                        slow_reader.get_or_insert_with(|| connection.memory_needed().boxed());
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
}

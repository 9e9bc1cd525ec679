//! Takes a new carrier through its handshakes and its hello, to the link that it belongs to.

use std::{
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{TryRng, rngs::SysRng};
use rustls::ServerConfig;
use tokio::{io::Interest, net::TcpStream, sync::mpsc, time::timeout};

use super::{
    forward,
    state::{Arrival, Command, OriginState, Remote, next_packet},
    task,
};
use crate::{
    accept::Rejection,
    carrier::limits::{PACKET_LIMIT, link_limits},
    cluster::{Cluster, Registration},
    host,
    limits::{ConnectionPermit, Seniority},
    link::{self, Carrier, Hello, LinkParams, OriginLink, Secret},
    message::{Digest, Frame, Message},
    net::{Client, ForwardedClient, Stream, Via, quic, tls, websocket},
};

/// How long a restarted edge waits for the server to be told that its last sessions are over.
const ABANDON_TIME: Duration = Duration::from_secs(1);

pub async fn over_tcp(
    state: Arc<OriginState>,
    tls: Arc<ServerConfig>,
    mut socket: TcpStream,
    address: SocketAddr,
    permit: Arc<ConnectionPermit>,
) -> Result<Arrival, Rejection> {
    let (address, dialled) = state.context.acceptor.identify(&mut socket, address, &permit).await?;
    // A dial that its edge gave up while it waited is not worth a handshake.
    if socket.ready(Interest::READABLE).await.ok().is_none_or(|ready| ready.is_read_closed()) {
        return Err(Rejection::Gone);
    }
    let stream = tls::accept(tls, socket).await.map_err(|_| Rejection::Tls)?;
    let is_certified = stream.get_ref().1.peer_certificates().is_some();
    let upgraded = websocket::accept(Box::new(stream), PACKET_LIMIT).await;
    let (_, peer) = upgraded.map_err(|_| Rejection::Gone)?;
    let client = Client::new(address, dialled, Via::Edge);
    Ok(Arrival {
        carrier: Carrier::Tcp,
        peer,
        remote: Remote { client, is_certified, address: None },
        permit,
        first_session: None,
    })
}

pub async fn over_udp(
    state: Arc<OriginState>,
    (dialled, via): (SocketAddr, Via),
    incoming: quic::Incoming,
    acceptor: quic::Acceptor,
    permit: Arc<ConnectionPermit>,
) -> Result<Arrival, Rejection> {
    let address = incoming.address();
    let quic::Accepted { peer, is_certified, remote_addr } =
        incoming.accept(acceptor).await.map_err(|_| Rejection::Tls)?;
    let settings = state.context.settings.get();
    let is_counted = !settings.trusted.contains(address.ip());
    if is_counted && !permit.assign(address.ip(), settings.limits.connections_per_address) {
        return Err(Rejection::ConnectionsPerAddress);
    }
    let client = Client::new(address, dialled, via);
    let remote = Remote { client, is_certified, address: Some(remote_addr) };
    Ok(Arrival { carrier: Carrier::Udp, peer, remote, permit, first_session: None })
}

pub async fn serve(
    state: Arc<OriginState>,
    address: SocketAddr,
    handshake: impl Future<Output = Result<Arrival, Rejection>>,
) {
    let admitted = async { greet(&state, handshake.await?).await };
    let admitted = timeout(state.context.settings.get().limits.handshake, admitted).await;
    if let Err(rejection) = admitted.unwrap_or(Err(Rejection::HandshakeTime)) {
        rejection.count(address);
    }
}

/// A rejection may be lost, so each hello gets one until the edge hangs up.
async fn greet(state: &Arc<OriginState>, mut arrival: Arrival) -> Result<(), Rejection> {
    let mut first_hello = arrival.first_session.as_ref().map(|session| session.hello);
    loop {
        let hello = match first_hello.take() {
            Some(hello) => Ok(hello),
            None => {
                Hello::decode(&next_packet(&mut *arrival.peer).await.ok_or(Rejection::Gone)?.bytes)
            }
        };
        let found = match hello {
            Ok(hello) => {
                let _ = timeout(ABANDON_TIME * 2, forward::abandon(state, &hello, &arrival.remote))
                    .await;
                if let Some(holder) =
                    forward::greet(state, hello.resume, &hello, &arrival.remote, arrival.carrier)
                        .await?
                {
                    tokio::spawn(forward::relay(arrival, holder));
                    return Ok(());
                }
                find_link(state, &hello, arrival.remote.client.address.ip())
                    .await
                    .map(|link| (link, hello))
            }
            Err(rejection) => Err(rejection),
        };
        match found {
            Ok((link, hello)) => {
                let attach = Command::Attach(Box::new((hello, arrival)));
                return link.send(attach).await.map_err(|_| Rejection::Gone);
            }
            Err(rejection) => {
                arrival.first_session = None;
                arrival.peer.send(Frame::Data(Message::binary(rejection.encode())));
                poll_fn(|cx| arrival.peer.poll_flush(cx)).await;
            }
        }
    }
}

async fn find_link(
    state: &Arc<OriginState>,
    hello: &Hello,
    address: IpAddr,
) -> Result<mpsc::Sender<Command>, link::Rejection> {
    let abandoned = state.directory.lock().abandoned(hello).cloned();
    if let Some(link) = abandoned
        && link.send(Command::Abandon).await.is_ok()
    {
        let _ = timeout(ABANDON_TIME, link.closed()).await;
    }

    let settings = state.context.settings.get();
    let new_link = |count| {
        // A link that is worth keeping has a connection or a session.
        let most = settings.limits.connections.saturating_add(settings.limits.sessions);
        if count >= most || !state.context.memory.make_room(address, Seniority::Newcomer) {
            return None;
        }
        let mut secret = Secret([0; 16]);
        SysRng.try_fill_bytes(&mut secret.0).ok()?;
        let (limits, hold) = (link_limits(&settings), settings.rules.hold);
        Some(LinkParams { secret, seed: rand::random(), limits, hold })
    };
    let is_replica = state.context.cluster.as_deref().is_some_and(Cluster::has_others);
    let directory = &mut *state.directory.lock();
    let keep = |end: OriginLink| task::spawn(state, register(state, end.name()), end, address);
    host::find_link(directory, (hello, Instant::now()), is_replica, new_link, keep)
}

/// Lets other processes find a link. `None` if there can be none.
fn register(state: &Arc<OriginState>, link: Digest) -> Option<Registration> {
    let (cluster, state) = (state.context.cluster.as_ref()?, state.clone());
    Some(cluster.register(link, move |stream, forwarded: ForwardedClient| {
        let handshake = receive(state.clone(), stream, forwarded);
        tokio::spawn(serve(state.clone(), forwarded.client.address, handshake));
    }))
}

async fn receive(
    state: Arc<OriginState>,
    stream: Stream,
    forwarded: ForwardedClient,
) -> Result<Arrival, Rejection> {
    let permit = state.context.acceptor.admit(forwarded.client.address).ok_or(Rejection::Gone)?;
    let (_, peer) = websocket::accept(stream, PACKET_LIMIT).await.map_err(|_| Rejection::Gone)?;
    let carrier = if forwarded.lossy { Carrier::Udp } else { Carrier::Tcp };
    Ok(Arrival {
        carrier,
        peer,
        remote: Remote {
            client: forwarded.client,
            is_certified: forwarded.is_certified,
            address: None,
        },
        permit,
        first_session: None,
    })
}

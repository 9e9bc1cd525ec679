//! Takes a new carrier through its handshakes and its hello, to the link that it belongs to.

use std::{
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{TryRng, rngs::SysRng};
use tokio::{io::Interest, net::TcpStream, sync::mpsc, time::timeout};

use super::{
    Hub, elsewhere,
    task::{self, Arrival, Command, Place},
};
use crate::{
    accept::Rejection,
    carrier::{PACKET_LIMIT, limits},
    limits::{ConnectionPermit, Seniority},
    link::{self, Carrier, Hello, LinkParams, Secret},
    message::{Frame, Message, PeerEvent},
    net::{Client, Peer, quic, tls, websocket},
};

/// How long a restarted edge waits for the server to be told that its last sessions are over.
const ABANDON_TIME: Duration = Duration::from_secs(1);

pub async fn over_tcp(
    hub: Arc<Hub>,
    mut socket: TcpStream,
    address: SocketAddr,
    permit: Arc<ConnectionPermit>,
) -> Result<Arrival, Rejection> {
    let (address, dialled) = hub.context.acceptor.identify(&mut socket, address, &permit).await?;
    // A dial that its edge gave up while it waited is not worth a handshake.
    if socket.ready(Interest::READABLE).await.ok().is_none_or(|ready| ready.is_read_closed()) {
        return Err(Rejection::Gone);
    }
    let stream = tls::accept(hub.context.tls.get(), socket).await.map_err(|_| Rejection::Tls)?;
    let is_certified = stream.get_ref().1.peer_certificates().is_some();
    let upgraded = websocket::accept(Box::new(stream), PACKET_LIMIT).await;
    let (_, peer) = upgraded.map_err(|_| Rejection::Gone)?;
    let client = Client { address, dialled, secure: false, linked: true, first_address: None };
    Ok(Arrival {
        carrier: Carrier::Tcp,
        peer,
        place: Place::new(client, is_certified, None),
        permit,
    })
}

pub async fn over_udp(
    hub: Arc<Hub>,
    incoming: quic::Incoming,
    acceptor: quic::Acceptor,
    permit: Arc<ConnectionPermit>,
) -> Result<Arrival, Rejection> {
    let address = incoming.address();
    let datagrams = incoming.accept(acceptor).await.map_err(|_| Rejection::Tls)?;
    let settings = hub.context.settings.get();
    let is_counted = !settings.trusted.contains(address.ip());
    if is_counted && !permit.assign(address.ip(), settings.limits.connections_per_address) {
        return Err(Rejection::ConnectionsPerAddress);
    }
    let client =
        Client { address, dialled: hub.address, secure: false, linked: true, first_address: None };
    let place = Place::new(client, datagrams.is_certified(), Some(datagrams.remote_addr()));
    Ok(Arrival { carrier: Carrier::Udp, peer: Box::new(datagrams), place, permit })
}

pub async fn serve(
    hub: Arc<Hub>,
    address: SocketAddr,
    handshake: impl Future<Output = Result<Arrival, Rejection>>,
) {
    let admitted = async { greet(&hub, handshake.await?).await };
    let admitted = timeout(hub.context.settings.get().limits.handshake, admitted).await;
    if let Err(rejection) = admitted.unwrap_or(Err(Rejection::HandshakeTime)) {
        rejection.count(address);
    }
}

/// A rejection may be lost, so each hello gets one until the edge hangs up.
async fn greet(hub: &Arc<Hub>, mut arrival: Arrival) -> Result<(), Rejection> {
    loop {
        let packet = next_packet(&mut *arrival.peer).await.ok_or(Rejection::Gone)?;
        let found = match Hello::decode(&packet.bytes) {
            Ok(hello) => {
                let _ = timeout(ABANDON_TIME * 2, elsewhere::abandon(hub, &hello, &arrival.place))
                    .await;
                if let Some(holder) =
                    elsewhere::greet(hub, hello.resume, &hello, &arrival.place, arrival.carrier)
                        .await?
                {
                    tokio::spawn(elsewhere::relay(arrival, holder));
                    return Ok(());
                }
                find_link(hub, &hello, arrival.place.client.address.ip())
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
                arrival.peer.send(Frame::Data(Message::binary(rejection.encode())));
                poll_fn(|cx| arrival.peer.poll_flush(cx)).await;
            }
        }
    }
}

pub async fn next_packet(peer: &mut dyn Peer) -> Option<Message> {
    match poll_fn(|cx| peer.poll_event(cx, true)).await {
        PeerEvent::Frame(Frame::Data(packet)) => Some(packet),
        _ => None,
    }
}

async fn find_link(
    hub: &Arc<Hub>,
    hello: &Hello,
    address: IpAddr,
) -> Result<mpsc::Sender<Command>, link::Rejection> {
    let abandoned = hub.directory.lock().abandoned(hello).cloned();
    if let Some(link) = abandoned
        && link.send(Command::Abandon).await.is_ok()
    {
        let _ = timeout(ABANDON_TIME, link.closed()).await;
    }

    let settings = hub.context.settings.get();
    let mut directory = hub.directory.lock();
    if let Some(link) = directory.find(hello) {
        return Ok(link.clone());
    }
    // It may have lived on a replica that is gone, so nothing that was sent on it counts as unseen.
    if let Some(secret) = hello.resume.filter(|_| hub.context.cluster.is_some()) {
        directory.remove(Instant::now(), secret.digest());
    }
    // A link that is worth keeping has a connection or a session.
    let most = settings.limits.connections.saturating_add(settings.limits.sessions);
    if directory.count() >= most || !hub.context.memory.make_room(address, Seniority::Newcomer) {
        return Err(link::Rejection::Full);
    }
    let mut secret = Secret([0; 16]);
    SysRng.try_fill_bytes(&mut secret.0).map_err(|_| link::Rejection::Full)?;
    let (limits, hold) = (limits(&settings), settings.rules.hold);
    let params = LinkParams { secret, seed: rand::random(), limits, hold };
    Ok(directory
        .create(Instant::now(), hello, params, |end| task::spawn(hub, end, address))
        .clone())
}

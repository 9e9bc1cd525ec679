//! A solo client that comes back to another replica than the one that holds its session.
//!
//! The holder says whether the seat is vacant, with the subprotocol that its server chose. The
//! other replica then says whether the client is past its greeting, and from there on stands between
//! the two as it would before a server.

use std::{
    future::poll_fn,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use http::{
    HeaderMap, HeaderValue,
    header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL},
    uri::PathAndQuery,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{errands::News, room::Room, seats::Returning, task::Task};
use crate::{
    compression::BROWSER_OFFER,
    message::{Acceptance, Digest, Frame, Opening, PeerEvent, Upgrade},
    proxy::{
        Client, Service,
        fleet::{Holder, Listing, Silence, Visitor},
    },
    session::{Route, Rules, Session, Setup},
    transport::{Peer, Stream, raw_peer, websocket},
};

/// Longer than a holder takes to challenge its old client, even by a slow heartbeat.
const PATIENCE: Duration = Duration::from_secs(60);

/// The way to a session that another replica holds.
pub(super) struct Passage {
    peer: Box<dyn Peer>,
    silence: Silence,
}

/// Lets the other replicas find a seat. `None` if there are none.
pub(super) fn list(service: &Arc<Service>, seat: Digest) -> Option<Listing> {
    let (fleet, service) = (service.fleet.as_ref()?, service.clone());
    Some(fleet.list(name(&service, seat), move |stream, visitor| {
        tokio::spawn(timeout(PATIENCE, receive(service.clone(), seat, stream, visitor.client)));
    }))
}

/// The session that another replica holds for this seat, as a server to the returning client.
pub(super) async fn find(
    service: &Service,
    seat: Digest,
    client: Client,
    greeted: bool,
) -> Option<(Acceptance, Passage)> {
    let (fleet, visitor) =
        (service.fleet.as_ref()?, Visitor { client, is_certified: false, lossy: false });
    let Holder::Reached(stream, card) = fleet.pass(name(service, seat), visitor).await else {
        return None;
    };
    let silence = fleet.silence_of(card);
    let (acceptance, peer) = tokio::select! {
        entered = timeout(PATIENCE, enter(service, stream, greeted)) => entered.ok()?.ok()?,
        () = silence.clone() => return None,
    };
    Some((acceptance, Passage { peer, silence }))
}

/// A session that applies no rule, since the holder does. Like an edge, it answers what the holder
/// does not.
pub(super) fn go_between(
    service: &Arc<Service>,
    opening: &Opening,
    Passage { peer, silence }: Passage,
    client: &Client,
    room: Room,
) -> Box<Task> {
    let full = service.settings().rules.clone();
    let fallback = Route { error: full.fallback.error.clone(), ..Route::default() };
    let rules = Arc::new(Rules { protocol: full.protocol.clone(), fallback, ..full.hands_off() });
    let shared = service.sessions.shared().clone();
    let terms = Some(full.terms());
    let setup = Setup {
        rules,
        shared,
        opening,
        address: client.address.ip(),
        linked: false,
        terms,
        seed: rand::random(),
    };
    let mut session = Session::new(setup, Instant::now());
    if let (Some(identity), Opening::WebSocket(upgrade)) = (&full.player, opening) {
        session.stand_for(identity.identify(&upgrade.target, &upgrade.headers));
    }
    let mut task = Box::new(Task::new(service.clone(), session, Some(peer), client, room));
    task.follows_reloads = false;
    task.errands().start(silence.map(|()| News::HolderGone));
    task
}

async fn enter(
    service: &Service,
    mut stream: Stream,
    greeted: bool,
) -> io::Result<(Acceptance, Box<dyn Peer>)> {
    let mut subprotocol = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut subprotocol).await?;
    stream.write_u8(greeted.into()).await?;
    stream.flush().await?;
    let mut headers = HeaderMap::new();
    let peer = if is_raw(service) {
        raw_peer(stream)
    } else {
        // The holder answers this offer as its server answered the client's.
        let offer = HeaderMap::from_iter([(SEC_WEBSOCKET_EXTENSIONS, BROWSER_OFFER)]);
        let upgrade = Upgrade { target: PathAndQuery::from_static("/"), headers: offer };
        let limit = service.settings().rules.limits.message;
        let upgraded = websocket::connect(stream, "replica", upgrade, limit).await;
        let (mut acceptance, peer) = upgraded.map_err(io::Error::other)?;
        if let Some(agreed) = acceptance.headers.remove(SEC_WEBSOCKET_EXTENSIONS) {
            headers.insert(SEC_WEBSOCKET_EXTENSIONS, agreed);
        }
        peer
    };
    let chosen = HeaderValue::try_from(subprotocol).ok().filter(|value| !value.is_empty());
    headers.extend(chosen.map(|value| (SEC_WEBSOCKET_PROTOCOL, value)));
    Ok((Acceptance { headers, terms: None }, peer))
}

/// Hangs up unless the seat is vacant.
async fn receive(
    service: Arc<Service>,
    seat: Digest,
    mut stream: Stream,
    client: Client,
) -> io::Result<()> {
    let Some(vacancy) = service.sessions.seats.find_vacancy(seat).await else { return Ok(()) };
    let headers = vacancy.acceptance().headers;
    let subprotocol = headers.get(SEC_WEBSOCKET_PROTOCOL).map_or(&[][..], HeaderValue::as_bytes);
    stream.write_all(&[&(subprotocol.len() as u16).to_be_bytes(), subprotocol].concat()).await?;
    stream.flush().await?;
    let greeted = stream.read_u8().await? == 1;
    let mut peer = if is_raw(&service) {
        raw_peer(stream)
    } else {
        websocket::accept_with(stream, headers, service.settings().rules.limits.message)
            .await
            .map_err(io::Error::other)?
            .1
    };
    let mut sent = None;
    if greeted {
        let PeerEvent::Frame(Frame::Data(login)) = poll_fn(|cx| peer.poll_event(cx, true)).await
        else {
            return Ok(());
        };
        sent = Some(login);
    }
    vacancy.fill(Returning { peer, client, sent });
    Ok(())
}

fn is_raw(service: &Service) -> bool {
    service.settings().upstream[0].scheme.is_stream()
}

fn name(service: &Service, seat: Digest) -> Digest {
    Digest::of([service.sessions.shared().scope, seat])
}

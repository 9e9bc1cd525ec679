//! Passes a carrier to the replica that holds its link, and takes those that others pass here.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use super::{
    Hub,
    admit::{self, next_packet},
    task::{Arrival, Place},
};
use crate::{
    accept::Rejection,
    carrier::PACKET_LIMIT,
    cluster::{self, Holder, Registration},
    link::{Carrier, Hello, Secret},
    message::{Digest, Frame, Message, PeerEvent},
    net::{ForwardedClient, Peer, Stream, websocket},
};

/// Packets moved in one direction before other tasks get their turn.
const PACKETS_PER_TURN: usize = 64;

/// Lets the other replicas find a link. `None` if there are none.
pub fn list(hub: &Arc<Hub>, link: Digest) -> Option<Registration> {
    let (cluster, hub) = (hub.context.cluster.as_ref()?, hub.clone());
    Some(cluster.register(link, move |stream, forwarded: ForwardedClient| {
        let handshake = receive(hub.clone(), stream, forwarded);
        tokio::spawn(admit::serve(hub.clone(), forwarded.client.address, handshake));
    }))
}

async fn receive(
    hub: Arc<Hub>,
    stream: Stream,
    forwarded: ForwardedClient,
) -> Result<Arrival, Rejection> {
    let permit = hub.context.acceptor.admit(forwarded.client.address).ok_or(Rejection::Gone)?;
    let (_, peer) = websocket::accept(stream, PACKET_LIMIT).await.map_err(|_| Rejection::Gone)?;
    let carrier = if forwarded.lossy { Carrier::Udp } else { Carrier::Tcp };
    Ok(Arrival {
        carrier,
        peer,
        place: Place::new(forwarded.client, forwarded.is_certified, None),
        permit,
    })
}

/// Says `hello` to the other replica that holds a link, if one does. While that cannot be told, the
/// edge is made to dial again, since a new link here would cost it its sessions.
pub async fn greet(
    hub: &Hub,
    link: Option<Secret>,
    hello: &Hello,
    place: &Place,
    carrier: Carrier,
) -> Result<Option<Box<dyn Peer>>, Rejection> {
    let name =
        link.map(|secret| secret.digest()).filter(|name| hub.directory.lock().get(name).is_none());
    let Some((cluster, name)) = hub.context.cluster.as_ref().zip(name) else { return Ok(None) };
    let forwarded = ForwardedClient {
        client: place.client,
        is_certified: place.is_certified,
        lossy: carrier == Carrier::Udp,
    };
    let stream = match cluster.forward(name, forwarded).await {
        Holder::Reached(stream, _) => stream,
        Holder::Nobody => return Ok(None),
        Holder::Unsure => return Err(Rejection::Gone),
    };
    let mut holder = cluster::upgrade(stream, PACKET_LIMIT).await.map_err(|_| Rejection::Gone)?;
    holder.send(Frame::Data(Message::binary(hello.encode())));
    poll_fn(|cx| holder.poll_flush(cx)).await;
    Ok(Some(holder))
}

/// Has another replica end the link that `hello` gives up, and waits until it has.
pub async fn abandon(hub: &Hub, hello: &Hello, place: &Place) {
    let farewell = Hello { resume: None, ..*hello };
    if let Ok(Some(mut holder)) = greet(hub, hello.abandon, &farewell, place, Carrier::Tcp).await {
        next_packet(&mut *holder).await;
    }
}

/// Moves packets until either end hangs up.
pub async fn relay(mut edge: Arrival, mut holder: Box<dyn Peer>) {
    poll_fn(|cx| match forward(cx, &mut *edge.peer, &mut *holder) {
        Poll::Pending => forward(cx, &mut *holder, &mut *edge.peer),
        over => over,
    })
    .await;
}

fn forward(cx: &mut Context<'_>, from: &mut dyn Peer, to: &mut dyn Peer) -> Poll<()> {
    for moved in 1..=PACKETS_PER_TURN {
        let has_room = to.poll_ready(cx).is_ready();
        match from.poll_event(cx, has_room) {
            Poll::Pending => break,
            Poll::Ready(PeerEvent::Frame(packet @ Frame::Data(_))) => to.send(packet),
            Poll::Ready(_) => return Poll::Ready(()),
        }
        if moved == PACKETS_PER_TURN {
            cx.waker().wake_by_ref();
        }
    }
    let _ = to.poll_flush(cx);
    Poll::Pending
}

//! Passes a carrier to the replica that holds its link.

use std::{
    future::poll_fn,
    task::{Context, Poll},
    time::Instant,
};

use super::state::{Arrival, OriginState, Remote, next_packet};
use crate::{
    accept::Rejection,
    carrier::limits::PACKET_LIMIT,
    cluster::{self, Holder},
    link::{Carrier, Hello, Secret},
    message::{Frame, Message, PeerEvent},
    net::{ForwardedClient, Peer},
};

/// Packets moved in one direction before other tasks get their turn.
const PACKETS_PER_TURN: usize = 64;

/// Says `hello` to the other replica that holds a link, if one does. While that cannot be told, the
/// edge is made to dial again, since a new link here would cost it its sessions.
pub async fn greet(
    state: &OriginState,
    link: Option<Secret>,
    hello: &Hello,
    remote: &Remote,
    carrier: Carrier,
) -> Result<Option<Box<dyn Peer>>, Rejection> {
    let name = link
        .map(|secret| secret.digest())
        .filter(|name| state.directory.lock().get(name).is_none());
    let Some((cluster, name)) = state.context.cluster.as_ref().zip(name) else { return Ok(None) };
    let forwarded = ForwardedClient {
        client: remote.client,
        is_certified: remote.is_certified,
        lossy: carrier == Carrier::Udp,
    };
    let stream = match cluster.forward(name, forwarded).await {
        Holder::Reached(stream, _) => stream,
        Holder::Nobody => return Ok(None),
        Holder::Released => {
            state.directory.lock().note_released(Instant::now(), name);
            return Ok(None);
        }
        Holder::Unsure => return Err(Rejection::Gone),
    };
    let mut holder = cluster::upgrade(stream, PACKET_LIMIT).await.map_err(|_| Rejection::Gone)?;
    holder.send(Frame::Data(Message::binary(hello.encode())));
    poll_fn(|cx| holder.poll_flush(cx)).await;
    Ok(Some(holder))
}

/// Has another replica end the link that `hello` gives up, and waits until it has.
pub async fn abandon(state: &OriginState, hello: &Hello, remote: &Remote) {
    let farewell = Hello { resume: None, ..*hello };
    if let Ok(Some(mut holder)) = greet(state, hello.abandon, &farewell, remote, Carrier::Tcp).await
    {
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

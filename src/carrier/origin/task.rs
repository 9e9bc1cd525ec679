//! One link's task at the origin: it takes the link's carriers in turn, and starts its sessions.

use std::{
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Hub, context::NewChannel, elsewhere};
use crate::{
    carrier::{
        pump::Pump,
        shared::{Channel, Shared},
    },
    cluster::Registration,
    limits::{Charge, ConnectionPermit},
    link::{Carrier, End, Hello, OriginLink},
    message::{Digest, Reason},
    net::{Client, Peer, quic::RemoteAddr},
};

/// By now QUIC has gone back to the old address if the new one did not answer.
const SETTLING: Duration = Duration::from_secs(3);
const SIGHTING_GAP: Duration = Duration::from_secs(1);
/// What an idle link and its carrier count for. What it holds counts in steps of the same size.
const LINK_MEMORY: usize = 32 * 1024;

pub enum Command {
    Attach(Box<(Hello, Arrival)>),
    /// The edge has restarted, or given the link up.
    Abandon,
}

/// A carrier that has shaken hands.
pub struct Arrival {
    pub carrier: Carrier,
    pub peer: Box<dyn Peer>,
    pub place: Place,
    pub permit: Arc<ConnectionPermit>,
}

/// Where an edge is. A QUIC packet can claim any address, so a new one counts once it has lasted.
pub struct Place {
    pub client: Client,
    /// It is a point of presence: it speaks for its clients, and may have many.
    pub is_certified: bool,
    remote_addr: Option<RemoteAddr>,
    /// The address seen last, and when it was first and last seen.
    sighting: (SocketAddr, Instant, Instant),
}

impl Place {
    pub fn new(client: Client, is_certified: bool, remote_addr: Option<RemoteAddr>) -> Self {
        Self {
            client,
            is_certified,
            remote_addr,
            sighting: (client.address, Instant::now(), Instant::now()),
        }
    }

    fn watch(&mut self, now: Instant) {
        let (address, first, last) = &mut self.sighting;
        let Some(remote_addr) = self.remote_addr.as_ref().filter(|_| now >= *last + SIGHTING_GAP)
        else {
            return;
        };
        *last = now;
        if std::mem::replace(address, remote_addr.address()) != *address {
            *first = now;
        } else if now >= *first + SETTLING {
            self.client.address = *address;
        }
    }
}

/// The link's mailbox closes once the link is over and its sessions have ended.
pub fn spawn(hub: &Arc<Hub>, end: OriginLink, address: IpAddr) -> mpsc::Sender<Command> {
    let (sender, commands) = mpsc::channel(1);
    let (hub, name, link) = (hub.clone(), end.name(), Shared::new(end));
    let mut task = Task {
        registration: elsewhere::list(&hub, name),
        charge: hub.context.memory.charge(address, LINK_MEMORY),
        hub,
        link,
        name,
        is_listed: true,
        commands,
        pump: Pump::new(),
        place: None,
        first_address: None,
        permit: None,
        shed: CancellationToken::new(),
    };
    tokio::spawn(async move {
        task.link.adopt_task().await;
        poll_fn(|cx| task.poll(cx)).await;
    });
    sender
}

struct Task {
    hub: Arc<Hub>,
    link: Arc<Shared<OriginLink>>,
    name: Digest,
    is_listed: bool,
    registration: Option<Registration>,
    commands: mpsc::Receiver<Command>,
    pump: Pump,
    place: Option<Place>,
    first_address: Option<std::net::IpAddr>,
    permit: Option<Arc<ConnectionPermit>>,
    charge: Charge,
    /// This is cancelled when the link's memory is needed.
    shed: CancellationToken,
}

impl Task {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.is_listed
            && let Poll::Ready(command) = self.commands.poll_recv(cx)
        {
            match command {
                Some(Command::Attach(greeted)) => self.attach(greeted.0, greeted.1),
                Some(Command::Abandon) => self.end(Reason::SessionLost),
                None => self.end(Reason::ShuttingDown),
            }
        }
        let now = self.pump.turn(cx, &self.link);
        self.permit.take_if(|_| !self.pump.is_attached());
        self.place.iter_mut().for_each(|place| place.watch(now));

        let (opening, has_traffic, is_over, is_empty, unowned) = self.link.drive(|end| {
            let traffic = end.channels().traffic();
            let (opening, is_over, channels) = (end.poll_opening(), end.is_over(), end.channels());
            let has_traffic = channels.traffic() > traffic;
            (opening, has_traffic, is_over, channels.is_empty(), channels.unowned_bytes())
        });
        // There may be another opening, or a refusal to send.
        if opening.is_some() || has_traffic {
            cx.waker().wake_by_ref();
        }
        if let Some(((id, opening), place)) = opening.zip(self.place.as_ref()) {
            let channel = Channel { link: self.link.clone(), id };
            let told = self.link.drive(|end| end.claimed_client(id)).filter(|_| place.is_certified);
            let first_address = Some(*self.first_address.get_or_insert(place.client.address.ip()));
            let client = match told {
                Some(address) => Client { address, ..place.client },
                None => Client { first_address, ..place.client },
            };
            (self.hub.context.on_channel)(NewChannel(channel), opening, client);
        }
        if !self.count_memory(cx, unowned) && !is_over {
            tracing::warn!(link = %self.name, "a link is closed to free its memory");
            self.end(Reason::Overloaded);
            cx.waker().wake_by_ref();
        }
        if is_over {
            self.end(Reason::HoldExpired);
        }
        if is_over && is_empty { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Says whether the link may keep that much. A point of presence has too many players to lose.
    fn count_memory(&mut self, cx: &Context<'_>, unowned: usize) -> bool {
        let bytes = LINK_MEMORY + unowned / LINK_MEMORY * LINK_MEMORY;
        if self.shed.is_cancelled() {
            return false;
        }
        if bytes == self.charge.bytes() {
            return true;
        }
        if bytes == LINK_MEMORY || self.place.as_ref().is_some_and(|place| place.is_certified) {
            self.charge.set(bytes);
            return true;
        }
        let (shed, task) = (self.shed.clone(), cx.waker().clone());
        self.charge.set_sheddable(bytes, None, move || {
            shed.cancel();
            task.wake();
        })
    }

    fn attach(&mut self, hello: Hello, Arrival { carrier, peer, place, permit }: Arrival) {
        if self.link.drive(|end| end.handle_hello(Instant::now(), &hello, carrier)) {
            let (link, address) = (self.name, place.client.address);
            tracing::debug!(%link, %address, carrier = carrier.label(), "an edge is linked");
            let limits = self.hub.context.settings.get().limits;
            let most = if place.is_certified { limits.sessions } else { limits.sessions_per_link };
            self.link.drive(|end| end.channels().limits.sessions = most);
            self.pump.attach(carrier, peer);
            (self.place, self.permit) = (Some(place), Some(permit));
        }
    }

    /// The first reason given is the one that the sessions hear.
    fn end(&mut self, reason: Reason) {
        if std::mem::take(&mut self.is_listed) {
            tracing::debug!(link = %self.name, %reason, "a link is over");
            self.link.drive(|end| end.end(Instant::now(), reason));
            self.pump.detach();
            self.registration = None;
            self.hub.directory.lock().remove(Instant::now(), self.name);
        }
    }
}

/// After a panic, sessions end with a reason rather than hang.
impl Drop for Task {
    fn drop(&mut self) {
        self.end(Reason::Internal);
    }
}

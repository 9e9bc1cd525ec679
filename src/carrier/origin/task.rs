//! One link's task at the origin: it takes the link's carriers in turn, and starts its sessions.

use std::{
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    context::NewChannel,
    state::{Arrival, Command, OriginState, Remote},
};
use crate::{
    carrier::{
        pump::{Polled, Pump},
        shared::{Channel, Shared},
    },
    cluster::Registration,
    host::{CarrierIo, EdgeInfo, LINK_MEMORY, LinkedClient, Next, OriginHost, OriginIo},
    limits::{Charge, ConnectionPermit},
    link::{ChannelId, End, Hello, OriginLink},
    message::{Digest, Opening, Reason},
    net::{Client, Shutdown},
};

/// A process that has ended an idle link stays this long for its edge to dial again.
const REDIAL_TIME: Duration = Duration::from_secs(3);
/// If it lives on, it answers for longer: an edge that missed the hang-up finds out at its next ping.
const RELEASE_TIME: Duration = Duration::from_secs(30);

/// The link's mailbox closes once the link is over and its sessions have ended.
pub fn spawn(
    state: &Arc<OriginState>,
    registration: Option<Registration>,
    end: OriginLink,
    address: IpAddr,
) -> mpsc::Sender<Command> {
    let (sender, commands) = mpsc::channel(1);
    let resources = Resources {
        state: state.clone(),
        name: end.name(),
        registration,
        remote: None,
        charge: state.context.memory.charge(address, LINK_MEMORY),
        shed: CancellationToken::new(),
        opened: Vec::new(),
        is_idle: false,
    };
    let shutdown = state.context.shutdown.clone();
    let mut task = Task {
        link: Shared::new(end),
        host: OriginHost::default(),
        commands,
        pump: Pump::new(),
        permit: None,
        closed: async move { shutdown.closed().await }.boxed(),
        resources,
    };
    state.context.shutdown.links.spawn(async move {
        task.link.adopt_task().await;
        poll_fn(|cx| task.poll(cx)).await;
    });
    sender
}

struct Task {
    link: Arc<Shared<OriginLink>>,
    host: OriginHost,
    commands: mpsc::Receiver<Command>,
    pump: Pump,
    permit: Option<Arc<ConnectionPermit>>,
    /// This becomes ready when new sessions belong in another process.
    closed: BoxFuture<'static, ()>,
    resources: Resources,
}

struct Resources {
    state: Arc<OriginState>,
    name: Digest,
    registration: Option<Registration>,
    remote: Option<Remote>,
    charge: Charge,
    /// This is cancelled when the link's memory is needed.
    shed: CancellationToken,
    /// New sessions, which are started once the link is unlocked.
    opened: Vec<(ChannelId, Opening, Client)>,
    /// The link has been greeted, and had no session after its last turn.
    is_idle: bool,
}

impl Task {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !self.host.has_ended()
            && let Poll::Ready(command) = self.commands.poll_recv(cx)
        {
            match command {
                Some(Command::Attach(greeted)) => self.attach(greeted.0, greeted.1),
                Some(Command::Abandon) => self.end(cx, Reason::SessionLost),
                None => self.end(cx, Reason::ShuttingDown),
            }
        }
        let mut io = Io { carrier: Polled { pump: &mut self.pump, cx }, link: &mut self.resources };
        let (next, report, is_empty) = self.link.update_in_task(|end| {
            (self.host.turn(end, &mut io), end.report(), end.channels().is_empty())
        });
        self.pump.finish(cx, next, report);
        if !self.pump.is_attached() {
            self.permit = None;
        }
        for (id, opening, client) in std::mem::take(&mut self.resources.opened) {
            let channel = Channel { link: self.link.clone(), id };
            (self.resources.state.context.on_channel)(NewChannel(channel), opening, client);
        }
        self.resources.is_idle = is_empty && self.resources.remote.is_some();
        if self.resources.is_idle && !self.host.has_ended() && self.closed.poll_unpin(cx).is_ready()
        {
            // The edge dials again, and gets a new link where its next sessions belong.
            self.end(cx, Reason::ShuttingDown);
            return Poll::Ready(());
        }
        if next == Next::Never { Poll::Ready(()) } else { Poll::Pending }
    }

    fn attach(&mut self, hello: Hello, arrival: Arrival) {
        let Arrival { carrier, peer, mut remote, permit, first_session } = arrival;
        // What a link may open depends on how it began.
        if let Some(earlier) = &self.resources.remote {
            remote.client.via = earlier.client.via;
        }
        let limits = self.resources.state.context.settings.get().limits;
        let (address, is_certified) = (remote.client.address, remote.is_certified);
        let max_sessions = if is_certified { limits.sessions } else { limits.sessions_per_link };
        let edge = EdgeInfo { address, is_certified, max_sessions };
        if self
            .link
            .update_in_task(|end| self.host.greet(end, (&hello, carrier), edge, Instant::now()))
        {
            let link = self.resources.name;
            tracing::debug!(%link, %address, carrier = carrier.label(), "an edge is linked");
            self.pump.attach(carrier, peer);
            self.resources.remote = Some(remote);
            self.permit = Some(permit);
            if let Some(session) = first_session {
                let id = self.link.update_in_task(|end| end.add_first_session(Instant::now()));
                (session.start)(NewChannel(Channel { link: self.link.clone(), id }));
            }
        }
    }

    fn end(&mut self, cx: &mut Context<'_>, reason: Reason) {
        let mut io = Io { carrier: Polled { pump: &mut self.pump, cx }, link: &mut self.resources };
        self.link.update_in_task(|end| self.host.end(end, reason, &mut io));
    }
}

/// After a panic, sessions end with a reason rather than hang.
impl Drop for Task {
    fn drop(&mut self) {
        self.end(&mut Context::from_waker(Waker::noop()), Reason::Internal);
    }
}

struct Io<'a, 'b> {
    carrier: Polled<'a, 'b>,
    link: &'a mut Resources,
}

impl OriginIo for Io<'_, '_> {
    fn carrier(&mut self) -> &mut impl CarrierIo {
        &mut self.carrier
    }

    fn remote_address(&self) -> Option<SocketAddr> {
        Some(self.link.remote.as_ref()?.address.as_ref()?.address())
    }

    fn open(&mut self, id: ChannelId, opening: Opening, client: LinkedClient) {
        let LinkedClient { address, first_address } = client;
        if let Some(remote) = &self.link.remote {
            self.link.opened.push((
                id,
                opening,
                Client { address, first_address, ..remote.client },
            ));
        }
    }

    fn charge(&mut self, bytes: usize, can_be_shed: bool) -> bool {
        let Resources { charge, shed, .. } = self.link;
        if bytes != charge.bytes() && can_be_shed {
            let (shed, task) = (shed.clone(), self.carrier.cx.waker().clone());
            return charge.set_sheddable(bytes, None, move || {
                shed.cancel();
                task.wake();
            });
        }
        if bytes != charge.bytes() {
            charge.set(bytes);
        }
        !shed.is_cancelled()
    }

    fn unlist(&mut self, reason: Reason) {
        let link = self.link.name;
        match reason {
            Reason::Overloaded => tracing::warn!(%link, "a link is closed to free its memory"),
            _ => tracing::debug!(%link, %reason, "a link is over"),
        }
        let shutdown = &self.link.state.context.shutdown;
        if let Some(registration) = self.link.registration.take()
            && self.link.is_idle
            && self.link.opened.is_empty()
            && shutdown.is_closed()
        {
            release(registration, shutdown);
        }
        self.link.state.directory.lock().remove(Instant::now(), link);
    }
}

/// Tells the process that the edge dials next that its link ended with no session, so that one which
/// the edge opened in that instant is not lost.
fn release(registration: Registration, shutdown: &Shutdown) {
    let (asked, draining) = (registration.release(), shutdown.draining.clone());
    let redialled = asked.clone().cancelled_owned();
    shutdown.tasks.spawn(timeout(REDIAL_TIME, draining.run_until_cancelled_owned(redialled)));
    tokio::spawn(async move {
        let _ = timeout(RELEASE_TIME, asked.cancelled()).await;
        drop(registration);
    });
}

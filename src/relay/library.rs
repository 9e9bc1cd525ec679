//! Runs the sessions of an edge inside a game. Such a session has one client and one server for
//! all its life, and needs no store, mailbox or metrics.

use std::{
    collections::VecDeque,
    future::poll_fn,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::FutureExt;

use super::schedule::schedule;
use crate::{
    dead_letters::DeadLetters,
    host::{Effect, Event, SessionHost, SessionIo, StoreReply},
    limits::Account,
    message::{
        Acceptance, ClaimResult, Frame, Message, Opening, PeerEvent, PerSide, Problem, Reason,
        Refusal, Side,
    },
    net::{Client, Peer, Shutdown, Timer},
    session::{Action, Rules, Session, Setup, Shared},
    upstream::Upstream,
};

pub struct SessionContext {
    pub(crate) rules: Arc<Rules>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) dead_letters: Arc<DeadLetters>,
    pub(crate) shutdown: Shutdown,
}

/// A session that is ready for its client, who has yet to hear so.
pub struct Opened {
    context: Arc<SessionContext>,
    host: Box<SessionHost>,
    server: Box<dyn Peer>,
    address: SocketAddr,
}

pub async fn open(
    context: &Arc<SessionContext>,
    opening: Opening,
    client: Client,
) -> Result<(Acceptance, Opened), Refusal> {
    if context.shutdown.draining.is_cancelled() {
        return Err(Problem::from(Reason::ShuttingDown).into());
    }
    let (mut acceptance, server) = context.upstream.open(&opening, &client, None).await?;
    let setup = Setup {
        rules: context.rules.clone(),
        shared: context.shared.clone(),
        opening: &opening,
        address: client.address.ip(),
        linked: false,
        terms: acceptance.terms.take(),
        seed: rand::random(),
    };
    let prepare = |session: &mut Session| {
        if context.dead_letters.has_payloads {
            session.report_payloads();
        }
    };
    let host = Box::new(SessionHost::new(setup, prepare, Instant::now()));
    let (context, server, address) = (context.clone(), server.peer, client.address);
    Ok((acceptance, Opened { context, host, server, address }))
}

impl Opened {
    /// Runs the session to its end.
    pub async fn run(self, client: Box<dyn Peer>) {
        let Self { context, mut host, server, address } = self;
        let mut peers = PerSide { client: Some(client), server: Some(server) };
        for peer in [&mut peers.client, &mut peers.server].into_iter().flatten() {
            peer.set_message_limit(host.session().rules().limits.message);
        }
        let mut draining = pin!(context.shutdown.draining.cancelled().fuse());
        let mut stopping = pin!(context.shutdown.stopping.cancelled().fuse());
        let mut timer = Timer::default();
        poll_fn(|cx| {
            let mut events = VecDeque::new();
            if draining.poll_unpin(cx).is_ready() {
                events.push_back(Event::Drain);
            }
            if stopping.poll_unpin(cx).is_ready() {
                events.push_back(Event::Stop);
            }
            let dead_letters = &context.dead_letters;
            let mut io = Io { cx, peers: &mut peers, events, dead_letters, address };
            schedule(host.turn(&mut io, Instant::now()), &mut timer, cx)
        })
        .await;
        if let Some(reason) = host.session().reason() {
            tracing::info!(%reason, "session ended");
        }
    }
}

/// A session's world during one turn.
struct Io<'a, 'b> {
    cx: &'a mut Context<'b>,
    peers: &'a mut PerSide<Option<Box<dyn Peer>>>,
    events: VecDeque<Event>,
    dead_letters: &'a Arc<DeadLetters>,
    address: SocketAddr,
}

impl SessionIo for Io<'_, '_> {
    fn read(&mut self, from: Side, wants_frames: bool, _: &Session) -> Option<PeerEvent> {
        match self.peers[from].as_mut()?.poll_event(self.cx, wants_frames) {
            Poll::Ready(event) => Some(event),
            Poll::Pending => None,
        }
    }

    fn poll_writable(&mut self, to: Side) -> bool {
        self.peers[to].as_mut().is_some_and(|peer| peer.poll_ready(self.cx).is_ready())
    }

    fn write(&mut self, to: Side, frame: Frame) {
        if let Some(peer) = &mut self.peers[to] {
            peer.send(frame);
        }
    }

    fn flush(&mut self, side: Side) -> bool {
        self.peers[side].as_mut().is_none_or(|peer| peer.poll_flush(self.cx).is_ready())
    }

    fn close(&mut self, side: Side) -> Vec<Message> {
        self.peers[side].take().map(|mut peer| peer.take_unconfirmed()).unwrap_or_default()
    }

    fn execute(&mut self, effect: Effect, session: &Session) {
        let account = Account::new(self.address, session.player_id());
        match effect {
            Effect::Action(Action::Report(report)) => self.dead_letters.consider(account, &report),
            Effect::Action(Action::Undelivered(lost)) => {
                self.dead_letters.undelivered(account, &lost)
            }
            Effect::Action(action) => self.events.extend(find_nothing(action).map(Event::Store)),
            Effect::DryRun(action, _) => {
                self.events.extend(find_nothing(action).map(Event::DryRunStore));
            }
            Effect::AttachClient | Effect::HandOverClient { .. } | Effect::Reloaded => {}
        }
    }

    fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The game's few sessions are bounded by their own limits.
    fn has_spare_memory(&self) -> bool {
        true
    }
}

/// Answers as an empty store would. The records are the origin's.
fn find_nothing(action: Action) -> Option<StoreReply> {
    match action {
        Action::Claim(call, claim) => Some(StoreReply::Claim(call, claim, ClaimResult::Won)),
        Action::LookUp(call, claim) | Action::Wait(call, claim) => {
            Some(StoreReply::Claim(call, claim, ClaimResult::Absent))
        }
        _ => None,
    }
}

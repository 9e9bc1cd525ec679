//! A session's sockets, store and metrics, as its host sees them.

use std::{
    net::IpAddr,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::FutureExt;
use tracing::field::display;

use super::{
    context::SessionContext,
    forward::ReplicaConnection,
    inspection::Inspection,
    jobs::{Completion, Jobs},
    mailbox::{Command, Mail, Mailbox, ResumeSlot, Returning},
    meters::Meters,
    outbox,
    permit::{Charged, SessionPermit},
    reporter::count_observed,
    resume::Resumable,
};
use crate::{
    host::{Effect, Event, SessionIo},
    limits::Account,
    message::{Digest, Frame, Message, Opening, PeerEvent, PerSide, Side},
    net::{Client, Peer},
    session::{Action, Dialled, OutboxChange, Rules, Session, Verdict},
    telemetry::{self, metrics},
    upstream::ServerConnection,
};

pub(super) struct Io {
    pub context: Arc<SessionContext>,
    pub inspection: Inspection,
    pub mailbox: Arc<Mailbox>,
    pub meters: Arc<Meters>,
    pub resume: Option<Box<Resumable>>,
    /// This is kept to dial the server later, or to forward the client to another replica.
    pub opening: Option<Box<Opening>>,
    /// A client that has come back, until the session takes it.
    pub returning: Option<Box<Returning>>,
    /// This session's client, until it gets a session that relays to its holder.
    pub forwarded: Option<Box<Forwarded>>,
    found: Option<Box<Found>>,
    peers: PerSide<Option<Box<dyn Peer>>>,
    message_limit: usize,
    jobs: Option<Box<Jobs>>,
    dry_run_jobs: Option<Box<Jobs>>,
    outbox: Option<outbox::Changes>,
    permit: SessionPermit,
}

/// The held session that a search found for this session's client.
enum Found {
    Here(ResumeSlot),
    Elsewhere(ReplicaConnection, SessionPermit),
}

pub(super) struct Forwarded {
    pub holder: ReplicaConnection,
    pub permit: SessionPermit,
    pub peer: Box<dyn Peer>,
    pub sent: Message,
    pub player: Option<Digest>,
}

impl Io {
    pub fn new(
        context: &Arc<SessionContext>,
        rules: &Arc<Rules>,
        client: Client,
        permit: SessionPermit,
    ) -> Self {
        let (number, mailbox) = context.sessions.register();
        if context.shutdown.draining.is_cancelled() {
            mailbox.post(Mail::Command(Command::Drain));
        }
        Self {
            context: context.clone(),
            inspection: Inspection::new(number, &client),
            mailbox,
            meters: context.sessions.meters(rules),
            resume: None,
            opening: None,
            returning: None,
            forwarded: None,
            found: None,
            peers: PerSide::default(),
            message_limit: rules.limits.message,
            jobs: None,
            dry_run_jobs: None,
            outbox: None,
            permit,
        }
    }

    pub fn attach(&mut self, side: Side, mut peer: Box<dyn Peer>) {
        // A link may be older than the rules.
        peer.set_message_limit(self.message_limit);
        self.peers[side] = Some(peer);
    }

    pub fn attach_server(&mut self, ServerConnection { peer, destination }: ServerConnection) {
        self.attach(Side::Server, peer);
        self.inspection.upstream = Some(destination);
    }

    pub fn attach_holder(&mut self, ReplicaConnection { peer, lost }: ReplicaConnection) {
        self.attach(Side::Server, peer);
        self.jobs(None).start(lost.map(|()| Completion::HolderLost));
    }

    /// The client's address, behind any trusted balancer.
    pub fn address(&self) -> IpAddr {
        self.permit.address.ip()
    }

    pub fn polled<'a, 'b>(&'a mut self, cx: &'a mut Context<'b>) -> Polled<'a, 'b> {
        Polled { io: self, cx }
    }

    /// Counts the memory of the session and its connections.
    pub fn charge(&mut self, session_bytes: usize, held_since: Option<Instant>) -> Charged {
        let peers = [&self.peers.client, &self.peers.server].into_iter().flatten();
        let bytes = session_bytes
            + peers.map(|peer| peer.buffered_bytes()).sum::<usize>()
            + if self.opening.is_some() { self.permit.opening_bytes } else { 0 };
        self.permit.update(bytes, held_since, &self.mailbox)
    }

    pub fn note_end(&self, session: &Session) {
        let reason = session.reason().map_or("closed", |reason| {
            let (player, address) = (session.player_id().map(display), self.permit.address.ip());
            let session = self.inspection.number;
            tracing::info!(session, player, %reason, %address, "session ended");
            reason.label()
        });
        metrics::sessions_ended(reason).increment(1);
    }

    fn carry_out(&mut self, action: Action, session: &Session) {
        let (context, player) = (&self.context, session.player_id());
        let account = || Account::new(self.permit.address, player);
        match action {
            Action::Report(report) => {
                self.meters.count(&report);
                context.reporter.dead_letters.consider(account(), &report);
                self.inspection.record(&context.reporter.journal, player, &report);
            }
            Action::Resent => metrics::retries("request").increment(1),
            Action::Undelivered(lost) => {
                context.reporter.dead_letters.undelivered(account(), &lost)
            }
            Action::Unprotected(reason) => telemetry::unprotected(reason),
            Action::Outbox(change) => self.change_outbox(*change, player),
            Action::Dial => self.dial(session),
            Action::ResumeKey(key) => self.register(key),
            Action::FindSession(key) => self.find_session(key),
            Action::Probed { vacant } => {
                if let Some(resume) = &mut self.resume {
                    resume.answer_probes(vacant, &self.mailbox);
                }
            }
            for_store => self.jobs(player).ask_store(for_store),
        }
    }

    #[cold]
    fn complete(&mut self, completion: Completion) -> Event {
        let found = match completion {
            Completion::Store(reply) => return Event::Store(reply),
            Completion::HolderLost => return Event::HolderLost,
            Completion::Dialled(Ok(server)) => {
                self.attach_server(server);
                return Event::Dialled(Dialled::Connected);
            }
            Completion::Dialled(Err(status)) => {
                return Event::Dialled(crate::host::failed_dial(status));
            }
            Completion::Searched(slot) => slot.map(Found::Here),
            Completion::FoundElsewhere(holder) => self.opening.as_ref().and_then(|opening| {
                let permit = self.context.limiter.admit(
                    &self.context.settings.get(),
                    opening,
                    &self.inspection.client,
                );
                Some(Found::Elsewhere(holder, permit.ok()?))
            }),
        };
        self.found = found.map(Box::new);
        if self.found.is_some() { Event::SessionFound } else { Event::SessionNotFound }
    }

    #[cold]
    fn hand_over(&mut self, sent: Message, player: Option<Digest>) {
        let (Some(found), Some(peer)) = (self.found.take(), self.peers.client.take()) else {
            return;
        };
        match *found {
            Found::Here(slot) => {
                slot.fill(Returning { peer, client: self.inspection.client, sent: Some(sent) });
            }
            Found::Elsewhere(holder, permit) => {
                self.forwarded = Some(Box::new(Forwarded { holder, permit, peer, sent, player }));
            }
        }
    }

    #[cold]
    fn dial(&mut self, session: &Session) {
        let Some(opening) = self.opening.clone() else { return };
        let (context, client) = (self.context.clone(), self.inspection.client);
        let player = session.claimed_player();
        self.jobs(session.player_id()).start(async move {
            let opened = context.upstream.open(&opening, &client, player).await;
            Completion::Dialled(opened.map(|(_, server)| server).map_err(|refusal| refusal.status))
        });
    }

    #[cold]
    fn find_session(&mut self, key: Digest) {
        let (context, client) = (self.context.clone(), self.inspection.client);
        self.jobs(None).start(async move {
            if let Some(slot) = context.sessions.resumable.find(key).await {
                return Completion::Searched(Some(slot));
            }
            let Some(replicas) = &context.replicas else { return Completion::Searched(None) };
            match replicas.find(key, client, true).await {
                Some((_, holder)) => Completion::FoundElsewhere(holder),
                None => Completion::Searched(None),
            }
        });
    }

    #[cold]
    fn change_outbox(&mut self, change: OutboxChange, player: Option<Digest>) {
        match (change, &self.outbox) {
            (OutboxChange::Open(key), _) => {
                let (address, mailbox) = (self.permit.address, self.mailbox.clone());
                self.outbox =
                    player.map(|player| self.context.outboxes.open(key, player, address, mailbox));
            }
            (change, Some(outbox)) => drop(outbox.send(change)),
            (_, None) => {}
        }
    }

    /// Lets a returning client find this session by this key, here and from other replicas.
    #[cold]
    fn register(&mut self, key: Option<Digest>) {
        if let Some(own) = &mut self.resume {
            let index = &self.context.sessions.resumable;
            own.move_to(key, index, self.inspection.number, &self.mailbox);
            own.registration =
                self.context.replicas.as_ref().zip(key).map(|(replicas, key)| replicas.list(key));
        }
    }

    fn jobs(&mut self, player: Option<Digest>) -> &mut Jobs {
        let jobs =
            self.jobs.get_or_insert_with(|| Box::new(Jobs::new(self.context.rules.store.clone())));
        jobs.charge_to(Account::new(self.permit.address, player));
        jobs
    }
}

impl Drop for Io {
    fn drop(&mut self) {
        self.register(None);
        self.context.sessions.unregister(self.inspection.number);
    }
}

/// An [`Io`] during one poll of its task.
pub(super) struct Polled<'a, 'b> {
    io: &'a mut Io,
    cx: &'a mut Context<'b>,
}

impl SessionIo for Polled<'_, '_> {
    fn read(&mut self, from: Side, wants_frames: bool, session: &Session) -> Option<PeerEvent> {
        let peer = self.io.peers[from].as_mut()?;
        let Poll::Ready(event) = peer.poll_event(self.cx, wants_frames) else { return None };
        if event == PeerEvent::Back {
            metrics::resumes().increment(1);
        }
        self.io.inspection.trace(
            &self.io.context.reporter.journal,
            session.player_id(),
            from,
            &event,
        );
        Some(event)
    }

    fn poll_writable(&mut self, to: Side) -> bool {
        self.io.peers[to].as_mut().is_some_and(|peer| peer.poll_ready(self.cx).is_ready())
    }

    fn write(&mut self, to: Side, frame: Frame) {
        if let Some(peer) = &mut self.io.peers[to] {
            peer.send(frame);
        }
    }

    fn flush(&mut self, side: Side) -> bool {
        self.io.peers[side].as_mut().is_none_or(|peer| peer.poll_flush(self.cx).is_ready())
    }

    fn close(&mut self, side: Side) -> Vec<Message> {
        if side == Side::Server {
            self.io.inspection.upstream = None;
        }
        self.io.peers[side].take().map(|mut peer| peer.take_unconfirmed()).unwrap_or_default()
    }

    fn execute(&mut self, effect: Effect, session: &Session) {
        let io = &mut *self.io;
        match effect {
            Effect::Action(action) => io.carry_out(action, session),
            Effect::DryRun(Action::Report(report), player) => {
                let id = report.address.as_ref().map(|address| address.id());
                let outcome = (report.verdict != Verdict::Answered).then(|| report.verdict.label());
                count_observed(report.route.label(), id, player, outcome);
            }
            Effect::DryRun(action, _) => {
                let new = || Box::new(Jobs::new(io.context.rules.dry_run_store.clone()));
                io.dry_run_jobs.get_or_insert_with(new).ask_store(action);
            }
            Effect::AttachClient => {
                if let Some(returning) = io.returning.take() {
                    metrics::resumes().increment(1);
                    io.inspection.client = returning.client;
                    io.attach(Side::Client, returning.peer);
                }
            }
            Effect::HandOverClient { sent, player } => io.hand_over(sent, player),
            Effect::Reloaded => {
                io.meters = io.context.sessions.meters(session.rules());
                io.message_limit = session.rules().limits.message;
                for peer in [&mut io.peers.client, &mut io.peers.server].into_iter().flatten() {
                    peer.set_message_limit(io.message_limit);
                }
            }
        }
    }

    fn poll_event(&mut self) -> Option<Event> {
        if let Some(jobs) = &mut self.io.dry_run_jobs
            && let Some(Completion::Store(reply)) = jobs.poll(self.cx)
        {
            return Some(Event::DryRunStore(reply));
        }
        let completion = self.io.jobs.as_mut()?.poll(self.cx)?;
        Some(self.io.complete(completion))
    }

    fn has_spare_memory(&self) -> bool {
        self.io.context.limiter.has_spare_memory()
    }
}

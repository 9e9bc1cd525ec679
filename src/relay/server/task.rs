//! The tokio task of one session. It gives a [`SessionHost`] its mail, its timer and its turns.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use super::{
    context::SessionContext,
    forward::ReplicaConnection,
    io::{Forwarded, Io},
    mailbox::{Command, Mail},
    meters::GaugeShare,
    permit::{Charged, SessionPermit},
};
use crate::{
    host::{Event, Next, SessionHost, StoreReply},
    limits::network,
    message::{Frame, Opening, PeerEvent, Side, Terms},
    net::{Client, Peer, Timer},
    relay::schedule::schedule,
    session::{Rules, Session, Setup},
};

pub(super) struct Task {
    host: SessionHost,
    pub io: Io,
    follows_reloads: bool,
    timer: Timer,
    share: GaugeShare,
}

impl Task {
    pub fn new(
        context: &Arc<SessionContext>,
        (opening, client, permit): (&Opening, Client, SessionPermit),
        (rules, terms): (Arc<Rules>, Option<Terms>),
        prepare: impl FnOnce(&mut Session),
    ) -> Box<Self> {
        let setup = Setup {
            rules,
            shared: context.rules.shared.clone(),
            opening,
            address: network(permit.address.ip()),
            linked: client.is_linked(),
            terms,
            seed: rand::random(),
        };
        let prepare = |session: &mut Session| {
            if context.reporter.dead_letters.has_payloads {
                session.report_payloads();
            }
            prepare(session);
        };
        let host = SessionHost::new(setup, prepare, Instant::now());
        let io = Io::new(context, host.session().rules(), client, permit);
        let timer = Timer::default();
        Box::new(Self { host, io, follows_reloads: true, timer, share: GaugeShare::new() })
    }

    /// Starts a session in front of one that another replica holds.
    pub fn relay_session(
        context: &Arc<SessionContext>,
        arrival: (&Opening, Client, SessionPermit),
        holder: ReplicaConnection,
        prepare: impl FnOnce(&mut Session),
    ) -> Box<Self> {
        let rules = crate::host::relay_rules(&context.settings.get().rules);
        let mut task = Self::new(context, arrival, rules, prepare);
        task.follows_reloads = false;
        task.io.attach_holder(holder);
        task
    }

    /// A session that only relays is not watched, or its replica and the holder would both count it.
    pub fn watch(&mut self, opening: &Opening) {
        let watchers = self.io.context.reporter.watchers.clone();
        if let Some(watcher) = watchers.and_then(|it| it.for_session(opening, self.io.address())) {
            self.host.set_watcher(watcher);
        }
    }

    pub fn rules(&self) -> &Arc<Rules> {
        self.host.session().rules()
    }

    pub async fn run(mut self: Box<Self>, client: Box<dyn Peer>) {
        self.io.attach(Side::Client, client);
        poll_fn(|cx| self.poll(cx)).await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = Instant::now();
        for mail in self.io.mailbox.collect(cx) {
            if let Some(event) = self.read_mail(mail, now) {
                self.host.handle(event, &mut self.io.polled(cx), now);
            }
            self.io.returning = None;
        }
        let next = self.host.turn(&mut self.io.polled(cx), now);
        if let Some(forwarded) = self.io.forwarded.take() {
            self.forward(*forwarded, now);
        }
        if next == Next::Never {
            return Poll::Ready(());
        }
        let (session, memory) = (self.host.session(), self.host.memory_bytes());
        self.share.update(session, memory, &self.io.meters);
        if self.io.charge(memory, session.away_since()) == Charged::Shed {
            // It goes now, since every other session might grow before its next turn.
            return self.poll(cx);
        }
        schedule(next, &mut self.timer, cx)
    }

    /// Deals with the mail, or returns the event that it is for the session.
    #[cold]
    fn read_mail(&mut self, mail: Mail, now: Instant) -> Option<Event> {
        Some(match mail {
            Mail::Command(Command::End(reason)) => Event::End(reason),
            Mail::Command(Command::Drain) => Event::Drain,
            Mail::Command(Command::Stop) => Event::Stop,
            Mail::Command(Command::Shed) => Event::Shed,
            Mail::Command(Command::Reload) if !self.follows_reloads => return None,
            Mail::Command(Command::Reload) => {
                Event::Reload(self.io.context.settings.get().rules.clone())
            }
            Mail::Command(Command::Describe { requests, reply }) => {
                let now = self.host.read_clock(now);
                // The operator may have stopped waiting.
                let _ = reply.send(self.io.inspection.snapshot(self.host.session(), requests, now));
                return None;
            }
            Mail::Outbox(key, stored) => Event::Store(StoreReply::Outbox(key, stored)),
            Mail::Probe(answer) => {
                self.io.resume.as_mut()?.add_probe(answer);
                Event::ProbeClient
            }
            Mail::Return(mut returning) => {
                let sent = returning.sent.take();
                self.io.returning = Some(returning);
                Event::ClientReturned(sent)
            }
        })
    }

    #[cold]
    fn forward(&self, Forwarded { holder, permit, peer, sent, player }: Forwarded, now: Instant) {
        let Io { context, opening: Some(opening), inspection, .. } = &self.io else { return };
        let prepare = |session: &mut Session| {
            session.set_player_id(player);
            session.handle_event(Side::Client, PeerEvent::Frame(Frame::Data(sent)), now);
        };
        let task =
            Self::relay_session(context, (opening, inspection.client, permit), holder, prepare);
        context.shutdown.tasks.spawn(task.run(peer));
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.io.note_end(self.host.session());
    }
}

//! One turn of a session: what is read, when its timer fires, what is written, and when it is over.

use std::{sync::Arc, time::Duration};

use web_time::Instant;

use super::{
    claims::{ClaimOrder, StoreReply},
    clock::AwakeClock,
    dry_run::DryRun,
    next::Next,
};
use crate::{
    message::{Digest, Frame, Message, PeerEvent, PerSide, Reason, Side},
    policy::earliest,
    session::{
        Action, Dialled, NewPeer, Rules, Session, SessionWatcher, Setup,
        part::{Part, part},
    },
};

/// Frames read from one side before the other gets its turn and the batch is written.
const FRAMES_PER_TURN: usize = 256;
/// How long past `hold` the last frames of a finished session may take to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// How long they may take once the process has to exit.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

/// A session's connections, and the rest of its world. A method that has nothing to give sees to it
/// that the session gets another turn once it has.
pub trait SessionIo {
    /// Takes a side's next event. With `wants_frames` false, it takes only the events of its link.
    fn read(&mut self, from: Side, wants_frames: bool, session: &Session) -> Option<PeerEvent>;

    /// Whether a frame would leave promptly. It is false for a side with no connection.
    fn poll_writable(&mut self, to: Side) -> bool;

    /// Takes a frame even if it would not leave promptly.
    fn write(&mut self, to: Side, frame: Frame);

    /// Sends what was written, and says whether the connection could be closed with nothing lost.
    fn flush(&mut self, side: Side) -> bool;

    /// Drops a side's connection, if it has one. Gives the messages that it never had confirmed.
    fn close(&mut self, side: Side) -> Vec<Message>;

    fn execute(&mut self, effect: Effect, session: &Session);

    /// The result of an earlier effect.
    fn poll_event(&mut self) -> Option<Event>;

    /// Whether the process can spare memory for the backlog of an outage.
    fn has_spare_memory(&self) -> bool;
}

#[derive(Debug)]
pub enum Effect {
    Action(Action),
    /// An action of the session that only observes. It must change nothing real.
    DryRun(Action, Option<Digest>),
    /// Take the client of the last [`Event::ClientReturned`].
    AttachClient,
    /// Give the client to the session of the last [`Event::SessionFound`], with what it has sent.
    HandOverClient {
        sent: Message,
        player: Option<Digest>,
    },
    /// The session may have new rules, whose limits apply to its connections too.
    Reloaded,
}

#[derive(Debug)]
pub enum Event {
    End(Reason),
    /// Refuse new requests, and end once none is pending.
    Drain,
    /// The process has to exit: answer what is pending, and end.
    Stop,
    /// End at once, and drop what is queued: its memory is needed.
    Shed,
    Reload(Arc<Rules>),
    Store(StoreReply),
    DryRunStore(StoreReply),
    /// If this is a success, the server's side has its new connection.
    Dialled(Dialled),
    /// The server's side is another replica, which has stopped answering.
    HolderLost,
    /// Another connection of this player asks whether it may take the session over.
    ProbeClient,
    /// It has come, with what it has sent from its login on.
    ClientReturned(Option<Message>),
    /// These two answer an [`Action::FindSession`].
    SessionFound,
    SessionNotFound,
}

pub struct SessionHost {
    session: Session,
    dry_run: Option<Part<DryRun>>,
    claims: ClaimOrder,
    /// Only an edge has one, since its device may be suspended.
    clock: Option<Box<AwakeClock>>,
    /// When the session's timer fires.
    timer: Option<Instant>,
    /// When it ends whatever its peers do, and why.
    cutoff: Option<(Instant, Reason)>,
    /// A side has a connection that has not been read yet.
    has_new_peer: bool,
}

impl SessionHost {
    /// Starts a session, which `prepare` may set up further. In observe mode its rules go to a dry
    /// run, and the traffic passes untouched.
    pub fn new(setup: Setup, prepare: impl FnOnce(&mut Session), now: Instant) -> Self {
        let (mut dry_run, mut rules) = (None, setup.rules.clone());
        if rules.observe {
            dry_run = part(|| Some(DryRun::new(Session::new(setup.clone(), now))));
            rules = Arc::new(rules.pass_through());
        }
        let clock = setup.terms.is_some().then(Box::default);
        let mut session = Session::new(Setup { rules, ..setup }, now);
        prepare(&mut session);
        let (claims, timer, cutoff) = Default::default();
        Self { session, dry_run, claims, clock, timer, cutoff, has_new_peer: false }
    }

    /// The watcher goes to the session that reads the messages.
    pub fn set_watcher(&mut self, watcher: Box<dyn SessionWatcher>) {
        match &mut self.dry_run {
            Some(dry_run) => dry_run.set_watcher(watcher),
            None => self.session.set_watcher(watcher),
        }
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    pub fn memory_bytes(&self) -> usize {
        self.session.memory_bytes() + self.dry_run.as_ref().map_or(0, |dry| dry.memory_bytes())
    }

    /// Reads the session's own clock, which leaves out suspensions.
    #[inline]
    pub fn read_clock(&mut self, real: Instant) -> Instant {
        self.clock.as_mut().map_or(real, |clock| clock.advance(real))
    }

    /// Takes an event between turns. A turn must follow.
    pub fn handle(&mut self, event: Event, io: &mut impl SessionIo, real: Instant) {
        let now = self.read_clock(real);
        self.apply(event, io, now);
    }

    pub fn turn(&mut self, io: &mut impl SessionIo, real: Instant) -> Next {
        let now = self.read_clock(real);
        self.has_new_peer = false;
        // Replies are read before the timer is looked at, so one that has arrived is not late.
        let server = self.read(io, Side::Server, now);
        let has_unread = PerSide { server, client: self.read(io, Side::Client, now) };
        if self.timer.is_some_and(|due| due <= now) {
            self.session.handle_timeout(now);
        }
        while self.act(io, now)
            | self.write(io, Side::Server, now)
            | self.write(io, Side::Client, now)
        {}
        if self.flush(io) & self.is_done() {
            return self.finish(io);
        }
        if self.is_done() && self.cutoff.is_none() {
            let wait = self.session.rules().hold + FLUSH_TIMEOUT;
            self.cutoff = Some((now + wait, Reason::HoldExpired));
        }
        if let Some((at, reason)) = self.cutoff
            && at <= now
        {
            self.cut_off(reason, io, now);
            return self.finish(io);
        }
        self.timer = self.session.poll_timeout();
        let can_read = |side| has_unread[side] && self.wants_input(io, side);
        if self.has_new_peer || Side::BOTH.into_iter().any(can_read) {
            return Next::Now;
        }
        self.next_wake(real).map_or(Next::Idle, Next::At)
    }

    fn finish(&mut self, io: &mut impl SessionIo) -> Next {
        for action in self.claims.release() {
            io.execute(Effect::Action(action), &self.session);
        }
        Next::Never
    }

    #[inline(never)]
    fn apply(&mut self, event: Event, io: &mut impl SessionIo, now: Instant) {
        match event {
            Event::End(reason) => self.session.end(reason, now),
            Event::Drain => self.session.drain(now),
            Event::Stop => {
                self.fail(Side::Server, Reason::ShuttingDown, now);
                let at =
                    self.cutoff.map_or(now + STOP_TIMEOUT, |(at, _)| at.min(now + STOP_TIMEOUT));
                self.cutoff = Some((at, Reason::ShuttingDown));
            }
            Event::Shed => {
                // The client gets those of its answers that it takes in this turn. Waiting for more
                // would keep the memory that is needed.
                self.fail(Side::Server, Reason::Overloaded, now);
                self.cutoff = Some((now, Reason::Overloaded));
            }
            Event::Reload(rules) => {
                let rules = match &mut self.dry_run {
                    Some(dry_run) => Arc::new(dry_run.set_rules(rules).pass_through()),
                    None => rules,
                };
                self.session.set_rules(rules);
                io.execute(Effect::Reloaded, &self.session);
            }
            Event::Store(reply) => self.claims.deliver(reply, &mut self.session, now),
            Event::DryRunStore(reply) => {
                if let Some(dry_run) = &mut self.dry_run {
                    dry_run.handle_store(reply, now);
                }
            }
            Event::Dialled(result) => {
                if self.session.handle_dial(result, now) == NewPeer::Attached {
                    self.has_new_peer = true;
                } else if result == Dialled::Connected {
                    io.close(Side::Server);
                }
            }
            Event::HolderLost => self.fail(Side::Server, Reason::SessionLost, now),
            Event::ProbeClient => self.session.probe_client(now),
            Event::ClientReturned(sent) => {
                if self.session.handle_return(sent, now) == NewPeer::Attached {
                    io.execute(Effect::AttachClient, &self.session);
                    self.has_new_peer = true;
                }
            }
            Event::SessionFound => {
                let player = self.session.resuming_player();
                match self.session.take_client(now) {
                    Some(sent) => {
                        io.execute(Effect::HandOverClient { sent, player }, &self.session)
                    }
                    None => self.session.handle_session_not_found(now),
                }
            }
            Event::SessionNotFound => self.session.handle_session_not_found(now),
        }
    }

    fn wants_input(&self, io: &impl SessionIo, from: Side) -> bool {
        let needs_memory = from == Side::Server && self.session.is_past_buffer();
        self.session.wants_input(from) && (!needs_memory || io.has_spare_memory())
    }

    /// Reads a side, and says whether it may have left frames unread, with nothing set to give a turn for them.
    fn read(&mut self, io: &mut impl SessionIo, from: Side, now: Instant) -> bool {
        for _ in 0..FRAMES_PER_TURN {
            if !self.session.is_listening(from) {
                return false;
            }
            let wants_frames = self.wants_input(io, from);
            let Some(event) = io.read(from, wants_frames, &self.session) else {
                return !wants_frames;
            };
            if let Some(dry_run) = &mut self.dry_run {
                dry_run.see(from, event.clone(), now);
            }
            self.session.handle_event(from, event, now);
            // A dry run's store answers at once, which keeps it in step with the traffic.
            while self.dry_run.is_some() && self.act(io, now) {}
        }
        true
    }

    /// Carries out the session's actions, and says whether a result came back.
    fn act(&mut self, io: &mut impl SessionIo, now: Instant) -> bool {
        while let Some(action) = self.session.poll_action() {
            self.claims.note(&action);
            match action {
                Action::Drop(side) => drop(io.close(side)),
                action => io.execute(Effect::Action(action), &self.session),
            }
        }
        while let Some(dry_run) = &mut self.dry_run
            && let Some(action) = dry_run.poll_action(now)
        {
            io.execute(Effect::DryRun(action, dry_run.player()), &self.session);
        }
        let Some(event) = io.poll_event() else { return false };
        self.apply(event, io, now);
        true
    }

    /// Writes what a side can take, and says whether that was anything.
    fn write(&mut self, io: &mut impl SessionIo, to: Side, now: Instant) -> bool {
        let mut wrote = false;
        while self.session.has_output(to)
            && io.poll_writable(to)
            && let Some(frame) = self.session.poll_transmit(to, now)
        {
            io.write(to, frame);
            wrote = true;
        }
        wrote
    }

    /// Closes each side that is done and flushed, and says whether both are flushed.
    fn flush(&mut self, io: &mut impl SessionIo) -> bool {
        let mut are_flushed = true;
        for side in Side::BOTH {
            if !io.flush(side) {
                are_flushed = false;
            } else if self.session.is_done(side) {
                self.close(io, side);
            }
        }
        are_flushed
    }

    #[cold]
    fn close(&self, io: &mut impl SessionIo, side: Side) {
        if let Some(lost) = self.session.unconfirmed(side, io.close(side)) {
            io.execute(Effect::Action(Action::Undelivered(Box::new(lost))), &self.session);
        }
    }

    /// Ends the session without waiting for its peers. What they never got becomes dead letters.
    #[cold]
    fn cut_off(&mut self, reason: Reason, io: &mut impl SessionIo, now: Instant) {
        if !self.is_done() {
            for side in Side::BOTH {
                self.fail(side, reason, now);
            }
        }
        for side in Side::BOTH {
            // Only the close is left. A link still delivers it if it comes back.
            while let Some(frame) = self.session.poll_transmit(side, now) {
                io.write(side, frame);
            }
            io.flush(side);
        }
        while self.act(io, now) {}
        for side in Side::BOTH {
            self.close(io, side);
        }
    }

    fn fail(&mut self, side: Side, reason: Reason, now: Instant) {
        self.session.handle_event(side, PeerEvent::Failed(reason), now);
    }

    fn is_done(&self) -> bool {
        Side::BOTH.into_iter().all(|side| self.session.is_done(side))
    }

    /// When the next turn is due, in real time.
    fn next_wake(&mut self, real: Instant) -> Option<Instant> {
        let dry_run = self.dry_run.as_ref().and_then(|dry_run| dry_run.poll_timeout());
        let wake = earliest([self.timer, dry_run, self.cutoff.map(|(at, _)| at)])?;
        Some(match &mut self.clock {
            Some(clock) if self.session.pending_requests() > 0 => {
                clock.to_real(wake).min(clock.tick(real))
            }
            Some(clock) => clock.to_real(wake),
            None => wake,
        })
    }
}

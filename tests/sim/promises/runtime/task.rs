//! One [`SessionHost`], and its simulated sockets, link and store.

use std::{collections::VecDeque, time::Instant};

use tideover::{
    host::{Effect, Event, Next, SessionHost, SessionIo},
    message::{Digest, Frame, Message, PeerEvent, PerSide, Side},
    session::{Action, Dialled, Session},
};

use super::Surroundings;
use crate::{
    promises::{alarm::Alarm, plug::Plug, scenario::Sabotage, store::Questions},
    seeds::tell,
    world::{Port, World},
};

/// More turns than this at one instant are a spin.
const MAX_TURNS: usize = 1000;

pub struct Task {
    pub host: SessionHost,
    pub io: Io,
    /// The time of its last turn, and how many it had then.
    turns: (Instant, usize),
}

#[derive(Default)]
pub struct Io {
    pub number: usize,
    /// The edge that runs it, unless the origin does.
    pub edge: Option<usize>,
    pub sabotage: Option<Sabotage>,
    pub alarm: Alarm,
    pub resume_key: Option<Digest>,
    pub peers: PerSide<Option<Peer>>,
    /// A client that has come back, until the session takes it.
    pub returning: Option<Plug>,
    /// Its own client on the way to the session that was found for it, which has this number.
    pub leaving: Option<Plug>,
    pub found: usize,
    /// The effects that concern other sessions, which the runtime carries out after the turn.
    pub for_others: Vec<Effect>,
    pub events: VecDeque<Event>,
    pub questions: Questions,
    pub frames_linked: usize,
}

pub enum Peer {
    Socket(Plug),
    Link(Port),
}

struct Turn<'a>(&'a mut Io, &'a mut Surroundings);

impl Task {
    pub fn new(host: SessionHost, io: Io, now: Instant) -> Self {
        Self { host, io, turns: (now, 0) }
    }

    pub fn tell(&mut self, event: Event, now: Instant) {
        self.io.events.push_back(event);
        self.io.alarm.set(now);
    }

    pub fn turn(&mut self, around: &mut Surroundings) -> Next {
        let mut now = around.world.now;
        if self.io.sabotage == Some(Sabotage::TimerStops) {
            now = self.turns.0;
        } else {
            self.turns = (now, if self.turns.0 == now { self.turns.1 + 1 } else { 0 });
            assert!(self.turns.1 < MAX_TURNS, "session {} spins", self.io.number);
        }
        while let Some(event) = self.io.events.pop_front() {
            self.host.handle(event, &mut Turn(&mut self.io, around), now);
        }
        let next = self.host.turn(&mut Turn(&mut self.io, around), now);
        self.io.returning = None;

        let session = self.host.session();
        let (limits, buffered) = (session.rules().limits, session.buffered_bytes());
        let bound =
            limits.outage_buffer() + 5 * (limits.buffer + limits.message) + 2 * limits.cache;
        assert!(buffered <= bound, "promise 6: a session holds {buffered} bytes");
        match next {
            Next::Now => self.io.alarm.set(now),
            Next::At(time) if self.io.sabotage != Some(Sabotage::TimerStops) => {
                self.io.alarm.set(time);
            }
            Next::At(_) | Next::Idle => {}
            Next::Never => assert_eq!(session.pending_requests(), 0, "requests were not reported"),
        }
        self.io.alarm.set(self.io.questions.next_answer());
        for side in Side::BOTH {
            if let Some(Peer::Socket(plug)) = &self.io.peers[side] {
                plug.await_next(around.world.now);
            }
        }
        next
    }
}

impl Io {
    pub fn attach(&mut self, side: Side, peer: Peer) {
        if let Peer::Socket(plug) = &peer {
            plug.accept();
            plug.wakes(&self.alarm);
        }
        self.peers[side] = Some(peer);
    }

    pub fn has(&self, port: Port) -> bool {
        let is_it = |side| matches!(self.peers[side], Some(Peer::Link(own)) if own == port);
        Side::BOTH.into_iter().any(is_it)
    }
}

impl SessionIo for Turn<'_> {
    fn read(&mut self, from: Side, wants_frames: bool, _: &Session) -> Option<PeerEvent> {
        let Self(io, Surroundings { world, judge, .. }) = self;
        let event = match io.peers[from].as_ref()? {
            Peer::Socket(plug) if wants_frames => PeerEvent::Frame(plug.receive(world.now)?),
            Peer::Socket(_) => return None,
            &Peer::Link((host, id)) => world.end(host).channels().poll_event(id, wants_frames)?,
        };
        tell!("    task {} from its {from:?}: {:.200}", io.number, format!("{event:?}"));
        judge.events.extend((event == PeerEvent::Back).then_some("link resumed"));
        Some(event)
    }

    fn poll_writable(&mut self, to: Side) -> bool {
        match &self.0.peers[to] {
            Some(Peer::Socket(plug)) => plug.is_ready(),
            &Some(Peer::Link((host, id))) => self.1.world.end(host).channels().poll_room(id),
            None => false,
        }
    }

    fn write(&mut self, to: Side, frame: Frame) {
        let (io, now) = (&mut *self.0, self.1.world.now);
        match &io.peers[to] {
            Some(Peer::Socket(plug)) => plug.send(now, frame),
            &Some(Peer::Link((host, id))) => {
                io.frames_linked += 1;
                if !(io.sabotage == Some(Sabotage::LinkLeaks) && io.frames_linked == 30) {
                    self.1.world.end(host).channels().send(now, id, frame);
                }
            }
            None => {}
        }
    }

    fn flush(&mut self, side: Side) -> bool {
        let Some(Peer::Link((host, id))) = self.0.peers[side] else { return true };
        self.1.world.end(host).channels().is_flushed(id)
    }

    fn close(&mut self, side: Side) -> Vec<Message> {
        self.0.peers[side].take().map(|peer| peer.close(&mut self.1.world)).unwrap_or_default()
    }

    fn execute(&mut self, effect: Effect, _: &Session) {
        let Self(io, Surroundings { world, server, store, judge }) = self;
        if !matches!(effect, Effect::Action(Action::Report(_))) {
            tell!("    task {}: {:.200}", io.number, format!("{effect:?}"));
        }
        match effect {
            Effect::Action(Action::Report(report)) => judge.take_report(&report),
            Effect::Action(Action::Resent) => _ = judge.events.insert("resent"),
            Effect::Action(Action::Undelivered(_)) => _ = judge.events.insert("undelivered"),
            Effect::Action(Action::Unprotected(_)) | Effect::Reloaded => {}
            Effect::Action(Action::ResumeKey(key)) => io.resume_key = key,
            Effect::Action(Action::Dial) => match server.accept(world.now) {
                Some(server) => {
                    io.attach(Side::Server, Peer::Socket(server));
                    io.events.push_back(Event::Dialled(Dialled::Connected));
                    judge.events.insert("server dialled again");
                }
                None => io.events.push_back(Event::Dialled(Dialled::Unreachable)),
            },
            Effect::AttachClient => {
                let client = io.returning.take().unwrap();
                io.attach(Side::Client, Peer::Socket(client));
                judge.events.insert("client returned");
            }
            Effect::HandOverClient { .. } => {
                let Some(Peer::Socket(client)) = io.peers.client.take() else { unreachable!() };
                io.leaving = Some(client);
                io.for_others.push(effect);
            }
            Effect::Action(Action::FindSession(_) | Action::Probed { .. }) => {
                io.for_others.push(effect);
            }
            Effect::Action(question) => store.ask(&mut io.questions, question, world.now),
            Effect::DryRun(..) => unreachable!("no scenario observes"),
        }
    }

    fn poll_event(&mut self) -> Option<Event> {
        let Self(io, Surroundings { world, store, .. }) = self;
        let reply = || store.answer(&mut io.questions, world.now).map(Event::Store);
        io.events.pop_front().or_else(reply)
    }

    fn has_spare_memory(&self) -> bool {
        true
    }
}

impl Peer {
    pub fn close(self, world: &mut World) -> Vec<Message> {
        let Peer::Link((host, id)) = self else { return Vec::new() };
        let channels = world.end(host).channels();
        let unconfirmed = channels.take_unconfirmed(id);
        channels.release(id);
        unconfirmed
    }
}

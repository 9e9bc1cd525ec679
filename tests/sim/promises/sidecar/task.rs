//! Plays the part of one session's task: moves frames between the session and its two peers.

use std::time::Instant;

use tideover::{
    message::{Digest, PeerEvent, PerSide, Side},
    session::Session,
};

use super::Surroundings;
use crate::{
    promises::{alarm::Alarm, plug::Plug, scenario::Sabotage, store::Questions},
    seeds::tell,
    world::{Port, World},
};

pub struct Task {
    pub number: usize,
    pub session: Session,
    pub peers: PerSide<Option<Peer>>,
    /// The edge that runs it, unless the origin does.
    pub edge: Option<usize>,
    pub seat: Option<Digest>,
    pub questions: Questions,
    pub alarm: Alarm,
    sabotage: Option<Sabotage>,
    frames_linked: usize,
}

pub enum Peer {
    Socket(Plug),
    Link(Port),
}

impl Task {
    pub fn new(
        number: usize,
        session: Session,
        edge: Option<usize>,
        sabotage: Option<Sabotage>,
    ) -> Self {
        let (peers, seat, questions, alarm, frames_linked) = Default::default();
        Self { number, session, peers, edge, seat, questions, alarm, sabotage, frames_linked }
    }

    pub fn attach(&mut self, side: Side, peer: Peer, now: Instant) {
        if let Peer::Socket(plug) = &peer {
            plug.accept();
            plug.wakes(&self.alarm);
        }
        self.alarm.set(now);
        self.peers[side] = Some(peer);
    }

    pub fn has(&self, port: Port) -> bool {
        Side::BOTH
            .into_iter()
            .any(|side| matches!(self.peers[side], Some(Peer::Link(own)) if own == port))
    }

    /// Says whether anything happened.
    pub fn exchange(&mut self, around: &mut Surroundings) -> bool {
        let now = around.world.now;
        let mut was_busy = self.timer().is_some_and(|due| due <= now);
        if was_busy {
            self.session.handle_timeout(now);
            assert!(self.timer().is_none_or(|due| due > now), "a session would spin");
        }
        around.store.answer(&mut self.questions, &mut self.session, now);
        for side in Side::BOTH {
            was_busy |= self.read(side, around) | self.write(side.other(), &mut around.world);
        }
        let (limits, buffered) = (self.session.rules().limits, self.session.buffered_bytes());
        let bound =
            limits.outage_buffer() + 5 * (limits.buffer + limits.message) + 2 * limits.cache;
        assert!(buffered <= bound, "promise 6: a session holds {buffered} bytes");
        was_busy
    }

    fn timer(&self) -> Option<Instant> {
        self.session.poll_timeout().filter(|_| self.sabotage != Some(Sabotage::TimerStops))
    }

    fn read(&mut self, from: Side, Surroundings { world, judge, .. }: &mut Surroundings) -> bool {
        let (now, reading) = (world.now, self.session.wants_input(from));
        let event = match self.peers[from].as_ref().filter(|_| self.session.is_listening(from)) {
            Some(Peer::Socket(plug)) if reading => plug.receive(now).map(PeerEvent::Frame),
            Some(&Peer::Link((host, id))) => world.end(host).channels().poll_event(id, reading),
            _ => None,
        };
        let Some(event) = event else { return false };
        tell!("    task {} from its {from:?}: {:.200}", self.number, format!("{event:?}"));
        judge.events.extend((event == PeerEvent::Back).then_some("link resumed"));
        self.session.handle_event(from, event, now);
        true
    }

    fn write(&mut self, to: Side, world: &mut World) -> bool {
        let now = world.now;
        match self.peers[to].as_ref().filter(|_| self.session.has_output(to)) {
            Some(Peer::Socket(plug)) if plug.is_ready() => {
                self.session.poll_transmit(to, now).map(|frame| plug.send(now, frame)).is_some()
            }
            Some(&Peer::Link((host, id))) if world.end(host).channels().is_ready(id) => {
                let Some(frame) = self.session.poll_transmit(to, now) else { return false };
                self.frames_linked += 1;
                if !(self.sabotage == Some(Sabotage::LinkLeaks) && self.frames_linked == 30) {
                    world.end(host).channels().send(now, id, frame);
                }
                true
            }
            _ => false,
        }
    }

    /// Ends a turn: lets go of the sides that are done, and says whether both are.
    pub fn finish(&mut self, world: &mut World) -> bool {
        self.alarm.set(self.timer());
        self.alarm.set(self.questions.next_answer());
        for side in Side::BOTH {
            match self.peers[side].take_if(|_| self.session.is_done(side)) {
                Some(peer) => peer.release(world),
                None => {
                    if let Some(Peer::Socket(plug)) = &self.peers[side] {
                        plug.await_next(world.now);
                    }
                }
            }
        }
        let is_over = Side::BOTH.into_iter().all(|side| self.session.is_done(side));
        let unreported = self.session.pending_requests();
        assert!(!is_over || unreported == 0, "{unreported} requests ended with no report");
        is_over
    }
}

impl Peer {
    pub fn release(self, world: &mut World) {
        if let Peer::Link((host, id)) = self {
            world.end(host).channels().release(id);
        }
    }
}

//! Scripted sessions on both ends of a world. One acts only when the link wakes it or the script
//! touches it, as a real one does, so a missed wake-up shows as a stall.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use http::HeaderMap;
use tideover::message::*;

use crate::{
    network::Conditions,
    world::{Host, Port, World},
};

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A clean network with a round trip of 60 ms.
pub fn clean() -> Conditions {
    Conditions { delay: ms(30), jitter: ms(2), ..Conditions::default() }
}

/// A message of `size` bytes, at least eight, that differs for each `number`.
pub fn numbered(number: usize, size: usize) -> Frame {
    let mut bytes = vec![number as u8; size];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    Frame::Data(Message::binary(bytes))
}

#[derive(Default)]
pub struct Talker {
    pub port: Option<Port>,
    pub unsent: VecDeque<Frame>,
    pub heard: Vec<(Instant, PeerEvent)>,
    pub refusal: Option<Refusal>,
    pub is_open: bool,
    pub is_deaf: bool,
    pub echoes: bool,
}

impl Talker {
    pub fn frames(&self) -> impl Iterator<Item = (Instant, &Frame)> {
        self.heard.iter().filter_map(|(at, event)| match event {
            PeerEvent::Frame(frame) => Some((*at, frame)),
            _ => None,
        })
    }

    pub fn events(&self) -> Vec<PeerEvent> {
        self.heard.iter().map(|(_, event)| event.clone()).collect()
    }

    pub fn is_over(&self) -> bool {
        let last = self.heard.last().map(|(_, event)| event);
        matches!(last, Some(PeerEvent::Failed(_) | PeerEvent::Frame(Frame::Close(_))))
    }
}

pub struct Table {
    pub world: World,
    pub sessions: Vec<PerSide<Talker>>,
    owners: BTreeMap<Port, (usize, Side)>,
}

impl Table {
    /// With one edge, number 0.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        let mut world = World::new(seed, conditions);
        world.add_edge();
        Self { world, sessions: Vec::new(), owners: BTreeMap::new() }
    }

    /// The session's number, which its opening carries to the origin.
    pub fn open(&mut self, edge: usize) -> usize {
        let (session, now) = (self.sessions.len(), self.world.now);
        let target = format!("/{session}").parse().unwrap();
        let opening = Opening::WebSocket(Upgrade { target, headers: HeaderMap::new() });
        let port = (Host::Edge(edge), self.world.edge(edge).open(now, opening));
        self.sessions.push(PerSide::default());
        self.assign(port, session, Side::Client);
        session
    }

    /// Opens a session and waits for it.
    pub fn connect(&mut self, edge: usize) -> usize {
        let session = self.open(edge);
        self.run_until(secs(10), |table| table.sessions[session].client.is_open);
        session
    }

    pub fn send(&mut self, session: usize, side: Side, frame: Frame) {
        self.change(session, side, |talker| talker.unsent.push_back(frame));
    }

    pub fn change(&mut self, session: usize, side: Side, change: impl FnOnce(&mut Talker)) {
        change(&mut self.sessions[session][side]);
        self.act(session, side);
    }

    pub fn release(&mut self, session: usize, side: Side) {
        if let Some((host, id)) = self.forget(session, side) {
            self.world.end(host).channels().release(id);
        }
    }

    /// Lets go of a session's end without telling the link, as a killed process does.
    pub fn forget(&mut self, session: usize, side: Side) -> Option<Port> {
        self.sessions[session][side].port.take().inspect(|port| _ = self.owners.remove(port))
    }

    pub fn run(&mut self, time: Duration) {
        self.run_to(self.world.now + time);
    }

    pub fn run_to(&mut self, until: Instant) {
        while self.world.now < until {
            self.step(until);
        }
    }

    /// Gives the time that it took.
    #[track_caller]
    pub fn run_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> Duration {
        let start = self.world.now;
        while !is_done(self) {
            assert!(self.world.now < start + limit, "not done after {limit:?}");
            self.step(start + limit);
        }
        self.world.now - start
    }

    pub fn step(&mut self, until: Instant) {
        self.world.step(until);
        while let Some((port, opening)) = self.world.poll_opening() {
            let Opening::WebSocket(Upgrade { target, .. }) = opening else { continue };
            let session: usize = target.path()[1..].parse().unwrap();
            let server = &mut self.sessions[session].server;
            assert!(!std::mem::replace(&mut server.is_open, true), "{session} was opened twice");
            self.world.answer(port, Ok(Acceptance::default()));
            self.assign(port, session, Side::Server);
        }
        while let Some(port) = self.world.poll_woken() {
            if let Some(&(session, side)) = self.owners.get(&port) {
                self.act(session, side);
            }
        }
    }

    fn assign(&mut self, port: Port, session: usize, side: Side) {
        self.owners.insert(port, (session, side));
        self.change(session, side, |talker| talker.port = Some(port));
    }

    fn act(&mut self, session: usize, side: Side) {
        let (now, talker) = (self.world.now, &mut self.sessions[session][side]);
        let Some((host, id)) = talker.port else { return };
        if let (Host::Edge(edge), false) = (host, talker.is_open) {
            match self.world.edge(edge).poll_verdict(id) {
                None => return,
                Some(Ok(_)) => talker.is_open = true,
                Some(Err(refusal)) => {
                    talker.refusal = Some(refusal);
                    return self.release(session, side);
                }
            }
        }
        let channels = self.world.end(host).channels();
        while !talker.is_over()
            && let Some(event) = channels.poll_event(id, !talker.is_deaf)
        {
            if let (PeerEvent::Frame(frame), true) = (&event, talker.echoes) {
                talker.unsent.push_back(frame.clone());
            }
            talker.heard.push((now, event));
        }
        while let Some(frame) = talker.unsent.pop_front_if(|_| channels.poll_room(id)) {
            channels.send(now, id, frame);
        }
    }
}

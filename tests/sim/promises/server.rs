//! A game server that is slow at times, loses requests, pushes, pings, and runs all that it gets.

mod envelopes;
mod requests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use bytes::Bytes;
use rand::{RngExt, rngs::SmallRng};
use tideover::message::{Close, Frame};

use super::{
    alarm::Alarm,
    features::{BEAT_INTERVAL, Features},
    judge::Judge,
    plug::Plug,
    socket::{Heard, Socket},
    words::{BEAT, BEAT_ANSWER, HELLO, Method},
};
use crate::seeds::tell;

const MISSED_BEATS_ALLOWED: u32 = 2;

pub struct Server {
    pub is_down: bool,
    pub is_frozen: bool,
    /// It sends no more pushes, and loses and refuses nothing.
    pub is_calm: bool,
    features: Features,
    connections: Vec<Connection>,
    /// These two outlast a crash.
    envelopes_seen: BTreeSet<String>,
    diamonds: BTreeMap<usize, u64>,
    rng: SmallRng,
}

struct Connection {
    socket: Socket,
    alarm: Alarm,
    is_greeted: bool,
    /// The wishes of its logins.
    logins: Vec<usize>,
    account: Option<usize>,
    /// Its streams of news, spots and glows.
    pushes: Option<[usize; 3]>,
    replies: Vec<Reply>,
    next_push: Instant,
    next_beat: Instant,
    unanswered_beats: u32,
}

struct Reply {
    due: Instant,
    text: String,
    /// What it answers and, if that ran, when it was wished.
    requests: Vec<(Method, Option<Instant>)>,
}

impl Server {
    pub fn new(features: Features, rng: SmallRng) -> Self {
        let (connections, envelopes_seen, diamonds) = Default::default();
        let (is_down, is_frozen, is_calm) = Default::default();
        Self { is_down, is_frozen, is_calm, features, connections, envelopes_seen, diamonds, rng }
    }

    pub fn accept(&mut self, now: Instant) -> Option<Plug> {
        let (dialler, plug) = (!self.is_down).then(|| Plug::pair(self.features.is_stream, now))?;
        let alarm = Alarm::default();
        plug.wakes(&alarm);
        self.connections.push(Connection {
            socket: Socket::new(plug, self.features.is_stream),
            alarm,
            is_greeted: false,
            logins: Vec::new(),
            account: None,
            pushes: None,
            replies: Vec::new(),
            next_push: now,
            next_beat: now + BEAT_INTERVAL,
            unanswered_beats: 0,
        });
        Some(dialler)
    }

    /// Ends every connection in this way.
    pub fn close_all(&mut self, close: Close, now: Instant) {
        for connection in self.connections.drain(..) {
            connection.socket.plug.send(now, Frame::Close(close.clone()));
        }
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.connections.iter().filter_map(|it| it.alarm.time()).min().filter(|_| !self.is_frozen)
    }

    pub fn act(&mut self, judge: &mut Judge, now: Instant) {
        if self.is_frozen {
            return;
        }
        let mut connections = std::mem::take(&mut self.connections);
        connections.retain_mut(|it| {
            !it.alarm.silence(now) || (self.read(it, judge, now) && self.write(it, judge, now))
        });
        self.connections = connections;
    }

    /// Says whether the connection is still open.
    fn read(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) -> bool {
        while let Some(heard) = connection.socket.hear(now) {
            let bytes = match heard {
                Heard::Message(bytes) => bytes,
                Heard::Pong => BEAT_ANSWER.into(),
                Heard::End(_) => return false,
            };
            let text = str::from_utf8(&bytes).unwrap();
            tell!("  the server of {:?} hears {text:.300}", connection.account);
            match self.unwrap(connection, text, judge, now) {
                None => {}
                Some(BEAT_ANSWER) => connection.unanswered_beats = 0,
                Some(HELLO) => {
                    let is_again = std::mem::replace(&mut connection.is_greeted, true);
                    assert!(!is_again, "promise 2: a connection was greeted twice");
                    connection.socket.say(now, HELLO);
                }
                Some(text) => self.serve(connection, text, judge, now),
            }
        }
        true
    }

    /// Says whether the connection is still open.
    fn write(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) -> bool {
        let Connection { socket, alarm, replies, next_push, next_beat, .. } = connection;
        for reply in replies.extract_if(.., |reply| reply.due <= now) {
            tell!("  the server of {:?} says {}", connection.account, reply.text);
            socket.say(now, reply.text);
            if let ([(Method::Login, Some(_))], Some(account)) =
                (&reply.requests[..], connection.account)
            {
                judge.log_in(account, now);
            }
        }
        if let Some(pushes) = connection.pushes.filter(|_| !self.is_calm) {
            if *next_push <= now {
                *next_push = now + Duration::from_millis(self.rng.random_range(1..900));
                let stream = pushes[self.rng.random_range(0..6usize).saturating_sub(3)];
                self.push(socket, judge.streams.next_message(stream), now);
            }
            alarm.set(*next_push);
        }
        if *next_beat <= now {
            *next_beat = now + BEAT_INTERVAL;
            connection.unanswered_beats += 1;
            match self.features.has_beat {
                true => socket.say(now, BEAT),
                false => socket.plug.send(now, Frame::Ping(Bytes::new())),
            }
        }
        alarm.set(replies.iter().map(|reply| reply.due).fold(*next_beat, Instant::min));
        socket.plug.await_next(now);
        connection.unanswered_beats <= MISSED_BEATS_ALLOWED
    }

    /// Whether it misbehaves this time.
    fn slips(&mut self, chance: f64) -> bool {
        !self.is_calm && self.rng.random_bool(chance)
    }
}

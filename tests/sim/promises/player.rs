//! A client that double-taps, retries under new ids, reuses old ones, and reconnects.

mod hearing;
mod wishes;

use std::time::{Duration, Instant};

use rand::{RngExt, rngs::SmallRng};
use tideover::message::{Close, Frame};

use super::{
    alarm::Alarm,
    features::Features,
    judge::Judge,
    plug::Plug,
    socket::Socket,
    words::{HELLO, Method, Params, envelope},
};
use crate::seeds::tell;

pub struct Player {
    pub account: usize,
    /// The edge on its device.
    pub edge: Option<usize>,
    pub mood: Mood,
    /// Accepted connections that ended, other than by its own doing.
    pub disconnects: usize,
    pub alarm: Alarm,
    features: Features,
    connection: Option<Connection>,
    next_act: Instant,
    /// Requests that it may send again.
    repeats: Vec<Request>,
    sequence: u64,
    diamonds: u64,
    rng: SmallRng,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mood {
    Playing,
    /// It only waits for its answers.
    Waiting,
    /// It logs in, and does nothing else.
    Visiting,
}

struct Connection {
    socket: Socket,
    /// The name of its stream of moves, and so its own.
    moves: usize,
    step: Step,
    awaited: Vec<Awaited>,
    last_id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Greet,
    AwaitWelcome,
    LogIn,
    /// The login need not have been answered.
    Play,
}

#[derive(Clone, Copy, Debug)]
struct Request {
    id: u64,
    method: Method,
    params: Params,
}

#[derive(Debug)]
struct Awaited {
    request: Request,
    sent: Instant,
    items: u64,
}

impl Player {
    pub fn new(
        account: usize,
        edge: Option<usize>,
        features: Features,
        rng: SmallRng,
        now: Instant,
    ) -> Self {
        let alarm = Alarm::default();
        alarm.set(now);
        Self {
            account,
            edge,
            mood: Mood::Playing,
            disconnects: 0,
            alarm,
            features,
            connection: None,
            next_act: now,
            repeats: Vec::new(),
            sequence: 0,
            diamonds: 0,
            rng,
        }
    }

    /// Gives the far end of a connection that it has dialled.
    pub fn act(&mut self, judge: &mut Judge, now: Instant) -> Option<Plug> {
        let is_due = self.next_act <= now;
        if is_due {
            self.next_act = now + Duration::from_millis(self.rng.random_range(1..400));
        }
        let is_active = is_due && self.mood != Mood::Waiting;
        let mut dialled = None;
        match self.connection.take() {
            None if is_active => dialled = Some(self.dial(judge, now)),
            None => {}
            Some(mut connection) => {
                if self.read(&mut connection, judge, now) {
                    self.check_patience(&connection, now);
                    if is_active && connection.socket.plug.is_accepted() {
                        self.proceed(&mut connection, judge, now);
                    }
                    connection.socket.plug.await_next(now);
                    self.connection = Some(connection);
                } else {
                    self.disconnects += usize::from(connection.socket.plug.is_accepted());
                }
            }
        }
        if is_due && self.mood == Mood::Playing && self.rng.random_bool(0.01) {
            self.leave(now);
        }
        if self.mood != Mood::Waiting || self.is_awaiting() {
            self.alarm.set(self.next_act);
        }
        dialled
    }

    /// Leaves with a close frame, a logout, a reset, or without a sound.
    pub fn leave(&mut self, now: Instant) {
        let Some(Connection { socket, moves, .. }) = self.connection.take() else { return };
        let manner = self.rng.random_range(0..6);
        tell!("connection {moves} leaves in manner {manner}");
        match manner {
            0 => socket.plug.send(now, Frame::Close(Close::Plain)),
            1 => socket.say(now, r#"{"method":"Logout"}"#),
            2 | 3 if self.edge.is_none() => socket.plug.go_silent(),
            _ => {}
        }
        self.next_act = now + Duration::from_millis(self.rng.random_range(1..3000));
    }

    /// Leaves so that no session is held for it.
    pub fn quit(&mut self, now: Instant) {
        if let Some(Connection { socket, .. }) = self.connection.take() {
            socket.say(now, r#"{"method":"Logout"}"#);
            socket.plug.send(now, Frame::Close(Close::Plain));
        }
    }

    pub fn is_awaiting(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| !connection.awaited.is_empty())
    }

    /// Once all is quiet, a connection that is still open has lost nothing in either direction.
    pub fn check_settled(&self, judge: &mut Judge) {
        let Some(Connection { awaited, moves, step, .. }) = &self.connection else { return };
        assert!(awaited.is_empty(), "promise 1: connection {moves} awaits {awaited:?}");
        assert!(*step != Step::AwaitWelcome, "promise 3: connection {moves} was never greeted");
        judge.streams.check_moves_arrived(*moves);
        judge.streams.check_news_arrived(*moves);
    }

    fn dial(&mut self, judge: &mut Judge, now: Instant) -> Plug {
        let (plug, far_end) = Plug::pair(self.features.is_stream, now);
        plug.wakes(&self.alarm);
        let has_player = self.features.has_player;
        // What only a session remembers is not safe to repeat in the next.
        self.repeats.retain(|request| has_player && request.method != Method::Tap);
        self.connection = Some(Connection {
            socket: Socket::new(plug, self.features.is_stream),
            moves: judge.streams.open(Method::Move, self.account),
            step: if self.features.has_handshake { Step::Greet } else { Step::LogIn },
            awaited: Vec::new(),
            last_id: 0,
        });
        far_end
    }

    fn proceed(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) {
        match connection.step {
            Step::Greet => {
                connection.step = Step::AwaitWelcome;
                self.say(connection, &format!("hello-{}", connection.moves), HELLO.into(), now);
            }
            Step::LogIn => self.log_in(connection, judge, now),
            Step::Play if self.mood == Mood::Playing => self.play(connection, judge, now),
            Step::Play | Step::AwaitWelcome => {}
        }
    }

    fn check_patience(&self, connection: &Connection, now: Instant) {
        // A timeout runs only once the request has been read, which an edge cannot do in an
        // envelope, and a session at its limit puts off.
        let is_deferred = self.features.is_cramped || self.is_edge_blind();
        // Past the longest timeout, the edge's margin, and a wait behind a login.
        let patience = Duration::from_secs(if is_deferred { 40 } else { 9 });
        // A stream's first item stops its timeout.
        if let Some(oldest) = connection.awaited.iter().find(|awaited| awaited.items == 0) {
            let moves = connection.moves;
            assert!(
                now < oldest.sent + patience,
                "promise 1: connection {moves} awaits {oldest:?}"
            );
        }
    }

    fn is_edge_blind(&self) -> bool {
        self.edge.is_some() && self.features.client_envelopes
    }

    fn say(&self, connection: &Connection, envelope_id: &str, mut text: String, now: Instant) {
        if self.features.client_envelopes {
            text = envelope("DATA", envelope_id, Some(&text));
        }
        tell!("connection {} of {} says {text:.300}", connection.moves, self.account);
        connection.socket.say(now, text);
    }
}

//! A game server that is slow at times, loses requests, pushes, pings, and runs all that it gets.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use bytes::Bytes;
use rand::{RngExt, rngs::SmallRng};
use serde_json::{Value, json};
use tideover::message::{Frame, Message};

use super::{
    judge::{Judge, Stream, numbered, read_numbered},
    plug::Plug,
    scenario::Features,
};

const PING_INTERVAL: Duration = Duration::from_secs(3);
const MISSED_PINGS_ALLOWED: u32 = 2;

pub struct Server {
    pub is_down: bool,
    /// It sends no more pushes and loses no more envelopes.
    pub is_calm: bool,
    features: Features,
    connections: BTreeMap<usize, Connection>,
    envelopes_seen: BTreeSet<String>,
    diamonds: BTreeMap<usize, u64>,
    rng: SmallRng,
}

struct Connection {
    plug: Plug,
    player: Option<usize>,
    replies: Vec<(Instant, String)>,
    next_push: Instant,
    next_ping: Instant,
    unanswered_pings: u32,
}

impl Server {
    pub fn new(features: Features, rng: SmallRng) -> Self {
        let (connections, envelopes_seen, diamonds) = Default::default();
        Self {
            is_down: false,
            is_calm: false,
            features,
            connections,
            envelopes_seen,
            diamonds,
            rng,
        }
    }

    pub fn accept(&mut self, judge: &mut Judge, now: Instant) -> Option<Plug> {
        let (dialler, plug) = Some(Plug::pair()).filter(|_| !self.is_down)?;
        let (next_push, next_ping) = (now, now + PING_INTERVAL);
        let connection = Connection {
            plug,
            player: None,
            replies: vec![],
            next_push,
            next_ping,
            unanswered_pings: 0,
        };
        self.connections.insert(judge.pushes.len(), connection);
        judge.pushes.push(Stream::new(self.features.may_lose_pushes()));
        Some(dialler)
    }

    pub fn crash(&mut self) {
        self.is_down = true;
        self.connections.clear();
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let wakes = self.connections.values().flat_map(|connection| {
            let timers = [connection.next_push, connection.next_ping];
            connection
                .replies
                .iter()
                .map(|it| it.0)
                .chain(timers)
                .chain(connection.plug.next_arrival(now))
        });
        wakes.min()
    }

    pub fn act(&mut self, judge: &mut Judge, now: Instant) {
        for (number, mut connection) in std::mem::take(&mut self.connections) {
            if self.read(&mut connection, judge, now)
                && self.write(number, &mut connection, judge, now)
            {
                self.connections.insert(number, connection);
            }
        }
    }

    /// Says whether the connection is still open.
    fn read(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) -> bool {
        while let Some(frame) = connection.plug.receive(now) {
            match frame {
                Frame::Data(message) => {
                    if let Some(text) = self.unwrap(connection, &message, now) {
                        self.serve(connection, &text, judge, now);
                    }
                }
                Frame::Pong(_) => connection.unanswered_pings = 0,
                Frame::Ping(payload) => connection.plug.send(now, Frame::Pong(payload)),
                close => {
                    connection.plug.send(now, close);
                    return false;
                }
            }
        }
        true
    }

    fn unwrap(
        &mut self,
        connection: &Connection,
        message: &Message,
        now: Instant,
    ) -> Option<String> {
        let text = str::from_utf8(&message.bytes).unwrap();
        if !self.features.server_envelopes {
            return Some(text.to_owned());
        }
        let (head, payload) =
            text.strip_suffix('}')?.split_once(r#","payload":"#).expect("an envelope");
        // A lost move would be overtaken by the next, which is the price of this server's protocol.
        let is_losable = payload.contains("wish") && !self.is_calm;
        if is_losable && self.rng.random_bool(0.1) {
            return None;
        }
        if !(is_losable && self.rng.random_bool(0.1)) {
            connection.plug.send(now, text_frame(head.replace("DATA", "ACK") + "}"));
        }
        self.envelopes_seen.insert(head.to_owned()).then(|| payload.to_owned())
    }

    fn serve(&mut self, connection: &mut Connection, text: &str, judge: &mut Judge, now: Instant) {
        let message: Value = serde_json::from_str(text).unwrap();
        let reply = match &message {
            Value::Array(batch) => batch.iter().map(|it| self.run(connection, it, judge)).collect(),
            _ if message["method"] == "move" => {
                let (from, number) = read_numbered("move", text, &message);
                return judge.moves[from].receive(number);
            }
            _ => self.run(connection, &message, judge),
        };
        let delay = match self.rng.random_range(0..100) {
            _ if message["method"] == "login" => 10,
            0..3 => return,
            3..15 => self.rng.random_range(1000..5000),
            _ => self.rng.random_range(0..50),
        };
        connection.replies.push((now + Duration::from_millis(delay), reply.to_string()));
    }

    fn run(&mut self, connection: &mut Connection, request: &Value, judge: &mut Judge) -> Value {
        let (id, params) = (&request["id"], &request["params"]);
        if request["method"] == "login" {
            connection.player = params["token"].as_str().unwrap()["secret-".len()..].parse().ok();
            return json!({ "id": id, "result": {} });
        }
        let (wish, player) =
            (params["wish"].as_u64().unwrap() as usize, connection.player.unwrap());
        assert!(params.get("seq").is_none(), "the sequence number was not stripped");
        judge.arrive(wish, player);
        if request["method"] == "buy" && self.rng.random_bool(0.1) {
            return json!({ "id": id, "error": { "code": -32001, "message": "try again" } });
        }
        let diamonds = self.diamonds.entry(player).or_insert(1000);
        *diamonds -= u64::from(request["method"] == "spend");
        json!({ "id": id, "result": { "player": player, "run": judge.run(wish), "diamonds": diamonds } })
    }

    /// Says whether the connection is still open.
    fn write(
        &mut self,
        number: usize,
        connection: &mut Connection,
        judge: &mut Judge,
        now: Instant,
    ) -> bool {
        for (_, reply) in connection.replies.extract_if(.., |(due, _)| *due <= now) {
            connection.plug.send(now, text_frame(reply));
        }
        if connection.next_push <= now {
            connection.next_push = now + Duration::from_millis(self.rng.random_range(1..800));
            if connection.player.is_some() && !self.is_calm {
                judge.pushes[number].sent += 1;
                connection
                    .plug
                    .send(now, text_frame(numbered("news", number, judge.pushes[number].sent)));
            }
        }
        if connection.next_ping <= now {
            connection.next_ping = now + PING_INTERVAL;
            connection.unanswered_pings += 1;
            connection.plug.send(now, Frame::Ping(Bytes::new()));
        }
        connection.unanswered_pings <= MISSED_PINGS_ALLOWED
    }
}

pub fn text_frame(text: String) -> Frame {
    Frame::Data(Message::text(text))
}

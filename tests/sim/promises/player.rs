//! A client that double-taps, retries under new ids, reuses old ones, and reconnects.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rand::{RngExt, rngs::SmallRng, seq::IndexedRandom};
use serde_json::{Value, json};
use tideover::message::{Close, Frame};

use super::{
    judge::{Judge, Stream, numbered, read_numbered},
    plug::Plug,
    scenario::Features,
    server::text_frame,
};

const METHODS: [&str; 7] = ["buy", "draw", "look", "act", "chat", "battle", "spend"];
/// Those that the sidecar's rules make safe to repeat.
const REPEATABLE: [&str; 3] = ["buy", "draw", "battle"];
/// Few, so that the id of a request that timed out soon comes round again.
const IDS: u64 = 24;
/// Past the longest timeout, the edge's margin, and a wait behind a login.
const PATIENCE: Duration = Duration::from_secs(9);

pub struct Player {
    pub number: usize,
    pub is_paired: bool,
    /// It only waits for its answers.
    pub is_calm: bool,
    /// Connections that ended, other than by its own doing.
    pub disconnects: usize,
    features: Features,
    connection: Option<Connection>,
    next_act: Instant,
    /// Requests that it may send again.
    repeats: Vec<Value>,
    sequence: Value,
    diamonds: Value,
    rng: SmallRng,
}

struct Connection {
    number: usize,
    plug: Plug,
    /// By id: the wish, which a login has none of, and when it was sent.
    awaited: BTreeMap<u64, (Option<usize>, Instant)>,
    last_id: u64,
    has_sent_login: bool,
}

impl Player {
    pub fn new(
        number: usize,
        is_paired: bool,
        features: Features,
        rng: SmallRng,
        now: Instant,
    ) -> Self {
        let (sequence, diamonds, repeats) = Default::default();
        let (is_calm, disconnects, connection, next_act) = (false, 0, None, now);
        Self {
            number,
            is_paired,
            is_calm,
            disconnects,
            features,
            connection,
            next_act,
            repeats,
            sequence,
            diamonds,
            rng,
        }
    }

    /// The far end of a new connection, if it wants one.
    pub fn dial(&mut self, judge: &mut Judge, now: Instant) -> Option<Plug> {
        if self.connection.is_some() || now < self.next_act || self.is_calm {
            return None;
        }
        let ((plug, far_end), number) = (Plug::pair(), judge.moves.len());
        judge.moves.push(Stream::new(self.features.may_lose_moves()));
        self.connection = Some(Connection {
            number,
            plug,
            awaited: BTreeMap::new(),
            last_id: 0,
            has_sent_login: false,
        });
        Some(far_end)
    }

    /// Leaves with a close frame, with a reset, or without a sound.
    pub fn leave(&mut self, now: Instant) {
        let Some(connection) = self.connection.take() else { return };
        match self.rng.random_range(0..3) {
            0 => connection.plug.send(now, Frame::Close(Close::Plain)),
            1 if !self.is_paired => connection.plug.silence(),
            _ => {}
        }
        self.next_act = now + Duration::from_millis(self.rng.random_range(1..4000));
    }

    pub fn next_wake(&self, now: Instant) -> Instant {
        let arrival = self.connection.as_ref().and_then(|it| it.plug.next_arrival(now));
        arrival.into_iter().fold(self.next_act, Instant::min)
    }

    pub fn act(&mut self, judge: &mut Judge, now: Instant) {
        let is_due = self.next_act <= now;
        if is_due {
            self.next_act = now + Duration::from_millis(self.rng.random_range(1..400));
        }
        let Some(mut connection) = self.connection.take() else { return };
        if !self.read(&mut connection, judge, now) {
            self.disconnects += 1;
            return;
        }
        for (id, (wish, sent)) in &connection.awaited {
            assert!(now < *sent + PATIENCE, "promise 1: id {id} (wish {wish:?}) has no answer");
        }
        if is_due && connection.plug.is_accepted() && !self.is_calm {
            self.play(&mut connection, judge, now);
        }
        self.connection = Some(connection);
    }

    /// Once all is quiet, a connection that is still open has lost nothing in either direction.
    pub fn check_settled(&self, judge: &Judge) {
        let Some(connection) = &self.connection else { return };
        assert!(connection.awaited.is_empty(), "promise 1: {:?}", connection.awaited);
        judge.moves[connection.number].check_complete();
        judge
            .pairs
            .get(&connection.number)
            .inspect(|&&server| judge.pushes[server].check_complete());
    }

    /// Says whether the connection is still open.
    fn read(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) -> bool {
        while let Some(frame) = connection.plug.receive(now) {
            match frame {
                Frame::Data(message) => {
                    self.hear(connection, str::from_utf8(&message.bytes).unwrap(), judge, now)
                }
                Frame::Ping(payload) => connection.plug.send(now, Frame::Pong(payload)),
                Frame::Pong(_) => {}
                close => {
                    connection.plug.send(now, close);
                    return false;
                }
            }
        }
        true
    }

    fn hear(&mut self, connection: &mut Connection, text: &str, judge: &mut Judge, now: Instant) {
        let message: Value = serde_json::from_str(text).unwrap();
        match &message {
            Value::Array(batch) => {
                batch.iter().for_each(|it| self.take_answer(connection, it, judge))
            }
            _ if message["type"] == "DATA" => {
                connection.plug.send(
                    now,
                    text_frame(json!({ "type": "ACK", "id": message["id"] }).to_string()),
                );
                let [server, number] =
                    [0, 1].map(|at| message["payload"]["params"][at].as_u64().unwrap());
                if number > judge.pushes[server as usize].received {
                    let payload = text.split_once(r#""payload":"#).unwrap().1;
                    self.hear(connection, payload.strip_suffix('}').unwrap(), judge, now);
                }
            }
            _ if message["type"] == "ACK" => {}
            // A move that is refused aloud leaves no silent gap.
            _ if message["type"] == "NACK" => {
                judge.moves[connection.number].may_lose |= message["id"].to_string().contains('-');
            }
            _ if message["method"] == "news" => {
                let (server, number) = read_numbered("news", text, &message);
                judge.pushes[server].receive(number);
                judge.pairs.insert(connection.number, server);
            }
            _ => self.take_answer(connection, &message, judge),
        }
    }

    fn take_answer(&mut self, connection: &mut Connection, answer: &Value, judge: &mut Judge) {
        let awaited = answer["id"].as_u64().and_then(|id| connection.awaited.remove(&id));
        let (wish, _) = awaited.unwrap_or_else(|| panic!("promise 1: nobody awaits {answer}"));
        wish.inspect(|&wish| judge.answer(wish, answer));
        for (value, found) in [
            (&mut self.sequence, answer.get("seq")),
            (&mut self.diamonds, answer["result"].get("diamonds")),
        ] {
            found.inspect(|found| value.clone_from(found));
        }
    }

    fn play(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) {
        if !std::mem::replace(&mut connection.has_sent_login, true) {
            let login = json!({ "method": "login", "params": { "token": format!("secret-{}", self.number) } });
            return self.send(connection, vec![login], judge, now);
        }
        match self.rng.random_range(0..10) {
            0..3 => {
                let moves = &mut judge.moves[connection.number];
                moves.sent += 1;
                let text = numbered("move", connection.number, moves.sent);
                connection
                    .plug
                    .send(now, self.wrap(&format!("{}-{}", connection.number, moves.sent), text));
            }
            3..6 => {
                let recent = &self.repeats[self.repeats.len().saturating_sub(3)..];
                let repeat = recent.choose(&mut self.rng).cloned();
                self.send(connection, repeat.into_iter().collect(), judge, now);
            }
            kind => {
                let count = if kind == 6 && !self.features.client_envelopes { 3 } else { 1 };
                let requests = (0..count).map(|_| self.wish(judge)).collect();
                self.send(connection, requests, judge, now);
            }
        }
    }

    fn wish(&mut self, judge: &mut Judge) -> Value {
        let method = *METHODS.choose(&mut self.rng).unwrap();
        let mut params = json!({ "wish": judge.wish(self.number, method), "seen": self.diamonds });
        if method == "battle" {
            params["seq"] = self.sequence.clone();
        }
        let request = json!({ "method": method, "params": params });
        self.repeats.extend(REPEATABLE.contains(&method).then(|| request.clone()));
        request
    }

    /// One request alone, or several as a batch.
    fn send(
        &mut self,
        connection: &mut Connection,
        mut requests: Vec<Value>,
        judge: &mut Judge,
        now: Instant,
    ) {
        if requests.is_empty() || connection.awaited.len() + requests.len() > IDS as usize {
            return;
        }
        for request in &mut requests {
            let mut ids = (1..=IDS).map(|step| (connection.last_id + step) % IDS);
            connection.last_id = ids.find(|id| !connection.awaited.contains_key(id)).unwrap();
            request["id"] = connection.last_id.into();
            let wish = request["params"]["wish"].as_u64().map(|wish| wish as usize);
            wish.inspect(|&wish| judge.wishes[wish].copies += 1);
            connection.awaited.insert(connection.last_id, (wish, now));
        }
        let envelope_id = requests[0]["params"]["wish"].to_string();
        let message = if requests.len() == 1 { requests.remove(0) } else { requests.into() };
        connection.plug.send(now, self.wrap(&envelope_id, message.to_string()));
    }

    fn wrap(&self, id: &str, text: String) -> Frame {
        let envelope = || format!(r#"{{"type":"DATA","id":"{id}","payload":{text}}}"#);
        text_frame(if self.features.client_envelopes { envelope() } else { text })
    }
}

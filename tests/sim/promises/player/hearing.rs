//! What a player makes of what it hears.

use std::time::Instant;

use tideover::message::Close;

use super::{Awaited, Connection, Player, Request, Step};
use crate::{
    promises::{
        judge::Judge,
        socket::Heard,
        words::{self, BEAT, BEAT_ANSWER, HELLO, ITEMS, KICKED, Method, Words},
    },
    seeds::tell,
};

impl Player {
    /// Says whether the connection is still open.
    pub(super) fn read(
        &mut self,
        connection: &mut Connection,
        judge: &mut Judge,
        now: Instant,
    ) -> bool {
        while let Some(heard) = connection.socket.hear(now) {
            match heard {
                Heard::Message(bytes) => {
                    self.hear(connection, str::from_utf8(&bytes).unwrap(), judge, now);
                }
                Heard::Pong => {}
                Heard::End(close) => {
                    tell!("connection {} ends with {close:?}", connection.moves);
                    self.check_end(connection, close, judge);
                    return false;
                }
            }
        }
        true
    }

    /// An orderly end comes after the answers to all that the server got, and after its pushes.
    fn check_end(&self, connection: &Connection, close: Close, judge: &mut Judge) {
        if close == Close::Abrupt || self.is_edge_blind() {
            return;
        }
        for Awaited { request, .. } in &connection.awaited {
            let wish = judge.wish(self.account, request.params.wish);
            assert!(
                wish.arrivals == 0 || wish.copies > 1,
                "promise 1: {close:?} before {request:?}"
            );
        }
        if matches!(close, Close::Coded { code: KICKED, .. }) && !self.features.reconnect {
            judge.streams.check_news_arrived(connection.moves);
        }
    }

    fn hear(&mut self, connection: &mut Connection, text: &str, judge: &mut Judge, now: Instant) {
        tell!("connection {} of {} hears {text:.300}", connection.moves, self.account);
        match (text, words::open_envelope(text)) {
            (_, Some((_, None))) => {}
            (_, Some((id, Some(payload)))) => {
                connection.socket.say(now, words::envelope("ACK", id, None));
                if judge.streams.envelopes_seen.insert(id.to_owned()) {
                    self.hear(connection, payload, judge, now);
                }
            }
            (BEAT, _) => connection.socket.say(now, BEAT_ANSWER),
            (HELLO, _) => {
                let step = std::mem::replace(&mut connection.step, Step::LogIn);
                assert!(step == Step::AwaitWelcome, "promise 3: a greeting that nobody awaits");
            }
            _ => {
                for words in words::read(text) {
                    match words.n {
                        Some(n) => {
                            judge.streams.receive(n, text, Some(self.account));
                            judge.streams.note_listener(connection.moves, n.0);
                        }
                        None => self.take_answer(connection, words, judge, now),
                    }
                }
            }
        }
    }

    fn take_answer(
        &mut self,
        connection: &mut Connection,
        answer: Words,
        judge: &mut Judge,
        now: Instant,
    ) {
        let position = connection.awaited.iter().position(|it| match answer.id {
            Some(id) => it.request.id == id,
            None => Some(it.request.method) == answer.method,
        });
        let position = position.unwrap_or_else(|| panic!("promise 1: nobody awaits {answer:?}"));
        if let Some((run, number)) = answer.item {
            let Awaited { request, items, .. } = &mut connection.awaited[position];
            judge.check_run(self.account, request.params.wish, run);
            *items += 1;
            return assert!(number == *items, "promise 3: item {number} came as number {items}");
        }
        let Awaited { request: Request { method, params, .. }, items, sent } =
            connection.awaited.remove(position);
        self.sequence = answer.seq.unwrap_or(self.sequence);
        match answer.result {
            Some(result) if method == Method::Login => {
                assert!(result.account == self.account, "promise 5: {result:?}");
            }
            Some(result) => {
                judge.hear_success(self.account, params.wish, params.price, result);
                let is_stream = method == Method::Watch && self.features.has_ids;
                assert!(!is_stream || items == ITEMS, "promise 3: a stream of {items} items");
                self.diamonds = result.diamonds;
            }
            None if method == Method::Login => connection.step = Step::LogIn,
            None => {}
        }
        if let Some(details) = answer.error.and_then(|error| error.data) {
            judge.hear_error(self.account, params.wish, (sent, now), &details);
        }
    }
}

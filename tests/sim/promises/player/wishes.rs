//! What a player sends.

use std::time::Instant;

use rand::{RngExt, seq::IndexedRandom};

use super::{Awaited, Connection, Player, Request, Step};
use crate::promises::{
    judge::Judge,
    words::{
        Method::{self, *},
        Params, json,
    },
};

const WISHES: [Method; 16] = [
    Buy, Buy, Draw, Tap, Gift, Look, Act, Save, Note, Chat, Trade, Shout, Battle, Battle, Spend,
    Watch,
];
/// Few, so that the id of a request that timed out soon comes round again.
const IDS: u64 = 24;

impl Player {
    pub(super) fn log_in(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) {
        if self.has_room(connection, Login) {
            connection.step = Step::Play;
            let login = self.wish(Login, judge, now);
            self.send(connection, vec![login], judge, now);
        }
    }

    pub(super) fn play(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) {
        match self.rng.random_range(0..10) {
            0..2 => {
                let text = judge.streams.next_message(connection.moves);
                self.say(
                    connection,
                    &text[..text.find(']').unwrap()].replace('"', ""),
                    text.clone(),
                    now,
                );
            }
            2..5 => self.repeat(connection, judge, now),
            5 if self.features.has_ids && connection.awaited.len() + 3 <= IDS as usize => {
                // A stream is no member of a batch.
                let methods =
                    [0; 3].map(|_| *WISHES[..WISHES.len() - 1].choose(&mut self.rng).unwrap());
                let batch = methods.map(|method| self.wish(method, judge, now));
                let sent = self.send(connection, batch.into(), judge, now);
                // A member on its own would be another envelope.
                if !self.features.client_envelopes {
                    self.remember(sent);
                }
            }
            _ => {
                let method = *WISHES.choose(&mut self.rng).unwrap();
                if self.has_room(connection, method) {
                    let request = self.wish(method, judge, now);
                    let sent = self.send(connection, vec![request], judge, now);
                    self.remember(sent);
                }
            }
        }
    }

    fn wish(&mut self, method: Method, judge: &mut Judge, now: Instant) -> Request {
        let params = Params {
            wish: judge.make_wish(self.account, method, self.edge.is_some(), now),
            price: 1,
            seen: if method == Spend { self.diamonds } else { 0 },
            seq: (method == Battle && self.features.has_player).then_some(self.sequence),
            account: matches!(method, Login | Save | Note).then_some(self.account),
        };
        Request { id: IDS, method, params }
    }

    /// Keeps those that the sidecar's rules make safe to repeat.
    fn remember(&mut self, sent: Vec<Request>) {
        self.repeats.extend(sent.into_iter().filter(|request| match request.method {
            Buy | Draw | Tap | Gift | Watch => true,
            Battle => self.features.has_player,
            _ => false,
        }));
    }

    fn repeat(&mut self, connection: &mut Connection, judge: &mut Judge, now: Instant) {
        let recent = &self.repeats[self.repeats.len().saturating_sub(3)..];
        let Some(mut request) = recent.choose(&mut self.rng).copied() else { return };
        let is_other =
            |it: &Awaited| it.request.id == request.id && it.request.params != request.params;
        match request.method {
            _ if !self.has_room(connection, request.method) => return,
            Tap if connection.awaited.iter().any(is_other) => return,
            Tap => {}
            // The game's own key, with other content.
            Buy if !self.features.client_envelopes && self.rng.random_bool(0.1) => {
                (request.id, request.params.price) = (IDS, 2);
            }
            _ => request.id = IDS,
        }
        self.send(connection, vec![request], judge, now);
    }

    fn has_room(&self, connection: &Connection, method: Method) -> bool {
        let is_serial = !self.features.has_ids && self.features.loses_replies;
        let mut awaited = connection.awaited.iter();
        awaited.len() < IDS as usize
            && !(is_serial && awaited.any(|it| it.request.method == method))
    }

    /// One request alone, or several as a batch. Those whose id is `IDS` get a free one.
    fn send(
        &mut self,
        connection: &mut Connection,
        mut requests: Vec<Request>,
        judge: &mut Judge,
        now: Instant,
    ) -> Vec<Request> {
        let mut members = Vec::new();
        for request in &mut requests {
            judge.wish(self.account, request.params.wish).copies += 1;
            let is_answered = !matches!(request.method, Gift | Note);
            if is_answered && request.id == IDS {
                let mut ids = (1..=IDS).map(|step| (connection.last_id + step) % IDS);
                let is_free = |id: &u64| connection.awaited.iter().all(|it| it.request.id != *id);
                request.id = ids.find(is_free).unwrap();
                connection.last_id = request.id;
            }
            connection.awaited.extend(is_answered.then_some(Awaited {
                request: *request,
                sent: now,
                items: 0,
            }));
            members.push(self.spell(request, is_answered));
        }
        let text =
            if members.len() == 1 { members.remove(0) } else { format!("[{}]", members.join(",")) };
        self.say(connection, &requests[0].params.wish.to_string(), text, now);
        requests
    }

    fn spell(&self, &Request { id, method, params }: &Request, is_answered: bool) -> String {
        let id = if is_answered && self.features.has_ids {
            format!(r#""id":{id},"#)
        } else {
            String::new()
        };
        let mut params = json(params);
        if method == Login {
            params.insert_str(1, &format!(r#""token":"secret-{}","#, self.account));
        }
        format!(r#"{{{id}"method":"{method:?}","params":{params}}}"#)
    }
}

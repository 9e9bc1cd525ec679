//! The server's side of ack envelopes. It loses some, and their ACKs, and repeats its own.

use std::time::Instant;

use rand::RngExt;

use super::{Connection, Server};
use crate::promises::{
    judge::Judge,
    socket::Socket,
    words::{self, envelope},
};

impl Server {
    /// The message that is to be served, if any.
    pub(super) fn unwrap<'a>(
        &mut self,
        connection: &Connection,
        text: &'a str,
        judge: &mut Judge,
        now: Instant,
    ) -> Option<&'a str> {
        let Some((id, payload)) = words::open_envelope(text) else { return Some(text) };
        let (payload, socket) = (payload?, &connection.socket);
        // A lost move would be overtaken by the next, which is the price of this server's protocol.
        let is_losable = payload.contains("wish") && !payload.contains("Login");
        let account = connection.account.filter(|_| is_losable);
        if account.is_some() && self.slips(0.1) {
            return None;
        }
        if let Some(account) = account.filter(|_| self.slips(0.03)) {
            for params in words::read(payload).iter().filter_map(|words| words.params) {
                judge.wish(account, params.wish).arrivals += 1;
            }
            socket.say(now, envelope("NACK", id, None));
            return None;
        }
        if !(account.is_some() && self.slips(0.1)) {
            socket.say(now, envelope("ACK", id, None));
        }
        self.envelopes_seen.insert(id.to_owned()).then_some(payload)
    }

    pub(super) fn push(&mut self, socket: &Socket, text: String, now: Instant) {
        if !self.features.server_envelopes {
            return socket.say(now, text);
        }
        let wrapped = envelope("DATA", &self.rng.random::<u64>().to_string(), Some(&text));
        if self.slips(0.1) {
            socket.say(now, &wrapped);
        }
        socket.say(now, wrapped);
    }
}

//! Which session a connection may return to. Where only its login tells, it waits for the search.

use std::time::Instant;

use http::header::SEC_WEBSOCKET_PROTOCOL;

use super::State;
use crate::{
    message::{Close, Digest, Message, Opening, Side},
    protocol::{Packet, Piece},
    session::{Action, Rules, Session},
};

impl Rules {
    /// The seat that an upgrade request lays claim to, if it names its player.
    pub fn seat(&self, opening: &Opening) -> Option<Digest> {
        let Opening::WebSocket(upgrade) = opening else { return None };
        let identity = self.player.as_ref().filter(|_| self.solo_hold)?;
        let player = identity.identify(&upgrade.target, &upgrade.headers)?;
        Some(Digest::of([player, self.place(opening)]))
    }

    /// Whether the server is dialled only once the client has spoken, so that it never sees a player
    /// who turns out to be returning.
    pub fn dials_late(&self, opening: &Opening) -> bool {
        self.solo_hold && self.may_dial_late(opening)
    }

    /// Only the server can greet, or choose a subprotocol.
    pub fn may_dial_late(&self, opening: &Opening) -> bool {
        let negotiates = matches!(opening, Opening::WebSocket(it) if it.headers.contains_key(SEC_WEBSOCKET_PROTOCOL));
        self.names_player_in_login()
            && !negotiates
            && self.protocol.speaks_first() != Some(Side::Server)
    }

    /// Two connections are to one place if they differ only in their secret, and in the `t` that
    /// Socket.IO clients add to get past caches. Another room or subprotocol is another session.
    pub(super) fn place(&self, opening: &Opening) -> Digest {
        let Opening::WebSocket(upgrade) = opening else { return Digest::of([b"stream"]) };
        let secrets = || self.player.iter().flat_map(|identity| identity.query_parameters());
        let is_secret = |key: &str| secrets().any(|name| name == key);
        let query = upgrade.target.query().unwrap_or_default().split('&').filter(|pair| {
            let key = pair.split('=').next().unwrap_or_default();
            !(is_secret(key) || (key == "t" && self.protocol.is_engine_io()))
        });
        let offered = upgrade.headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().map(|v| v.as_bytes());
        Digest::of(
            [upgrade.target.path()].into_iter().chain(query).map(str::as_bytes).chain(offered),
        )
    }
}

impl Session {
    /// Whether this login waits while the driver looks for a session to give its client to.
    pub(in crate::session) fn seeks_seat(&mut self, login: &Packet) -> bool {
        let player = self.player_of(login).filter(|_| login.attachments.is_empty());
        let Some(hold) = &mut self.hold else { return false };
        if let (State::Anonymous, Some(player)) = (hold.state, player) {
            hold.state = State::Seeking;
            self.actions.push_back(Action::Seek(Digest::of([player, hold.place])));
        }
        hold.state == State::Seeking
    }

    /// The answer to an [`Action::Seek`] that found nothing vacant.
    pub fn handle_no_seat(&mut self, now: Instant) {
        self.hold.iter_mut().for_each(|hold| hold.state = State::Attached);
        self.advance(now);
    }

    /// Gives the client up to the session that a seek found, with the rest of the message
    /// or chunk that held its login. A server's connection that greeted it is closed.
    pub fn surrender_client(&mut self, now: Instant) -> Option<Message> {
        if self.closing.is_some() {
            return None;
        }
        let mut messages = Vec::new();
        while let Ok(Some(piece)) = self.next_piece() {
            match piece {
                Piece::One(packet) => messages.push(packet.message),
                Piece::Batch { whole, .. } => messages.push(whole),
            }
        }
        messages.extend(self.codec.remainder(Side::Client));
        let bytes: Vec<u8> = messages.iter().flat_map(|message| &message.bytes).copied().collect();
        let sent = self.rewrap_from_client(messages.first()?.with_bytes(bytes));
        self.lanes.client.detach(now);
        self.handle_close(Side::Client, Close::Coded { code: 1000, reason: String::new() }, now);
        Some(sent)
    }
}

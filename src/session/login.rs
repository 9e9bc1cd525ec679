//! Waits for the server to accept a connection's credentials before treating it as that player.
//!
//! The credentials are accepted with the reply to a `login` route; failing such a route, with the
//! answer to the protocol's handshake; failing that, with the upgrade.

use std::time::{Duration, Instant};

use super::{Matched, Rules, Session, pending::CallKey};
use crate::{
    message::{Digest, Side},
    protocol::{Kind, Packet, Piece},
};

/// How long messages wait behind a login whose route has no timeout.
const LONGEST_LOGIN: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Login {
    by_route: bool,
    /// The player that the upgrade request named.
    presented: Option<Digest>,
    attempt: Option<Attempt>,
    accepted: bool,
    /// The server's first handshake message is its greeting, and answers nothing.
    awaits_greeting: bool,
}

#[derive(Debug)]
struct Attempt {
    player: Option<Digest>,
    route: Matched,
    /// If the login is a request.
    call: Option<CallKey>,
    until: Instant,
}

impl Login {
    /// `None` where nothing follows the upgrade.
    pub fn new(rules: &Rules, presented: Option<Digest>) -> Option<Self> {
        let by_route = rules.has_login_route();
        let first = rules.protocol.speaks_first();
        (by_route || (first.is_some() && rules.player.is_some())).then_some(Self {
            by_route,
            presented,
            attempt: None,
            accepted: false,
            awaits_greeting: first == Some(Side::Server),
        })
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.attempt.as_ref().map(|attempt| attempt.until)
    }
}

impl Rules {
    /// Whether only a login message tells who is playing.
    pub fn names_player_in_login(&self) -> bool {
        self.player.as_ref().is_some_and(|identity| identity.is_in_login())
    }

    /// Whether a client can send its login before it has heard from a server.
    pub fn login_comes_first(&self) -> bool {
        match self.protocol.speaks_first() {
            Some(Side::Server) => false,
            Some(Side::Client) => !self.has_login_route(),
            None => true,
        }
    }
}

impl Session {
    /// The player, or the one that a login under way names. Good only for choosing a server.
    pub fn claimed_player(&self) -> Option<Digest> {
        let attempt = self.login.as_ref().and_then(|login| login.attempt.as_ref());
        attempt.map_or(self.player_id, |attempt| attempt.player)
    }

    pub(super) fn is_logging_in(&self) -> bool {
        self.login.as_ref().is_some_and(|login| login.attempt.is_some())
    }

    pub(super) fn is_login(&self, packet: &Packet, route: &Matched) -> bool {
        match &self.login {
            Some(login) if login.by_route => route.login,
            Some(login) if packet.kind == Kind::Handshake && !login.accepted => {
                self.player_of(packet).is_some()
            }
            _ => false,
        }
    }

    /// Takes from a batch what follows its last login, if any of that has to wait for the verdict.
    pub(super) fn split_behind_login(&self, members: &mut Vec<Packet>) -> Option<Piece> {
        self.login.as_ref()?;
        let behind = members.iter().rposition(|it| self.is_login(it, &self.route_of(it)))? + 1;
        members[behind..].iter().find(|it| self.route_of(it).follows_player())?;
        let members = members.split_off(behind);
        Some(Piece::Batch { whole: self.codec.join(&members), members })
    }

    /// The player that this login would make the connection.
    pub(super) fn player_of(&self, login: &Packet) -> Option<Digest> {
        let named = self.rules.player.as_ref()?.identify_login(&self.codec, login);
        named.or(self.login.as_ref()?.presented)
    }

    pub(super) fn begin_login(
        &mut self,
        packet: &Packet,
        route: Matched,
        call: Option<CallKey>,
        now: Instant,
    ) {
        let until = now + route.timeout.unwrap_or(LONGEST_LOGIN);
        let attempt = Attempt { player: self.player_of(packet), route, call, until };
        if let Some(login) = &mut self.login {
            login.attempt = Some(attempt);
        }
    }

    /// Looks at a packet from the server, which answers `call` if that is given. The answer to an
    /// accepted login comes back with the player's first sequence number.
    pub(super) fn watch_login(
        &mut self,
        packet: Packet,
        call: Option<CallKey>,
        now: Instant,
    ) -> Packet {
        let Some(login) = &mut self.login else { return packet };
        if packet.kind == Kind::Handshake && std::mem::take(&mut login.awaits_greeting) {
            return packet;
        }
        let Some(attempt) = login.attempt.as_ref().filter(|a| a.call == call) else {
            return packet;
        };
        let holds = attempt.route.accepted.as_ref().map(|rule| self.codec.holds(&packet, rule));
        let accepted = match packet.kind {
            Kind::Reply if call.is_some() => holds != Some(false),
            Kind::Handshake => holds != Some(false),
            Kind::Goodbye => false,
            // A login that is no request can be answered by a push.
            _ if call.is_none() && holds == Some(true) => true,
            _ => return packet,
        };
        let player = login.attempt.take().and_then(|attempt| attempt.player);
        login.accepted |= accepted;
        self.script.iter_mut().for_each(|script| script.end_login(accepted.then_some(&packet)));
        if !accepted {
            return packet;
        }
        self.identify(player, now);
        self.start_sequence(packet)
    }

    pub(super) fn expire_login(&mut self, now: Instant) {
        let Some(login) = &mut self.login else { return };
        let over = |a: &mut Attempt| {
            a.until <= now || a.call.is_some_and(|key| !self.pending.is_awaited(key))
        };
        let Some(attempt) = login.attempt.take_if(over) else { return };
        // The server may yet accept it. If it names someone else, nobody knows who is playing now,
        // and the script stays unfinished until a login gets its verdict.
        if attempt.player != self.player_id {
            self.identify(None, now);
        } else if self.player_id.is_some() {
            self.script.iter_mut().for_each(|script| script.end_login(None));
        }
    }

    /// From here on the connection has this player's records, buckets and guards.
    pub(super) fn identify(&mut self, player: Option<Digest>, now: Instant) {
        if self.player_id != player {
            self.player = player.map(|id| self.shared.players.get(id, now));
            self.player_id = player;
        }
        self.said_goodbye = false;
        self.forget_balances();
        self.announce_seat();
        self.open_outbox();
    }
}

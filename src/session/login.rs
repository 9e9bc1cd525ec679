//! Waits for the server to accept a connection's credentials before treating it as that player.
//!
//! The credentials are accepted with the reply to a `login` route; failing such a route, with the
//! server's side of the protocol's handshake; failing that, with the upgrade.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Matched, Rules, Session, namespaces::Namespaces, pending::CallKey};
use crate::{
    message::{Digest, Side},
    protocol::{Id, Kind, Packet, Piece},
    rules::Presented,
};

/// How long messages wait behind a login that has no timeout. The client's own heartbeats wait
/// too, so this is less than servers bear. A later verdict still counts.
const LONGEST_LOGIN: Duration = Duration::from_secs(10);
/// The most timed-out logins that are followed. A client reconnects before it has tried as many.
const MOST_OVERDUE: usize = 8;

#[derive(Debug)]
pub(super) struct Login {
    by_route: bool,
    /// The secret in the upgrade request.
    presented: Option<Presented>,
    attempt: Option<Attempt>,
    /// One player's attempts that have timed out, and that the server may yet accept.
    overdue: Vec<Attempt>,
    /// Some timed-out logins were dropped from `overdue`, and the server may still accept one.
    lost_track: bool,
    accepted: bool,
    namespaces: Namespaces,
    /// The server's first handshake message is its greeting, and answers nothing.
    awaits_greeting: bool,
}

#[derive(Debug)]
struct Attempt {
    player: Option<Digest>,
    route: Matched,
    namespace: Option<Id>,
    /// The call, if the login is a request.
    call: Option<CallKey>,
    until: Instant,
}

impl Login {
    pub fn bytes(&self) -> usize {
        self.namespaces.bytes()
    }

    /// `None` where nothing follows the upgrade.
    pub fn new(rules: &Arc<Rules>, presented: Option<Presented>, now: Instant) -> Option<Self> {
        let by_route = rules.has_login_route();
        let first = rules.protocol.speaks_first();
        if !by_route && (first.is_none() || rules.player.is_none()) {
            return None;
        }
        // Where the greeting is the verdict, the upgrade request was the login.
        let began_with_upgrade = !by_route && rules.protocol.greeting_is_verdict();
        let player = presented.and_then(|presented| presented.player);
        let attempt = (began_with_upgrade && player.is_some()).then(|| Attempt {
            player,
            route: Matched::fallback(rules),
            namespace: None,
            call: None,
            until: now + LONGEST_LOGIN,
        });
        Some(Self {
            by_route,
            presented,
            attempt,
            overdue: Vec::new(),
            lost_track: false,
            accepted: false,
            namespaces: Namespaces::default(),
            awaits_greeting: first == Some(Side::Server) && !began_with_upgrade,
        })
    }

    pub fn awaits_answer(&self) -> bool {
        self.attempt.is_some() || !self.overdue.is_empty()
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

    /// Whether the server may take the connection for a player whose records it does not have. A
    /// duplicate would then pass as new.
    pub(super) fn is_player_in_doubt(&self, packet: &Packet) -> bool {
        let Some(login) = &self.login else { return false };
        let is_judged =
            || self.codec.scope(packet).is_none_or(|it| !login.namespaces.is_judging(&it));
        login.lost_track || !login.overdue.is_empty() || !(login.by_route || is_judged())
    }

    /// The player whose records a message of the client's may use.
    pub(super) fn player_behind(&self, packet: &Packet) -> Option<Digest> {
        let player = self.player_id?;
        let Some(login) = self.login.as_ref().filter(|login| !login.by_route) else {
            return Some(player);
        };
        let namespace = self.codec.scope(packet);
        namespace.is_none_or(|it| login.namespaces.has_accepted(&it, player)).then_some(player)
    }

    pub(super) fn watch_namespaces(&mut self, from: Side, packet: &Packet, now: Instant) {
        let is_news =
            packet.kind == Kind::Handshake || (from, packet.kind) == (Side::Server, Kind::Goodbye);
        let Some(namespace) = is_news.then(|| self.codec.scope(packet)).flatten() else { return };
        let player = self.player_of(packet);
        let Some(Login { namespaces, .. }) = self.login.as_deref_mut() else { return };
        if from == Side::Client {
            return namespaces.hear_client(namespace, player);
        }
        namespaces.hear_server(&namespace, packet.kind);
        self.resend_kept(now);
    }

    pub(super) fn is_login(&self, packet: &Packet, route: &Matched) -> bool {
        match &self.login {
            Some(login) if login.by_route => route.login,
            Some(login) if packet.kind == Kind::Handshake && !login.accepted => {
                self.codec.is_answered(packet) && self.player_of(packet).is_some()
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
        let presented = self.login.as_ref().and_then(|login| login.presented);
        self.rules.player.as_ref()?.identify_login(&self.codec, login, presented)
    }

    pub(super) fn begin_login(
        &mut self,
        packet: &Packet,
        route: Matched,
        call: Option<CallKey>,
        now: Instant,
    ) {
        let until = now + route.timeout.unwrap_or(LONGEST_LOGIN);
        let (player, namespace) = (self.player_of(packet), self.codec.scope(packet));
        self.note_login(player, now);
        let attempt = Attempt { player, route, namespace, call, until };
        if let Some(login) = &mut self.login {
            if login.overdue.len() >= MOST_OVERDUE
                || login.overdue.iter().any(|it| it.player != player)
            {
                (login.overdue, login.lost_track) = (Vec::new(), true);
            }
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
        let is_answered = |attempt: &&Attempt| {
            let is_its_own =
                |namespace| attempt.namespace.as_ref().is_none_or(|it| *it == namespace);
            attempt.call == call && self.codec.scope(&packet).is_none_or(is_its_own)
        };
        let current = login.attempt.as_ref().filter(is_answered);
        let Some(attempt) = current.or_else(|| login.overdue.iter().find(is_answered)) else {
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
        let player = attempt.player;
        match current {
            Some(_) => login.attempt = None,
            None => login.overdue.retain(|it| it.call != call),
        }
        if accepted {
            (login.accepted, login.overdue, login.lost_track) = (true, Vec::new(), false);
        }
        // The script keeps a refused login while another of the same player may yet be accepted.
        if accepted || (login.attempt.is_none() && login.overdue.is_empty()) {
            self.end_login_in_script(accepted.then_some(&packet));
        }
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
            let was_written = attempt.call.is_none_or(|key| self.pending.get(key).is_some());
            login.overdue.extend((was_written && attempt.player.is_some()).then_some(attempt));
            self.identify(None, now);
        } else if self.player_id.is_some() {
            self.end_login_in_script(None);
        }
    }

    fn end_login_in_script(&mut self, acceptance: Option<&Packet>) {
        if let Some(script) = &mut self.script {
            script.end_login(acceptance);
        }
    }

    /// From here on the connection has this player's records, buckets and guards.
    pub(super) fn identify(&mut self, player: Option<Digest>, now: Instant) {
        if self.player_id != player {
            self.player = player.map(|id| self.shared.players.get(id, self.address, now));
            self.player_id = player;
        }
        self.said_goodbye = false;
        self.forget_balances();
        self.announce_seat();
        self.open_outbox();
    }
}

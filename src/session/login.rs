//! Waits for the server to accept a connection's credentials before treating it as that player.
//!
//! The credentials are accepted with the reply to a `login` route; failing such a route, with the
//! server's side of the protocol's handshake; failing that, with the upgrade.

mod key_wait;
mod namespaces;

use std::time::Duration;

use web_time::Instant;

use self::{key_wait::KeyWait, namespaces::Namespaces};
use super::{action::CallKey, calls::Calls, context::Context, rules::Matched};
use crate::{
    message::{Digest, Side},
    policy::earliest,
    protocol::{Id, Kind, Packet},
    rules::Presented,
};

/// How long messages wait behind a login that has no timeout. The client's own heartbeats wait
/// too, so this is less than servers bear. A later answer still counts.
const MAX_LOGIN_WAIT: Duration = Duration::from_secs(10);
/// The most timed-out logins that are followed. A client reconnects before it has tried as many.
const MAX_OVERDUE: usize = 8;

#[derive(Debug)]
pub(super) struct Login {
    /// Whether a route names the login. If not, it is the protocol's handshake.
    is_by_route: bool,
    /// The secret in the upgrade request.
    presented: Option<Presented>,
    key_wait: KeyWait,
    attempt: Option<Attempt>,
    /// One player's attempts that have timed out, and that the server may yet accept.
    overdue: Vec<Attempt>,
    /// Some timed-out logins were dropped from `overdue`, and the server may still accept one.
    has_lost_track: bool,
    is_accepted: bool,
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

/// How a login ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LoginResult {
    Accepted(Option<Digest>),
    /// The connection stays the player that it was.
    Failed,
    /// The login timed out, and the server may yet accept it. Nobody knows who is playing.
    PlayerUnknown,
}

impl Login {
    /// Returns nothing if the upgrade is all the login that there is.
    pub fn new(presented: Option<Presented>, cx: &Context) -> Option<Self> {
        let is_by_route = cx.rules.has_login_route();
        let first = cx.rules.protocol.speaks_first();
        if !is_by_route && (first.is_none() || cx.rules.player.is_none()) {
            return None;
        }
        // Where the greeting is the server's answer, the upgrade request was the login.
        let began_with_upgrade = !is_by_route && cx.rules.protocol.greeting_is_verdict();
        let player = presented.and_then(|presented| presented.player);
        let attempt = (began_with_upgrade && player.is_some()).then(|| Attempt {
            player,
            route: Matched::fallback(&cx.rules),
            namespace: None,
            call: None,
            until: cx.now + MAX_LOGIN_WAIT,
        });
        Some(Self {
            is_by_route,
            presented,
            key_wait: KeyWait::default(),
            attempt,
            overdue: Vec::new(),
            has_lost_track: false,
            is_accepted: false,
            namespaces: Namespaces::default(),
            awaits_greeting: first == Some(Side::Server) && !began_with_upgrade,
        })
    }

    pub fn is_login(&self, packet: &Packet, route: &Matched, cx: &Context) -> bool {
        if self.is_by_route {
            return route.login;
        }
        packet.kind == Kind::Handshake
            && !self.is_accepted
            && cx.codec.is_answered(packet)
            && self.player_in(packet, cx).is_some()
    }

    /// Has the key of a login's token fetched if it is new. Returns when to ask again, if the
    /// message has to wait for that.
    pub fn request_key(
        &mut self,
        packet: &Packet,
        route: &Matched,
        cx: &Context,
    ) -> Option<Instant> {
        let may_be_login =
            if self.is_by_route { route.login } else { packet.kind == Kind::Handshake };
        if may_be_login { self.key_wait.request(packet, cx) } else { None }
    }

    /// The player that a login message would make the connection.
    pub fn player_in(&self, login: &Packet, cx: &Context) -> Option<Digest> {
        cx.rules.player.as_ref()?.identify_login(&cx.codec, login, self.presented)
    }

    /// The position in a batch from which its members have to wait for the answer to a login.
    pub fn end_in_batch(&self, members: &[Packet], cx: &Context) -> Option<usize> {
        let end = members.iter().rposition(|it| self.is_login(it, &cx.route_of(it), cx))? + 1;
        members[end..].iter().any(|it| cx.route_of(it).follows_player()).then_some(end)
    }

    pub fn begin(&mut self, packet: &Packet, route: Matched, call: Option<CallKey>, cx: &Context) {
        let player = self.player_in(packet, cx);
        self.key_wait = KeyWait::default();
        if self.overdue.len() >= MAX_OVERDUE || self.overdue.iter().any(|it| it.player != player) {
            self.overdue.clear();
            self.has_lost_track = true;
        }
        let until = cx.now + route.timeout.unwrap_or(MAX_LOGIN_WAIT);
        let namespace = cx.codec.scope(packet);
        self.attempt = Some(Attempt { player, route, namespace, call, until });
    }

    /// Notes a client's request to join a namespace, or the server's answer to one.
    pub fn handle_namespace(&mut self, from: Side, namespace: Id, packet: &Packet, cx: &Context) {
        match from {
            Side::Client => {
                self.namespaces.record_from_client(namespace, self.player_in(packet, cx))
            }
            Side::Server => self.namespaces.record_from_server(&namespace, packet.kind),
        }
    }

    /// Looks at a packet from the server, which is the reply to `call` if that is given.
    pub fn handle_server_packet(
        &mut self,
        packet: &Packet,
        call: Option<CallKey>,
        cx: &Context,
    ) -> Option<LoginResult> {
        if packet.kind == Kind::Handshake && std::mem::take(&mut self.awaits_greeting) {
            return None;
        }
        let is_answered = |attempt: &&Attempt| {
            let is_its_own = |scope| attempt.namespace.as_ref().is_none_or(|it| *it == scope);
            attempt.call == call && cx.codec.scope(packet).is_none_or(is_its_own)
        };
        let current = self.attempt.as_ref().filter(is_answered);
        let attempt = current.or_else(|| self.overdue.iter().find(is_answered))?;
        let meets_rule = attempt.route.accepted.as_ref().map(|rule| cx.codec.matches(packet, rule));
        let is_accepted = match packet.kind {
            Kind::Reply if call.is_some() => meets_rule != Some(false),
            Kind::Handshake => meets_rule != Some(false),
            Kind::Goodbye => false,
            // A login that is no request can be answered by a push.
            _ if call.is_none() && meets_rule == Some(true) => true,
            _ => return None,
        };
        let player = attempt.player;
        match current {
            Some(_) => self.attempt = None,
            None => self.overdue.retain(|it| it.call != call),
        }
        if !is_accepted {
            // Another attempt of the same player may yet be accepted.
            return (!self.awaits_answer()).then_some(LoginResult::Failed);
        }
        self.is_accepted = true;
        self.overdue.clear();
        self.has_lost_track = false;
        Some(LoginResult::Accepted(player))
    }

    /// Ends an attempt whose time is up, or whose request has been failed.
    pub fn expire(&mut self, calls: &Calls, cx: &Context) -> Option<LoginResult> {
        self.key_wait.expire(cx.now);
        let attempt = self.attempt.take_if(|attempt| {
            attempt.until <= cx.now || attempt.call.is_some_and(|key| !calls.is_awaited(key))
        })?;
        if attempt.player == cx.player.id() {
            return attempt.player.is_some().then_some(LoginResult::Failed);
        }
        let was_written = attempt.call.is_none_or(|key| calls.contains(key));
        if was_written && attempt.player.is_some() {
            self.overdue.push(attempt);
        }
        Some(LoginResult::PlayerUnknown)
    }

    pub fn is_under_way(&self) -> bool {
        self.attempt.is_some()
    }

    pub fn awaits_answer(&self) -> bool {
        self.attempt.is_some() || !self.overdue.is_empty()
    }

    /// The player that a login under way names, or else the current one.
    pub fn claimed_player(&self, cx: &Context) -> Option<Digest> {
        self.attempt.as_ref().map_or(cx.player.id(), |attempt| attempt.player)
    }

    /// Whether the server may take the connection for a player whose records the session does not
    /// use. A duplicate would then pass as new.
    pub fn is_player_in_doubt(&self, packet: &Packet, cx: &Context) -> bool {
        let is_judging =
            || cx.codec.scope(packet).is_some_and(|it| self.namespaces.is_judging(&it));
        self.has_lost_track || !self.overdue.is_empty() || (!self.is_by_route && is_judging())
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.attempt.as_ref().map(|attempt| attempt.until), self.key_wait.deadline()])
    }

    pub fn bytes(&self) -> usize {
        self.namespaces.bytes()
    }
}

/// The player whose records a message from the client may use.
pub(super) fn sender_of(packet: &Packet, login: Option<&Login>, cx: &Context) -> Option<Digest> {
    let player = cx.player.id()?;
    match login {
        Some(login) if !login.is_by_route => {
            let has_accepted = |namespace| login.namespaces.has_accepted(&namespace, player);
            cx.codec.scope(packet).is_none_or(has_accepted).then_some(player)
        }
        _ => Some(player),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        rules::{Identity, PlayerSource, Route, SecretPlace},
        session::testing::{context, opening, packet, route},
    };

    #[test]
    fn a_timed_out_login_leaves_the_player_in_doubt_until_its_answer_comes() {
        let cx =
            &mut context("socket.io", route("login", Route { login: true, ..Route::default() }));
        let source = PlayerSource { place: SecretPlace::Query("EIO".into()), verifier: None };
        let identity = Identity { sources: vec![source] };
        let crate::message::Opening::WebSocket(upgrade) = opening() else { unreachable!() };
        let presented = identity.presented(&upgrade.target, &upgrade.headers).unwrap();
        std::sync::Arc::make_mut(&mut cx.rules).player = Some(identity);
        let (mut login, mut calls) =
            (Login::new(Some(presented), cx).unwrap(), Calls::new(false, cx));
        let request = packet(Side::Client, r#"421["login"]"#, cx);
        let call = Some(calls.open_unattended(cx.route_of(&request)));
        login.begin(&request, cx.route_of(&request), call, cx);

        assert_eq!(login.expire(&calls, cx), Some(LoginResult::PlayerUnknown));
        assert!(login.is_player_in_doubt(&request, cx));
        let result = login.handle_server_packet(&packet(Side::Server, "431[]", cx), call, cx);
        assert_eq!(result, Some(LoginResult::Accepted(presented.player)));
        assert!(!login.is_player_in_doubt(&request, cx));
    }
}

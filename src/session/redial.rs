//! Keeps the client connected while its server restarts: dials again, and repeats the handshake, the
//! login and the messages that are marked for replay. A first dial that was put off is made here too.
//!
//! A server may kick a device by dropping its socket when the player logs in on another. That looks
//! like a crash, but to log in again would kick the new device in turn.

use std::time::{Duration, Instant};

use super::{
    Action, Matched, Session,
    gate::Entry,
    lane::Input,
    pending::{CallKey, Stage},
    replay::{Heard, Replay},
    script::Leaving,
};
use crate::{
    message::{Cause, Close, Digest, Failure, Reason, Side, Unprotected},
    protocol::{Kind, Packet},
};

/// A connection that ends sooner than this did not end the outage, so backoff and `hold` run on.
const STEADY: Duration = Duration::from_secs(5);
/// "Going away" and "service restart". Any other code is the server's verdict on this client.
const RESTART_CODES: [u16; 2] = [1001, 1012];
/// A drop this soon after the player's login on another connection is taken for a kick.
const KICK_DELAY: Duration = Duration::from_secs(10);
/// A kick can overtake the acceptance of the upgrade that caused it, so no redial comes sooner.
const SHORTEST_BACKOFF: Duration = Duration::from_millis(50);
/// A client that says nothing for this long may be waiting for the server to speak.
const FIRST_WORD_WAIT: Duration = Duration::from_millis(500);
/// This allows for a challenge, and for all the tries of a connect.
const FIRST_DIAL_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(super) struct Redial {
    /// What the client hears if the server does not come back.
    close: Close,
    /// When the outage began.
    since: Instant,
    until: Instant,
    /// The server dropped a connection that had only just been restored. If the next dial finds it
    /// up, that was a kick.
    suspects_kick: bool,
    /// 0 for a session that has had no server yet.
    tries: u32,
    state: State,
}

#[derive(Debug)]
enum State {
    Waiting {
        until: Instant,
    },
    /// Not dialled yet, since the client may have a session to return to.
    PutOff {
        until: Option<Instant>,
    },
    Dialling,
    Replaying(Replay),
    Connected {
        since: Instant,
    },
}

impl Redial {
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Waiting { until } => Some(until.min(self.until)),
            State::PutOff { until } => Some(until.unwrap_or(self.until)),
            State::Dialling | State::Replaying(_) => Some(self.until),
            State::Connected { .. } => None,
        }
    }
}

impl Session {
    pub(super) fn is_redialling(&self) -> bool {
        self.redial.as_ref().is_some_and(|redial| redial.deadline().is_some())
    }

    pub(super) fn is_awaiting_restart(&self) -> bool {
        self.is_redialling() && self.redial.as_ref().is_some_and(|redial| redial.tries > 0)
    }

    /// The client is not read meanwhile, or its close would overtake what it sent first.
    pub(super) fn is_first_dial_under_way(&self) -> bool {
        self.redial.as_ref().is_some_and(|it| it.tries == 0 && matches!(it.state, State::Dialling))
    }

    /// For a session that starts with no server. It asks for one once its client has spoken.
    pub fn put_off_dial(&mut self, now: Instant) {
        let (close, until) = (Reason::UpstreamUnavailable.into(), now + FIRST_DIAL_PATIENCE);
        let state = State::PutOff { until: Some(now + FIRST_WORD_WAIT) };
        self.redial = Some(Box::new(Redial {
            close,
            since: now,
            until,
            suspects_kick: false,
            tries: 0,
            state,
        }));
        self.lanes.server.detach(now);
        self.lanes.server.away = None;
    }

    pub(super) fn dial_if_put_off(&mut self) {
        let Some(redial) =
            self.redial.as_mut().filter(|it| matches!(it.state, State::PutOff { .. }))
        else {
            return;
        };
        if self.hold.as_ref().is_some_and(|hold| hold.is_seeking()) {
            redial.state = State::PutOff { until: None };
        } else {
            redial.state = State::Dialling;
            self.actions.push_back(Action::Dial);
        }
    }

    /// Notes a logout or a kick, after which neither side is waited for.
    pub(super) fn watch_goodbye(&mut self, packet: &Packet, route: &Matched) {
        let Some(script) = &mut self.script else { return };
        self.said_goodbye |= route.goodbye;
        if route.goodbye || packet.kind != Kind::Goodbye {
            return;
        }
        self.said_goodbye |= script.leave(packet, &self.codec) == Leaving::Session;
        if let (Some(log), Some(scope)) = (&mut self.restart_log, self.codec.scope(packet)) {
            log.forget_scope(&scope, &self.codec);
        }
    }

    pub(super) fn log_for_restart(&mut self, written: &Packet, call: Option<CallKey>) {
        if self.restart_log.as_ref().is_some_and(|log| log.is_complete()) {
            let route = self.route_of(written);
            if let Some(log) = &mut self.restart_log {
                log.record(written, route, call, &self.codec);
            }
        }
    }

    /// Tells the player's other sessions that this connection is presenting the player's secret.
    pub(super) fn note_login(&mut self, player: Option<Digest>, now: Instant) {
        if let Some(player) = player
            && self.restart_log.is_some()
        {
            self.shared.players.get(player, self.address, now).record_login(now);
            self.logged_in_at = Some(now);
        }
    }

    /// Whether the player logged in on another connection just before this drop, or since.
    fn is_superseded(&self, dropped_at: Instant) -> bool {
        let last_login = self.player.as_ref().and_then(|player| player.last_login());
        last_login > self.logged_in_at && last_login.is_some_and(|at| dropped_at <= at + KICK_DELAY)
    }

    /// Lets go of a server that is restarting, and says whether the session waits for it.
    pub(super) fn wait_for_server(&mut self, close: &Close, now: Instant) -> bool {
        let restarting = match close {
            Close::Abrupt => true,
            Close::Plain => self.stream,
            Close::Coded { code, .. } => RESTART_CODES.contains(code),
        };
        // A server that hangs up on a silent client is not restarting.
        let dismissed =
            self.said_goodbye || self.is_client_unresponsive(now) || self.is_superseded(now);
        let is_leaving = self.closing.is_some() || self.lanes.client.input == Input::HalfClosed;
        let (Some(script), Some(log)) = (&self.script, &mut self.restart_log) else { return false };
        if !restarting || dismissed || is_leaving || !script.is_whole() {
            return false;
        }
        if !log.is_complete() {
            self.actions.push_back(Action::Unprotected(Unprotected::NotRestorable));
            return false;
        }
        // Another replica, or a proxy with no `player`, shows a kick only by a second drop.
        let was_just_restored = self.redial.as_ref().is_some_and(
            |redial| matches!(redial.state, State::Connected { since } if now < since + STEADY),
        );
        let suspects_kick = was_just_restored && !matches!(close, Close::Coded { .. });
        // With no login message, the upgrade is the login, so even a dial would kick the other device.
        if suspects_kick && !script.has_login() && !self.stream {
            return false;
        }
        let suspects_kick = suspects_kick && script.has_login();
        log.forget_unanswered();
        let (since, until, tries) = match &self.redial {
            Some(it) if was_just_restored || it.deadline().is_some() => {
                (it.since, it.until, it.tries)
            }
            _ => (now, now + self.rules.hold, 0),
        };
        let (close, state) = (close.clone(), State::Dialling);
        self.redial = Some(Box::new(Redial { close, since, until, suspects_kick, tries, state }));
        self.lanes.server.detach(now);
        self.codec.discard(Side::Server);
        self.replace_heartbeats_of(Side::Server);
        self.forget_balances();
        self.actions.push_back(Action::Drop(Side::Server));
        self.sort_out_written_calls(now);
        self.back_off(now);
        true
    }

    /// What the lost connection had taken goes out again where that is safe, and else fails.
    fn sort_out_written_calls(&mut self, now: Instant) {
        let mut again = Vec::new();
        for key in self.pending.keys() {
            let Some(mut call) = self.pending.take(key) else { continue };
            let resendable = call.request.as_deref().filter(|_| call.route.idempotent).cloned();
            match resendable {
                _ if call.tries == 0 => {}
                // Its envelope decides, once the server is back.
                _ if self.is_unacked(key) => {}
                Some(request) if self.shared.retry_budget.spend(now) => {
                    (call.stage, call.replies_due, call.resend_at) = (Stage::Queued, 0, None);
                    self.actions.push_back(Action::Resent);
                    again.push(Entry::new(request, Some(key), None));
                }
                _ => {
                    self.fail_callers(&mut call, Failure::unknown(Cause::UpstreamUnavailable), now);
                    self.withdraw(key, call, now);
                    continue;
                }
            }
            self.pending.put(key, call);
        }
        self.gate.put_first(again);
    }

    fn back_off(&mut self, now: Instant) {
        let Some(redial) = &mut self.redial else { return };
        let wait = self.rules.retry.backoff.full_jitter(redial.tries, &mut self.rng);
        redial.state = State::Waiting { until: now + wait.max(SHORTEST_BACKOFF) };
        redial.tries += 1;
    }

    pub(super) fn expire_redial(&mut self, now: Instant) {
        let Some(redial) = &self.redial else { return };
        if redial.deadline().is_none_or(|at| now < at) {
            return;
        }
        if redial.until <= now || (redial.tries > 0 && self.is_superseded(redial.since)) {
            self.give_up_on_server(redial.close.clone(), now);
        } else if redial.tries == 0 {
            self.dial_if_put_off();
        } else if redial.tries == 1 || self.shared.retry_budget.spend(now) {
            self.set_redial_state(State::Dialling);
            self.actions.push_back(Action::Dial);
        } else {
            self.back_off(now);
        }
    }

    fn set_redial_state(&mut self, state: State) {
        if let Some(redial) = &mut self.redial {
            redial.state = state;
        }
    }

    /// Takes the result of an [`Action::Dial`], and says whether the new connection is wanted.
    pub fn handle_dial(&mut self, result: Dialled, now: Instant) -> bool {
        let Some(redial) = self.redial.as_mut().filter(|it| matches!(it.state, State::Dialling))
        else {
            return false;
        };
        let (close, since) = (redial.close.clone(), redial.since);
        let suspects_kick = std::mem::take(&mut redial.suspects_kick);
        let is_first = self.redial.take_if(|redial| redial.tries == 0).is_some();
        let was_kicked = !is_first && (suspects_kick || self.is_superseded(since));
        match result {
            Dialled::Connected if is_first => self.lanes.server.reattach(),
            _ if is_first => self.handle_failure(Side::Server, Reason::UpstreamUnavailable, now),
            Dialled::Unreachable => self.back_off(now),
            Dialled::Refused => self.give_up_on_server(Reason::SessionLost.into(), now),
            Dialled::Connected if was_kicked => self.give_up_on_server(close, now),
            Dialled::Connected => {
                self.lanes.server.reattach();
                self.lanes.server.away = Some(now);
                let beginning = self.script.iter().flat_map(|it| it.replay_steps(&self.codec));
                let rest = self.restart_log.iter().flat_map(|log| log.replay_steps());
                self.set_redial_state(State::Replaying(Replay::new(beginning.chain(rest))));
                self.continue_replay(now);
            }
        }
        self.advance(now);
        result == Dialled::Connected && !was_kicked
    }

    fn replay(&mut self) -> Option<&mut Replay> {
        match &mut self.redial.as_mut()?.state {
            State::Replaying(replay) => Some(replay),
            _ => None,
        }
    }

    fn continue_replay(&mut self, now: Instant) {
        let Some(replay) = self.replay() else { return };
        let (due, is_finished) = (replay.take_due(), replay.is_finished());
        for message in due {
            self.send_prompt(message);
        }
        if is_finished {
            self.set_redial_state(State::Connected { since: now });
            self.lanes.server.away = None;
            self.resend_unacked(now);
            self.resend_kept(now);
        }
    }

    /// Swallows the server's answers to what is replayed, and hands back any packet for the client.
    pub(super) fn hear_replay(&mut self, packet: Packet, now: Instant) -> Option<Packet> {
        let Some(State::Replaying(replay)) = self.redial.as_mut().map(|it| &mut it.state) else {
            return Some(packet);
        };
        let heard = replay.hear(&packet, &self.codec);
        match heard {
            Heard::Unrelated => {}
            Heard::Repeated | Heard::Fresh => self.continue_replay(now),
            Heard::Refused => self.give_up_on_server(Reason::SessionLost.into(), now),
        }
        matches!(heard, Heard::Unrelated | Heard::Fresh).then_some(packet)
    }

    fn give_up_on_server(&mut self, close: Close, now: Instant) {
        self.abort(Side::Server, close.clone());
        self.handle_close(Side::Server, close, now);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialled {
    Connected,
    Unreachable,
    /// The server is up, and turned this client down.
    Refused,
}

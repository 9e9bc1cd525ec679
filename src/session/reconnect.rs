//! Keeps the client connected while its server restarts. It dials again, and repeats the handshake,
//! the login and the messages that are marked for replay.
//!
//! A server may kick a device by dropping its socket when the player logs in on another. That looks
//! like a crash, but to log in again would kick the new device in turn.

mod log;

use std::time::Duration;

use web_time::Instant;

use self::log::RestartLog;
use super::{
    action::{Action, CallKey, Dialled},
    context::Context,
    handshake_log::HandshakeLog,
    replay::{Replay, ReplayAnswer},
    side::Input,
};
use crate::{
    message::{Close, Digest, Reason, Side, Unprotected},
    protocol::Packet,
};

/// A connection that ends sooner than this did not end the outage, so backoff and `hold` run on.
const STEADY: Duration = Duration::from_secs(5);
/// These mean "going away" and "service restart". Any other code is the server's decision about
/// this client.
const RESTART_CODES: [u16; 2] = [1001, 1012];
/// A drop this soon after the player's login on another connection is taken for a kick.
const KICK_DELAY: Duration = Duration::from_secs(10);
/// A kick can overtake the acceptance of the upgrade that caused it, so no dial comes sooner.
const MIN_BACKOFF: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) struct Reconnect {
    log: RestartLog,
    /// When this connection last presented its player's secret.
    logged_in_at: Option<Instant>,
    /// The present outage of the server, or the last one.
    outage: Option<ServerOutage>,
}

#[derive(Debug)]
struct ServerOutage {
    /// What the client hears if the server does not come back.
    close: Close,
    since: Instant,
    /// The server dropped a connection that had only just been restored. If the next dial finds it
    /// up, that was a kick.
    suspects_kick: bool,
    tries: u32,
    state: State,
}

#[derive(Debug)]
enum State {
    BackingOff { until: Instant },
    Dialling,
    Replaying(Replay),
    Restored { at: Instant },
}

/// What the session does next about its server.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum DialStep {
    Wait,
    /// Send what [`Reconnect::take_replay`] returns.
    Replay,
    GiveUp(Close),
}

impl Reconnect {
    pub fn new(cx: &Context) -> Self {
        Self { log: RestartLog::new(cx.rules.limits.buffer), logged_in_at: None, outage: None }
    }

    /// Tells the player's other sessions that this connection is presenting the player's secret.
    pub fn note_login(&mut self, player: Digest, cx: &Context) {
        cx.player.look_up(player, &cx.shared.players, cx.now).record_login(cx.now);
        self.logged_in_at = Some(cx.now);
    }

    pub fn note_written(&mut self, message: &Packet, call: Option<CallKey>, cx: &Context) {
        if self.log.is_complete() {
            self.log.record(message, cx.route_of(message), call, &cx.codec);
        }
    }

    pub fn note_reply(&mut self, call: CallKey, reply: &Packet, cx: &Context) {
        self.log.record_reply(call, reply, &cx.codec);
    }

    /// Forgets the messages in a namespace that has been left.
    pub fn note_goodbye(&mut self, goodbye: &Packet, cx: &Context) {
        if let Some(scope) = cx.codec.scope(goodbye) {
            self.log.forget_scope(&scope, &cx.codec);
        }
    }

    /// Decides whether the session waits for a server that has hung up.
    pub fn handle_hangup(
        &mut self,
        close: Close,
        handshake: &HandshakeLog,
        cx: &mut Context,
    ) -> DialStep {
        let is_restart = match &close {
            Close::Abrupt => true,
            Close::Plain => cx.is_stream,
            Close::Coded { code, .. } => RESTART_CODES.contains(code),
        };
        let is_leaving = cx.closing.is_expected() || cx.sides.client.input() == Input::HalfClosed;
        if !is_restart || is_leaving || self.is_superseded(cx.now, cx) || !handshake.is_complete() {
            return DialStep::GiveUp(close);
        }
        if !self.log.is_complete() {
            cx.emit(Action::Unprotected(Unprotected::NotRestorable));
            return DialStep::GiveUp(close);
        }
        // Another replica, or a proxy with no `player`, shows a kick only by a second drop.
        let was_just_restored =
            matches!(self.state(), Some(State::Restored { at }) if cx.now < *at + STEADY);
        let suspects_kick = was_just_restored && !matches!(close, Close::Coded { .. });
        // With no login message, the upgrade is the login, so even a dial would kick the other device.
        if suspects_kick && !handshake.has_login() && !cx.is_stream {
            return DialStep::GiveUp(close);
        }
        let (since, tries) = match &self.outage {
            Some(outage) if was_just_restored || self.is_waiting() => (outage.since, outage.tries),
            _ => (cx.now, 0),
        };
        let suspects_kick = suspects_kick && handshake.has_login();
        let outage = ServerOutage { close, since, suspects_kick, tries, state: State::Dialling };
        self.outage.insert(outage).back_off(cx);
        self.log.forget_unanswered();
        cx.sides.server.detach(cx.now);
        cx.codec.discard(Side::Server);
        cx.emit(Action::Drop(Side::Server));
        DialStep::Wait
    }

    pub fn deadline(&self, cx: &Context) -> Option<Instant> {
        let outage = self.outage.as_ref()?;
        let give_up_at = outage.since + cx.rules.hold;
        match outage.state {
            State::BackingOff { until } => Some(until.min(give_up_at)),
            State::Dialling | State::Replaying(_) => Some(give_up_at),
            State::Restored { .. } => None,
        }
    }

    pub fn handle_timeout(&mut self, cx: &mut Context) -> DialStep {
        let is_due = self.deadline(cx).is_some_and(|deadline| deadline <= cx.now);
        let was_kicked = is_due && self.was_kicked(cx);
        let (Some(outage), true) = (&mut self.outage, is_due) else { return DialStep::Wait };
        if outage.since + cx.rules.hold <= cx.now || was_kicked {
            return DialStep::GiveUp(outage.close.clone());
        }
        if outage.tries == 1 || cx.shared.retry_budget.spend(cx.now) {
            outage.state = State::Dialling;
            cx.emit(Action::Dial);
        } else {
            outage.back_off(cx);
        }
        DialStep::Wait
    }

    pub fn handle_dial(
        &mut self,
        result: Dialled,
        handshake: &HandshakeLog,
        cx: &mut Context,
    ) -> DialStep {
        let was_kicked = self.was_kicked(cx);
        let Some(outage @ ServerOutage { state: State::Dialling, .. }) = &mut self.outage else {
            return DialStep::Wait;
        };
        let was_kicked = std::mem::take(&mut outage.suspects_kick) || was_kicked;
        match result {
            Dialled::Unreachable => {
                outage.back_off(cx);
                DialStep::Wait
            }
            Dialled::Refused => DialStep::GiveUp(Reason::SessionLost.into()),
            Dialled::Connected if was_kicked => DialStep::GiveUp(outage.close.clone()),
            Dialled::Connected => {
                // The server counts as away until the replay has finished.
                cx.sides.server.reattach();
                cx.sides.server.go_away(cx.now);
                let steps = handshake.replay_steps(&cx.codec).chain(self.log.replay_steps());
                outage.state = State::Replaying(Replay::new(steps));
                DialStep::Replay
            }
        }
    }

    /// Takes the recorded messages that may go out now. After the last of them the server is back.
    pub fn take_replay(&mut self, cx: &mut Context) -> Vec<Packet> {
        let Some(outage) = &mut self.outage else { return Vec::new() };
        let State::Replaying(replay) = &mut outage.state else { return Vec::new() };
        let due = replay.take_due();
        if replay.is_finished() {
            outage.state = State::Restored { at: cx.now };
            cx.sides.server.come_back();
        }
        due
    }

    /// Says what a packet from the server means for the replay.
    pub fn handle_server_packet(&mut self, packet: &Packet, cx: &Context) -> ReplayAnswer {
        match self.outage.as_mut().map(|outage| &mut outage.state) {
            Some(State::Replaying(replay)) => replay.handle_packet(packet, &cx.codec),
            _ => ReplayAnswer::Unrelated,
        }
    }

    /// Whether the server is gone, or not yet ready for the client's new messages.
    pub fn is_waiting(&self) -> bool {
        !matches!(self.state(), None | Some(State::Restored { .. }))
    }

    pub fn cancel(&mut self) {
        self.outage = None;
    }

    pub fn bytes(&self) -> usize {
        self.log.bytes()
    }

    fn state(&self) -> Option<&State> {
        self.outage.as_ref().map(|outage| &outage.state)
    }

    fn was_kicked(&self, cx: &Context) -> bool {
        self.outage.as_ref().is_some_and(|outage| self.is_superseded(outage.since, cx))
    }

    /// Whether the player logged in on another connection just before this drop, or since.
    fn is_superseded(&self, dropped_at: Instant, cx: &Context) -> bool {
        let last_login = cx.player.last_login();
        last_login > self.logged_in_at && last_login.is_some_and(|at| dropped_at <= at + KICK_DELAY)
    }
}

impl ServerOutage {
    fn back_off(&mut self, cx: &mut Context) {
        let wait = cx.rules.retry.backoff.full_jitter(self.tries, &mut cx.rng);
        self.state = State::BackingOff { until: cx.now + wait.max(MIN_BACKOFF) };
        self.tries += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::testing::context;

    #[test]
    fn a_crash_is_waited_out_but_a_second_drop_is_a_kick() {
        let cx = &mut context("json-rpc", |_| {});
        let (mut reconnect, handshake) = (Reconnect::new(cx), &HandshakeLog::new(4096));
        let policy = Close::Coded { code: 1008, reason: String::new() };
        assert_eq!(
            reconnect.handle_hangup(policy.clone(), handshake, cx),
            DialStep::GiveUp(policy)
        );

        assert_eq!(reconnect.handle_hangup(Close::Abrupt, handshake, cx), DialStep::Wait);
        cx.now = reconnect.deadline(cx).unwrap();
        assert_eq!(reconnect.handle_timeout(cx), DialStep::Wait);
        assert_eq!(reconnect.handle_dial(Dialled::Connected, handshake, cx), DialStep::Replay);
        assert!(reconnect.take_replay(cx).is_empty() && !reconnect.is_waiting());

        let next = reconnect.handle_hangup(Close::Abrupt, handshake, cx);
        assert_eq!(next, DialStep::GiveUp(Close::Abrupt));
    }
}

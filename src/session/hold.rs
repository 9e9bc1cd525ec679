//! Solo hold: keeps the server's connection for a client that dropped, and gives it to the same
//! player's next connection. The returning client's handshake is answered from the log.

use std::time::Duration;

use web_time::Instant;

use super::{
    action::Action,
    calls::{Calls, Incoming},
    context::Context,
    handshake_log::{HandshakeLog, LoggedStep},
    heartbeats::Heartbeats,
    login::Login,
    packets::is_request,
    sequence,
    side::Input,
};
use crate::{
    message::{Digest, Opening, Side},
    policy::earliest,
    protocol::{Kind, Packet},
};

/// How long a client has to show that it is still there. It allows for a resend or two on a poor
/// network, and a returning player waits this long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long pushes wait for a returning client that repeats only part of its handshake.
const RESUME_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Hold {
    /// What the client connected to.
    destination: Digest,
    state: State,
    /// When a client that has not answered a probe counts as gone.
    probe_ends: Option<Instant>,
    /// The positions in the handshake log of the steps that the present client has yet to repeat.
    unrepeated: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The login that will name the player has not come yet.
    Anonymous,
    /// The login waits while the host looks for that player's held session.
    Searching,
    Attached,
    Detached {
        until: Instant,
    },
    /// A returning client is repeating its handshake, and gets no pushes yet.
    Resuming {
        until: Instant,
    },
}

/// Which of a hold's timers has run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Expired {
    Hold,
    Resume,
    Probe,
}

/// What a message from a returning client has turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Repeat {
    /// It repeats a step of the handshake, and has been answered from the log.
    Answered,
    /// It is a handshake that asks for something else than the held session has.
    OtherSession,
    /// It is for the server.
    No,
}

impl Hold {
    pub fn new(opening: &Opening, cx: &Context) -> Self {
        Self {
            destination: cx.rules.destination(opening),
            state: if cx.rules.names_player_in_login() {
                State::Anonymous
            } else {
                State::Attached
            },
            probe_ends: None,
            unrepeated: Vec::new(),
        }
    }

    pub fn resume_key(&self, player: Digest) -> Digest {
        Digest::of([player, self.destination])
    }

    /// Has the host look for a held session of the player that the first login names.
    pub fn search(&mut self, player: Digest, cx: &mut Context) {
        if self.state == State::Anonymous {
            self.state = State::Searching;
            cx.emit(Action::FindSession(self.resume_key(player)));
        }
    }

    pub fn is_searching(&self) -> bool {
        self.state == State::Searching
    }

    pub fn is_resuming(&self) -> bool {
        matches!(self.state, State::Resuming { .. })
    }

    /// Ends a search that found nothing, or a returning client's handshake.
    pub fn attach(&mut self) {
        self.state = State::Attached;
    }

    /// Starts the wait for a client that has dropped.
    pub fn detach(&mut self, cx: &mut Context) {
        self.state = State::Detached { until: cx.now + cx.rules.hold };
        cx.emit(Action::Drop(Side::Client));
        if self.probe_ends.take().is_some() {
            cx.emit(Action::Probed { vacant: true });
        }
    }

    /// Finds out whether the client is gone, or stays silent when it should not.
    pub fn probe(&mut self, heard_at: Instant, heartbeats: &mut Heartbeats, cx: &mut Context) {
        if cx.sides.client.input() == Input::Detached {
            return cx.emit(Action::Probed { vacant: true });
        }
        if self.probe_ends.is_some() {
            return;
        }
        if !cx.is_stream {
            heartbeats.ping(Side::Client, b"tideover?", cx);
            self.probe_ends = Some(cx.now + PROBE_TIMEOUT);
        } else if let Some(interval) = heartbeats.interval(Side::Client, cx) {
            // A byte stream has no ping, so its client has until its next heartbeat is overdue.
            self.probe_ends = Some((heard_at + interval).max(cx.now) + PROBE_TIMEOUT);
        } else {
            cx.emit(Action::Probed { vacant: false });
        }
    }

    /// Tells whoever asked that the session cannot be taken over.
    pub fn cancel_probe(&mut self, cx: &mut Context) {
        if self.probe_ends.take().is_some() {
            cx.emit(Action::Probed { vacant: false });
        }
    }

    /// Takes a returning client, and greets it. One that `has_logged_in` has been through the steps in front of
    /// the login already, on a session of its own.
    pub fn resume(&mut self, has_logged_in: bool, log: &HandshakeLog, cx: &mut Context) {
        cx.sides.client.reattach();
        self.state = State::Resuming { until: cx.now + RESUME_TIMEOUT };
        let steps = log.steps();
        let login = steps.iter().position(|step| step.login.is_some());
        let first = if has_logged_in { login.unwrap_or(0) } else { 0 };
        let mut skipped = steps[..first].iter().filter_map(|step| step.request.as_ref());
        if skipped.any(|request| request.kind == Kind::Handshake) {
            cx.codec.skip_handshake(Side::Client);
        }
        self.unrepeated = (first..steps.len()).filter(|&at| !steps[at].is_blank()).collect();
        for greeting in self.take_step(None, log, cx).iter().flat_map(|step| &step.answers) {
            cx.sides.client.push_packet(greeting.clone());
        }
    }

    /// Whether the present client may still repeat a step of the handshake.
    pub fn expects_repeats(&self) -> bool {
        !self.unrepeated.is_empty()
    }

    /// Answers a returning client's repeated handshake or login from the log. The first answer to a
    /// login carries the player's `sequence_number`.
    pub fn answer_repeat(
        &mut self,
        incoming: &Incoming,
        log: &HandshakeLog,
        login: Option<&Login>,
        sequence_number: Option<u64>,
        calls: &mut Calls,
        cx: &mut Context,
    ) -> Repeat {
        let packet = &incoming.packet;
        if asks_for_another_session(packet, log, cx) {
            return Repeat::OtherSession;
        }
        let is_same_player = |login: &Login| login.player_in(packet, cx) == cx.player.id();
        let is_same_login = incoming.route.login && login.is_some_and(is_same_player);
        if packet.kind != Kind::Handshake && !is_same_login {
            return Repeat::No;
        }
        let Some(step) = self.take_step(Some(packet), log, cx) else { return Repeat::No };
        let (mut number, mut reply) = (step.login.as_ref().and(sequence_number), None);
        for mut answer in step.answers.iter().cloned() {
            if let Some(number) = number.take() {
                sequence::write_number(&mut answer, number, cx);
            }
            if answer.kind == Kind::Reply && is_request(packet) {
                reply = Some(answer);
            } else {
                cx.sides.client.push_packet(answer);
            }
        }
        calls.answer(incoming, reply, cx);
        Repeat::Answered
    }

    /// Takes the first step that a message repeats, or with no message the server's greeting. A
    /// login whose answer may be out of date is left to the server.
    fn take_step<'a>(
        &mut self,
        message: Option<&Packet>,
        log: &'a HandshakeLog,
        cx: &Context,
    ) -> Option<&'a LoggedStep> {
        let signature = |packet: &Packet| (packet.kind, cx.codec.topic(packet));
        let fits =
            |step: &LoggedStep| step.request.as_ref().map(signature) == message.map(signature);
        let steps = log.steps();
        let found = self.unrepeated.iter().position(|&at| steps.get(at).is_some_and(fits))?;
        Some(&steps[self.unrepeated.remove(found)]).filter(|step| !step.needs_fresh_answer())
    }

    pub fn deadline(&self) -> Option<Instant> {
        let until = match self.state {
            State::Detached { until } | State::Resuming { until } => Some(until),
            State::Anonymous | State::Searching | State::Attached => None,
        };
        earliest([until, self.probe_ends])
    }

    pub fn expired(&self, now: Instant) -> Option<Expired> {
        match self.state {
            State::Detached { until } if until <= now => Some(Expired::Hold),
            State::Resuming { until } if until <= now => Some(Expired::Resume),
            _ if self.probe_ends.is_some_and(|end| end <= now) => Some(Expired::Probe),
            _ => None,
        }
    }
}

/// Whether a session with `solo_hold` could wait for its client, were that to drop now.
pub(super) fn is_possible(log: &HandshakeLog, cx: &Context) -> bool {
    cx.player.id().is_some()
        && log.is_complete()
        && !cx.closing.is_expected()
        && cx.sides.server.input() != Input::HalfClosed
}

/// Whether a Socket.IO client's `auth` differs from the recorded one in more than its secret. It
/// may name another room, or the last event that the client has seen.
fn asks_for_another_session(packet: &Packet, log: &HandshakeLog, cx: &Context) -> bool {
    if packet.kind != Kind::Handshake || !cx.rules.protocol.is_engine_io() {
        return false;
    }
    let secrets: Vec<_> =
        cx.rules.player.iter().flat_map(|it| it.login_fields()).cloned().collect();
    let content = |handshake| cx.codec.canonical_content(handshake, &secrets);
    log.steps().iter().filter_map(|step| step.request.as_ref()).any(|recorded| {
        recorded.kind == Kind::Handshake
            && cx.codec.topic(recorded) == cx.codec.topic(packet)
            && content(recorded) != content(packet)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::testing::{context, opening, packet};

    #[test]
    fn a_silent_client_fails_its_probe() {
        let cx = &mut context("opaque", |_| {});
        let mut hold = Hold::new(&opening(), cx);
        hold.probe(cx.now, &mut Heartbeats::new(cx.now), cx);
        assert_eq!(hold.expired(cx.now), None);
        assert_eq!(hold.expired(cx.now + PROBE_TIMEOUT), Some(Expired::Probe));
        hold.detach(cx);
        assert!(matches!(cx.poll_action(), Some(Action::Drop(Side::Client))));
        assert!(matches!(cx.poll_action(), Some(Action::Probed { vacant: true })));
        assert_eq!(hold.expired(cx.now + cx.rules.hold), Some(Expired::Hold));
    }

    #[test]
    fn a_returning_client_gets_each_recorded_answer_once() {
        let cx = &mut context("socket.io", |_| {});
        let (mut hold, mut log) = (Hold::new(&opening(), cx), HandshakeLog::new(4096));
        let connect = packet(Side::Client, "40", cx);
        log.record_from_client(&connect, None);
        log.record_from_server(&packet(Side::Server, r#"40{"sid":"a"}"#, cx), &cx.codec);
        hold.resume(false, &log, cx);
        assert_eq!(hold.take_step(Some(&connect), &log, cx).unwrap().answers.len(), 1);
        assert!(hold.take_step(Some(&connect), &log, cx).is_none() && !hold.expects_repeats());
    }
}

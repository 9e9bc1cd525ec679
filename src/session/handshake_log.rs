//! A record of how a session began: the handshake and the login, with the server's answers. A
//! returning client is sent the server's part of it, and a restarted server the client's.

use super::{
    packets::packet_len,
    replay::{Expected, ReplayStep},
    rules::Matched,
};
use crate::{
    message::Side,
    protocol::{Codec, Kind, Packet},
    rules::OnReturn,
};

/// This is more steps than any handshake has, with a few namespaces besides.
const MAX_STEPS: usize = 32;

#[derive(Debug)]
pub(super) struct HandshakeLog {
    /// A step keeps its position, since a returning client's progress is noted by positions.
    steps: Vec<LoggedStep>,
    /// The login that awaits its verdict.
    pending_login: Option<LoggedStep>,
    bytes: usize,
    limit: usize,
    /// The record was given up, since it grew too large or the server does not allow a replay.
    is_abandoned: bool,
    heard_heartbeat: bool,
}

#[derive(Debug, Default)]
pub(super) struct LoggedStep {
    /// The client's message, or `None` for a server's greeting.
    pub request: Option<Packet>,
    pub answers: Vec<Packet>,
    /// The route, if this is the login.
    pub login: Option<Matched>,
    is_answered: bool,
}

/// What a goodbye message ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GoodbyeScope {
    /// One Socket.IO namespace, while the session goes on in another.
    Namespace,
    Session,
}

impl LoggedStep {
    pub fn is_blank(&self) -> bool {
        self.request.is_none() && self.answers.is_empty()
    }

    /// Whether this is a login whose recorded answer may be out of date. By default that is one
    /// that a push answers, which is how servers send the game's state.
    pub fn needs_fresh_answer(&self) -> bool {
        let (Some(route), Some(answer)) = (&self.login, self.answers.first()) else { return false };
        match (answer.kind, route.on_return) {
            // A server hangs up on a second handshake, or ignores it.
            (Kind::Handshake, _) => false,
            (_, Some(on_return)) => on_return == OnReturn::Forward,
            (kind, None) => kind != Kind::Reply,
        }
    }

    fn bytes(&self) -> usize {
        self.request.iter().chain(&self.answers).map(packet_len).sum()
    }
}

impl HandshakeLog {
    pub fn new(limit: usize) -> Self {
        Self {
            steps: Vec::new(),
            pending_login: None,
            bytes: 0,
            limit,
            is_abandoned: false,
            heard_heartbeat: false,
        }
    }

    /// Whether it holds the whole beginning, and can stand in for it.
    pub fn is_complete(&self) -> bool {
        !self.is_abandoned && self.pending_login.is_none()
    }

    pub fn steps(&self) -> &[LoggedStep] {
        &self.steps
    }

    pub fn has_login(&self) -> bool {
        self.steps.iter().any(|step| step.login.is_some())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn record_from_client(&mut self, packet: &Packet, login: Option<Matched>) {
        self.heard_heartbeat |= packet.kind == Kind::Heartbeat;
        if self.is_abandoned || (login.is_none() && packet.kind != Kind::Handshake) {
            return;
        }
        let step = LoggedStep { request: Some(packet.clone()), login, ..LoggedStep::default() };
        match step.login {
            Some(_) => self.pending_login = Some(step),
            None => self.steps.push(step),
        }
        self.enforce_limits();
    }

    pub fn record_from_server(&mut self, packet: &Packet, codec: &Codec) {
        if self.is_abandoned {
            return;
        }
        let position = if packet.kind.is_heartbeat() {
            self.step_for_heartbeat(codec)
        } else if packet.kind != Kind::Handshake {
            None
        } else if codec.is_replayable(packet) {
            self.step_for_handshake(packet, codec)
        } else {
            return self.abandon();
        };
        if let Some(position) = position {
            self.steps[position].answers.push(packet.clone());
            self.steps[position].is_answered = true;
            self.enforce_limits();
        }
    }

    /// Some servers start the exchange of heartbeats, and their clients wait for that. So a
    /// heartbeat of the server's that comes before any of the client's is part of the record.
    fn step_for_heartbeat(&mut self, codec: &Codec) -> Option<usize> {
        if self.heard_heartbeat || codec.heartbeat(Side::Client).is_none() {
            return None;
        }
        let last = self.steps.len().checked_sub(1)?;
        self.heard_heartbeat = true;
        Some(last)
    }

    /// The step that a server's handshake answers. `None` if it answers the pending login.
    fn step_for_handshake(&mut self, answer: &Packet, codec: &Codec) -> Option<usize> {
        if self.steps.is_empty() && self.pending_login.is_none() {
            self.steps.push(LoggedStep::default());
        }
        let topic = codec.topic(answer);
        let awaits_it = |step: &LoggedStep| {
            !step.is_answered && step.request.as_ref().is_none_or(|it| codec.topic(it) == topic)
        };
        match self.steps.iter().position(awaits_it) {
            None if self.pending_login.is_none() => self.steps.len().checked_sub(1),
            position => position,
        }
    }

    /// Blanks the handshake of a namespace that was left. The whole session ends if no other is
    /// left, or if the login may have belonged to this one.
    pub fn leave(&mut self, goodbye: &Packet, codec: &Codec) -> GoodbyeScope {
        let topic = codec.topic(goodbye);
        let is_left = |step: &LoggedStep| {
            let fits = |it: &Packet| it.kind != Kind::Handshake || codec.topic(it) == topic;
            step.request.as_ref().is_some_and(fits)
        };
        let requested = self.steps.iter_mut().filter(|step| step.request.is_some());
        let (left, others): (Vec<_>, Vec<_>) = requested.partition(|step| is_left(step));
        if left.is_empty() || others.is_empty() || left.iter().any(|step| step.login.is_some()) {
            return GoodbyeScope::Session;
        }
        for step in left {
            *step = LoggedStep { is_answered: true, ..LoggedStep::default() };
        }
        GoodbyeScope::Namespace
    }

    /// Keeps the login, in the place of any earlier one, if it has an answer that accepts it.
    pub fn end_login(&mut self, acceptance: Option<&Packet>) {
        let (Some(mut login), Some(acceptance)) = (self.pending_login.take(), acceptance) else {
            return;
        };
        login.answers.push(acceptance.clone());
        login.is_answered = true;
        match self.steps.iter_mut().find(|step| step.login.is_some()) {
            Some(earlier) => *earlier = login,
            None => self.steps.push(login),
        }
        self.enforce_limits();
    }

    pub fn replay_steps(&self, codec: &Codec) -> impl Iterator<Item = ReplayStep> {
        let expected = |answer: &Packet| match answer.kind {
            Kind::Heartbeat | Kind::HeartbeatAnswer => None,
            Kind::Handshake => Some(Expected::StableFields(codec.stable_fields(answer))),
            _ => Some(Expected::Anything),
        };
        self.steps.iter().map(move |step| ReplayStep {
            message: step.request.clone(),
            answers: step.answers.iter().filter_map(expected).collect(),
            route: step.login.clone(),
            delivers_push: step.needs_fresh_answer(),
        })
    }

    fn enforce_limits(&mut self) {
        self.bytes = self.steps.iter().chain(&self.pending_login).map(LoggedStep::bytes).sum();
        if self.bytes > self.limit || self.steps.len() > MAX_STEPS {
            self.abandon();
        }
    }

    fn abandon(&mut self) {
        *self = Self { is_abandoned: true, ..Self::new(self.limit) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Message;

    #[test]
    fn endless_handshakes_take_no_more_room() {
        let mut handshake = Packet::unknown(Message::text("40"));
        handshake.kind = Kind::Handshake;
        let mut log = HandshakeLog::new(1 << 20);
        for _ in 0..1000 {
            log.record_from_client(&handshake, None);
        }
        assert_eq!((log.bytes(), log.is_complete()), (0, false));
    }
}

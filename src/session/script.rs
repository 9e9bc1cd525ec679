//! A record of how a session began: the handshake and the login, with the server's answers. A
//! returning client is played the server's part of it, and a restarted server the client's.

use super::{Matched, Session, lane::packet_len};
use crate::{
    message::Side,
    protocol::{Codec, Kind, Packet},
};

/// More than any handshake has, with a few namespaces besides.
const MOST_STEPS: usize = 32;

#[derive(Debug)]
pub(super) struct Script {
    pub steps: Vec<Step>,
    /// The login that awaits its verdict.
    pending_login: Option<Step>,
    room: Option<usize>,
    heard_heartbeat: bool,
}

#[derive(Debug)]
pub(super) struct Step {
    /// `None` for a server's greeting.
    pub prompt: Option<Packet>,
    pub answers: Vec<Packet>,
    /// The route, if this is the login.
    pub login: Option<Matched>,
    /// Whether the server has answered it.
    settled: bool,
}

impl Session {
    /// Notes a logout or a kick, after which neither side is waited for.
    pub(super) fn watch_goodbye(&mut self, packet: &Packet, route: &Matched) {
        let Some(script) = &mut self.script else { return };
        self.said_goodbye |=
            route.goodbye || (packet.kind == Kind::Goodbye && !script.leave(packet, &self.codec));
    }
}

impl Step {
    pub fn is_blank(&self) -> bool {
        self.prompt.is_none() && self.answers.is_empty()
    }
}

impl Script {
    pub fn new(limit: usize) -> Self {
        Self { steps: Vec::new(), pending_login: None, room: Some(limit), heard_heartbeat: false }
    }

    /// Whether it holds the whole beginning, and can stand in for it.
    pub fn is_whole(&self) -> bool {
        self.room.is_some() && self.pending_login.is_none()
    }

    pub fn hear_client(&mut self, packet: &Packet, login: Option<Matched>) {
        self.heard_heartbeat |= packet.kind == Kind::Heartbeat;
        if login.is_none() && packet.kind != Kind::Handshake {
            return;
        }
        let step = Step { prompt: self.copy(packet), answers: Vec::new(), login, settled: false };
        match step.login {
            Some(_) => self.pending_login = Some(step),
            None if self.room.is_some() => self.steps.push(step),
            None => {}
        }
    }

    pub fn hear_server(&mut self, packet: &Packet, codec: &Codec) {
        // Some servers start the exchange of heartbeats, and their clients wait for that.
        let starts_pulse = packet.kind.is_pulse()
            && codec.heartbeat(Side::Client).is_some()
            && !self.steps.is_empty()
            && !std::mem::replace(&mut self.heard_heartbeat, true);
        let greets = self.steps.is_empty() && self.pending_login.is_none();
        if !starts_pulse && packet.kind != Kind::Handshake {
            return;
        }
        if greets {
            self.steps.push(Step {
                prompt: None,
                answers: Vec::new(),
                login: None,
                settled: false,
            });
        }
        let answers_it = |step: &Step| {
            !step.settled
                && step.prompt.as_ref().is_none_or(|it| codec.topic(it) == codec.topic(packet))
        };
        let waiting = self.steps.iter().position(answers_it).filter(|_| !starts_pulse);
        let last = self
            .steps
            .len()
            .checked_sub(1)
            .filter(|_| starts_pulse || self.pending_login.is_none());
        if let Some(at) = waiting.or(last) {
            let copy = self.copy(packet);
            self.steps[at].answers.extend(copy);
            self.steps[at].settled = true;
        }
    }

    /// Blanks the handshake of a namespace that was left, and says whether the session goes on in
    /// another. It does not if the login may have belonged to this one.
    fn leave(&mut self, goodbye: &Packet, codec: &Codec) -> bool {
        let topic = codec.topic(goodbye);
        let is_left = |step: &Step| {
            let fits = |it: &Packet| it.kind != Kind::Handshake || codec.topic(it) == topic;
            step.prompt.as_ref().is_some_and(fits)
        };
        let prompted = self.steps.iter_mut().filter(|step| step.prompt.is_some());
        let (left, others): (Vec<_>, Vec<_>) = prompted.partition(|step| is_left(step));
        if left.is_empty() || others.is_empty() || left.iter().any(|step| step.login.is_some()) {
            return false;
        }
        // Not removed, since a replay under way counts on the steps' positions.
        for step in left {
            (step.prompt, step.answers, step.settled) = (None, Vec::new(), true);
        }
        true
    }

    /// Keeps the login, in the place of any earlier one, if it has an answer that accepts it.
    pub fn end_login(&mut self, acceptance: Option<&Packet>) {
        let Some(mut step) = self.pending_login.take() else { return };
        let Some(acceptance) = acceptance else { return };
        step.answers.extend(self.copy(acceptance));
        step.settled = true;
        self.steps.retain(|step| step.login.is_none());
        self.steps.push(step);
    }

    fn copy(&mut self, packet: &Packet) -> Option<Packet> {
        let room = self.room.filter(|_| self.steps.len() < MOST_STEPS);
        self.room = room.and_then(|room| room.checked_sub(packet_len(packet)));
        self.room.map(|_| packet.clone())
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
        let mut script = Script::new(1 << 20);
        (0..1000).for_each(|_| script.hear_client(&handshake, None));
        assert_eq!((script.steps.len(), script.is_whole()), (MOST_STEPS, false));
    }
}

//! Plays the server's part of the script to a returning client, and then gives it its pushes.

use std::time::{Duration, Instant};

use super::State;
use crate::{
    message::{Frame, Message, PeerEvent, Reason, Side},
    protocol::{Kind, Packet},
    session::{Matched, Session, answers::Source, lane::Input, pending::Caller, queue::Class},
};

/// How long pushes wait for a returning client that repeats only part of its handshake.
const REJOIN_WAIT: Duration = Duration::from_secs(2);

impl Session {
    /// Takes a returning client, unless another has been quicker. One that comes with its `login`
    /// has been through the steps before that already, on a session of its own.
    pub fn handle_return(&mut self, login: Option<Message>, now: Instant) -> bool {
        let vacant = self.may_hold() && self.lanes.client.input == Input::Detached;
        let (Some(hold), Some(script), true) = (&mut self.hold, &self.script, vacant) else {
            return false;
        };
        self.lanes.client.reattach();
        hold.state = State::Rejoining { until: now + REJOIN_WAIT };
        let steps = script.steps();
        let first = match login {
            Some(_) => steps.iter().position(|step| step.login.is_some()).unwrap_or(0),
            None => 0,
        };
        hold.unplayed = (first..steps.len()).filter(|&at| !steps[at].is_blank()).collect();
        self.note_outage(now);
        self.client_heard_at = now;
        self.forget_balances();
        self.play_step(None, None, now);
        if let Some(login) = login {
            self.handle_event(Side::Client, PeerEvent::Frame(Frame::Data(login)), now);
        }
        true
    }

    /// Answers a returning client's repeated handshake or login from the script. Hands back a
    /// packet that is none.
    pub(in crate::session) fn absorb_repeat(
        &mut self,
        packet: Packet,
        route: &Matched,
        caller: &Caller,
        now: Instant,
    ) -> Option<Packet> {
        if self.hold.as_ref().is_none_or(|hold| hold.unplayed.is_empty()) {
            return Some(packet);
        }
        if self.asks_for_another_session(&packet) {
            // A second handshake cannot go to the server, so the client has to connect afresh.
            self.stop_holding();
            self.end(Reason::SessionLost, now);
            return None;
        }
        let same_player = || self.player_of(&packet) == self.player_id;
        if (packet.kind == Kind::Handshake || (route.login && same_player()))
            && self.play_step(Some(&packet), Some(caller), now)
        {
            return None;
        }
        self.release_pushes(now);
        Some(packet)
    }

    /// Whether a Socket.IO client's `auth` differs from the recorded one in more than its secret. It
    /// may name another room, or the last event that the client has seen.
    fn asks_for_another_session(&self, packet: &Packet) -> bool {
        if packet.kind != Kind::Handshake || !self.rules.protocol.is_engine_io() {
            return false;
        }
        let secrets: Vec<_> = self
            .rules
            .player
            .iter()
            .flat_map(|identity| identity.login_fields())
            .cloned()
            .collect();
        let content = |handshake| self.codec.canonical_content(handshake, &secrets);
        let steps = self.script.iter().flat_map(|script| script.steps());
        steps.filter_map(|step| step.prompt.as_ref()).any(|recorded| {
            recorded.kind == Kind::Handshake
                && self.codec.topic(recorded) == self.codec.topic(packet)
                && content(recorded) != content(packet)
        })
    }

    /// Sends the recorded answers to the first unplayed step that has this prompt, and says whether
    /// there was one. A login whose answer may be out of date is left to the server.
    fn play_step(
        &mut self,
        prompt: Option<&Packet>,
        caller: Option<&Caller>,
        now: Instant,
    ) -> bool {
        let (Some(hold), Some(script)) = (&mut self.hold, &self.script) else { return false };
        let signature = |packet: &Packet| (packet.kind, self.codec.topic(packet));
        let steps = script.steps();
        let fits = |&at: &usize| {
            steps
                .get(at)
                .is_some_and(|step| step.prompt.as_ref().map(signature) == prompt.map(signature))
        };
        let found = hold.unplayed.iter().position(fits).map(|at| &steps[hold.unplayed.remove(at)]);
        let found = found.filter(|step| !step.needs_fresh_answer());
        let done = hold.unplayed.is_empty();
        let played = found.map(|step| (step.answers.clone(), step.login.is_some()));
        if let Some((answers, is_login)) = &played {
            self.replay_answers(answers, *is_login, caller);
        }
        if done {
            self.release_pushes(now);
        }
        played.is_some()
    }

    fn replay_answers(&mut self, answers: &[Packet], is_login: bool, caller: Option<&Caller>) {
        let address = caller.and_then(|caller| caller.address.as_ref());
        let mut reply = None;
        for (position, answer) in answers.iter().enumerate() {
            let number = self.sequence_number().filter(|_| is_login && position == 0);
            let answer = self.stamp(answer.clone(), number);
            match address.filter(|_| answer.kind == Kind::Reply) {
                Some(address) => reply = Some(self.codec.readdress(&answer, address)),
                None => self.lanes.client.push_packet(answer),
            }
        }
        if let Some(caller) = caller {
            self.answer(caller, reply, None, Source::Sidecar);
            self.flush_batches();
        }
    }

    pub(in crate::session) fn release_pushes(&mut self, now: Instant) {
        let Some(hold) = self.hold.as_mut().filter(|h| matches!(h.state, State::Rejoining { .. }))
        else {
            return;
        };
        hold.state = State::Attached;
        let pushes = std::mem::take(&mut hold.pushes);
        self.resend_wrapped_pushes();
        for (class, frames) in pushes.into_messages() {
            if let Class::Push(retention) = class {
                self.send_push_frames(frames, retention, now);
            }
        }
        self.lanes.client.come_back();
    }
}

//! Repeats recorded messages to a restarted server, one at a time, and judges its answers.

use std::collections::VecDeque;

use super::rules::Matched;
use crate::{
    message::Digest,
    protocol::{Codec, Kind, Packet},
};

#[derive(Debug)]
pub(super) struct Replay {
    /// The first is under way, and the rest wait for its answers.
    steps: VecDeque<ReplayStep>,
}

/// One recorded message of the client's, and what the server has to say to it.
#[derive(Debug)]
pub(super) struct ReplayStep {
    /// A server's greeting answers no message.
    pub message: Option<Packet>,
    pub answers: VecDeque<Expected>,
    /// The message's route, whose `accepted` every answer must meet.
    pub route: Option<Matched>,
    /// Whether an answer that is a push goes on to the client, since it holds the game's state.
    pub delivers_push: bool,
}

/// What an answer must repeat of the one that the client got from the old server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Expected {
    Anything,
    StableFields(Digest),
    Content(Digest),
}

/// What a message from the server means for the replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReplayAnswer {
    /// It answers nothing that was replayed.
    Unrelated,
    /// It is a good answer, which the client has had before.
    Repeated,
    /// It is a good answer, which the client needs.
    Fresh,
    /// The session cannot be restored.
    Refused,
}

impl Replay {
    pub fn new(steps: impl IntoIterator<Item = ReplayStep>) -> Self {
        let mut steps: VecDeque<_> = steps.into_iter().collect();
        steps.push_front(ReplayStep {
            message: None,
            answers: VecDeque::new(),
            route: None,
            delivers_push: false,
        });
        Self { steps }
    }

    pub fn is_finished(&self) -> bool {
        self.steps.is_empty()
    }

    /// Takes the messages that may go out now: up to the next one that awaits an answer.
    pub fn take_due(&mut self) -> Vec<Packet> {
        let mut due = Vec::new();
        while self.steps.pop_front_if(|step| step.answers.is_empty()).is_some() {
            due.extend(self.steps.front().and_then(|step| step.message.clone()));
        }
        due
    }

    pub fn handle_packet(&mut self, packet: &Packet, codec: &Codec) -> ReplayAnswer {
        let Some(step) = self.steps.front_mut() else { return ReplayAnswer::Unrelated };
        let accepted = step.route.as_ref().and_then(|route| route.accepted.as_ref());
        let meets_accepted = accepted.map(|condition| codec.matches(packet, condition));
        let id = step.message.as_ref().and_then(|message| message.id.as_ref());
        match packet.kind {
            Kind::Goodbye => return ReplayAnswer::Refused,
            Kind::Handshake => {}
            Kind::Reply if packet.id.as_ref() == id => {}
            // A login that is no request can be answered by a push.
            _ if id.is_none() && meets_accepted == Some(true) => {}
            _ => return ReplayAnswer::Unrelated,
        }
        let is_as_before = match step.answers.pop_front() {
            None | Some(Expected::Anything) => true,
            Some(Expected::StableFields(before)) => codec.stable_fields(packet) == before,
            Some(Expected::Content(before)) => codec.content(packet) == before,
        };
        if !is_as_before || meets_accepted == Some(false) {
            ReplayAnswer::Refused
        } else if step.delivers_push && !matches!(packet.kind, Kind::Handshake | Kind::Reply) {
            ReplayAnswer::Fresh
        } else {
            ReplayAnswer::Repeated
        }
    }
}

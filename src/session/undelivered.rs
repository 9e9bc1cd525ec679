//! Messages that a session gives up on, and that no error reply accounts for.

use std::time::Instant;

use super::{Action, Session, intake::is_request, queue::Retention};
use crate::{
    message::{Frame, Message, Outcome, Reason, Side},
    protocol::{Kind, Packet},
};

const CLIENT_GONE: &str = "client_gone";

#[derive(Debug)]
pub struct Undelivered {
    pub to: Side,
    pub packets: Vec<Packet>,
    pub reason: &'static str,
    /// `Unknown` if they had left, and were never confirmed.
    pub outcome: Outcome,
    /// Since when their side had been out of reach.
    pub since: Option<Instant>,
}

impl Session {
    /// Accounts for what a side's link took and did not confirm before it was lost.
    pub fn unconfirmed(&self, to: Side, messages: Vec<Message>) -> Option<Undelivered> {
        let packets = messages.into_iter().map(|message| self.codec.classify(to.other(), message));
        self.undelivered(to, packets, Outcome::Unknown)
    }

    pub(super) fn withhold_from_server(&mut self, packets: impl IntoIterator<Item = Packet>) {
        self.file(self.undelivered(Side::Server, packets, Outcome::NotExecuted));
    }

    pub(super) fn withhold_from_client(
        &mut self,
        frames: impl IntoIterator<Item = Frame>,
        outcome: Outcome,
    ) {
        let packets = frames.into_iter().filter_map(|frame| match frame {
            Frame::Data(message) => Some(self.codec.classify(Side::Server, message)),
            _ => None,
        });
        self.file(self.undelivered(Side::Client, packets, outcome));
    }

    /// Accounts for the replies among the frames that were queued for a held session's lost client.
    pub(super) fn withhold_replies(&mut self, frames: Vec<Frame>) {
        let packets = frames.into_iter().filter_map(|frame| match frame {
            Frame::Data(message) => Some(self.codec.classify(Side::Server, message)),
            _ => None,
        });
        let replies = packets.filter(|packet| packet.kind == Kind::Reply);
        self.file(self.undelivered(Side::Client, replies, Outcome::NotExecuted));
    }

    /// Accounts for what the server sent once the client could take nothing more. A client that
    /// said goodbye wants no more pushes, but it never learns what came of its requests.
    pub(super) fn miss_client(&mut self, packets: impl IntoIterator<Item = Packet>) {
        let is_missed = |packet: &Packet| {
            packet.kind == Kind::Reply
                || (!self.has_client_quit() && self.retention_of(packet) != Retention::Drop)
        };
        let missed = packets.into_iter().filter(is_missed);
        self.file(self.undelivered(Side::Client, missed, Outcome::NotExecuted));
    }

    fn file(&mut self, undelivered: Option<Undelivered>) {
        self.actions.extend(undelivered.map(|it| Action::Undelivered(Box::new(it))));
    }

    fn undelivered(
        &self,
        to: Side,
        packets: impl IntoIterator<Item = Packet>,
        outcome: Outcome,
    ) -> Option<Undelivered> {
        let is_missed = |packet: &Packet| {
            let is_answered = to == Side::Server && is_request(packet);
            !(is_answered || packet.kind.is_pulse() || packet.kind == Kind::Handshake)
        };
        let packets: Vec<_> = packets.into_iter().filter(is_missed).collect();
        let reason = match (self.reason(), to) {
            (Some(reason), _) => reason.label(),
            (None, Side::Server) if self.is_listening(Side::Server) => CLIENT_GONE,
            (None, Side::Server) => Reason::UpstreamUnavailable.label(),
            (None, Side::Client) => CLIENT_GONE,
        };
        let since = self.lanes[to].away;
        (!packets.is_empty()).then_some(Undelivered { to, packets, reason, outcome, since })
    }
}

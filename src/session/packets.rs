//! What the parts of a session ask of any packet.

use std::iter;

use super::queue::ITEM_OVERHEAD;
use crate::{
    message::{Frame, Message},
    protocol::{Codec, Kind, Packet},
};

/// Whether the client expects an answer to it.
pub(super) fn is_request(packet: &Packet) -> bool {
    packet.kind == Kind::Request && packet.id.is_some()
}

pub(super) fn frames_of(packet: Packet) -> impl Iterator<Item = Frame> {
    iter::once(packet.message).chain(packet.attachments).map(Frame::Data)
}

/// What a packet counts for in a queue.
pub(super) fn packet_len(packet: &Packet) -> usize {
    let messages = iter::once(&packet.message).chain(&packet.attachments);
    messages.map(|message| message.bytes.len() + ITEM_OVERHEAD).sum()
}

/// A batch as it was received, before any rule touched its members.
#[derive(Debug)]
pub(super) struct ReceivedBatch {
    whole: Message,
    members: Vec<Message>,
}

impl ReceivedBatch {
    pub fn new(whole: Message, members: &[Packet]) -> Self {
        Self { whole, members: members.iter().map(|member| member.message.clone()).collect() }
    }

    pub fn bytes(&self) -> usize {
        self.whole.bytes.len() + self.members.len() * size_of::<Message>()
    }

    /// The batch to pass on. It keeps its bytes if its members are unchanged.
    pub fn rebuild(self, members: &[Packet], codec: &Codec) -> Option<Message> {
        if self.members.iter().eq(members.iter().map(|member| &member.message)) {
            Some(self.whole)
        } else if members.is_empty() {
            None
        } else {
            Some(codec.join(members))
        }
    }
}

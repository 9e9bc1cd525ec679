//! What one side has sent that is not a whole packet yet.

use super::{
    Packet,
    framer::{Framer, Framing},
};
use crate::message::{Message, Reason};

/// The most members of a batch, and the most attachments of a packet.
pub const MAX_PARTS: usize = 4096;

#[derive(Debug, Default)]
pub struct Input {
    framer: Framer,
    /// A WebSocket message that bypasses the framer: it is empty, or in a format that is not read.
    unframed: Option<Message>,
    incomplete: Option<Box<Incomplete>>,
}

/// A packet whose attachments are still coming.
#[derive(Debug)]
struct Incomplete {
    packet: Packet,
    expected: usize,
    bytes: usize,
}

impl Input {
    pub fn feed(&mut self, message: Message) {
        self.framer.feed(message);
    }

    pub fn feed_unframed(&mut self, message: Message) {
        self.unframed = Some(message);
    }

    #[inline]
    pub fn next_message(
        &mut self,
        framing: &Framing,
        limit: usize,
    ) -> Result<Option<Message>, Reason> {
        match self.unframed.take() {
            Some(message) => Ok(Some(message)),
            None => self.framer.next(framing, limit),
        }
    }

    pub fn take_remainder(&mut self) -> Option<Message> {
        self.framer.remainder()
    }

    /// Keeps a packet until `count` attachments have followed it.
    pub fn await_attachments(&mut self, packet: Packet, count: usize) {
        let bytes = packet.message.bytes.len();
        self.incomplete = Some(Box::new(Incomplete { packet, expected: count, bytes }));
    }

    pub fn awaits_attachment(&self) -> bool {
        self.incomplete.is_some()
    }

    /// Adds an attachment to the packet that awaits it, and returns the packet once it is whole.
    pub fn attach(&mut self, attachment: Message, limit: usize) -> Result<Option<Packet>, Reason> {
        let Some(mut incomplete) = self.incomplete.take() else { return Ok(None) };
        incomplete.bytes += attachment.bytes.len();
        if incomplete.bytes > limit {
            return Err(Reason::MessageTooLarge);
        }
        incomplete.packet.attachments.push(attachment);
        if incomplete.packet.attachments.len() == incomplete.expected {
            return Ok(Some(incomplete.packet));
        }
        self.incomplete = Some(incomplete);
        Ok(None)
    }

    pub fn buffered_bytes(&self) -> usize {
        let attached =
            |it: &Incomplete| it.bytes + it.packet.attachments.capacity() * size_of::<Message>();
        self.framer.buffered_bytes()
            + self.unframed.as_ref().map_or(0, |message| message.bytes.len())
            + self.incomplete.as_deref().map_or(0, attached)
    }
}

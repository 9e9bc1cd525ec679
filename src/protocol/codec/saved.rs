//! A packet as one piece of bytes, for caches and stores.

use bytes::{Buf, BufMut, Bytes};

use super::Codec;
use crate::{
    message::{Format, Message, Side},
    protocol::Packet,
};

/// A format byte and a 32-bit length go before each message.
const PREFIX: usize = 5;

impl Codec {
    /// A copy that shares no buffer with the packet.
    pub fn save(&self, packet: &Packet) -> Bytes {
        let messages = || std::iter::once(&packet.message).chain(&packet.attachments);
        let mut saved = Vec::with_capacity(messages().map(|part| PREFIX + part.bytes.len()).sum());
        for message in messages() {
            saved.put_u8((message.format == Format::Binary).into());
            saved.put_u32(message.bytes.len() as u32);
            saved.put_slice(&message.bytes);
        }
        saved.into()
    }

    /// Reads a saved packet of this side's.
    pub fn restore(&self, from: Side, saved: Bytes) -> Option<Packet> {
        let mut messages = Self::saved_messages(saved)?.into_iter();
        let packet = self.classify(from, messages.next()?);
        Some(Packet { attachments: messages.collect(), ..packet })
    }

    /// A saved packet's message, then its attachments.
    pub fn saved_messages(mut saved: Bytes) -> Option<Vec<Message>> {
        let mut messages = Vec::new();
        while !saved.is_empty() {
            let format = if saved.get_u8() == 0 { Format::Text } else { Format::Binary };
            let length = saved.try_get_u32().ok()? as usize;
            let bytes = (length <= saved.len()).then(|| saved.split_to(length))?;
            messages.push(Message { format, bytes });
        }
        Some(messages)
    }
}

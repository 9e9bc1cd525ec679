//! A packet as one piece of bytes, for caches and stores.

use std::num::NonZeroU32;

use bytes::{Buf, BufMut, Bytes};

use super::Codec;
use crate::{
    message::{Format, Message, Side},
    protocol::Packet,
};

/// A format byte and a 32-bit length go before each message.
const PREFIX: usize = 5;
/// The bits of the format byte. With `FRAGMENTED`, the size of its largest frame follows.
const BINARY: u8 = 1;
const FRAGMENTED: u8 = 2;

impl Codec {
    /// A copy that shares no buffer with the packet.
    pub fn save(&self, packet: &Packet) -> Bytes {
        let messages = || std::iter::once(&packet.message).chain(&packet.attachments);
        let mut saved = Vec::with_capacity(messages().map(|part| PREFIX + part.bytes.len()).sum());
        for message in messages() {
            let format = if message.format == Format::Binary { BINARY } else { 0 };
            match message.largest_frame {
                Some(size) => {
                    saved.put_u8(format | FRAGMENTED);
                    saved.put_u32(size.get());
                }
                None => saved.put_u8(format),
            }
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
            let bits = saved.get_u8();
            let format = if bits & BINARY == 0 { Format::Text } else { Format::Binary };
            let largest_frame = match bits & FRAGMENTED {
                0 => None,
                _ => NonZeroU32::new(saved.try_get_u32().ok()?),
            };
            let length = saved.try_get_u32().ok()? as usize;
            let bytes = (length <= saved.len()).then(|| saved.split_to(length))?;
            messages.push(Message { largest_frame, ..Message::new(format, bytes) });
        }
        Some(messages)
    }
}

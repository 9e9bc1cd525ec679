//! Encodes a packet and its attachments as one run of bytes, for caches and stores.

use std::num::NonZeroU32;

use bytes::{Buf, BufMut, Bytes};

use super::Packet;
use crate::message::{Format, Message};

/// A byte of flags and a 32-bit length go before each message.
const PREFIX_BYTES: usize = 5;
const BINARY: u8 = 1;
/// With this flag, the size of the message's largest frame follows the flags.
const FRAGMENTED: u8 = 2;

pub fn encode(packet: &Packet) -> Bytes {
    let messages = || std::iter::once(&packet.message).chain(&packet.attachments);
    let mut saved =
        Vec::with_capacity(messages().map(|part| PREFIX_BYTES + part.bytes.len()).sum());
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

/// Returns the packet's message, and then its attachments.
pub fn decode(mut saved: Bytes) -> Option<Vec<Message>> {
    let mut messages = Vec::new();
    while !saved.is_empty() {
        let bits = saved.get_u8();
        let format = if bits & BINARY == 0 { Format::Text } else { Format::Binary };
        let largest_frame = match bits & FRAGMENTED {
            0 => None,
            _ => NonZeroU32::new(saved.try_get_u32().ok()?),
        };
        let length = saved.try_get_u32().ok()? as usize;
        if length > saved.len() {
            return None;
        }
        let bytes = saved.split_to(length);
        messages.push(Message { largest_frame, ..Message::new(format, bytes) });
    }
    Some(messages)
}

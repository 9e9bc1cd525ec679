//! Learns how a connection really talks, so that the sidecar's own heartbeats look the same.
//!
//! A client may use an encoding that the description does not cover, such as SignalR's MessagePack.
//! A heartbeat in the described encoding would make its server hang up.

use super::{Kind, Packet, layout::Layout, shape::Shape};
use crate::message::{Format, PerSide, Side};

#[derive(Debug, Default)]
pub struct Formats {
    evidence: Evidence,
    /// The format of each side's last message that fitted a shape.
    last: PerSide<Option<Format>>,
    /// The format of each side's last heartbeat or heartbeat answer.
    last_heartbeat: PerSide<Option<Format>>,
}

/// What the messages so far say about the encoding. Each variant overrules those above it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    #[default]
    None,
    /// A handshake may be in one encoding and choose another.
    Handshake,
    Unread,
    Read,
}

impl Formats {
    pub fn observe(&mut self, from: Side, packet: &Packet) {
        if !packet.has_shape() {
            self.evidence = self.evidence.max(Evidence::Unread);
            return;
        }
        let evidence =
            if packet.kind == Kind::Handshake { Evidence::Handshake } else { Evidence::Read };
        self.evidence = self.evidence.max(evidence);
        self.last[from] = Some(packet.message.format);
        if packet.kind.is_pulse() {
            self.last_heartbeat[from] = Some(packet.message.format);
        }
    }

    /// Whether the connection has shown that it uses the described encoding.
    pub fn is_as_described(&self) -> bool {
        matches!(self.evidence, Evidence::Handshake | Evidence::Read)
    }

    /// The format in which a side would most likely send a heartbeat, if any message has shown it.
    pub fn likely(&self, from: Side) -> Option<Format> {
        let other = from.other();
        (self.last_heartbeat[from].or(self.last_heartbeat[other]))
            .or(self.last[from])
            .or(self.last[other])
    }

    /// The format for a heartbeat or heartbeat answer in this shape.
    pub fn for_heartbeat(&self, shape: &Shape, layout: &Layout) -> Format {
        match shape.format.or(self.last_heartbeat[shape.from]) {
            Some(format) => format,
            None if layout.is_binary() || layout.has_control_bytes() => Format::Binary,
            None => self.likely(shape.from).unwrap_or(Format::Binary),
        }
    }
}

//! One of the game's messages, and what was read from it.

use serde::{Deserialize, Serialize};

use super::{Id, layout::Spans, value::ShortBytes};
use crate::message::Message;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// It expects a reply. Either side may send one.
    Request,
    /// It comes from the client, and expects nothing.
    Notification,
    Reply,
    /// It is one part of an answer that a reply ends.
    StreamItem,
    /// It comes from the server, and answers nothing.
    Push,
    Heartbeat,
    HeartbeatAnswer,
    Handshake,
    /// Its sender means to end the session.
    Goodbye,
    Unknown,
}

/// One message as it is on the wire, framing included.
#[derive(Clone, Debug)]
pub struct Packet {
    pub kind: Kind,
    pub id: Option<Id>,
    pub message: Message,
    /// Binary messages that follow this one and belong to it.
    pub attachments: Vec<Message>,
    /// This is boxed, since a packet is moved many times and it is seldom looked at.
    pub(super) parsed: Option<Box<Parsed>>,
}

/// Where the fields of a packet are, and its route.
#[derive(Clone, Debug, Default)]
pub(super) struct Parsed {
    /// The position of its shape in the protocol.
    pub shape: usize,
    pub spans: Spans,
    pub route: ShortBytes,
}

/// What one message on the wire holds: a packet, or a JSON-RPC batch of them.
#[derive(Clone, Debug)]
pub enum Piece {
    One(Packet),
    Batch { whole: Message, members: Vec<Packet> },
}

impl Piece {
    pub fn memory_bytes(&self) -> usize {
        let of_packet = |packet: &Packet| {
            let attached =
                packet.attachments.iter().map(|it| size_of::<Message>() + it.bytes.len());
            size_of::<(Packet, Parsed)>() + packet.message.bytes.len() + attached.sum::<usize>()
        };
        match self {
            Self::One(packet) => of_packet(packet),
            Self::Batch { whole, members } => {
                whole.bytes.len() + members.len() * size_of::<(Packet, Parsed)>()
            }
        }
    }
}

impl Kind {
    /// Whether it is a heartbeat or the answer to one.
    pub fn is_heartbeat(self) -> bool {
        matches!(self, Kind::Heartbeat | Kind::HeartbeatAnswer)
    }

    /// Whether the server runs it. Guards go by this, or leaving out the id would evade them.
    pub fn is_command(self) -> bool {
        matches!(self, Kind::Request | Kind::Notification)
    }

    /// Its name in a description.
    pub fn label(self) -> &'static str {
        match self {
            Kind::Request => "request",
            Kind::Notification => "notification",
            Kind::Reply => "reply",
            Kind::StreamItem => "stream_item",
            Kind::Push => "push",
            Kind::Heartbeat => "heartbeat",
            Kind::HeartbeatAnswer => "heartbeat_answer",
            Kind::Handshake => "handshake",
            Kind::Goodbye => "goodbye",
            Kind::Unknown => "unknown",
        }
    }
}

impl Piece {
    pub fn packets(&self) -> &[Packet] {
        match self {
            Piece::One(packet) => std::slice::from_ref(packet),
            Piece::Batch { members, .. } => members,
        }
    }
}

impl Packet {
    /// A message that passes unread.
    pub fn unknown(message: Message) -> Self {
        Self { kind: Kind::Unknown, id: None, message, attachments: Vec::new(), parsed: None }
    }

    /// Whether any shape of the protocol fits it.
    pub fn has_shape(&self) -> bool {
        self.parsed.is_some()
    }

    /// The route, which is empty if the message has none.
    pub fn route(&self) -> &[u8] {
        self.parsed.as_ref().map_or(&[], |parsed| &parsed.route)
    }
}

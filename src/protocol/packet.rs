//! One of the game's messages, and what was read from it.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;
use smallvec::SmallVec;

use super::{layout::Spans, value::Scalar};
use crate::message::Message;

/// Short enough to live on the stack in all but odd cases.
pub(super) type ShortBytes = SmallVec<[u8; 32]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Expects a reply. Either side may send one.
    Request,
    /// From the client, and expects nothing.
    Notification,
    Reply,
    /// One part of an answer that a reply ends.
    StreamItem,
    /// From the server, and answers nothing.
    Push,
    Heartbeat,
    HeartbeatAnswer,
    Handshake,
    /// Its sender means to end the session.
    Goodbye,
    Unknown,
}

/// What ties a reply to its request: the id within its scope or, in a protocol with no ids, the
/// reply's route. Two spellings of one value, such as `1.0` and `1`, are the same id.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(ShortBytes);

/// One message as it is on the wire, framing included.
#[derive(Clone, Debug)]
pub struct Packet {
    pub kind: Kind,
    pub id: Option<Id>,
    pub message: Message,
    /// Binary messages that follow this one and belong to it.
    pub attachments: Vec<Message>,
    pub(super) route: ShortBytes,
    /// The position of its shape in the protocol, and where its fields are.
    pub(super) reading: Option<(usize, Spans)>,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "the large variant is the usual one")]
pub enum Piece {
    One(Packet),
    Batch { whole: Message, members: Vec<Packet> },
}

impl Kind {
    /// Whether it is a heartbeat or the answer to one.
    pub fn is_pulse(self) -> bool {
        matches!(self, Kind::Heartbeat | Kind::HeartbeatAnswer)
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

impl Id {
    pub(super) fn new(id: &Scalar, scope: Option<&Scalar>) -> Self {
        let mut key = ShortBytes::new();
        if let Some(scope) = scope {
            scope.write_key(&mut key);
            // No text holds this byte, so the scope's end is never in doubt.
            key.push(0xff);
        }
        id.write_key(&mut key);
        Self(key)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, part) in self.0.splitn(2, |&byte| byte == 0xff).enumerate() {
            f.write_str(if position == 0 { "" } else { " " })?;
            match part {
                [b'\'', text @ ..] => write!(f, "{:?}", String::from_utf8_lossy(text))?,
                [b'0'] | [] => f.write_str("null")?,
                [_, text @ ..] => write!(f, "{}", text.escape_ascii())?,
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Id({self})")
    }
}

impl Packet {
    /// A message that passes unread.
    pub fn unknown(message: Message) -> Self {
        let (attachments, route) = Default::default();
        Self { kind: Kind::Unknown, id: None, message, attachments, route, reading: None }
    }

    /// Empty if it has none.
    pub fn route(&self) -> &[u8] {
        &self.route
    }
}

//! What passes between the two sides of a session.

use std::{
    num::NonZeroU32,
    ops::{Index, IndexMut},
    sync::Arc,
};

use bytes::Bytes;

use super::{Close, Deflated, Reason, Terms};

/// One end of a session. On an edge the link is the server side; on an origin, the client side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

impl Side {
    pub const BOTH: [Side; 2] = [Side::Client, Side::Server];

    pub fn other(self) -> Side {
        match self {
            Side::Client => Side::Server,
            Side::Server => Side::Client,
        }
    }
}

/// A value for each side, indexed by [`Side`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PerSide<T> {
    pub client: T,
    pub server: T,
}

impl<T> Index<Side> for PerSide<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Client => &self.client,
            Side::Server => &self.server,
        }
    }
}

impl<T> IndexMut<Side> for PerSide<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Client => &mut self.client,
            Side::Server => &mut self.server,
        }
    }
}

/// A WebSocket message's type. A chunk of a byte stream is `Binary`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Binary,
}

/// What is known about whether a message should travel compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// Its sender did not compress it.
    Plain,
    /// Its sender compressed it.
    Compressed,
    /// It holds credentials, which the sizes of messages compressed beside it could give away.
    Forbidden,
}

/// A whole WebSocket message, or a chunk of a byte stream.
///
/// Two messages are equal if their formats and bytes are. The other fields record how it arrived,
/// so that it can leave in the same way.
#[derive(Clone, Debug)]
pub struct Message {
    pub format: Format,
    pub bytes: Bytes,
    /// The largest frame that its sender used, if it came in several.
    pub largest_frame: Option<NonZeroU32>,
    pub compression: Compression,
    pub deflated: Option<Arc<Deflated>>,
}

impl Message {
    pub fn new(format: Format, bytes: impl Into<Bytes>) -> Self {
        let (bytes, compression) = (bytes.into(), Compression::Plain);
        Self { format, bytes, largest_frame: None, compression, deflated: None }
    }

    pub fn text(bytes: impl Into<Bytes>) -> Self {
        Self::new(Format::Text, bytes)
    }

    pub fn binary(bytes: impl Into<Bytes>) -> Self {
        Self::new(Format::Binary, bytes)
    }

    /// A part or a changed form of this message, to be fragmented and compressed as this one was.
    pub fn with_bytes(&self, bytes: impl Into<Bytes>) -> Self {
        Self { bytes: bytes.into(), deflated: None, ..*self }
    }
}

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.format == other.format && self.bytes == other.bytes
    }
}

impl Eq for Message {}

/// Everything that travels in order within a session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Data(Message),
    Ping(Bytes),
    Pong(Bytes),
    /// Means nothing to the game. A link carries it like any other frame, and so finds out whether
    /// it is up; a socket drops it.
    Nudge,
    /// An origin tells its edge that a reload has changed these. A socket drops it.
    Terms(Box<Terms>),
    /// The sender of a byte stream shut its write side, and still reads.
    HalfClose,
    /// Nothing follows this frame.
    Close(Close),
}

impl Frame {
    pub fn payload_len(&self) -> usize {
        match self {
            Frame::Data(message) => message.bytes.len(),
            Frame::Ping(bytes) | Frame::Pong(bytes) => bytes.len(),
            Frame::Nudge | Frame::Terms(_) | Frame::HalfClose | Frame::Close(_) => 0,
        }
    }
}

/// What a session hears from one of its sides.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerEvent {
    Frame(Frame),
    /// The link to this side is down. Nothing is lost, and it may come back.
    Away,
    Back,
    /// This side has moved onto a link, as a polling client does that upgrades through an edge.
    Linked,
    /// This side is gone for good and takes no more frames: it broke a rule or a limit, or its
    /// link gave up. A socket that merely dies yields `Frame::Close(Close::Abrupt)` instead.
    Failed(Reason),
}

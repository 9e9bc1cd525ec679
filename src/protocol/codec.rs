//! One session's use of a protocol. This file turns what a side sends into packets.

mod batch;
mod classify;
mod compose;
mod content;
mod dictionary;
mod evasion;
mod heartbeat;
mod patch;
mod saved;

use std::{sync::Arc, time::Duration};

use self::dictionary::Dictionary;
pub use self::{dictionary::LastDictionary, heartbeat::Heartbeat};
use super::{
    Condition, FieldPath, Id, Kind, OnRestart, Packet, Piece, Protocol, Value, body::json,
    formats::Formats, framer::Framer, shape::Shape, value::Scalar, view::View,
};
use crate::message::{Digest, Format, Message, Opening, PerSide, Reason, Side};

/// The most members of a batch, and the most attachments of a packet.
const MOST_PARTS: usize = 4096;

#[derive(Debug)]
pub struct Codec {
    protocol: Arc<Protocol>,
    is_websocket: bool,
    message_limit: usize,
    inputs: PerSide<Input>,
    announced_interval: PerSide<Option<Duration>>,
    dictionary: Option<Arc<Dictionary>>,
    heartbeats_made: u32,
    formats: Formats,
    /// The positions of the shapes whose `handshake` condition the server's handshake has met.
    unlocked: Vec<usize>,
}

#[derive(Debug, Default)]
struct Input {
    framer: Framer,
    /// A WebSocket message that is empty, or of the format that is not read.
    unread: Option<Message>,
    incomplete: Option<Box<Incomplete>>,
}

/// A packet whose attachments are still coming.
#[derive(Debug)]
struct Incomplete {
    packet: Packet,
    expected: usize,
    size: usize,
}

impl Codec {
    pub(super) fn new(protocol: Arc<Protocol>, opening: &Opening, message_limit: usize) -> Self {
        Self {
            protocol,
            is_websocket: matches!(opening, Opening::WebSocket(_)),
            message_limit,
            inputs: PerSide::default(),
            announced_interval: PerSide::default(),
            dictionary: None,
            heartbeats_made: 0,
            formats: Formats::default(),
            unlocked: Vec::new(),
        }
    }

    /// What it holds of messages that are not whole yet, or not read yet.
    pub fn buffered_bytes(&self) -> usize {
        let held = |Input { framer, unread, incomplete }: &Input| {
            let attached =
                |it: &Incomplete| it.size + it.packet.attachments.capacity() * size_of::<Message>();
            framer.buffered_bytes()
                + unread.as_ref().map_or(0, |message| message.bytes.len())
                + incomplete.as_deref().map_or(0, attached)
        };
        held(&self.inputs.client) + held(&self.inputs.server)
    }

    pub fn protocol(&self) -> &Arc<Protocol> {
        &self.protocol
    }

    pub fn set_message_limit(&mut self, limit: usize) {
        self.message_limit = limit;
    }

    /// Takes what a side sent. Call [`Codec::next`] until it gives `None` before feeding more.
    pub fn feed(&mut self, from: Side, message: Message) {
        if self.is_read(self.protocol.format, message.format) && !message.bytes.is_empty() {
            self.inputs[from].framer.feed(message);
        } else {
            self.inputs[from].unread = Some(message);
        }
    }

    /// The next whole message. One that fits no shape is of [`Kind::Unknown`].
    pub fn next(&mut self, from: Side) -> Result<Option<Piece>, Reason> {
        loop {
            let input = &mut self.inputs[from];
            let message = match input.unread.take() {
                Some(message) => Some(message),
                None => input.framer.next(&self.protocol.framing[from], self.message_limit)?,
            };
            let Some(message) = message else { return Ok(None) };
            let incomplete = match input.incomplete.take() {
                Some(incomplete) => {
                    if !self.is_attachment(&message) {
                        return Err(Reason::Malformed);
                    }
                    incomplete.attach(message, self.message_limit)?
                }
                None if self.protocol.batches && json::is_array(&message.bytes) => {
                    return self.split_batch(from, message).map(Some);
                }
                None => {
                    let packet = self.admit(from, message)?;
                    match self.attachments_of(&packet)? {
                        0 => return Ok(Some(Piece::One(packet))),
                        expected => Box::new(Incomplete {
                            size: packet.message.bytes.len(),
                            packet,
                            expected,
                        }),
                    }
                }
            };
            if incomplete.packet.attachments.len() == incomplete.expected {
                return Ok(Some(Piece::One(incomplete.packet)));
            }
            self.inputs[from].incomplete = Some(incomplete);
        }
    }

    /// The start of a message that a stream ended in the middle of.
    pub fn remainder(&mut self, from: Side) -> Option<Message> {
        self.inputs[from].framer.remainder()
    }

    /// Forgets what a lost connection had half sent.
    pub fn discard(&mut self, from: Side) {
        self.inputs[from] = Input::default();
    }

    pub fn field(&self, packet: &Packet, path: &FieldPath) -> Option<Value> {
        self.view(packet)?.get(path).filter(|value| *value != Scalar::Null).map(Scalar::into_owned)
    }

    /// Equal for a handshake message, its repeat and its answer: the route within its scope.
    pub fn topic(&self, packet: &Packet) -> Id {
        let view = self.view(packet);
        let scope = view.as_ref().and_then(|view| view.get(view.shape.scope.as_ref()?));
        Id::new(&Scalar::text_or_raw(packet.route()), scope.as_ref())
    }

    /// Its namespace, in a protocol that has them.
    pub fn scope(&self, packet: &Packet) -> Option<Id> {
        let view = self.view(packet)?;
        Some(Id::new(&view.get(view.shape.scope.as_ref()?)?, None))
    }

    pub fn holds(&self, packet: &Packet, condition: &Condition) -> bool {
        self.view(packet).is_some_and(|view| condition.holds(&view))
    }

    /// Whether messages in this format are read at all.
    pub fn reads(&self, format: Format) -> bool {
        self.is_read(self.protocol.format, format)
    }

    /// Whether the reply to this request may take any time, or never come.
    pub fn is_open_ended(&self, request: &Packet) -> bool {
        self.shape_of(request).is_some_and(|shape| shape.is_open_ended)
    }

    /// Whether the server answers this handshake of the client's.
    pub fn is_answered(&self, handshake: &Packet) -> bool {
        self.shape_of(handshake).is_none_or(|shape| shape.is_answered)
    }

    /// Whether a session in which the server sent this handshake can be held or reconnected.
    pub fn is_replayable(&self, handshake: &Packet) -> bool {
        self.shape_of(handshake).is_none_or(|shape| shape.is_replayable)
    }

    /// What `reconnect` does about this message of the client's, unless its route says otherwise.
    pub fn on_restart(&self, packet: &Packet) -> OnRestart {
        self.shape_of(packet).and_then(|shape| shape.on_restart).unwrap_or(self.protocol.on_restart)
    }

    /// A digest of the fields that the client keeps from this handshake of the server's.
    pub fn stable_fields(&self, handshake: &Packet) -> Digest {
        let inflated = self.inflate(handshake);
        let view = self.view(inflated.as_ref().unwrap_or(handshake));
        Digest::of(view.into_iter().flat_map(|view| {
            view.shape.stable.iter().map(move |path| view.raw(path).unwrap_or_default())
        }))
    }

    fn shape_of(&self, packet: &Packet) -> Option<&Shape> {
        self.protocol.shapes.get(packet.reading.as_ref()?.shape)
    }

    /// The shapes of one kind that apply to a side of this connection, with their positions.
    fn shapes(&self, from: Side, kind: Kind) -> impl Iterator<Item = (usize, &Shape)> {
        self.protocol.shapes.iter().enumerate().filter(move |&(position, shape)| {
            shape.from == from && shape.kind == kind && self.is_unlocked(position, shape)
        })
    }

    fn is_unlocked(&self, position: usize, shape: &Shape) -> bool {
        shape.handshake.is_none() || self.unlocked.contains(&position)
    }

    fn view<'a>(&'a self, packet: &'a Packet) -> Option<View<'a>> {
        let reading = packet.reading.as_ref()?;
        let shape = self.protocol.shapes.get(reading.shape)?;
        let layout = &self.protocol.layouts[shape.layout];
        Some(View { shape, layout, message: &packet.message.bytes, spans: &reading.spans })
    }

    fn is_read(&self, wanted: Option<Format>, format: Format) -> bool {
        !self.is_websocket || wanted.is_none_or(|wanted| wanted == format)
    }

    /// Reads a message that has just arrived.
    fn admit(&mut self, from: Side, message: Message) -> Result<Packet, Reason> {
        let packet = self.classify(from, message);
        self.formats.observe(from, &packet);
        if packet.kind == Kind::Handshake {
            return Ok(self.shake_hands(from, packet));
        }
        match (from, packet.kind) {
            (Side::Client, Kind::Unknown)
                if !packet.has_shape() && self.is_disguised(&packet.message) =>
            {
                Err(Reason::Malformed)
            }
            (Side::Client, Kind::Request) if self.has_long_address(&packet) => {
                Err(Reason::MessageTooLarge)
            }
            _ => Ok(packet),
        }
    }

    /// Engine.IO sends binary data as text, in base64, where a client asks for that.
    fn is_attachment(&self, message: &Message) -> bool {
        message.format == Format::Binary
            || (self.protocol.is_engine_io() && message.bytes.starts_with(b"b"))
    }

    fn shake_hands(&mut self, from: Side, handshake: Packet) -> Packet {
        if from == Side::Client {
            return self.offer_dictionary(handshake);
        }
        let inflated = self.inflate(&handshake);
        let readable = inflated.as_ref().unwrap_or(&handshake);
        self.learn_intervals(readable);
        self.learn_dictionary(readable);
        for (position, shape) in self.protocol.shapes.iter().enumerate() {
            if let Some(condition) = &shape.handshake
                && !self.unlocked.contains(&position)
                && self.holds(readable, condition)
            {
                self.unlocked.push(position);
            }
        }
        handshake
    }

    fn attachments_of(&self, packet: &Packet) -> Result<usize, Reason> {
        let count = self.view(packet).and_then(|view| view.get(view.shape.attachments.as_ref()?));
        let count = usize::try_from(count.and_then(|count| count.as_int()).unwrap_or(0));
        count.ok().filter(|count| *count <= MOST_PARTS).ok_or(Reason::MessageTooLarge)
    }
}

impl Incomplete {
    fn attach(mut self: Box<Self>, message: Message, limit: usize) -> Result<Box<Self>, Reason> {
        self.size += message.bytes.len();
        if self.size > limit {
            return Err(Reason::MessageTooLarge);
        }
        self.packet.attachments.push(message);
        Ok(self)
    }
}

//! One session's use of a protocol: it turns what each side sends into packets, reads their fields,
//! and writes the sidecar's own messages.

use std::{borrow::Cow, hash::Hasher, sync::Arc};

use bytes::Bytes;

use super::{
    Address, Condition, FieldPath, Heartbeat, Id, Kind, OnRestart, Packet, Piece, Protocol,
    Template, Value, batch,
    body::json,
    content, evasion,
    heartbeat::HeartbeatWriter,
    input::{Input, MAX_PARTS},
    packed::{self, Unpacker},
    parser::Parser,
    saved,
    shape::Shape,
    value::Scalar,
    view::View,
    writer::Writer,
};
use crate::message::{Digest, Failure, Format, Message, Opening, PerSide, Reason, Side};

#[derive(Debug)]
pub struct Codec {
    parser: Parser,
    inputs: PerSide<Input>,
    heartbeats: HeartbeatWriter,
    unpacker: Unpacker,
    message_limit: usize,
}

impl Codec {
    pub fn new(protocol: Arc<Protocol>, opening: &Opening, message_limit: usize) -> Self {
        Self {
            parser: Parser::new(protocol, opening),
            inputs: PerSide::default(),
            heartbeats: HeartbeatWriter::default(),
            unpacker: Unpacker::default(),
            message_limit,
        }
    }

    pub fn protocol(&self) -> &Arc<Protocol> {
        self.parser.protocol()
    }

    pub fn set_message_limit(&mut self, limit: usize) {
        self.message_limit = limit;
    }

    /// The memory held by messages that are not whole yet, or not read yet.
    pub fn buffered_bytes(&self) -> usize {
        self.inputs.client.buffered_bytes()
            + self.inputs.server.buffered_bytes()
            + self.unpacker.buffered_bytes()
    }

    /// The bytes that unpacking has added to the client's bodies since the last reset.
    pub fn growth(&self) -> usize {
        self.unpacker.growth()
    }

    pub fn reset_growth(&mut self) {
        self.unpacker.reset_growth();
    }

    // These methods turn what a side sends into packets.

    /// Takes what a side sent. Call [`Codec::next`] until it gives `None` before feeding more.
    pub fn feed(&mut self, from: Side, message: Message) {
        if self.reads(message.format) && !message.bytes.is_empty() {
            self.inputs[from].feed(message);
        } else {
            self.inputs[from].feed_unframed(message);
        }
    }

    /// Takes the next whole message. One that fits no shape is of [`Kind::Unknown`].
    pub fn next(&mut self, from: Side) -> Result<Option<Piece>, Reason> {
        self.unpacker.release();
        loop {
            let (protocol, input) = (self.parser.protocol(), &mut self.inputs[from]);
            let Some(message) =
                input.next_message(self.parser.framing(from), self.message_limit)?
            else {
                return Ok(None);
            };
            if input.awaits_attachment() {
                if !protocol.is_attachment(&message) {
                    return Err(Reason::Malformed);
                }
                if let Some(packet) = input.attach(message, self.message_limit)? {
                    return Ok(Some(Piece::One(packet)));
                }
            } else if protocol.batches && json::is_array(&message.bytes) {
                let trailer = self.parser.framing(from).trailer().to_vec();
                return batch::split(message, from, &trailer, |it| self.receive(from, it))
                    .map(Some);
            } else {
                let packet = self.receive(from, message)?;
                match self.attachment_count(&packet)? {
                    0 => return Ok(Some(Piece::One(packet))),
                    count => self.inputs[from].await_attachments(packet, count),
                }
            }
        }
    }

    /// Takes the start of a message that a stream ended in the middle of.
    pub fn remainder(&mut self, from: Side) -> Option<Message> {
        self.inputs[from].take_remainder()
    }

    /// Forgets what a lost connection had half sent.
    pub fn discard(&mut self, from: Side) {
        self.inputs[from] = Input::default();
        self.parser.await_handshake(from);
    }

    /// Reads on as after this side's handshake, which its new connection has sent elsewhere.
    pub fn skip_handshake(&mut self, from: Side) {
        self.parser.skip_handshake(from);
    }

    /// Reads one whole message, and remembers nothing of it.
    pub fn classify(&self, from: Side, message: Message) -> Packet {
        self.parser.classify(from, message)
    }

    /// Whether messages in this format are read at all.
    pub fn reads(&self, format: Format) -> bool {
        self.parser.reads(format)
    }

    /// Reads a message that has just arrived, and learns from it.
    fn receive(&mut self, from: Side, message: Message) -> Result<Packet, Reason> {
        let packet = self.parser.classify_next(from, message);
        self.heartbeats.observe(from, &packet);
        match (from, packet.kind) {
            (Side::Client, Kind::Handshake) => {
                self.parser.learn_from_handshake(from, &packet);
                Ok(self.drop_unknown_dictionary_version(packet))
            }
            (Side::Server, Kind::Handshake) => {
                let handshake = self.unpack(&packet);
                self.heartbeats.learn_intervals(self.parser.protocol(), &handshake);
                self.parser.learn_from_handshake(from, &handshake);
                Ok(packet)
            }
            (Side::Client, Kind::Unknown) if evasion::evades_rules(self.protocol(), &packet) => {
                Err(Reason::Malformed)
            }
            (Side::Client, Kind::Request)
                if evasion::has_long_address(self.protocol(), &packet) =>
            {
                Err(Reason::MessageTooLarge)
            }
            _ => Ok(packet),
        }
    }

    /// Pinus leaves its dictionary out for a client that presents the current version. If the
    /// sidecar lacks that dictionary, no rule would match, so the version is taken out.
    fn drop_unknown_dictionary_version(&mut self, handshake: Packet) -> Packet {
        match self.parser.adopt_offered_dictionary(&handshake) {
            Ok(()) => handshake,
            Err(version) => self.patch(&handshake, &version, None).unwrap_or(handshake),
        }
    }

    fn attachment_count(&self, packet: &Packet) -> Result<usize, Reason> {
        let count = self.view(packet).and_then(|view| view.get(view.shape.attachments.as_ref()?));
        match usize::try_from(count.and_then(|count| count.as_int()).unwrap_or(0)) {
            Ok(count) if count <= MAX_PARTS => Ok(count),
            _ => Err(Reason::MessageTooLarge),
        }
    }

    // These methods answer questions about a packet.

    /// The value of a field. A null counts as absent.
    pub fn field(&self, packet: &Packet, path: &FieldPath) -> Option<Value> {
        self.view(&self.unpack_for(packet, [path]))?.value(path)
    }

    pub fn matches(&self, packet: &Packet, condition: &Condition) -> bool {
        let packet = self.unpack_for(packet, condition.paths());
        self.view(&packet).is_some_and(|view| condition.matches(&view))
    }

    /// Whether the packet's route is a number from its header, and the description names none.
    #[inline]
    pub fn lacks_route_names(&self, packet: &Packet) -> bool {
        let is_numbered = |view: View| view.shape.route.iter().any(|it| view.is_header_number(it));
        packet.route().first().is_some_and(u8::is_ascii_digit)
            && !self.protocol().routes.has_names()
            && self.view(packet).is_some_and(is_numbered)
    }

    /// Fails if the field is in a body that does not unpack. A server may read it all the same.
    pub fn check_readable(&self, packet: &Packet, path: &FieldPath) -> Result<(), Reason> {
        if packed::hides(self.protocol(), packet, [path]) {
            self.unpacker.unpack(&self.parser, packet, self.message_limit)?;
        }
        Ok(())
    }

    /// Fails if a server may read another value for the field than [`Codec::field`] does.
    pub fn check_unambiguous(&self, packet: &Packet, path: &FieldPath) -> Result<(), Reason> {
        self.check_readable(packet, path)?;
        let packet = self.unpack_for(packet, [path]);
        if self.view(&packet).is_some_and(|view| view.is_ambiguous(path)) {
            return Err(Reason::Malformed);
        }
        Ok(())
    }

    /// Whether a reply is the server's way of saying no.
    pub fn is_declined(&self, reply: &Packet) -> bool {
        self.protocol().declined.iter().any(|condition| self.matches(reply, condition))
    }

    /// Whether an error is a failure of the server's, which may have come after the work was done.
    pub fn is_inconclusive(&self, error: &Packet) -> bool {
        self.protocol().inconclusive.iter().any(|condition| self.matches(error, condition))
    }

    /// The route within its scope. It is equal for a handshake, its repeat and its answer.
    pub fn topic(&self, packet: &Packet) -> Id {
        let scope = self.view(packet).and_then(|view| view.scope());
        Id::new(&Scalar::text_or_raw(packet.route()), scope.as_ref())
    }

    /// The packet's namespace, in a protocol that has them.
    pub fn scope(&self, packet: &Packet) -> Option<Id> {
        Some(Id::new(&self.view(packet)?.scope()?, None))
    }

    pub fn address(&self, request: &Packet) -> Address {
        Address::new(request, self.view(request))
    }

    /// Whether the reply to this request may take any time, or never come.
    pub fn is_open_ended(&self, request: &Packet) -> bool {
        self.shape(request).is_some_and(|shape| shape.is_open_ended)
    }

    /// Whether the server answers this handshake of the client's.
    pub fn is_answered(&self, handshake: &Packet) -> bool {
        self.shape(handshake).is_none_or(|shape| shape.is_answered)
    }

    /// Whether a session in which the server sent this handshake can be held or reconnected.
    pub fn is_replayable(&self, handshake: &Packet) -> bool {
        self.shape(handshake).is_none_or(|shape| shape.is_replayable)
    }

    /// What `reconnect` does about this message of the client's, unless its route says otherwise.
    pub fn on_restart(&self, packet: &Packet) -> OnRestart {
        let protocol = self.protocol();
        if protocol.replayed_routes.iter().any(|route| route.as_bytes() == packet.route()) {
            OnRestart::Replay
        } else {
            protocol.on_restart
        }
    }

    /// A digest of the fields that the client keeps from this handshake of the server's.
    pub fn stable_fields(&self, handshake: &Packet) -> Digest {
        let handshake = self.unpack(handshake);
        let view = self.view(&handshake);
        Digest::of(view.into_iter().flat_map(|view| {
            view.shape.stable.iter().map(move |path| view.raw(path).unwrap_or_default())
        }))
    }

    /// A digest of all of a request but its id, for a client that resends the same bytes.
    pub fn content(&self, request: &Packet) -> Digest {
        content::exact(&self.parser, request)
    }

    /// Hashes what [`Codec::content`] covers, byte for byte and with no copy.
    pub fn hash_content(&self, request: &Packet, hasher: &mut impl Hasher) {
        content::hash(self.view(request), request, hasher);
    }

    /// [`Codec::content`] for a client that builds its request again. Swift, Lua and Go clients write the
    /// same map in another order each time.
    pub fn canonical_content(&self, request: &Packet, ignored: &[FieldPath]) -> Digest {
        content::canonical(&self.parser, &self.unpack(request), ignored)
    }

    /// [`Codec::content`], where it can differ from the canonical content. Release 0.1.0 stored
    /// its records under it.
    pub fn former_content(&self, request: &Packet) -> Option<Digest> {
        let is_packed = packed::packed(self.protocol(), request).is_some();
        let can_differ = is_packed || content::forms_can_differ(self.view(request)?);
        can_differ.then(|| self.content(request))
    }

    /// The packet with a plain body. One that does not unpack is returned as it is.
    fn unpack<'a>(&self, packet: &'a Packet) -> Cow<'a, Packet> {
        match self.unpacker.unpack(&self.parser, packet, self.message_limit) {
            Ok(Some(copy)) => Cow::Owned(copy),
            Ok(None) | Err(_) => Cow::Borrowed(packet),
        }
    }

    /// The same, but only if one of the fields is in the body.
    fn unpack_for<'a, 'p>(
        &self,
        packet: &'a Packet,
        paths: impl IntoIterator<Item = &'p FieldPath>,
    ) -> Cow<'a, Packet> {
        if packed::hides(self.protocol(), packet, paths) {
            self.unpack(packet)
        } else {
            Cow::Borrowed(packet)
        }
    }

    fn view<'a>(&'a self, packet: &'a Packet) -> Option<View<'a>> {
        self.protocol().view(packet)
    }

    fn shape<'a>(&'a self, packet: &'a Packet) -> Option<&'a Shape> {
        Some(self.view(packet)?.shape)
    }

    // These methods write messages.

    /// Writes an error in the game's own format. `extra` gives more placeholders, which are also
    /// part of `{details}`. The protocol's own template is used where `template` cannot be written.
    pub fn error(
        &self,
        to: &Address,
        failure: Failure,
        template: Option<&Template>,
        extra: &[(&str, Value)],
    ) -> Option<Packet> {
        Writer::new(&self.parser).error(to, failure, template, extra)
    }

    /// Makes a reply or stream item the answer to another request.
    pub fn readdress(&self, reply: &Packet, to: &Address) -> Packet {
        Writer::new(&self.parser).readdress(reply, to)
    }

    /// Gives the request an id of the same type that clients are unlikely to use. The ids differ
    /// for each serial, as far as the upper half of the field's range allows.
    pub fn renumber(&self, request: &Packet, serial: u32) -> Option<Packet> {
        Writer::new(&self.parser).renumber(request, serial)
    }

    /// Sets, adds or (for `None`) strips a field, and corrects the lengths around it.
    pub fn patch(
        &self,
        packet: &Packet,
        path: &FieldPath,
        value: Option<&Scalar>,
    ) -> Option<Packet> {
        Writer::new(&self.parser).patch(&self.unpack_for(packet, [path]), path, value)
    }

    /// Makes a batch of these packets.
    pub fn join(&self, members: &[Packet]) -> Message {
        let from = members.iter().find_map(|member| self.shape(member)).map(|shape| shape.from);
        batch::join(members, self.parser.framing(from.unwrap_or(Side::Server)).trailer())
    }

    /// How a side shows that it is alive, or `None` if it sends no heartbeats.
    pub fn heartbeat(&self, of: Side) -> Option<Heartbeat> {
        self.heartbeats.schedule(self.protocol(), of)
    }

    /// Takes the interval of a side's heartbeats from a handshake that only the origin has read.
    pub fn set_heartbeat_interval(&mut self, of: Side, interval: std::time::Duration) {
        self.heartbeats.set_interval(of, interval);
    }

    /// Writes a heartbeat that this side could have sent, unless the connection's encoding is unknown.
    pub fn make_heartbeat(&mut self, of: Side) -> Option<Packet> {
        self.heartbeats.write(&self.parser, of)
    }

    /// Writes the answer to a heartbeat, if it expects one.
    pub fn answer_heartbeat(&self, heartbeat: &Packet) -> Option<Packet> {
        self.heartbeats.write_answer(&self.parser, heartbeat)
    }

    // These methods give a packet the form that caches and stores keep.

    /// Makes a copy that shares no buffer with the packet.
    pub fn save(&self, packet: &Packet) -> Bytes {
        saved::encode(packet)
    }

    /// Reads a saved packet of this side's.
    pub fn restore(&self, from: Side, saved: Bytes) -> Option<Packet> {
        let mut messages = saved::decode(saved)?.into_iter();
        let packet = self.classify(from, messages.next()?);
        Some(Packet { attachments: messages.collect(), ..packet })
    }

    /// A saved packet's message, and then its attachments.
    pub fn saved_messages(saved: Bytes) -> Option<Vec<Message>> {
        saved::decode(saved)
    }
}

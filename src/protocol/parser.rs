//! Finds the first shape that fits a message, and with it the kind, route and id. The result depends
//! on the connection as well as the protocol, since a handshake can name routes and choose a variant.

use std::sync::Arc;

use super::{
    Condition, FieldPath, Id, Kind, Packet, Protocol,
    dictionary::{self, Dictionary},
    framer::Framing,
    packet::Parsed,
    value::{Scalar, ShortBytes},
    variant::VariantKey,
    view::View,
};
use crate::message::{Format, Message, Opening, PerSide, Side};

#[derive(Debug)]
pub struct Parser {
    protocol: Arc<Protocol>,
    is_websocket: bool,
    dictionary: Option<Arc<Dictionary>>,
    chosen: VariantKey,
    /// A side talks in the chosen variant only once it has sent its own handshake.
    has_sent_handshake: PerSide<bool>,
}

impl Parser {
    pub fn new(protocol: Arc<Protocol>, opening: &Opening) -> Self {
        let is_websocket = matches!(opening, Opening::WebSocket(_));
        Self {
            protocol,
            is_websocket,
            dictionary: None,
            chosen: None,
            has_sent_handshake: PerSide::default(),
        }
    }

    pub fn protocol(&self) -> &Arc<Protocol> {
        &self.protocol
    }

    pub fn is_websocket(&self) -> bool {
        self.is_websocket
    }

    /// Whether a description that asks for `wanted` covers `format`. A byte stream has no formats.
    pub fn allows(&self, wanted: Option<Format>, format: Format) -> bool {
        !self.is_websocket || wanted.is_none_or(|wanted| wanted == format)
    }

    /// Whether messages in this format are read at all.
    pub fn reads(&self, format: Format) -> bool {
        self.allows(self.protocol.variant(self.chosen).format, format)
    }

    /// How the next message from this side is cut.
    pub fn framing(&self, from: Side) -> &Framing {
        &self.protocol.variant(self.next_variant(from)).framing[from]
    }

    /// The variant that the connection's handshake has chosen.
    pub fn chosen(&self) -> VariantKey {
        self.chosen
    }

    /// The variant of the next message from this side.
    fn next_variant(&self, from: Side) -> VariantKey {
        self.chosen.filter(|_| self.has_sent_handshake[from])
    }

    /// Reads the message that comes next in a side's stream.
    pub fn classify_next(&self, from: Side, message: Message) -> Packet {
        self.classify_in(self.next_variant(from), from, message)
    }

    /// Reads a message that was kept, and so may be from before the handshake or after it.
    pub fn classify(&self, from: Side, message: Message) -> Packet {
        let packet = self.classify_in(self.chosen, from, message);
        if packet.has_shape() || self.chosen.is_none() {
            return packet;
        }
        self.classify_in(None, from, packet.message)
    }

    fn classify_in(&self, variant: VariantKey, from: Side, message: Message) -> Packet {
        let protocol = &*self.protocol;
        if protocol.shapes.is_empty() {
            return Packet::unknown(message);
        }
        let mut parsed = Box::<Parsed>::default();
        let mut last_layout = None;
        let mut fits_layout = false;
        for (position, shape) in protocol.shapes_in(variant, from) {
            // The answer to the handshake that chose a variant may come in either format.
            let is_that_answer = variant != self.chosen && shape.kind == Kind::Handshake;
            if !is_that_answer && !self.allows(shape.format, message.format) {
                continue;
            }
            let layout = &protocol.layouts[shape.layout];
            // Neighbouring shapes mostly share their layout, so the message is scanned once.
            if last_layout != Some(shape.layout) {
                last_layout = Some(shape.layout);
                fits_layout = layout.read(&message.bytes, &mut parsed.spans).is_some();
            }
            let view = View { shape, layout, message: &message.bytes, spans: &parsed.spans };
            if !fits_layout || !shape.when.matches(&view) {
                continue;
            }
            self.read_route(&view, &mut parsed.route);
            let id = self.read_id(&view, &parsed.route);
            if id.is_some() || !shape.needs_id() {
                parsed.shape = position;
                return self.packet(message, id, parsed);
            }
        }
        Packet::unknown(message)
    }

    /// Reads a message that was written in a known shape.
    pub fn read_as(&self, position: usize, message: Message) -> Option<Packet> {
        let shape = &self.protocol.shapes[position];
        let layout = &self.protocol.layouts[shape.layout];
        let mut parsed = Box::new(Parsed { shape: position, ..Parsed::default() });
        layout.read(&message.bytes, &mut parsed.spans)?;
        let view = View { shape, layout, message: &message.bytes, spans: &parsed.spans };
        self.read_route(&view, &mut parsed.route);
        let id = self.read_id(&view, &parsed.route);
        Some(self.packet(message, id, parsed))
    }

    fn read_route(&self, view: &View, route: &mut ShortBytes) {
        let learnt = self.dictionary.as_deref().map(Dictionary::names);
        self.protocol.routes.read(view, learnt, route);
    }

    /// In a protocol with no ids, the route of the reply serves as the id.
    fn read_id(&self, view: &View, route: &[u8]) -> Option<Id> {
        let routes = &self.protocol.routes;
        let reply_route = match (view.shape.kind, &view.shape.id) {
            (Kind::Notification | Kind::Push, _) => return None,
            (_, Some(path)) => return Some(Id::new(&view.get(path)?, view.scope().as_ref())),
            (Kind::Request, None) => routes.reply_to(route)?.as_bytes(),
            (Kind::Reply | Kind::StreamItem, None) if routes.is_reply(route) => route,
            (_, None) => return None,
        };
        Some(Id::new(&Scalar::text_or_raw(reply_route), None))
    }

    fn packet(&self, message: Message, id: Option<Id>, parsed: Box<Parsed>) -> Packet {
        let kind = self.protocol.shapes[parsed.shape].kind;
        Packet { kind, id, message, attachments: Vec::new(), parsed: Some(parsed) }
    }

    /// Takes on the dictionary that a client's handshake names. If that is not the last one seen,
    /// this fails with the path of the field that names it.
    pub fn adopt_offered_dictionary(&mut self, handshake: &Packet) -> Result<(), FieldPath> {
        let Some(last) = &self.protocol.dictionary else { return Ok(()) };
        let path = dictionary::version_path();
        let version = self.protocol.view(handshake).and_then(|view| view.value(&path));
        if let Some(version) = version {
            self.dictionary = Some(last.with_version(&version).ok_or(path)?);
        }
        Ok(())
    }

    /// Notes the variant that a handshake chooses, and the routes that the server's names.
    pub fn learn_from_handshake(&mut self, from: Side, handshake: &Packet) {
        let Some(view) = self.protocol.view(handshake) else { return };
        if !std::mem::replace(&mut self.has_sent_handshake[from], true) {
            let is_chosen = |(by, when): &(Side, Condition)| *by == from && when.matches(&view);
            let mut variants = self.protocol.variants.iter();
            let found = variants.position(|it| it.chosen_by.as_ref().is_some_and(is_chosen));
            self.chosen = found.or(self.chosen);
        }
        if from == Side::Server
            && let Some(last) = &self.protocol.dictionary
            && let Some(source) = view.raw(&dictionary::source_path())
        {
            self.dictionary = last.update(view.value(&dictionary::version_path()), source);
        }
    }

    /// The connection that takes a lost one's place starts with a handshake again.
    pub fn await_handshake(&mut self, from: Side) {
        self.has_sent_handshake[from] = false;
    }

    pub fn skip_handshake(&mut self, from: Side) {
        self.has_sent_handshake[from] = true;
    }
}

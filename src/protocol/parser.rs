//! Finds the first shape that fits a message, and with it the kind, route and id. The result depends
//! on the connection as well as the protocol, since a handshake can name routes and enable shapes.

use std::sync::Arc;

use super::{
    FieldPath, Id, Kind, Packet, Protocol,
    body::splice,
    dictionary::{self, Dictionary},
    packet::Parsed,
    shape::Shape,
    value::{Scalar, ShortBytes},
    view::View,
};
use crate::{
    compression::{Wrapper, inflate_whole},
    message::{Format, Message, Opening, Side},
};

#[derive(Debug)]
pub struct Parser {
    protocol: Arc<Protocol>,
    is_websocket: bool,
    dictionary: Option<Arc<Dictionary>>,
    /// The positions of the shapes whose `handshake` condition the server's handshake has met.
    enabled: Vec<usize>,
}

impl Parser {
    pub fn new(protocol: Arc<Protocol>, opening: &Opening) -> Self {
        let is_websocket = matches!(opening, Opening::WebSocket(_));
        Self { protocol, is_websocket, dictionary: None, enabled: Vec::new() }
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

    /// The shapes of one kind that apply to a side of this connection, with their positions.
    pub fn shapes(&self, from: Side, kind: Kind) -> impl Iterator<Item = (usize, &Shape)> {
        self.protocol.shapes.iter().enumerate().filter(move |&(position, shape)| {
            shape.from == from && shape.kind == kind && self.is_enabled(position, shape)
        })
    }

    fn is_enabled(&self, position: usize, shape: &Shape) -> bool {
        shape.handshake.is_none() || self.enabled.contains(&position)
    }

    pub fn classify(&self, from: Side, message: Message) -> Packet {
        let protocol = &*self.protocol;
        if protocol.shapes.is_empty() {
            return Packet::unknown(message);
        }
        let mut parsed = Box::<Parsed>::default();
        let mut last_layout = None;
        let mut fits_layout = false;
        for (position, shape) in protocol.shapes.iter().enumerate() {
            if shape.from != from
                || !self.allows(shape.format, message.format)
                || !self.is_enabled(position, shape)
            {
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

    /// Notes the routes that the server's handshake names, and the shapes that it enables.
    pub fn learn_from_handshake(&mut self, handshake: &Packet) {
        let Some(view) = self.protocol.view(handshake) else { return };
        if let Some(last) = &self.protocol.dictionary
            && let Some(source) = view.raw(&dictionary::source_path())
        {
            self.dictionary = last.update(view.value(&dictionary::version_path()), source);
        }
        for (position, shape) in self.protocol.shapes.iter().enumerate() {
            if shape.handshake.as_ref().is_some_and(|condition| condition.matches(&view))
                && !self.enabled.contains(&position)
            {
                self.enabled.push(position);
            }
        }
    }

    /// Makes a copy to read from, if the handshake is compressed as Pitaya's may be.
    pub fn inflate(&self, handshake: &Packet, limit: usize) -> Option<Packet> {
        self.protocol.dictionary.as_ref()?;
        let view = self.protocol.view(handshake)?;
        let body = inflate_whole(Wrapper::Zlib, view.body(), limit)?;
        let bytes = splice(view.message, view.spans.body.range(), &body);
        self.read_as(handshake.parsed.as_ref()?.shape, Message::binary(bytes))
    }
}

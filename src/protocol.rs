//! Reads and writes a game's messages, as a [`Description`] says.
//!
//! A description compiles to a [`Protocol`]. Each of its variants has a framing for each side and
//! a list of shapes, of which the first that fits a message gives its kind, route and id. Each
//! session has a [`Codec`], which cuts its streams into messages (`input`), reads them (`parser`)
//! and writes others (`writer`).

mod address;
mod batch;
mod body;
mod codec;
mod condition;
mod content;
mod description;
mod dictionary;
mod document;
mod error;
mod evasion;
mod framer;
mod header;
mod heartbeat;
mod http_transport;
mod id;
mod input;
mod layout;
mod packed;
mod packet;
mod parser;
mod path;
mod recovery;
mod routes;
mod saved;
mod shape;
mod template;
mod value;
mod variant;
mod view;
mod writer;

pub use address::{Address, MAX_FIELD_BYTES};
pub use codec::Codec;
pub use condition::Condition;
pub use description::Description;
pub use document::Document;
pub use error::DescriptionError;
pub use heartbeat::Heartbeat;
pub use http_transport::{Carried, HttpTransport};
pub use id::Id;
pub use packed::GROWTH_BURST;
pub use packet::{Kind, Packet, Piece};
pub use path::FieldPath;
pub use recovery::OnRestart;
pub use template::Template;
pub use value::Value;

use bytes::Bytes;

use self::{
    description::{MessageDescription, VariantDescription},
    dictionary::LastDictionary,
    framer::Framing,
    layout::Layout,
    recovery::Safety,
    routes::Routes,
    shape::Shape,
    variant::{Variant, VariantKey},
    view::View,
};
use crate::message::{Close, Format, Message, Reason, Side};

/// A compiled [`Description`].
#[derive(Debug, Default, PartialEq)]
pub struct Protocol {
    base: Variant,
    variants: Vec<Variant>,
    layouts: Vec<Layout>,
    shapes: Vec<Shape>,
    routes: Routes,
    dictionary: Option<LastDictionary>,
    /// The header bits that mark a compressed body.
    zlib: Option<FieldPath>,
    declined: Vec<Condition>,
    inconclusive: Vec<Condition>,
    batches: bool,
    hold: Option<Safety>,
    reconnect: Option<Safety>,
    on_restart: OnRestart,
    replayed_routes: Vec<String>,
    retry_code: Option<u16>,
    over_http: Vec<HttpTransport>,
    engine_io: bool,
    /// The description as an origin sends it to its edges.
    exported: Option<Bytes>,
}

impl Protocol {
    pub const PRESETS: &[&str] = description::PRESETS;

    /// The protocol that reads no message.
    pub fn opaque() -> Self {
        Self::default()
    }

    /// A protocol that reads nothing, and still closes in the way that this one's clients need.
    pub fn to_opaque(&self) -> Self {
        Self { retry_code: self.retry_code, ..Self::default() }
    }

    pub fn preset(name: &str) -> Option<Self> {
        Self::new(Description::of_preset(name)).ok()
    }

    pub fn new(description: Description) -> Result<Self, DescriptionError> {
        let description = description.merged_with_preset()?;
        let protocol = Self::compile(&description, description.export())?;
        protocol.check_description(&description)?;
        Ok(protocol)
    }

    /// Reads what [`Protocol::exported`] gave, which needs no preset and so no TOML parser.
    pub fn import(exported: Bytes) -> Option<Self> {
        Self::compile(&serde_json::from_slice(&exported).ok()?, exported).ok()
    }

    /// The description as JSON, with its preset filled in. An opaque protocol has none.
    pub fn exported(&self) -> Option<&Bytes> {
        self.exported.as_ref()
    }

    fn compile(description: &Description, exported: Bytes) -> Result<Self, DescriptionError> {
        let mut protocol = Self {
            exported: (!description.messages.is_empty()).then_some(exported),
            routes: Routes::new(description),
            dictionary: (description.pomelo_dictionary == Some(true)).then(LastDictionary::default),
            zlib: description.zlib.clone(),
            declined: description.declined.clone(),
            inconclusive: description.inconclusive.clone(),
            batches: description.batches.unwrap_or(false),
            hold: description.hold.clone(),
            reconnect: description.reconnect.clone(),
            on_restart: description.on_restart.unwrap_or_default(),
            retry_code: description.retry_code,
            over_http: description.over_http.clone(),
            engine_io: description.engine_io.unwrap_or(false),
            ..Self::default()
        };
        protocol.replayed_routes =
            description.replay.iter().map(|route| protocol.route_pattern(route)).collect();
        protocol.base = protocol.compile_variant(description, None)?;
        for (position, variant) in description.variants.iter().enumerate() {
            let compiled = protocol
                .compile_variant(&description.with_variant(variant), Some(position))
                .map_err(|error| error.under_variant(position))?;
            let chosen_by = Some((variant.from.into(), variant.when.clone()));
            protocol.variants.push(Variant { chosen_by, ..compiled });
        }
        Ok(protocol)
    }

    /// Adds the description's shapes to the protocol's.
    fn compile_variant(
        &mut self,
        description: &Description,
        key: VariantKey,
    ) -> Result<Variant, DescriptionError> {
        let mut variant =
            Variant { format: description.format.map(Format::from), ..Variant::default() };
        for side in Side::BOTH {
            variant.framing[side] = Framing::new(description, side)?;
            let first = self.shapes.len();
            for (position, message) in description.messages.iter().enumerate() {
                if message.sent_by(side) {
                    let shape = Shape::new(description, key, position, side, &mut self.layouts);
                    self.shapes.push(shape?);
                }
            }
            variant.shapes[side] = first..self.shapes.len();
        }
        Ok(variant)
    }

    /// Parses a path such as `/params/key`, or the name that the description gives to a field.
    pub fn field(&self, text: &str) -> Result<FieldPath, DescriptionError> {
        let path = text.parse()?;
        self.check_field(&path)?;
        Ok(path)
    }

    pub fn condition(&self, table: &toml::Table) -> Result<Condition, DescriptionError> {
        let condition = Condition::try_from(table.clone())?;
        condition.paths().try_for_each(|path| self.check_field(path))?;
        Ok(condition)
    }

    /// Returns the template if an error can be written from it.
    pub fn error_template(&self, template: &Template) -> Result<Template, DescriptionError> {
        self.check_error_template(template, self.shapes(Side::Server, Kind::Reply))?;
        Ok(template.clone())
    }

    pub fn is_opaque(&self) -> bool {
        self.shapes.is_empty()
    }

    /// Whether it can find the messages in a raw TCP stream.
    pub fn is_framed(&self) -> bool {
        let is_framed =
            |it: &Variant| Side::BOTH.iter().all(|&at| it.framing[at] != Framing::Whole);
        is_framed(&self.base) && self.variants.iter().all(is_framed)
    }

    /// The only type of WebSocket message that a new connection reads, if there is one.
    pub fn format(&self) -> Option<Format> {
        self.base.format
    }

    /// Whether none of this side's messages is text.
    pub fn is_binary(&self, from: Side) -> bool {
        let mut shapes = self.shapes.iter().filter(|shape| shape.from == from);
        !self.is_opaque() && shapes.all(|shape| self.layouts[shape.layout].is_binary())
    }

    /// What ends each message, if anything does.
    pub fn delimiter(&self) -> &[u8] {
        self.base.framing.client.trailer()
    }

    /// A route's `match`, in the letter case in which routes are read.
    pub fn route_pattern(&self, text: &str) -> String {
        self.routes.pattern(text)
    }

    /// Whether clients may start on Engine.IO's HTTP long-polling.
    pub fn is_engine_io(&self) -> bool {
        self.engine_io
    }

    /// Why `solo_hold` is not safe with this protocol, if it is not.
    pub fn hold_objection(&self) -> Option<&str> {
        self.objection(self.hold.as_ref())
    }

    /// Why `reconnect` is not safe with this protocol, if it is not.
    pub fn reconnect_objection(&self) -> Option<&str> {
        self.objection(self.reconnect.as_ref())
    }

    /// Whoever describes their own protocol and turns a feature on has declared it safe by that.
    fn objection<'a>(&self, declared: Option<&'a Safety>) -> Option<&'a str> {
        match declared {
            Some(safety) => safety.objection(),
            None if self.is_opaque() => {
                Some("no message is read, so a handshake or a login cannot be repeated")
            }
            None => None,
        }
    }

    /// What `reconnect` does about a client's message whose route does not say.
    pub fn on_restart(&self) -> OnRestart {
        self.on_restart
    }

    /// Gives the sidecar's own close for a passing cause the code on which the client reconnects.
    pub fn adapt_close(&self, close: &mut Close) {
        let temporary = [
            Reason::ShuttingDown,
            Reason::SessionLost,
            Reason::Overloaded,
            Reason::UpstreamUnavailable,
        ];
        if let Some(retry_code) = self.retry_code
            && temporary.into_iter().any(|reason| *close == reason.into())
            && let Close::Coded { code, .. } = close
        {
            *code = retry_code;
        }
    }

    pub fn http_transports(&self) -> &[HttpTransport] {
        &self.over_http
    }

    /// The protocol's messages that an HTTP request carries, if it carries any.
    pub fn carried_over_http(&self, method: &str, path: &str, query: &str) -> Option<Carried> {
        let carried = self.over_http.iter().find_map(|it| it.carried(method, path, query))?;
        Some(match carried {
            Carried::Route(route) => Carried::Route(self.route_pattern(&route)),
            Carried::AnyRoute => Carried::AnyRoute,
        })
    }

    /// The side that opens the handshake, if there is one.
    pub fn speaks_first(&self) -> Option<Side> {
        let handshakes = self.shapes.iter().filter(|shape| shape.kind == Kind::Handshake);
        handshakes.min_by_key(|shape| shape.position).map(|shape| shape.from)
    }

    /// Whether the server's greeting accepts the client, whose own handshake gets no answer.
    pub fn greeting_is_verdict(&self) -> bool {
        let mut from_client = self.shapes(Side::Client, Kind::Handshake);
        self.speaks_first() == Some(Side::Server) && from_client.all(|shape| !shape.is_answered)
    }

    /// Whether the reply to some requests may take any time, or never come.
    pub fn has_open_ended_requests(&self) -> bool {
        self.shapes(Side::Client, Kind::Request).any(|shape| shape.is_open_ended)
    }

    /// Whether a client's message can be a request, and so may need an error.
    pub fn has_requests(&self) -> bool {
        self.shapes(Side::Client, Kind::Request).next().is_some()
    }

    /// Whether replies carry no id, and are matched by their routes, in order.
    pub fn matches_by_order(&self) -> bool {
        self.has_requests() && self.shapes(Side::Client, Kind::Request).all(|it| it.id.is_none())
    }

    /// Whether an error can be written with no template from the configuration.
    pub fn has_error_reply(&self) -> bool {
        self.shapes(Side::Server, Kind::Reply).any(|shape| shape.template.is_some())
    }

    fn variant(&self, key: VariantKey) -> &Variant {
        key.map_or(&self.base, |position| &self.variants[position])
    }

    /// A side's shapes in one variant, with their positions.
    fn shapes_in(&self, variant: VariantKey, from: Side) -> impl Iterator<Item = (usize, &Shape)> {
        let positions = &self.variant(variant).shapes[from];
        positions.clone().zip(&self.shapes[positions.clone()])
    }

    fn framing_of(&self, shape: &Shape) -> &Framing {
        &self.variant(shape.variant).framing[shape.from]
    }

    /// Gives access to the fields of a packet, unless it fits no shape.
    fn view<'a>(&'a self, packet: &'a Packet) -> Option<View<'a>> {
        let parsed = packet.parsed.as_ref()?;
        let shape = self.shapes.get(parsed.shape)?;
        let layout = &self.layouts[shape.layout];
        Some(View { shape, layout, message: &packet.message.bytes, spans: &parsed.spans })
    }

    /// Engine.IO sends binary data as text, in base64, where a client asks for that.
    fn is_attachment(&self, message: &Message) -> bool {
        message.format == Format::Binary || (self.engine_io && message.bytes.starts_with(b"b"))
    }

    fn shapes(&self, from: Side, kind: Kind) -> impl Iterator<Item = &Shape> {
        self.shapes.iter().filter(move |shape| shape.from == from && shape.kind == kind)
    }

    /// Checks a protocol against the description that it was compiled from.
    fn check_description(&self, description: &Description) -> Result<(), DescriptionError> {
        self.check_messages(None, &description.messages, description.error.as_ref())?;
        for (position, variant) in description.variants.iter().enumerate() {
            self.check_variant(position, variant).map_err(|it| it.under_variant(position))?;
        }
        if let Some(path) = &description.zlib
            && (path.is_in_body() || self.check_field(path).is_err())
        {
            let cause = "expected bits of a header field, as in `flags & 0x10`";
            return Err(DescriptionError::from(cause).under(["zlib".into()]));
        }
        if let Some(code) = description.retry_code
            && !matches!(code, 1000 | 1001 | 1011..=1013 | 3000..=4999)
        {
            let cause = "expected 1000, 1001, 1011 to 1013, or 3000 to 4999";
            return Err(DescriptionError::from(cause).under(["retry_code".into()]));
        }
        let has_layout = description.header.is_some() || description.body.is_some();
        if self.is_opaque() && (has_layout || self.is_framed()) {
            return Err("a description needs `messages`, or a `preset` that has them".into());
        }
        for path in description.echo.iter().flat_map(|paths| &paths.0) {
            self.check_field(path).map_err(|error| error.under(["echo".into()]))?;
        }
        for (key, list) in [("declined", &self.declined), ("inconclusive", &self.inconclusive)] {
            for path in list.iter().flat_map(Condition::paths) {
                self.check_field(path).map_err(|error| error.under([key.into()]))?;
            }
        }
        for (name, path) in &description.fields {
            self.check_field(path).map_err(|error| error.under(["fields".into(), name.clone()]))?;
        }
        Ok(())
    }

    fn check_variant(
        &self,
        position: usize,
        variant: &VariantDescription,
    ) -> Result<(), DescriptionError> {
        for side in Side::BOTH {
            if !self.shapes(side, Kind::Handshake).any(|shape| shape.variant.is_none()) {
                return Err("a variant starts after a `handshake` from each side, so the \
                            description's `messages` need both"
                    .into());
            }
        }
        for path in variant.when.paths() {
            self.check_field(path).map_err(|error| error.under(["when".into()]))?;
        }
        self.check_messages(Some(position), &variant.messages, variant.error.as_ref())
    }

    /// Checks that a message of some shape can have this field.
    fn check_field(&self, path: &FieldPath) -> Result<(), DescriptionError> {
        if self.shapes.iter().any(|shape| shape.can_have(path, &self.layouts[shape.layout])) {
            return Ok(());
        }
        Err(path.unknown())
    }

    /// Checks that an error can be written from the template, in at least one of these shapes.
    fn check_error_template<'a>(
        &self,
        error: &Template,
        replies: impl Iterator<Item = &'a Shape>,
    ) -> Result<(), DescriptionError> {
        let mut first_fault = None;
        for reply in replies {
            match self.check_template(error, reply) {
                Ok(()) => return Ok(()),
                Err(fault) => first_fault = first_fault.or(Some(fault)),
            }
        }
        Err(first_fault
            .unwrap_or_else(|| "this protocol has no replies to write an error in".into()))
    }

    /// Checks the `messages` and the `error` that a variant gives. What it inherits has been checked.
    fn check_messages(
        &self,
        variant: VariantKey,
        messages: &[MessageDescription],
        error: Option<&Template>,
    ) -> Result<(), DescriptionError> {
        let shapes = |from, kind| self.shapes(from, kind).filter(|it| it.variant == variant);
        let replies = || shapes(Side::Server, Kind::Reply);
        if replies().next().is_none() {
            if shapes(Side::Client, Kind::Request).next().is_some() {
                return Err("`messages` has a `request`, but has no `reply` from the server".into());
            }
        } else if let Some(error) = error {
            self.check_error_template(error, replies()).map_err(|it| it.under(["error".into()]))?;
        }
        for shape in self.shapes.iter().filter(|shape| shape.variant == variant) {
            let Some(template) = &shape.template else { continue };
            let key = match messages.get(shape.position) {
                Some(message) if message.template.is_some() => shape.key("template"),
                _ if error == Some(template) => vec!["error".into()],
                _ => continue,
            };
            self.check_template(template, shape).map_err(|error| error.under(key))?;
        }
        Ok(())
    }

    fn check_template(&self, template: &Template, shape: &Shape) -> Result<(), DescriptionError> {
        let is_field = |name: &str| self.check_field(&FieldPath::named(name)).is_ok();
        template.check(&self.layouts[shape.layout], is_field)?;
        if self.engine_io && shape.kind == Kind::Reply && !template.is_list() {
            return Err("a Socket.IO client hangs up on an ack that is not a list of arguments: \
                    put the template in square brackets"
                .into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;

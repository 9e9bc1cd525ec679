//! Writes the sidecar's own messages from templates, and changes fields of others. A change is a
//! splice, so the rest of the message keeps its bytes.

use super::{
    Address, FieldPath, Kind, Packet, Protocol, Template, Value,
    body::{Body, json},
    header::Encoding,
    parser::Parser,
    path::Location,
    shape::Shape,
    template::Values,
    value::Scalar,
    view::{View, merge_bits},
};
use crate::message::{Failure, Format, Message};

/// It reads back what it has written, so it borrows a connection's parser.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    parser: &'a Parser,
    protocol: &'a Protocol,
}

/// Gives the value of a message's id, or of a part of its route.
pub type Addressing<'a> = &'a dyn Fn(&FieldPath) -> Option<Value>;

impl<'a> Writer<'a> {
    pub fn new(parser: &'a Parser) -> Self {
        Self { parser, protocol: parser.protocol() }
    }

    pub fn patch(
        self,
        packet: &Packet,
        path: &FieldPath,
        value: Option<&Scalar>,
    ) -> Option<Packet> {
        let view = self.protocol.view(packet)?;
        let bytes = self.protocol.framing_of(view.shape).frame(view.patch(path, value)?)?;
        let message = packet.message.with_bytes(bytes);
        let patched = self.parser.read_as(packet.parsed.as_ref()?.shape, message)?;
        Some(Packet { attachments: packet.attachments.clone(), ..patched })
    }

    pub fn readdress(self, reply: &Packet, to: &Address) -> Packet {
        let mut copy = reply.clone();
        let Some(original) = self.protocol.view(reply) else { return copy };
        for path in original.shape.addressing() {
            let Some(value) = to.get(self.protocol, path) else { continue };
            let current = self.protocol.view(&copy).and_then(|view| view.get(path));
            if current != Some(original.layout.body.normalize(value.clone()))
                && let Some(patched) = self.patch(&copy, path, Some(&value))
            {
                copy = patched;
            }
        }
        copy
    }

    pub fn renumber(self, request: &Packet, serial: u32) -> Option<Packet> {
        let view = self.protocol.view(request)?;
        let path = view.shape.id.as_ref()?;
        let id = match view.get(path)? {
            Scalar::Int(_) => Value::Int(self.unlikely_id(view.shape, serial)),
            _ => Value::Text(format!("tideover-{serial}").into()),
        };
        self.patch(request, path, Some(&id))
    }

    /// Counts down from the largest id that both the field and a signed 32-bit number can hold.
    pub fn unlikely_id(self, shape: &Shape, serial: u32) -> i128 {
        let header = &self.protocol.layouts[shape.layout].header;
        let mut largest = i128::from(i32::MAX);
        if let Some((location, mask)) = shape.id.as_ref().map(|id| shape.resolve(id)) {
            largest = largest.min(mask.unwrap_or(u64::MAX).into());
            if let Location::Named(name) = location
                && let Some(position) = header.position(name)
                && let Encoding::Integer(integer) = header.0[position].encoding
            {
                largest = largest.min(integer.max());
            }
        }
        largest - i128::from(serial) % (largest / 2 + 1)
    }

    pub fn error(
        self,
        to: &Address,
        failure: Failure,
        template: Option<&Template>,
        extra: &[(&str, Value)],
    ) -> Option<Packet> {
        let reason = ("reason", Value::Text(failure.cause.label().into()));
        let outcome = ("outcome", Value::Text(failure.outcome.label().into()));
        let details = [&[reason, outcome], extra].concat();
        let request = self.protocol.shapes.get(to.shape?)?;
        let replies = || {
            let replies = self.replies_to(request);
            replies.filter(|(_, shape)| self.parser.allows(shape.format, to.format))
        };
        // The shape of the protocol's own error is preferred, since it has the header's values.
        let preferred = replies().find(|(_, shape)| shape.template.is_some());
        if let Some(template) = template
            && !self.is_for_other_format(template, request, to.format)
        {
            let fits = |(_, shape): &(usize, &Shape)| {
                template.fits_header(&self.protocol.layouts[shape.layout])
            };
            if let Some((position, _)) = preferred.into_iter().chain(replies()).find(fits)
                && let Some(error) = self.answer(position, template, to, to.format, &details)
                && self.suits_variant(&error)
            {
                return Some(error);
            }
        }
        let (position, shape) = preferred?;
        self.answer(position, shape.template.as_ref()?, to, to.format, &details)
    }

    fn replies_to(self, request: &Shape) -> impl Iterator<Item = (usize, &'a Shape)> {
        let shapes = self.protocol.shapes_in(request.variant, request.from.other());
        shapes.filter(|(_, shape)| shape.kind == Kind::Reply)
    }

    /// A route has one template for all its connections. Where only the replies in the other format
    /// have a body, as in TSRPC, a template that has one was written for those.
    fn is_for_other_format(self, template: &Template, request: &Shape, format: Format) -> bool {
        let with_body = || {
            let replies = self.replies_to(request).map(|(_, shape)| shape);
            replies.filter(|shape| self.protocol.layouts[shape.layout].body != Body::Bytes)
        };
        template.has_body()
            && with_body().next().is_some()
            && !with_body().any(|shape| self.parser.allows(shape.format, format))
    }

    /// A template that was written for another variant gives an error that is no reply in this one,
    /// and the client would hang up on it.
    fn suits_variant(self, error: &Packet) -> bool {
        let suits = |view: View| view.shape.variant.is_none() || view.shape.when.matches(&view);
        self.protocol.view(error).is_some_and(suits)
    }

    /// Writes the answer to a request or a heartbeat, in the shape at `position`.
    pub fn answer(
        self,
        position: usize,
        template: &Template,
        to: &Address,
        format: Format,
        details: &[(&str, Value)],
    ) -> Option<Packet> {
        let values = |name: &str| match details.iter().find(|(detail, _)| *detail == name) {
            Some((_, value)) => value.clone(),
            None if name == "details" => as_object(details),
            None => self.request_placeholder(to, name).unwrap_or(Value::Null),
        };
        let shape = &self.protocol.shapes[position];
        let addressing = |path: &FieldPath| self.answer_field(to, shape, path);
        let answer = self.compose(position, template, format, &values, &addressing)?;
        Some(self.readdress(&answer, to))
    }

    /// Writes a message in the shape at `position`.
    pub fn compose(
        self,
        position: usize,
        template: &Template,
        format: Format,
        values: Values,
        addressing: Addressing,
    ) -> Option<Packet> {
        let shape = &self.protocol.shapes[position];
        let layout = &self.protocol.layouts[shape.layout];
        let framing = self.protocol.framing_of(shape);
        let mut bytes = Vec::new();
        for field in &layout.header.0 {
            let mut templates = std::iter::once(template).chain(&shape.template);
            let value = templates
                .find_map(|template| template.header_field(&field.name, values))
                .or_else(|| implied_header_field(shape, &field.name, addressing));
            field.encoding.encode(&value.unwrap_or(Value::Null), &mut bytes)?;
        }
        bytes.extend(template.body(layout.body, values)?);
        bytes.extend(framing.trailer());
        let bytes = framing.frame(bytes)?;
        let format = if str::from_utf8(&bytes).is_ok() { format } else { Format::Binary };
        self.parser.read_as(position, Message::new(format, bytes))
    }

    /// The value of a placeholder that names a part of the request.
    fn request_placeholder(self, to: &Address, name: &str) -> Option<Value> {
        let value = match name {
            "route" => Scalar::text_or_raw(to.route()),
            "reply_route" => {
                let reply_route = self.protocol.routes.reply_to(to.route());
                Scalar::text_or_raw(reply_route.map_or(to.route(), str::as_bytes))
            }
            _ => to.get(self.protocol, &FieldPath::named(name))?,
        };
        Some(value.into_owned())
    }

    /// An answer's id or a part of its route. It comes from the table of replies, or else from the
    /// request.
    fn answer_field(self, to: &Address, answer: &Shape, path: &FieldPath) -> Option<Value> {
        let routes = &self.protocol.routes;
        let part = answer.route.iter().position(|part| part == path);
        let value = match (part, routes.reply_to(to.route())) {
            (Some(part), Some(route)) => {
                let mut parts = routes.code(route).splitn(answer.route.len(), |&byte| byte == b'.');
                Scalar::text_or_raw(parts.nth(part)?)
            }
            _ => to.get(self.protocol, path)?,
        };
        Some(value.into_owned())
    }
}

/// The value of a header field that no template sets. It is the id or a part of the route, with the
/// bits that the shape's condition requires.
fn implied_header_field(shape: &Shape, name: &str, addressing: Addressing) -> Option<Value> {
    let is_this_field =
        |path: &FieldPath| matches!(shape.resolve(path).0, Location::Named(it) if it == name);
    let mut id_and_route = shape.id.iter().chain(&shape.route);
    let mut value = id_and_route.find(|path| is_this_field(path)).and_then(addressing);
    for (path, required) in shape.when.required_values() {
        if is_this_field(path) {
            value = Some(match (shape.resolve(path).1, required.as_int()) {
                (Some(mask), Some(bits)) => merge_bits(value.as_ref(), bits, mask),
                _ => required.clone(),
            });
        }
    }
    value
}

fn as_object(members: &[(&str, Value)]) -> Value {
    let member =
        |(name, value): &(&str, Value)| [json::quote(name).into(), json::encode(value)].join(&b':');
    let members: Vec<_> = members.iter().map(member).collect();
    Value::Raw([b"{", &members.join(&b',')[..], b"}"].concat().into())
}

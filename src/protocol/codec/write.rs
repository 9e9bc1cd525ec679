//! Writes errors, and changes fields of packets by splicing, so that their other bytes stay.

use std::borrow::Cow;

use super::Codec;
use crate::{
    message::{Digest, Failure, Format, Message},
    protocol::{
        Address, FieldPath, Kind, Packet, Template, Value,
        body::json,
        header::Encoding,
        path::Place,
        shape::Shape,
        template::Values,
        value::Scalar,
        view::{View, merge_bits},
    },
};

impl Codec {
    pub fn address(&self, request: &Packet) -> Address {
        Address::new(request, self.view(request))
    }

    /// An error in the game's own format. `extra` gives more placeholders, which are also part of
    /// `{details}`. The protocol's own template stands in where `template` cannot be written.
    pub fn error(
        &self,
        to: &Address,
        failure: Failure,
        template: Option<&Template>,
        extra: &[(&str, Value)],
    ) -> Option<Packet> {
        let reason = ("reason", Value::Text(failure.cause.label().into()));
        let outcome = ("outcome", Value::Text(failure.outcome.label().into()));
        let details = [&[reason, outcome], extra].concat();
        let values: Values = &|name| match details.iter().find(|(detail, _)| *detail == name) {
            Some((_, value)) => value.clone(),
            None if name == "details" => as_object(&details),
            None => self.echoed(to, name),
        };
        let position = self.answering(to, Kind::Reply)?;
        let mut templates = template.into_iter().chain(&self.protocol.shapes[position].template);
        templates.find_map(|template| self.answer(position, template, to, values))
    }

    /// A reply or stream item as the answer to another request.
    pub fn readdress(&self, reply: &Packet, to: &Address) -> Packet {
        let fields = self.view(reply).into_iter().flat_map(|view| view.shape.addressing());
        fields.fold(reply.clone(), |reply, path| {
            let Some(value) = to.get(&self.protocol, path) else { return reply };
            let same =
                |view: View| view.get(path) == Some(view.layout.body.normalize(value.clone()));
            if self.view(&reply).is_some_and(same) {
                return reply;
            }
            self.patch(&reply, path, Some(&value)).unwrap_or(reply)
        })
    }

    /// The request under an id of the same type that clients are unlikely to use. Ids differ for
    /// each serial, as far as the upper half of the field's range allows.
    pub fn renumber(&self, request: &Packet, serial: u32) -> Option<Packet> {
        let view = self.view(request)?;
        let path = view.shape.id.as_ref()?;
        let id = match view.get(path)? {
            Scalar::Int(_) => Value::Int(self.spare_number(view.shape, serial)),
            _ => spare_text(serial),
        };
        self.patch(request, path, Some(&id))
    }

    /// Stands for all of a request but its id.
    pub fn content(&self, request: &Packet) -> Digest {
        let shape = self.view(request).map(|view| view.shape);
        let fields = shape.iter().flat_map(|shape| shape.id.iter().chain(&shape.echo));
        let blank = fields.fold(Cow::Borrowed(request), |packet, path| {
            self.patch(&packet, path, Some(&Value::Int(0))).map_or(packet, Cow::Owned)
        });
        let messages = std::iter::once(&blank.message).chain(&request.attachments);
        Digest::of(messages.map(|message| &message.bytes))
    }

    /// Sets, adds or (for `None`) strips a field, and makes lengths right.
    pub fn patch(
        &self,
        packet: &Packet,
        path: &FieldPath,
        value: Option<&Scalar>,
    ) -> Option<Packet> {
        let view = self.view(packet)?;
        let bytes = self.protocol.framing[view.shape.from].seal(view.patch(path, value)?)?;
        let message = Message { format: packet.message.format, bytes: bytes.into() };
        let patched = self.read_as(packet.reading.as_ref()?.0, message)?;
        Some(Packet { attachments: packet.attachments.clone(), ..patched })
    }

    /// The first shape of this kind that the other side could answer in.
    pub(super) fn answering(&self, to: &Address, kind: Kind) -> Option<usize> {
        let from = self.protocol.shapes.get(to.shape?)?.from.other();
        self.protocol.shapes.iter().position(|shape| {
            shape.from == from && shape.kind == kind && self.is_read(shape.format, to.format)
        })
    }

    pub(super) fn answer(
        &self,
        position: usize,
        template: &Template,
        to: &Address,
        values: Values,
    ) -> Option<Packet> {
        Some(self.readdress(&self.compose(position, template, to.format, values)?, to))
    }

    /// The value of a placeholder that names a part of the request.
    pub(super) fn echoed(&self, to: &Address, name: &str) -> Value {
        let routes = &self.protocol.routes;
        let value = match name {
            "route" => Some(Scalar::text_or_raw(to.route())),
            "reply_route" => Some(Scalar::text_or_raw(
                routes.reply_to(to.route()).map_or(to.route(), str::as_bytes),
            )),
            _ => to.get(&self.protocol, &FieldPath::named(name)),
        };
        value.map_or(Value::Null, Scalar::into_owned)
    }

    /// Writes a message in the shape at `position`.
    pub(super) fn compose(
        &self,
        position: usize,
        template: &Template,
        format: Format,
        values: Values,
    ) -> Option<Packet> {
        let shape = &self.protocol.shapes[position];
        let (layout, framing) =
            (&self.protocol.layouts[shape.layout], &self.protocol.framing[shape.from]);
        let mut bytes = Vec::new();
        for step in &layout.header.0 {
            let value = template.header_field(&step.name, values);
            let value = value.unwrap_or_else(|| self.implied(shape, &step.name, values));
            step.encoding.encode(&value, &mut bytes)?;
        }
        bytes.extend(template.body(layout.body, values)?);
        bytes.extend(framing.trailer());
        let bytes = framing.seal(bytes)?;
        let format = if str::from_utf8(&bytes).is_ok() { format } else { Format::Binary };
        self.read_as(position, Message { format, bytes: bytes.into() })
    }

    /// A header field that the template leaves out gets the request's id, the reply's route, and
    /// whatever the shape's condition asks for.
    fn implied(&self, shape: &Shape, name: &str, values: Values) -> Value {
        let is_here =
            |path: &FieldPath| matches!(shape.resolve(path).0, Place::Named(it) if it == name);
        let mut value = Value::Null;
        if shape.id.as_ref().is_some_and(is_here) {
            value = values("id");
        }
        if let Some(part) = shape.route.iter().position(is_here) {
            let route = values("reply_route").to_text();
            let code = self.protocol.routes.code(&route);
            let code = code.splitn(shape.route.len(), |&byte| byte == b'.').nth(part);
            value = code
                .filter(|code| !code.is_empty())
                .map_or(Value::Null, |code| Scalar::text_or_raw(code).into_owned());
        }
        for (path, wanted) in shape.when.examples().filter(|(path, _)| is_here(path)) {
            value = match (shape.resolve(path).1, wanted.as_int()) {
                (Some(mask), Some(bits)) => merge_bits(Some(&value), bits, mask),
                _ => wanted.clone(),
            };
        }
        value
    }

    /// Counts down from the largest id that the field, and a signed 32-bit number, can hold.
    pub(super) fn spare_number(&self, shape: &Shape, serial: u32) -> i128 {
        let header = &self.protocol.layouts[shape.layout].header;
        let mut largest = i128::from(i32::MAX);
        if let Some((place, mask)) = shape.id.as_ref().map(|id| shape.resolve(id)) {
            largest = largest.min(mask.unwrap_or(u64::MAX).into());
            if let Place::Named(name) = place
                && let Some(position) = header.position(name)
                && let Encoding::Integer(integer) = header.0[position].encoding
            {
                largest = largest.min(integer.max());
            }
        }
        largest - i128::from(serial) % (largest / 2 + 1)
    }
}

pub(super) fn spare_text(serial: u32) -> Value {
    Value::Text(format!("tideover-{serial}").into())
}

fn as_object(members: &[(&str, Value)]) -> Value {
    let member =
        |(name, value): &(&str, Value)| [json::quote(name).into(), json::encode(value)].join(&b':');
    let members: Vec<_> = members.iter().map(member).collect();
    Value::Raw([b"{", &members.join(&b',')[..], b"}"].concat().into())
}

//! Writes the sidecar's own messages, from a template and the shape that they must have.

use super::Codec;
use crate::{
    message::{Failure, Format, Message},
    protocol::{
        Address, FieldPath, Kind, Packet, Template, Value, body::json, path::Place, shape::Shape,
        template::Values, value::Scalar, view::merge_bits,
    },
};

impl Codec {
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
        let from = self.protocol.shapes.get(to.shape?)?.from.other();
        let replies = || {
            self.shapes(from, Kind::Reply)
                .filter(|(_, shape)| self.is_read(shape.format, to.format))
        };
        let own =
            replies().find_map(|(position, shape)| Some((position, shape.template.as_ref()?)));
        let chosen = template.and_then(|template| {
            // The shape of the protocol's own error comes first, since it has the header's values.
            let positions = own.iter().map(|own| own.0).chain(replies().map(|reply| reply.0));
            let layout =
                |position: usize| &self.protocol.layouts[self.protocol.shapes[position].layout];
            let position =
                positions.into_iter().find(|&position| template.suits(layout(position)))?;
            Some((position, template))
        });
        chosen.into_iter().chain(own).find_map(|(position, template)| {
            self.answer(position, template, to, to.format, &details)
        })
    }

    pub(super) fn answer(
        &self,
        position: usize,
        template: &Template,
        to: &Address,
        format: Format,
        details: &[(&str, Value)],
    ) -> Option<Packet> {
        let values = |name: &str| match details.iter().find(|(detail, _)| *detail == name) {
            Some((_, value)) => value.clone(),
            None if name == "details" => as_object(details),
            None => self.echoed(to, name).map_or(Value::Null, Scalar::into_owned),
        };
        let implied = |path: &FieldPath| self.repeated(to, &self.protocol.shapes[position], path);
        let answer = self.compose(position, template, format, &values, implied)?;
        Some(self.readdress(&answer, to))
    }

    /// Writes a message in the shape at `position`. A header field is set by the template, else by
    /// the shape's own template, else by `implied` and the shape's condition.
    pub(super) fn compose(
        &self,
        position: usize,
        template: &Template,
        format: Format,
        values: Values,
        implied: impl Fn(&FieldPath) -> Option<Value>,
    ) -> Option<Packet> {
        let shape = &self.protocol.shapes[position];
        let layout = &self.protocol.layouts[shape.layout];
        let framing = &self.protocol.framing[shape.from];
        let mut bytes = Vec::new();
        for step in &layout.header.0 {
            let is_here = |path: &&FieldPath| matches!(shape.resolve(path).0, Place::Named(name) if *name == step.name);
            let mut templates = std::iter::once(template).chain(&shape.template);
            let value = templates
                .find_map(|template| template.header_field(&step.name, values))
                .or_else(|| {
                    let implied =
                        shape.id.iter().chain(&shape.route).find(is_here).and_then(&implied);
                    let wanted = shape.when.examples().filter(|(path, _)| is_here(path));
                    wanted.fold(implied, |value, (path, wanted)| {
                        match (shape.resolve(path).1, wanted.as_int()) {
                            (Some(mask), Some(bits)) => {
                                Some(merge_bits(value.as_ref(), bits, mask))
                            }
                            _ => Some(wanted.clone()),
                        }
                    })
                });
            step.encoding.encode(&value.unwrap_or(Value::Null), &mut bytes)?;
        }
        bytes.extend(template.body(layout.body, values)?);
        bytes.extend(framing.trailer());
        let bytes = framing.seal(bytes)?;
        let format = if str::from_utf8(&bytes).is_ok() { format } else { Format::Binary };
        self.read_as(position, Message::new(format, bytes))
    }

    /// The value of a placeholder that names a part of the request.
    fn echoed<'a>(&'a self, to: &'a Address, name: &str) -> Option<Scalar<'a>> {
        let reply_route = self.protocol.routes.reply_to(to.route()).map(str::as_bytes);
        match name {
            "route" => Some(Scalar::text_or_raw(to.route())),
            "reply_route" => Some(Scalar::text_or_raw(reply_route.unwrap_or(to.route()))),
            _ => to.get(&self.protocol, &FieldPath::named(name)),
        }
    }

    /// An answer's id or a part of its route: from the table of replies, or else as in the request.
    fn repeated(&self, to: &Address, answer: &Shape, path: &FieldPath) -> Option<Value> {
        let routes = &self.protocol.routes;
        let part = answer.route.iter().position(|part| part == path);
        let value = match part.zip(routes.reply_to(to.route())) {
            Some((part, route)) => {
                let mut parts = routes.code(route).splitn(answer.route.len(), |&byte| byte == b'.');
                Scalar::text_or_raw(parts.nth(part)?)
            }
            None => to.get(&self.protocol, path)?,
        };
        Some(value.into_owned())
    }
}

fn as_object(members: &[(&str, Value)]) -> Value {
    let member =
        |(name, value): &(&str, Value)| [json::quote(name).into(), json::encode(value)].join(&b':');
    let members: Vec<_> = members.iter().map(member).collect();
    Value::Raw([b"{", &members.join(&b',')[..], b"}"].concat().into())
}

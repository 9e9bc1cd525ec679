//! Finds the first shape that fits a message, and with it the kind, route and id.

use super::Codec;
use crate::{
    message::{Message, Side},
    protocol::{
        Id, Kind, Packet,
        packet::{Reading, ShortBytes},
        value::Scalar,
        view::View,
    },
};

impl Codec {
    /// Reads one whole message, and remembers nothing of it.
    pub fn classify(&self, from: Side, message: Message) -> Packet {
        let protocol = &*self.protocol;
        if protocol.shapes.is_empty() {
            return Packet::unknown(message);
        }
        let mut reading = Box::<Reading>::default();
        let (mut layout_read, mut fits) = (None, false);
        for (position, shape) in protocol.shapes.iter().enumerate() {
            if shape.from != from
                || !self.is_read(shape.format, message.format)
                || !self.is_unlocked(position, shape)
            {
                continue;
            }
            let layout = &protocol.layouts[shape.layout];
            if layout_read.replace(shape.layout) != Some(shape.layout) {
                fits = layout.read(&message.bytes, &mut reading.spans).is_some();
            }
            let view = View { shape, layout, message: &message.bytes, spans: &reading.spans };
            if fits
                && shape.when.holds(&view)
                && let Some(id) = self.identify(&view, &mut reading.route)
            {
                reading.shape = position;
                return self.packet(message, id, reading);
            }
        }
        Packet::unknown(message)
    }

    /// Reads a message that was written in a known shape.
    pub(super) fn read_as(&self, position: usize, message: Message) -> Option<Packet> {
        let shape = &self.protocol.shapes[position];
        let layout = &self.protocol.layouts[shape.layout];
        let mut reading = Box::new(Reading { shape: position, ..Reading::default() });
        layout.read(&message.bytes, &mut reading.spans)?;
        let view = View { shape, layout, message: &message.bytes, spans: &reading.spans };
        let id = self.identify(&view, &mut reading.route).flatten();
        Some(self.packet(message, id, reading))
    }

    /// Gives the id and notes the route. Fails if the shape needs an id and the message has none.
    fn identify(&self, view: &View, route: &mut ShortBytes) -> Option<Option<Id>> {
        let (shape, routes) = (view.shape, &self.protocol.routes);
        let learnt = self.dictionary.as_ref().map(|dictionary| &dictionary.names);
        routes.read(view, learnt, route);
        if let Some(path) = &shape.id {
            let is_one_way = matches!(shape.kind, Kind::Notification | Kind::Push);
            let Some(id) = view.get(path).filter(|_| !is_one_way) else {
                return (!shape.needs_id()).then_some(None);
            };
            let scope = shape.scope.as_ref().and_then(|scope| view.get(scope));
            return Some(Some(Id::new(&id, scope.as_ref())));
        }
        let reply_route = match shape.kind {
            Kind::Request => routes.reply_to(route)?.as_bytes(),
            Kind::Reply | Kind::StreamItem => routes.is_reply(route).then_some(&route[..])?,
            _ => return Some(None),
        };
        Some(Some(Id::new(&Scalar::text_or_raw(reply_route), None)))
    }

    fn packet(&self, message: Message, id: Option<Id>, reading: Box<Reading>) -> Packet {
        let kind = self.protocol.shapes[reading.shape].kind;
        Packet { kind, id, message, attachments: Vec::new(), reading: Some(reading) }
    }
}

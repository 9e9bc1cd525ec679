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
        let mut layout_read = None;
        let mut spans = None;
        for (position, shape) in protocol.shapes.iter().enumerate() {
            if shape.from != from || !self.is_read(shape.format, message.format) {
                continue;
            }
            let layout = &protocol.layouts[shape.layout];
            if layout_read != Some(shape.layout) {
                (layout_read, spans) = (Some(shape.layout), layout.read(&message.bytes));
            }
            let Some(spans) = &spans else { continue };
            let view = View { shape, layout, message: &message.bytes, spans };
            if shape.when.holds(&view)
                && let Some((id, route)) = self.identify(&view)
            {
                let reading = Reading { shape: position, spans: spans.clone(), route };
                return self.packet(message, id, Box::new(reading));
            }
        }
        Packet::unknown(message)
    }

    /// Reads a message that was written in a known shape.
    pub(super) fn read_as(&self, position: usize, message: Message) -> Option<Packet> {
        let shape = &self.protocol.shapes[position];
        let layout = &self.protocol.layouts[shape.layout];
        let spans = layout.read(&message.bytes)?;
        let view = View { shape, layout, message: &message.bytes, spans: &spans };
        let (id, route) = self.identify(&view).unwrap_or_default();
        Some(self.packet(message, id, Box::new(Reading { shape: position, spans, route })))
    }

    /// The id and the route. Fails if the shape needs an id and the message has none.
    fn identify(&self, view: &View) -> Option<(Option<Id>, ShortBytes)> {
        let (shape, routes) = (view.shape, &self.protocol.routes);
        let learnt = self.dictionary.as_ref().map(|dictionary| &dictionary.names);
        if let Some(path) = &shape.id {
            let is_one_way = matches!(shape.kind, Kind::Notification | Kind::Push);
            let id = view.get(path).filter(|_| !is_one_way);
            if id.is_none() && shape.needs_id() {
                return None;
            }
            let scope = shape.scope.as_ref().and_then(|scope| view.get(scope));
            return Some((id.map(|id| Id::new(&id, scope.as_ref())), routes.read(view, learnt)));
        }
        let route = routes.read(view, learnt);
        let reply_route = match shape.kind {
            Kind::Request => routes.reply_to(&route)?.as_bytes(),
            Kind::Reply | Kind::StreamItem => routes.is_reply(&route).then_some(&route[..])?,
            _ => return Some((None, route)),
        };
        Some((Some(Id::new(&Scalar::text_or_raw(reply_route), None)), route))
    }

    fn packet(&self, message: Message, id: Option<Id>, reading: Box<Reading>) -> Packet {
        let kind = self.protocol.shapes[reading.shape].kind;
        Packet { kind, id, message, attachments: Vec::new(), reading: Some(reading) }
    }
}

//! Writes heartbeats and their answers for a side that is away, so that they look like its own.
//!
//! A client may use an encoding that the description does not cover, such as a hub protocol of its own.
//! A heartbeat in the described encoding would make its server hang up, so none is written then.

use std::time::Duration;

use super::{
    Address, FieldPath, Kind, Packet, Protocol, Template, Value, description::Interval,
    parser::Parser, shape::Shape, writer::Writer,
};
use crate::message::{Format, PerSide, Side};

/// How one side shows that it is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    /// The interval that the description or the handshake gives, if either does.
    pub interval: Option<Duration>,
    /// Whether the other side answers each one.
    pub answered: bool,
}

#[derive(Debug, Default)]
pub struct HeartbeatWriter {
    announced_interval: PerSide<Option<Duration>>,
    written: u32,
    evidence: Evidence,
    /// The format of each side's last message that fitted a shape.
    last_format: PerSide<Option<Format>>,
    /// The format of each side's last heartbeat or heartbeat answer.
    heartbeat_format: PerSide<Option<Format>>,
}

/// What the messages so far say about the encoding. Each variant overrules those above it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    #[default]
    None,
    /// Only handshakes were read. A handshake may be in one encoding and choose another.
    Handshake,
    Unread,
    Read,
}

impl HeartbeatWriter {
    /// Learns from a real message how the connection talks.
    pub fn observe(&mut self, from: Side, packet: &Packet) {
        if !packet.has_shape() {
            self.evidence = self.evidence.max(Evidence::Unread);
            return;
        }
        let evidence =
            if packet.kind == Kind::Handshake { Evidence::Handshake } else { Evidence::Read };
        self.evidence = self.evidence.max(evidence);
        self.last_format[from] = Some(packet.message.format);
        if packet.kind.is_heartbeat() {
            self.heartbeat_format[from] = Some(packet.message.format);
        }
    }

    /// Notes the intervals that the server's handshake announces.
    pub fn learn_intervals(&mut self, protocol: &Protocol, handshake: &Packet) {
        let Some(view) = protocol.view(handshake) else { return };
        for side in Side::BOTH {
            let announced = protocol.shapes(side, Kind::Heartbeat).find_map(|shape| {
                let Some(Interval::Announced { field, unit }) = &shape.every else { return None };
                let count: f64 = view.value(field)?.to_text().parse().ok()?;
                Duration::try_from_secs_f64(count * unit.as_secs_f64()).ok()
            });
            if announced.is_some_and(|interval| !interval.is_zero()) {
                self.announced_interval[side] = announced;
            }
        }
    }

    /// Takes an interval from a handshake that only the origin has read.
    pub fn set_interval(&mut self, of: Side, interval: Duration) {
        self.announced_interval[of] = Some(interval);
        self.evidence = Evidence::Read;
    }

    pub fn schedule(&self, protocol: &Protocol, of: Side) -> Option<Heartbeat> {
        let interval = match protocol.shapes(of, Kind::Heartbeat).next()?.every {
            Some(Interval::Fixed(interval)) => Some(interval),
            Some(Interval::Announced { .. }) | None => self.announced_interval[of],
        };
        let answered = protocol.shapes(of.other(), Kind::HeartbeatAnswer).next().is_some();
        Some(Heartbeat { interval, answered })
    }

    pub fn write(&mut self, parser: &Parser, of: Side) -> Option<Packet> {
        // A byte stream has no other encoding, since its framing would have ended the session.
        if parser.is_websocket() && !matches!(self.evidence, Evidence::Handshake | Evidence::Read) {
            return None;
        }
        self.written = self.written.wrapping_add(1);
        let (position, shape) = choose_shape(parser, of, Kind::Heartbeat, self.likely_format(of))?;
        let writer = Writer::new(parser);
        // The complement keeps these ids far from those of renumbered requests.
        let id = writer.unlikely_id(shape, !self.written);
        let values = |name: &str| if name == "id" { Value::Int(id) } else { Value::Null };
        let addressing =
            |path: &FieldPath| (shape.id.as_ref() == Some(path)).then_some(Value::Int(id));
        let empty = Template::default();
        let template = shape.template.as_ref().unwrap_or(&empty);
        writer.compose(position, template, self.format_for(parser, shape), &values, &addressing)
    }

    pub fn write_answer(&self, parser: &Parser, heartbeat: &Packet) -> Option<Packet> {
        let view = parser.protocol().view(heartbeat)?;
        let to = Address::new(heartbeat, Some(view));
        let from = view.shape.from.other();
        let (position, shape) = choose_shape(parser, from, Kind::HeartbeatAnswer, Some(to.format))?;
        let empty = Template::default();
        let template = shape.template.as_ref().unwrap_or(&empty);
        Writer::new(parser).answer(position, template, &to, self.format_for(parser, shape), &[])
    }

    /// The format in which a side would most likely send a heartbeat, if any message has shown it.
    fn likely_format(&self, from: Side) -> Option<Format> {
        let other = from.other();
        let of_heartbeats = self.heartbeat_format[from].or(self.heartbeat_format[other]);
        of_heartbeats.or(self.last_format[from]).or(self.last_format[other])
    }

    fn format_for(&self, parser: &Parser, shape: &Shape) -> Format {
        if !parser.is_websocket() {
            return Format::Binary;
        }
        let layout = &parser.protocol().layouts[shape.layout];
        match shape.format.or(self.heartbeat_format[shape.from]) {
            Some(format) => format,
            None if layout.is_binary() || layout.has_control_bytes() => Format::Binary,
            None => self.likely_format(shape.from).unwrap_or(Format::Binary),
        }
    }
}

/// Finds the first shape that allows the `likely` format. Failing that it takes the first, since a
/// protocol's heartbeats may be in another format than its other messages.
fn choose_shape(
    parser: &Parser,
    from: Side,
    kind: Kind,
    likely: Option<Format>,
) -> Option<(usize, &Shape)> {
    let is_likely = |shape: &Shape| likely.is_none_or(|format| parser.allows(shape.format, format));
    let shapes = || {
        let shapes = parser.protocol().shapes_in(parser.chosen(), from);
        shapes.filter(|(_, shape)| shape.kind == kind)
    };
    shapes().find(|(_, shape)| is_likely(shape)).or_else(|| shapes().next())
}

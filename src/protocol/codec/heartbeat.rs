//! Writes heartbeats and their answers, for a side that is away.

use std::time::Duration;

use super::Codec;
use crate::{
    message::{Format, Side},
    protocol::{
        FieldPath, Kind, Packet, Template, Value,
        shape::{Interval, Shape},
    },
};

/// How one side shows that it is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    /// From the description or the handshake, if either says.
    pub interval: Option<Duration>,
    /// Whether the other side answers each one.
    pub answered: bool,
}

impl Codec {
    /// `None` if this side sends no heartbeats.
    pub fn heartbeat(&self, of: Side) -> Option<Heartbeat> {
        let interval = match self.protocol.shapes(of, Kind::Heartbeat).next()?.every {
            Some(Interval::Fixed(interval)) => Some(interval),
            Some(Interval::Announced { .. }) | None => self.announced_interval[of],
        };
        let answered = self.protocol.shapes(of.other(), Kind::HeartbeatAnswer).next().is_some();
        Some(Heartbeat { interval, answered })
    }

    /// A heartbeat that this side could have sent, unless the connection's encoding is not known.
    pub fn make_heartbeat(&mut self, of: Side) -> Option<Packet> {
        // A byte stream has no other encoding: its framing would have ended the session.
        if self.is_websocket && !self.formats.is_as_described() {
            return None;
        }
        self.heartbeats_made = self.heartbeats_made.wrapping_add(1);
        let (position, format) =
            self.heartbeat_shape(of, Kind::Heartbeat, self.formats.likely(of))?;
        let shape = &self.protocol.shapes[position];
        // Far from the ids that `renumber` gives, which count down from the top.
        let id = self.spare_number(shape, !self.heartbeats_made);
        let values = |name: &str| if name == "id" { Value::Int(id) } else { Value::Null };
        let implied =
            |path: &FieldPath| (shape.id.as_ref() == Some(path)).then_some(Value::Int(id));
        self.compose(
            position,
            shape.template.as_ref().unwrap_or(&Template::default()),
            format,
            &values,
            implied,
        )
    }

    /// `None` if the heartbeat expects no answer.
    pub fn answer_heartbeat(&self, heartbeat: &Packet) -> Option<Packet> {
        let to = self.address(heartbeat);
        let from = self.shape_of(heartbeat)?.from.other();
        let (position, format) =
            self.heartbeat_shape(from, Kind::HeartbeatAnswer, Some(to.format))?;
        let template = self.protocol.shapes[position].template.as_ref();
        self.answer(position, template.unwrap_or(&Template::default()), &to, format, &[])
    }

    /// The position and format of the shape to write in. It is the first that allows the `likely`
    /// format, or else the first, since a protocol's heartbeats may differ from its other messages.
    fn heartbeat_shape(
        &self,
        from: Side,
        kind: Kind,
        likely: Option<Format>,
    ) -> Option<(usize, Format)> {
        let is_likely = |shape: &Shape| likely.is_none_or(|it| self.is_read(shape.format, it));
        let (position, shape) = (self.shapes(from, kind).find(|(_, shape)| is_likely(shape)))
            .or_else(|| self.shapes(from, kind).next())?;
        if !self.is_websocket {
            return Some((position, Format::Binary));
        }
        Some((position, self.formats.for_heartbeat(shape, &self.protocol.layouts[shape.layout])))
    }

    pub(super) fn learn_intervals(&mut self, handshake: &Packet) {
        for side in Side::BOTH {
            let announced = self.protocol.shapes(side, Kind::Heartbeat).find_map(|shape| {
                let Some(Interval::Announced { field, unit }) = &shape.every else { return None };
                let count: f64 = self.field(handshake, field)?.to_text().parse().ok()?;
                Duration::try_from_secs_f64(count * unit.as_secs_f64()).ok()
            });
            let announced = announced.filter(|interval| !interval.is_zero());
            self.announced_interval[side] = announced.or(self.announced_interval[side]);
        }
    }
}

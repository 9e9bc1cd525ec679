//! Reads and writes a game's messages, as a [`Description`] says.
//!
//! A description compiles to a [`Protocol`]: a framing for each side and a list of shapes, of which
//! the first that fits a message gives its kind, route and id. Each session has a [`Codec`].

mod address;
mod body;
mod check;
mod codec;
mod condition;
mod description;
mod document;
mod framer;
mod header;
mod id;
mod layout;
mod packet;
mod path;
mod routes;
mod shape;
mod template;
mod value;
mod view;

use std::sync::Arc;

pub use address::Address;
pub use codec::{Codec, Heartbeat};
pub use condition::Condition;
pub use description::{Description, DescriptionError};
pub use document::Document;
pub use id::Id;
pub use packet::{Kind, Packet, Piece};
pub use path::FieldPath;
pub use template::Template;
pub use value::Value;

use self::{codec::LastDictionary, framer::Framing, layout::Layout, routes::Routes, shape::Shape};
use crate::message::{Format, Opening, PerSide, Side};

/// A compiled [`Description`].
#[derive(Debug, Default, PartialEq)]
pub struct Protocol {
    framing: PerSide<Framing>,
    /// WebSocket messages of the other format pass unread.
    format: Option<Format>,
    layouts: Vec<Layout>,
    shapes: Vec<Shape>,
    routes: Routes,
    dictionary: Option<LastDictionary>,
    batches: bool,
    forbids_hold: bool,
    engine_io: bool,
}

impl Protocol {
    pub const PRESETS: &[&str] = description::PRESETS;

    /// Looks inside nothing.
    pub fn opaque() -> Self {
        Self::default()
    }

    pub fn preset(name: &str) -> Option<Self> {
        Self::new(Description::of_preset(name)).ok()
    }

    pub fn new(description: Description) -> Result<Self, DescriptionError> {
        let description = description.over_its_preset()?;
        let mut protocol = Self {
            format: description.format.map(Format::from),
            routes: Routes::new(&description),
            dictionary: (description.pomelo_dictionary == Some(true)).then(LastDictionary::default),
            batches: description.batches.unwrap_or(false),
            forbids_hold: description.hold == Some(false),
            engine_io: description.engine_io.unwrap_or(false),
            ..Self::default()
        };
        for side in Side::BOTH {
            protocol.framing[side] = Framing::new(&description, side)?;
            for (position, message) in description.messages.iter().enumerate() {
                if message.sent_by(side) {
                    let shape = Shape::new(&description, position, side, &mut protocol.layouts);
                    protocol.shapes.push(shape?);
                }
            }
        }
        protocol.check(&description)?;
        Ok(protocol)
    }

    pub fn codec(self: &Arc<Self>, opening: &Opening, message_limit: usize) -> Codec {
        Codec::new(self.clone(), opening, message_limit)
    }

    pub fn is_opaque(&self) -> bool {
        self.shapes.is_empty()
    }

    /// Whether it can find the messages in a raw TCP stream.
    pub fn is_framed(&self) -> bool {
        Side::BOTH.iter().all(|&side| self.framing[side] != Framing::Whole)
    }

    /// The only type of WebSocket message that is read, if there is one.
    pub fn format(&self) -> Option<Format> {
        self.format
    }

    /// Whether none of this side's messages is text.
    pub fn is_binary(&self, from: Side) -> bool {
        let mut shapes = self.shapes.iter().filter(|shape| shape.from == from);
        !self.is_opaque() && shapes.all(|shape| self.layouts[shape.layout].is_binary())
    }

    /// What ends each message, if anything does.
    pub fn delimiter(&self) -> &[u8] {
        self.framing.client.trailer()
    }

    /// A route's `match`, in the letter case in which routes are read.
    pub fn route_pattern(&self, text: &str) -> String {
        self.routes.pattern(text)
    }

    /// Whether clients may start on Engine.IO's HTTP long-polling.
    pub fn is_engine_io(&self) -> bool {
        self.engine_io
    }

    /// False where keeping the server's connection for a client that has lost its own breaks the
    /// protocol's way of reconnecting.
    pub fn may_hold(&self) -> bool {
        !self.forbids_hold
    }

    /// The side that opens the handshake, if there is one.
    pub fn speaks_first(&self) -> Option<Side> {
        let handshakes = self.shapes.iter().filter(|shape| shape.kind == Kind::Handshake);
        handshakes.min_by_key(|shape| shape.position).map(|shape| shape.from)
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

    fn shapes(&self, from: Side, kind: Kind) -> impl Iterator<Item = &Shape> {
        self.shapes.iter().filter(move |shape| shape.from == from && shape.kind == kind)
    }
}

#[cfg(test)]
mod tests;

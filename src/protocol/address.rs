//! What must be remembered of a request in order to answer it.

use std::sync::Arc;

use super::{FieldPath, Id, Packet, Protocol, value::Scalar, view};
use crate::message::Format;

/// The longest id, route or echoed field. It bounds what a pending request costs.
pub const MAX_FIELD_BYTES: usize = 1024;

/// A small copy of a request's id, route and echoed fields. It does not keep the request alive.
#[derive(Clone, Debug)]
pub struct Address {
    id: Id,
    pub(super) shape: Option<usize>,
    pub(super) format: Format,
    /// The route and then the shape's `address_fields`, as they were sent, each after its length.
    parts: Arc<[u8]>,
}

/// This stands in place of the length of a field that is missing or too long.
const ABSENT: u16 = u16::MAX;

impl Address {
    pub(super) fn new(request: &Packet, view: Option<view::View>) -> Self {
        let mut parts = Vec::with_capacity(64);
        let mut keep = |part: Option<&[u8]>| {
            let part = part.filter(|part| part.len() <= MAX_FIELD_BYTES);
            parts.extend_from_slice(&part.map_or(ABSENT, |part| part.len() as u16).to_le_bytes());
            parts.extend_from_slice(part.unwrap_or_default());
        };
        keep(Some(request.route()));
        if let Some(view) = view {
            for path in &view.shape.address_fields {
                keep(view.raw(path));
            }
        }
        let shape = request.parsed.as_ref().map(|parsed| parsed.shape);
        let id = request.id.clone().unwrap_or_else(|| Id::new(&Scalar::Null, None));
        Self { id, shape, format: request.message.format, parts: parts.into() }
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    pub fn heap_bytes(&self) -> usize {
        self.id.heap_bytes() + self.parts.len()
    }

    /// The route, which is empty if it was longer than 1 KiB.
    pub fn route(&self) -> &[u8] {
        self.part(0).unwrap_or_default()
    }

    pub(super) fn get(&self, protocol: &Protocol, path: &FieldPath) -> Option<Scalar<'_>> {
        let shape = protocol.shapes.get(self.shape?)?;
        let location = shape.resolve(path).0;
        let position =
            shape.address_fields.iter().position(|it| shape.resolve(it).0 == location)?;
        view::decode(shape, &protocol.layouts[shape.layout], path, self.part(1 + position)?)
    }

    fn part(&self, position: usize) -> Option<&[u8]> {
        let mut rest = &self.parts[..];
        for index in 0..=position {
            let (length, after) = rest.split_first_chunk()?;
            let (part, after) = match u16::from_le_bytes(*length) {
                ABSENT => (None, after),
                length => {
                    let (part, after) = after.split_at(length.into());
                    (Some(part), after)
                }
            };
            if index == position {
                return part;
            }
            rest = after;
        }
        None
    }
}

//! What must be remembered of a request in order to answer it.

use std::sync::Arc;

use super::{FieldPath, Id, Packet, Protocol, value::Scalar, view};
use crate::message::Format;

/// The longest id, route or echoed field. It bounds what a pending request costs.
pub const LONGEST_FIELD: usize = 1024;

/// A small copy of a request's id, route and echoed fields. It does not keep the request alive.
#[derive(Clone, Debug)]
pub struct Address {
    id: Id,
    pub(super) shape: Option<usize>,
    pub(super) format: Format,
    /// The route and then the shape's kept fields, as they were sent, each after its length.
    parts: Arc<[u8]>,
}

/// In place of a length, for a field that is missing or too long.
const ABSENT: u16 = u16::MAX;

impl Address {
    pub(super) fn new(request: &Packet, view: Option<view::View>) -> Self {
        let mut parts = Vec::with_capacity(64);
        let mut keep = |part: Option<&[u8]>| {
            let part = part.filter(|part| part.len() <= LONGEST_FIELD);
            parts.extend_from_slice(&part.map_or(ABSENT, |part| part.len() as u16).to_le_bytes());
            parts.extend_from_slice(part.unwrap_or_default());
        };
        keep(Some(request.route()));
        if let Some(view) = view {
            view.shape.kept.iter().for_each(|path| keep(view.raw(path)));
        }
        let shape = request.reading.as_ref().map(|reading| reading.shape);
        let id = request.id.clone().unwrap_or_else(|| Id::new(&Scalar::Null, None));
        Self { id, shape, format: request.message.format, parts: parts.into() }
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    pub fn heap_bytes(&self) -> usize {
        self.id.heap_bytes() + self.parts.len()
    }

    /// Empty if it is longer than 1 KiB.
    pub fn route(&self) -> &[u8] {
        self.part(0).unwrap_or_default()
    }

    pub(super) fn get(&self, protocol: &Protocol, path: &FieldPath) -> Option<Scalar<'_>> {
        let shape = protocol.shapes.get(self.shape?)?;
        let place = shape.resolve(path).0;
        let position = shape.kept.iter().position(|kept| shape.resolve(kept).0 == place)?;
        view::decode(shape, &protocol.layouts[shape.layout], path, self.part(1 + position)?)
    }

    fn part(&self, position: usize) -> Option<&[u8]> {
        let mut rest = &self.parts[..];
        let mut parts = std::iter::from_fn(|| {
            let (length, after) = rest.split_first_chunk()?;
            let length = Some(u16::from_le_bytes(*length)).filter(|length| *length != ABSENT);
            let (part, after) = after.split_at(length.unwrap_or(0).into());
            rest = after;
            Some(length.map(|_| part))
        });
        parts.nth(position)?
    }
}

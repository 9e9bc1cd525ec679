//! Changes fields of packets by splicing, so that their other bytes stay.

use super::Codec;
use crate::protocol::{
    Address, FieldPath, Packet, Value, header::Encoding, path::Place, shape::Shape, value::Scalar,
    view::View,
};

impl Codec {
    pub fn address(&self, request: &Packet) -> Address {
        Address::new(request, self.view(request))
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
            _ => Value::Text(format!("tideover-{serial}").into()),
        };
        self.patch(request, path, Some(&id))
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
        let message = packet.message.with_bytes(bytes);
        let patched = self.read_as(packet.reading.as_ref()?.shape, message)?;
        Some(Packet { attachments: packet.attachments.clone(), ..patched })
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

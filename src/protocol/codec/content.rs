//! Says when two requests ask for the same thing.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::Codec;
use crate::{
    message::Digest,
    protocol::{
        Packet, Value,
        body::{json, splice},
    },
};

/// Far above a purchase. A larger body, and whatever lies deeper, counts byte for byte.
const LARGEST_SORTED: usize = 4096;
const DEEPEST_SORTED: u8 = 16;

impl Codec {
    /// Stands for all of a request but its id.
    pub fn content(&self, request: &Packet) -> Digest {
        let shape = self.view(request).map(|view| view.shape);
        let fields = shape.iter().flat_map(|shape| shape.id.iter().chain(&shape.echo));
        let blank = fields.fold(Cow::Borrowed(request), |packet, path| {
            self.patch(&packet, path, Some(&Value::Int(0))).map_or(packet, Cow::Owned)
        });
        let sorted = self.sorted(&blank);
        let attachments = request.attachments.iter().map(|message| &message.bytes[..]);
        let message = sorted.as_deref().unwrap_or(&blank.message.bytes);
        Digest::of(std::iter::once(message).chain(attachments))
    }

    /// A JSON message with its keys in order and no spaces. Swift and Lua clients write the same
    /// object in another order each time.
    fn sorted(&self, packet: &Packet) -> Option<Vec<u8>> {
        let view = self.view(packet)?;
        if !view.layout.body.is_json() || view.body().len() > LARGEST_SORTED {
            return None;
        }
        let mut body = Vec::with_capacity(view.body().len());
        write_sorted(view.body(), DEEPEST_SORTED, &mut body);
        let message = splice(view.message, view.spans.body.range(), &body);
        self.protocol.framing[view.shape.from].seal(message)
    }
}

fn write_sorted(value: &[u8], depth: u8, out: &mut Vec<u8>) {
    let mut members = SmallVec::<[(&[u8], &[u8]); 8]>::new();
    let is_container = depth > 0
        && json::scan(value, |member| {
            let key = value[member.start..member.value.start].trim_ascii_end();
            let key = key.strip_suffix(b":").unwrap_or(key).trim_ascii_end();
            members.push((key, &value[member.value]));
        })
        .is_some();
    if !is_container {
        return out.extend(value);
    }
    // The sort is stable: a list's items, whose keys are empty, keep their order.
    members.sort_by_key(|(key, _)| *key);
    out.push(if json::is_array(value) { b'[' } else { b'{' });
    for (key, value) in members {
        out.extend(key);
        write_sorted(value, depth - 1, out);
        out.push(b',');
    }
    out.push(b']');
}

//! Says when two requests ask for the same thing.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::Codec;
use crate::{
    message::Digest,
    protocol::{FieldPath, Packet, Value, body::json, path::Place, view::View},
};

/// Far above a purchase. A larger body, and whatever lies deeper, counts byte for byte.
const LARGEST_SORTED: usize = 4096;
const DEEPEST_SORTED: u8 = 16;

impl Codec {
    /// Stands for all of a request but its id.
    pub fn content(&self, request: &Packet) -> Digest {
        let view = self.view(request);
        let is_sorted = view.is_some_and(is_sortable);
        // Sorting leaves out the ids in the body, which spares a patch for each.
        let patched = view
            .into_iter()
            .flat_map(|view| ids(view).filter(move |path| !(is_sorted && is_in_body(view, path))));
        let blank = patched.fold(Cow::Borrowed(request), |packet, path| {
            self.patch(&packet, path, Some(&Value::Int(0))).map_or(packet, Cow::Owned)
        });
        let sorted = is_sorted.then(|| self.sorted(&blank)).flatten();
        let attachments = request.attachments.iter().map(|message| &message.bytes[..]);
        let message = sorted.as_deref().unwrap_or(&blank.message.bytes);
        Digest::of(std::iter::once(message).chain(attachments))
    }

    /// A JSON message with its keys in order, no spaces and no ids. Swift and Lua clients write the
    /// same object in another order each time.
    fn sorted(&self, packet: &Packet) -> Option<Vec<u8>> {
        let view = self.view(packet)?;
        let (body, left_out) = (view.spans.body.range(), ids_in_body(view));
        let mut message = Vec::with_capacity(view.message.len());
        message.extend(&view.message[..body.start]);
        write_sorted(view.body(), DEEPEST_SORTED, &left_out, &mut message);
        message.extend(&view.message[body.end..]);
        self.protocol.framing[view.shape.from].seal(message)
    }
}

fn ids<'a>(view: View<'a>) -> impl Iterator<Item = &'a FieldPath> {
    view.shape.id.iter().chain(&view.shape.echo)
}

fn is_in_body(view: View, path: &FieldPath) -> bool {
    matches!(view.shape.resolve(path), (Place::Body(_), None))
}

fn ids_in_body<'a>(view: View<'a>) -> SmallVec<[&'a [u8]; 2]> {
    ids(view).filter(|path| is_in_body(view, path)).filter_map(|path| view.raw(path)).collect()
}

/// The length of an id must not decide it.
fn is_sortable(view: View) -> bool {
    let ids_length = || ids_in_body(view).iter().map(|id| id.len()).sum::<usize>();
    let length = view.body().len();
    view.layout.body.is_json()
        && (length <= LARGEST_SORTED || length <= LARGEST_SORTED + ids_length())
}

fn write_sorted(value: &[u8], depth: u8, left_out: &[&[u8]], out: &mut Vec<u8>) {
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
    members.retain(|(_, value)| !left_out.iter().any(|id| std::ptr::eq(*id, *value)));
    // The sort is stable: a list's items, whose keys are empty, keep their order.
    members.sort_by_key(|(key, _)| *key);
    out.push(if json::is_array(value) { b'[' } else { b'{' });
    for (key, value) in members {
        out.extend(key);
        write_sorted(value, depth - 1, left_out, out);
        out.push(b',');
    }
    out.push(b']');
}

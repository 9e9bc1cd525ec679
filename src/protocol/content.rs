//! Makes the digests by which two requests are known to ask for the same thing.

use std::{borrow::Cow, hash::Hasher};

use smallvec::SmallVec;

use super::{
    FieldPath, Packet, Protocol, Value,
    body::Body,
    document::{MAX_SORTED_BYTES, write_canonical},
    parser::Parser,
    path::Location,
    view::View,
    writer::Writer,
};
use crate::message::Digest;

/// [`exact`] sorts JSON of up to this size. Stored records depend on it.
const SMALL_JSON: usize = 4096;

/// A digest of all of a request but its id.
pub fn exact(parser: &Parser, request: &Packet) -> Digest {
    digest(parser, request, parser.protocol().view(request).is_some_and(is_small_json), &[])
}

/// The same without the `ignored` fields, and with the keys of any sortable body in order.
pub fn canonical(parser: &Parser, request: &Packet, ignored: &[FieldPath]) -> Digest {
    digest(parser, request, parser.protocol().view(request).is_some_and(is_sortable), ignored)
}

/// Hashes the route, any payload in the header, and the bytes of the body around its ids. The rest
/// of the header is left out, since the length in it grows with the id.
pub fn hash(view: Option<View>, request: &Packet, hasher: &mut impl Hasher) {
    hasher.write(request.route());
    let Some(view) = view else { return };
    for (field, span) in view.layout.header.0.iter().zip(view.spans.fields) {
        let bytes = &view.message[span.range()];
        let is_this = |path| view.raw(path).is_some_and(|id| std::ptr::eq(id, bytes));
        if field.encoding.is_payload() && !ids(view).any(is_this) {
            hasher.write(bytes);
        }
    }
    let (mut rest, mut ids) = (view.body(), in_body(view, ids(view)));
    ids.sort_unstable_by_key(|id| id.as_ptr());
    for id in ids {
        let start = id.as_ptr().addr().wrapping_sub(rest.as_ptr().addr());
        if let Some(after) = rest.get(start.saturating_add(id.len())..) {
            hasher.write(&rest[..start]);
            rest = after;
        }
    }
    hasher.write(rest);
    for attachment in &request.attachments {
        hasher.write(&attachment.bytes);
    }
}

/// Whether [`exact`] and [`canonical`] can differ for a request of which no field is ignored.
pub fn forms_can_differ(request: View) -> bool {
    is_sortable(request) && !is_small_json(request)
}

fn digest(parser: &Parser, request: &Packet, sorts: bool, ignored: &[FieldPath]) -> Digest {
    let mut blanked = Cow::Borrowed(request);
    if let Some(view) = parser.protocol().view(request) {
        let zero = Value::Int(0);
        let ids = ids(view).map(|path| (path, Some(&zero)));
        // A field of the body is removed. One of the header cannot be, so it is set to zero.
        let ignored = ignored.iter().map(|path| (path, (!is_in_body(view, path)).then_some(&zero)));
        for (path, value) in ids.chain(ignored) {
            // Sorting leaves out the fields in the body, which spares a patch for each.
            if !(sorts && is_in_body(view, path))
                && let Some(patched) = Writer::new(parser).patch(&blanked, path, value)
            {
                blanked = Cow::Owned(patched);
            }
        }
    }
    let sorted = if sorts { sorted(parser.protocol(), &blanked, ignored) } else { None };
    let attachments = request.attachments.iter().map(|message| &message.bytes[..]);
    let message = sorted.as_deref().unwrap_or(&blanked.message.bytes);
    Digest::of(std::iter::once(message).chain(attachments))
}

/// The message with its keys in order, and without spacing, ids and the `ignored` fields.
fn sorted(protocol: &Protocol, packet: &Packet, ignored: &[FieldPath]) -> Option<Vec<u8>> {
    let view = protocol.view(packet)?;
    let body = view.spans.body.range();
    let left_out = in_body(view, ids(view).chain(ignored));
    let mut message = Vec::with_capacity(view.message.len());
    message.extend(&view.message[..body.start]);
    write_canonical(view.layout.body, view.body(), &left_out, &mut message);
    message.extend(&view.message[body.end..]);
    protocol.framing_of(view.shape).frame(message)
}

fn ids<'a>(view: View<'a>) -> impl Iterator<Item = &'a FieldPath> {
    view.shape.id.iter().chain(&view.shape.echo)
}

fn is_in_body(view: View, path: &FieldPath) -> bool {
    matches!(view.shape.resolve(path), (Location::Body(_), None))
}

/// The bytes of those fields that are in the body.
fn in_body<'a>(
    view: View<'a>,
    paths: impl Iterator<Item = &'a FieldPath>,
) -> SmallVec<[&'a [u8]; 2]> {
    paths.filter(|path| is_in_body(view, path)).filter_map(|path| view.raw(path)).collect()
}

fn is_small_json(view: View) -> bool {
    view.layout.body.is_json() && fits(view, SMALL_JSON)
}

fn is_sortable(view: View) -> bool {
    (view.layout.body.is_json() || view.layout.body == Body::Msgpack)
        && fits(view, MAX_SORTED_BYTES)
}

/// Whether the body is no larger than `limit` without its ids, whose length must not decide it.
fn fits(view: View, limit: usize) -> bool {
    let ids_length = || in_body(view, ids(view)).iter().map(|id| id.len()).sum::<usize>();
    view.body().len() <= limit || view.body().len() <= limit + ids_length()
}

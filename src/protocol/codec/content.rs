//! Says when two requests ask for the same thing.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::Codec;
use crate::{
    message::Digest,
    protocol::{
        FieldPath, Packet, Value,
        body::Body,
        document::{LARGEST_SORTED, write_canonical},
        path::Place,
        view::View,
    },
};

/// [`Codec::content`] sorts JSON of up to this size. Stored records depend on it.
const SMALL_JSON: usize = 4096;

impl Codec {
    /// Stands for all of a request but its id, for a client that resends the same bytes.
    pub fn content(&self, request: &Packet) -> Digest {
        self.digest(request, self.view(request).is_some_and(is_small_json), &[])
    }

    /// The same for a client that builds its request again. Swift, Lua and Go clients write the
    /// same map in another order each time.
    pub fn canonical_content(&self, request: &Packet, ignored: &[FieldPath]) -> Digest {
        self.digest(request, self.view(request).is_some_and(is_sortable), ignored)
    }

    /// [`Codec::content`], where it can differ from the canonical content. Release 0.1.0 stored
    /// its records under it.
    pub fn former_content(&self, request: &Packet) -> Option<Digest> {
        let view = self.view(request)?;
        (is_sortable(view) && !is_small_json(view)).then(|| self.content(request))
    }

    fn digest(&self, request: &Packet, sorts: bool, ignored: &[FieldPath]) -> Digest {
        let mut blank = Cow::Borrowed(request);
        if let Some(view) = self.view(request) {
            let zero = Value::Int(0);
            let ids = ids(view).map(|path| (path, Some(&zero)));
            let ignored =
                ignored.iter().map(|path| (path, (!is_in_body(view, path)).then_some(&zero)));
            // Sorting leaves out the fields in the body, which spares a patch for each.
            for (path, value) in ids.chain(ignored) {
                if !(sorts && is_in_body(view, path))
                    && let Some(patched) = self.patch(&blank, path, value)
                {
                    blank = Cow::Owned(patched);
                }
            }
        }
        let sorted = if sorts { self.sorted(&blank, ignored) } else { None };
        let attachments = request.attachments.iter().map(|message| &message.bytes[..]);
        let message = sorted.as_deref().unwrap_or(&blank.message.bytes);
        Digest::of(std::iter::once(message).chain(attachments))
    }

    /// A message with its keys in order, and without spacing, ids and the `ignored` fields.
    fn sorted(&self, packet: &Packet, ignored: &[FieldPath]) -> Option<Vec<u8>> {
        let view = self.view(packet)?;
        let (body, left_out) = (view.spans.body.range(), in_body(view, ids(view).chain(ignored)));
        let mut message = Vec::with_capacity(view.message.len());
        message.extend(&view.message[..body.start]);
        write_canonical(view.layout.body, view.body(), &left_out, &mut message);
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
    (view.layout.body.is_json() || view.layout.body == Body::Msgpack) && fits(view, LARGEST_SORTED)
}

/// Whether the body is no larger than `limit` without its ids, whose length must not decide it.
fn fits(view: View, limit: usize) -> bool {
    let ids_length = || in_body(view, ids(view)).iter().map(|id| id.len()).sum::<usize>();
    view.body().len() <= limit || view.body().len() <= limit + ids_length()
}

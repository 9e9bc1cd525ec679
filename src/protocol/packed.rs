//! Reads bodies whose fields cannot be found in place: those that are compressed one by one, as
//! Pitaya's are, and those with MessagePack records, as Colyseus's are.
//!
//! A packet passes on as it came. An unpacked copy is made only when something asks about its body,
//! and is not kept, so it adds nothing to what a session holds.

use std::borrow::Cow;

use super::{
    FieldPath, Kind, Packet, Protocol, Value,
    body::{Body, records, splice},
    parser::Parser,
    path::Location,
    view::View,
    writer::Writer,
};
use crate::compression::{Wrapper, inflate_whole};

/// The packet with a plain body. One that does not unpack within `limit` is returned as it is.
pub fn unpack<'a>(parser: &Parser, packet: &'a Packet, limit: usize) -> Cow<'a, Packet> {
    unpacked_copy(parser, packet, limit).map_or(Cow::Borrowed(packet), Cow::Owned)
}

/// The same, but only if one of the fields is in the body.
#[inline]
pub fn unpack_for<'a, 'p>(
    parser: &Parser,
    packet: &'a Packet,
    paths: impl IntoIterator<Item = &'p FieldPath>,
    limit: usize,
) -> Cow<'a, Packet> {
    let is_in_body = |view: View, path| !matches!(view.shape.resolve(path).0, Location::Named(_));
    match packed(parser.protocol(), packet) {
        Some(view) if paths.into_iter().any(|path| is_in_body(view, path)) => {
            unpack(parser, packet, limit)
        }
        _ => Cow::Borrowed(packet),
    }
}

/// The packet's fields, if its body may be packed.
#[inline]
pub fn packed<'a>(protocol: &'a Protocol, packet: &'a Packet) -> Option<View<'a>> {
    let view = protocol.view(packet)?;
    (may_be_compressed(protocol, packet, view) || may_have_records(view)).then_some(view)
}

/// Pitaya's handshake has no flag that says so.
fn may_be_compressed(protocol: &Protocol, packet: &Packet, view: View) -> bool {
    (packet.kind == Kind::Handshake && protocol.dictionary.is_some())
        || (protocol.zlib.as_ref().and_then(|flag| view.get(flag)))
            .is_some_and(|bits| bits != Value::Int(0))
}

fn may_have_records(view: View) -> bool {
    view.layout.body == Body::Msgpack && records::may_occur_in(view.body())
}

fn unpacked_copy(parser: &Parser, packet: &Packet, limit: usize) -> Option<Packet> {
    let protocol = parser.protocol();
    let view = packed(protocol, packet)?;
    let with_body = |body: Vec<u8>| {
        let bytes = splice(view.message, view.spans.body.range(), &body);
        let message = packet.message.with_bytes(protocol.framing_of(view.shape).frame(bytes)?);
        parser.read_as(packet.parsed.as_ref()?.shape, message)
    };
    if may_be_compressed(protocol, packet, view) {
        let copy = with_body(inflate_whole(Wrapper::Zlib, view.body(), limit)?)?;
        let unflagged =
            protocol.zlib.as_ref().and_then(|flag| Writer::new(parser).patch(&copy, flag, None));
        Some(unflagged.unwrap_or(copy))
    } else {
        with_body(records::expand(view.body(), limit)?)
    }
}

//! Reads bodies that are compressed one by one, as Pitaya's are.
//!
//! A packet passes on as it came. An inflated copy is made only when something asks about its body,
//! and is not kept, so it adds nothing to what a session holds.

use std::borrow::Cow;

use super::{
    FieldPath, Kind, Packet, Protocol, Value, body::splice, parser::Parser, path::Location,
    view::View, writer::Writer,
};
use crate::compression::{Wrapper, inflate_whole};

/// The packet as it would be without compression. One that does not inflate within `limit` is
/// returned as it is.
pub fn inflate<'a>(parser: &Parser, packet: &'a Packet, limit: usize) -> Cow<'a, Packet> {
    inflated_copy(parser, packet, limit).map_or(Cow::Borrowed(packet), Cow::Owned)
}

/// The same, but only if one of the fields is in the body.
#[inline]
pub fn inflate_for<'a, 'p>(
    parser: &Parser,
    packet: &'a Packet,
    paths: impl IntoIterator<Item = &'p FieldPath>,
    limit: usize,
) -> Cow<'a, Packet> {
    let is_in_body = |view: View, path| !matches!(view.shape.resolve(path).0, Location::Named(_));
    match compressed(parser.protocol(), packet) {
        Some(view) if paths.into_iter().any(|path| is_in_body(view, path)) => {
            inflate(parser, packet, limit)
        }
        _ => Cow::Borrowed(packet),
    }
}

/// The packet's fields, if its body may be compressed. Pitaya's handshake has no flag that says so.
#[inline]
pub fn compressed<'a>(protocol: &'a Protocol, packet: &'a Packet) -> Option<View<'a>> {
    if packet.kind == Kind::Handshake && protocol.dictionary.is_some() {
        return protocol.view(packet);
    }
    let flag = protocol.zlib.as_ref()?;
    protocol.view(packet).filter(|view| view.get(flag).is_some_and(|bits| bits != Value::Int(0)))
}

fn inflated_copy(parser: &Parser, packet: &Packet, limit: usize) -> Option<Packet> {
    let protocol = parser.protocol();
    let view = compressed(protocol, packet)?;
    let body = inflate_whole(Wrapper::Zlib, view.body(), limit)?;
    let bytes = splice(view.message, view.spans.body.range(), &body);
    let message = packet.message.with_bytes(protocol.framing_of(view.shape).frame(bytes)?);
    let copy = parser.read_as(packet.parsed.as_ref()?.shape, message)?;
    let unflagged =
        protocol.zlib.as_ref().and_then(|it| Writer::new(parser).patch(&copy, it, None));
    Some(unflagged.unwrap_or(copy))
}

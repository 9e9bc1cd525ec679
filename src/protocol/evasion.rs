//! Finds a client's messages that its server would run and no rule would see. No honest client
//! writes them, so they end the session.

use super::{Packet, Protocol, address::MAX_FIELD_BYTES, body::json, layout::Layout, view::View};
use crate::message::{Format, Message};

/// Whether a message fits no shape, and a server may read it all the same.
pub fn evades_rules(protocol: &Protocol, packet: &Packet) -> bool {
    let message = &packet.message;
    let is_ambiguous = |layout: &Layout| layout.is_ambiguous(&message.bytes);
    !packet.has_shape()
        && (is_misspelt_event(protocol, message) || protocol.layouts.iter().any(is_ambiguous))
}

/// Whether a request's id or an echoed field is too long to keep, so that it could get no error.
#[inline]
pub fn has_long_address(protocol: &Protocol, request: &Packet) -> bool {
    let has_long_field = |view: View| {
        let mut fields = view.shape.addressing().filter_map(|path| view.raw(path));
        fields.any(|field| field.len() > MAX_FIELD_BYTES)
    };
    request.message.bytes.len() > MAX_FIELD_BYTES
        && protocol.view(request).is_some_and(has_long_field)
}

/// Socket.IO's server takes any spelling of a number in a header, as in `42 1["buy"]`.
fn is_misspelt_event(protocol: &Protocol, Message { format, bytes, .. }: &Message) -> bool {
    let is_event = *format == Format::Text && matches!(bytes[..], [b'4', b'2' | b'5', ..]);
    let fits = |layout: &Layout| layout.body_of(bytes).is_some_and(json::is_array);
    protocol.is_engine_io() && is_event && !protocol.layouts.iter().any(fits)
}

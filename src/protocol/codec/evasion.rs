//! Finds a client's messages that its server would run and no rule would see. No honest client
//! writes them, so they end the session.

use super::Codec;
use crate::{
    message::{Format, Message},
    protocol::{
        Packet,
        address::LONGEST_FIELD,
        body::{Body, json},
        layout::Layout,
        view::View,
    },
};

impl Codec {
    /// Whether a message that fits no shape is one that a server may read all the same.
    pub(super) fn is_disguised(&self, message: &Message) -> bool {
        let is_ambiguous = |layout: &Layout| {
            layout.body == Body::CaselessJson && layout.is_ambiguous(&message.bytes)
        };
        self.is_misspelt_event(message) || self.protocol.layouts.iter().any(is_ambiguous)
    }

    /// Whether a request's id or an echoed field is too long to keep, so that it could get no error.
    #[inline]
    pub(super) fn has_long_address(&self, request: &Packet) -> bool {
        let too_long = |view: View| {
            let mut fields = view.shape.addressing().filter_map(|path| view.raw(path));
            fields.any(|field| field.len() > LONGEST_FIELD)
        };
        request.message.bytes.len() > LONGEST_FIELD && self.view(request).is_some_and(too_long)
    }

    /// Socket.IO's server takes any spelling of a number in a header, as in `42 1["buy"]`.
    fn is_misspelt_event(&self, Message { format, bytes, .. }: &Message) -> bool {
        let is_event = *format == Format::Text && matches!(bytes[..], [b'4', b'2' | b'5', ..]);
        let fits = |layout: &Layout| layout.body_of(bytes).is_some_and(json::is_array);
        self.protocol.is_engine_io() && is_event && !self.protocol.layouts.iter().any(fits)
    }
}

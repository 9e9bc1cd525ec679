//! Reads bodies whose fields cannot be found in place: those that are compressed one by one, as
//! Pitaya's are, and those with MessagePack records, as Colyseus's are.
//!
//! A packet passes on as it came. An unpacked copy is made only when something asks about its body,
//! and serves all the questions about that packet.

use std::cell::{Cell, RefCell};

use bytes::Bytes;

use super::{
    FieldPath, Kind, Packet, Protocol, Value,
    body::{Body, records, splice},
    parser::Parser,
    path::Location,
    view::View,
    writer::Writer,
};
use crate::{
    compression::{Wrapper, inflate_into},
    message::{Reason, Side},
};

/// How much [`Unpacker::growth`] a session should allow before it lets its client wait.
pub const GROWTH_BURST: usize = 1 << 20;

/// A packet's plain copy, or `None` if its fields are read in place.
type Unpacked = Result<Option<Packet>, Reason>;

#[derive(Debug, Default)]
pub struct Unpacker {
    /// The message that was last asked about, and what became of it.
    last: RefCell<Option<Box<(Bytes, Unpacked)>>>,
    growth: Cell<usize>,
}

impl Unpacker {
    /// Fails if the body is packed, and does not unpack within `limit`.
    pub fn unpack(&self, parser: &Parser, packet: &Packet, limit: usize) -> Unpacked {
        let Some(view) = packed(parser.protocol(), packet) else { return Ok(None) };
        let mut last = self.last.borrow_mut();
        last.take_if(|last| !std::ptr::eq(&last.0[..], view.message));
        let (_, unpacked) = &**last.get_or_insert_with(|| {
            Box::new((packet.message.bytes.clone(), self.copy(parser, packet, view, limit)))
        });
        // The packet may since have been marked as one that a link must not compress.
        let marked =
            |it: Packet| Packet { message: packet.message.with_bytes(it.message.bytes), ..it };
        Ok(unpacked.clone()?.map(marked))
    }

    /// Frees the last copy.
    #[inline]
    pub fn release(&mut self) {
        *self.last.get_mut() = None;
    }

    pub fn buffered_bytes(&self) -> usize {
        match self.last.borrow().as_deref() {
            Some((_, Ok(Some(copy)))) => copy.message.bytes.len(),
            _ => 0,
        }
    }

    /// The bytes that unpacking has added to the client's bodies: work that it got for nothing.
    pub fn growth(&self) -> usize {
        self.growth.get()
    }

    pub fn reset_growth(&mut self) {
        self.growth.set(0);
    }

    fn copy(&self, parser: &Parser, packet: &Packet, view: View, limit: usize) -> Unpacked {
        let (protocol, is_clients) = (parser.protocol(), view.shape.from == Side::Client);
        // This bounds the work that cannot wait, such as refusing a backlog as the session ends.
        if is_clients && self.growth() > limit.saturating_add(GROWTH_BURST).saturating_mul(2) {
            return Err(Reason::Overloaded);
        }
        let mut body = Vec::new();
        let is_compressed = may_be_compressed(protocol, packet, view);
        let finished = if is_compressed {
            inflate_into(Wrapper::Zlib, view.body(), limit, &mut body)
        } else {
            records::expand(view.body(), limit, &mut body)
        };
        if is_clients {
            self.growth.set(self.growth() + body.len().saturating_sub(view.body().len()));
        }
        let flag = compression_flag(protocol, view);
        let copy = finished.and_then(|()| {
            let bytes = splice(view.message, view.spans.body.range(), &body);
            let message = packet.message.with_bytes(protocol.framing_of(view.shape).frame(bytes)?);
            let copy = parser.read_as(packet.parsed.as_ref()?.shape, message)?;
            Some(flag.and_then(|flag| Writer::new(parser).patch(&copy, flag, None)).unwrap_or(copy))
        });
        match copy {
            None if body.len() > limit => Err(Reason::MessageTooLarge),
            None if !is_compressed => Err(Reason::Malformed),
            None if flag.is_some() && !view.body().is_empty() => Err(Reason::Malformed),
            // With no flag, a body that does not inflate may be a plain one.
            copy => Ok(copy),
        }
    }
}

/// Whether one of the fields is in a body that may be packed.
#[inline]
pub fn hides<'p>(
    protocol: &Protocol,
    packet: &Packet,
    paths: impl IntoIterator<Item = &'p FieldPath>,
) -> bool {
    let is_in_body = |view: View, path| !matches!(view.shape.resolve(path).0, Location::Named(_));
    packed(protocol, packet)
        .is_some_and(|view| paths.into_iter().any(|path| is_in_body(view, path)))
}

/// The packet's fields, if its body may be packed.
#[inline]
pub fn packed<'a>(protocol: &'a Protocol, packet: &'a Packet) -> Option<View<'a>> {
    let view = protocol.view(packet)?;
    (may_be_compressed(protocol, packet, view) || has_records(view)).then_some(view)
}

/// Pitaya's handshake has no flag that says so.
fn may_be_compressed(protocol: &Protocol, packet: &Packet, view: View) -> bool {
    (packet.kind == Kind::Handshake && protocol.dictionary.is_some())
        || compression_flag(protocol, view).is_some()
}

/// The flag that marks the body as compressed, if it is set.
fn compression_flag<'a>(protocol: &'a Protocol, view: View) -> Option<&'a FieldPath> {
    protocol.zlib.as_ref().filter(|flag| view.get(flag).is_some_and(|bits| bits != Value::Int(0)))
}

fn has_records(view: View) -> bool {
    view.layout.body == Body::Msgpack && records::occur_in(view.body())
}

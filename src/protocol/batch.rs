//! JSON-RPC's batches, each of which is a list of messages in one.

use super::{Kind, Packet, Piece, body::Body, input::MAX_PARTS};
use crate::message::{Compression, Message, Reason, Side};

/// `trailer` is the delimiter that ends each member, and the batch.
pub fn join(members: &[Packet], trailer: &[u8]) -> Message {
    let messages = || members.iter().map(|member| &member.message);
    let bodies: Vec<_> = messages()
        .map(|message| message.bytes.strip_suffix(trailer).unwrap_or(&message.bytes))
        .collect();
    let bytes = [b"[", &bodies.join(&b',')[..], b"]", trailer].concat();
    // One member that must not be compressed decides for the whole batch.
    let secret = messages().find(|message| message.compression == Compression::Forbidden);
    match secret.or(messages().next()) {
        Some(model) => model.with_bytes(bytes),
        None => Message::text(bytes),
    }
}

/// Reads each member with `read`. A list in which no member is understood passes unread.
pub fn split(
    whole: Message,
    from: Side,
    trailer: &[u8],
    mut read: impl FnMut(Message) -> Result<Packet, Reason>,
) -> Result<Piece, Reason> {
    let mut members = Vec::new();
    let mut fault = None;
    let mut any_known = false;
    let mut too_many = false;
    let array = whole.bytes.strip_suffix(trailer).unwrap_or_default();
    let scanned = Body::Json.scan(array, |member| {
        let bytes = match trailer {
            [] => whole.bytes.slice(member.value),
            _ => [&array[member.value], trailer].concat().into(),
        };
        match read(whole.with_bytes(bytes)) {
            Ok(packet) => {
                any_known |= packet.kind != Kind::Unknown;
                if members.len() < MAX_PARTS {
                    members.push(packet);
                } else {
                    too_many = true;
                }
            }
            Err(reason) => fault = Some(reason),
        }
    });
    match (scanned, fault) {
        (Some(()), Some(reason)) => Err(reason),
        (Some(()), None) if any_known && !too_many => Ok(Piece::Batch { whole, members }),
        (Some(()), None) if any_known && from == Side::Client => Err(Reason::MessageTooLarge),
        _ => Ok(Piece::One(Packet::unknown(whole))),
    }
}

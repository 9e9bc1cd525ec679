//! JSON-RPC's batches: a list of messages in one.

use super::{Codec, MOST_PARTS};
use crate::{
    message::{Compression, Message, Reason, Side},
    protocol::{Kind, Packet, Piece, body::Body},
};

impl Codec {
    /// A batch of these packets.
    pub fn join(&self, members: &[Packet]) -> Message {
        let from = members.iter().find_map(|member| self.view(member)).map(|view| view.shape.from);
        let trailer = self.protocol.framing[from.unwrap_or(Side::Server)].trailer();
        let bodies: Vec<_> = (members.iter().map(|member| &member.message.bytes[..]))
            .map(|bytes| bytes.strip_suffix(trailer).unwrap_or(bytes))
            .collect();
        let bytes = [b"[", &bodies.join(&b',')[..], b"]", trailer].concat();
        let messages = || members.iter().map(|member| &member.message);
        // One member that must not be compressed decides for the whole batch.
        let secret = messages().find(|message| message.compression == Compression::Forbidden);
        match secret.or(messages().next()) {
            Some(model) => model.with_bytes(bytes),
            None => Message::text(bytes),
        }
    }

    /// A list in which no member is understood passes unread.
    pub(super) fn split_batch(&mut self, from: Side, whole: Message) -> Result<Piece, Reason> {
        let protocol = self.protocol.clone();
        let trailer = protocol.framing[from].trailer();
        let mut members = Vec::new();
        let mut fault = None;
        let (mut count, mut any_known) = (0, false);
        let array = whole.bytes.strip_suffix(trailer).unwrap_or_default();
        let scanned = Body::Json.scan(array, |member| {
            let bytes = match trailer {
                [] => whole.bytes.slice(member.value),
                _ => [&array[member.value], trailer].concat().into(),
            };
            count += 1;
            match self.admit(from, whole.with_bytes(bytes)) {
                Ok(packet) => {
                    any_known |= packet.kind != Kind::Unknown;
                    members.extend((count <= MOST_PARTS).then_some(packet));
                }
                Err(reason) => fault = Some(reason),
            }
        });
        let too_many = count > MOST_PARTS;
        match (scanned, fault) {
            (Some(()), Some(reason)) => Err(reason),
            (Some(()), None) if any_known && !too_many => Ok(Piece::Batch { whole, members }),
            (Some(()), None) if any_known && from == Side::Client => Err(Reason::MessageTooLarge),
            _ => Ok(Piece::One(Packet::unknown(whole))),
        }
    }
}

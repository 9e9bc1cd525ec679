//! Reads a session's messages, and does to each what a rule might.

use tideover::{
    message::{Cause, Failure, Message, Reason, Side},
    protocol::{Codec, Kind, Packet, Piece, Template, Value},
};

use crate::parts;

pub const LIMIT: usize = 1 << 16;

/// A part's flags give its sender and its format.
pub fn messages(input: &[u8]) -> impl Iterator<Item = (Side, Message)> {
    parts(input).map(|(flags, bytes)| {
        let is_text = flags & 2 == 0 && str::from_utf8(bytes).is_ok();
        let message = if is_text { Message::text } else { Message::binary };
        (Side::BOTH[usize::from(flags & 1)], message(bytes.to_vec()))
    })
}

/// Feeds one message, and adds what can then be read to `pieces`.
pub fn read(
    codec: &mut Codec,
    from: Side,
    message: Message,
    pieces: &mut Vec<(Side, Piece)>,
) -> Result<(), Reason> {
    codec.feed(from, message);
    while let Some(piece) = codec.next(from)? {
        pieces.push((from, piece));
    }
    Ok(())
}

/// The first few packets, which are all that is worth the time.
pub fn packets(pieces: &[(Side, Piece)]) -> impl Iterator<Item = (Side, &Packet)> {
    let all = pieces.iter().flat_map(|(from, piece)| piece.packets().iter().map(|it| (*from, it)));
    all.take(8)
}

/// A packet comes back from a cache as it went in, and a field reads back as it was set.
pub fn edit(codec: &Codec, from: Side, packet: &Packet) {
    let copy = codec.restore(from, codec.save(packet)).unwrap();
    assert_eq!((&copy.message, &copy.attachments), (&packet.message, &packet.attachments));
    codec.answer_heartbeat(packet);
    for path in ["/params/key", "/key", "/1/key", "/2", "/24/2"] {
        let Ok(path) = codec.protocol().field(path) else { continue };
        codec.field(packet, &path);
        codec.patch(packet, &path, None);
        for value in [Value::Int(300), Value::Text("\"é\n".into())] {
            if let Some(patched) = codec.patch(packet, &path, Some(&value)) {
                assert_eq!(codec.field(&patched, &path), Some(value), "{path} of {patched:?}");
            }
        }
    }
}

/// The error for a request, as its client would read it.
pub fn timeout(codec: &Codec, request: &Packet, template: Option<&Template>) -> Option<Packet> {
    let failure = Failure::unknown(Cause::Timeout);
    let error = codec.error(&codec.address(request), failure, template, &[])?;
    codec.restore(Side::Server, codec.save(&error))
}

pub fn requests(pieces: &[(Side, Piece)]) -> impl Iterator<Item = &Packet> {
    let is_request =
        |(from, packet): &(Side, &Packet)| (*from, packet.kind) == (Side::Client, Kind::Request);
    packets(pieces).filter(is_request).map(|(_, packet)| packet)
}

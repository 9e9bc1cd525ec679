//! What the fuzz targets share. `run` beside this file runs them.

use std::sync::Arc;

use tideover::{
    message::{Cause, Failure, Message, Opening, Side, Upgrade},
    protocol::{Codec, Kind, Packet, Piece, Protocol, Template, Value},
};

/// Cuts an input into parts at a byte that text never has, and gives each part's first byte apart.
pub fn parts(input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    input.split(|byte| *byte == 0xfe).filter_map(<[u8]>::split_first).map(|(a, b)| (*a, b))
}

pub fn websocket() -> Opening {
    Opening::WebSocket(Upgrade { target: "/".parse().unwrap(), headers: Default::default() })
}

/// Reads a session's messages, checks that no byte is lost, and does to each what a rule might.
pub fn converse(
    protocol: &Arc<Protocol>,
    opening: &Opening,
    error: Option<&Template>,
    input: &[u8],
) {
    let mut codec = protocol.codec(opening, 1 << 16);
    let (mut fed, mut read, mut packets) = (0, 0, Vec::new());
    for (flags, bytes) in parts(input) {
        let from = Side::BOTH[usize::from(flags & 1)];
        let message = if flags & 2 == 0 { Message::text } else { Message::binary };
        fed += bytes.len();
        codec.feed(from, message(bytes.to_vec()));
        loop {
            match codec.next(from) {
                Ok(Some(Piece::One(packet))) => {
                    let messages = packet.attachments.iter().chain([&packet.message]);
                    read += messages.map(|message| message.bytes.len()).sum::<usize>();
                    packets.push(packet);
                }
                Ok(Some(Piece::Batch { whole, members })) => {
                    read += whole.bytes.len();
                    codec.join(&members);
                    packets.extend(members);
                }
                Ok(None) => break,
                Err(_) => return,
            }
        }
    }
    for side in Side::BOTH {
        read += std::iter::from_fn(|| codec.remainder(side))
            .map(|rest| rest.bytes.len())
            .sum::<usize>();
        codec.make_heartbeat(side);
    }
    assert_eq!(read, fed, "bytes were lost or made up");

    packets.truncate(8);
    for packet in &packets {
        edit(&codec, packet);
        if packet.kind == Kind::Request {
            answer(&codec, packet, error, &packets);
        }
    }
}

fn edit(codec: &Codec, packet: &Packet) {
    assert_eq!(
        codec.restore(codec.save(packet)).map(|copy| copy.message),
        Some(packet.message.clone())
    );
    codec.answer_heartbeat(packet);
    for path in ["/params/key", "/1/key", "/2", "/3/1"] {
        let Ok(path) = codec.protocol().field(path) else { continue };
        codec.field(packet, &path);
        for value in [None, Some(Value::Int(300)), Some(Value::Text("\"é\n".into()))] {
            codec.patch(packet, &path, value.as_ref());
        }
    }
}

fn answer(codec: &Codec, request: &Packet, error: Option<&Template>, packets: &[Packet]) {
    if let Some(renumbered) = codec.renumber(request, 7) {
        assert_eq!(codec.content(&renumbered), codec.content(request), "the id counts as content");
    }
    let address = codec.address(request);
    codec.error(&address, Failure::unknown(Cause::Timeout), error, &[]);
    for reply in packets.iter().filter(|packet| packet.kind == Kind::Reply) {
        codec.readdress(reply, &address);
    }
}

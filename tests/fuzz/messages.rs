//! Framers, headers and field readers, through each preset and each worked example.

use std::sync::{Arc, LazyLock};

use tideover::{
    config::Config,
    message::{Message, Opening, Side},
    protocol::{Codec, Kind, Piece},
    session::Rules,
};

use crate::{
    Target,
    conversation::{self, LIMIT, edit, packets, read, requests, timeout},
    proxy, websocket,
};

pub const MESSAGES: Target = Target { name: "messages", check: converse, seeds };
pub const FRAMERS: Target = Target { name: "framers", check: split_anywhere, seeds };

/// Each protocol, and a short session in it.
const GAMES: &[(&str, &[u8])] = &[
    ("protocol = 'json-rpc'", b"0{\"method\":\"b\\u0075y\",\"params\":{\"key\":[1.5,\"}\\\"\",{}]},\"id\":\"a\"}\xfe1{\"id\":1.0,\"result\":[]}\xfe0[{\"Method\":\"a\",\"ID\":2},1]"),
    ("protocol = { preset = 'json-rpc', delimiter = \"\\r\\n\" }", b"0{\"method\":\"a\",\"id\":1}\r\n[{\"method\":\"a\",\"id\":2}]\r\n{\"id\xfe1{\"id\":1}\r\n"),
    ("protocol = 'socket.io'\nerror = '[{route}]'", b"10{\"pingInterval\":1}\xfe042/game,12[\"buy\",{\"key\":1}]\xfe0451-2[\"a\",{}]\xfe2a\xfe1431[]\xfe12"),
    ("protocol = 'signalr'", b"0{}\x1e{\"type\":1,\"invocationId\":\"1\",\"target\":\"a\"}\x1e{\"type\":6}\x1e\xfe1{\"type\":3,\"invocationId\":\"2\"}\x1e"),
    ("protocol = 'phoenix'", b"0[\"3\",\"4\",\"room:1\",\"buy\",{}]\xfe1[\"1\",\"3\",\"a\",\"phx_reply\",{}]\xfe0[null,\"5\",\"phoenix\",\"heartbeat\",{}]"),
    ("protocol = 'pomelo'", b"2\x04\0\0\x0e\0\xac\x02\x01a{\"key\":1}\x04\0\0\x04\x01\x01\0\x01\xfe3\x01\0\0\x26{\"sys\":{\"heartbeat\":3,\"dict\":{\"a\":1}}}\x04\0\0\x04\x04\x01{}"),
    ("protocol = 'nakama'", b"0{\"cid\":\"1\",\"rpc\":{\"id\":\"a\"}}\xfe2\x0a\x012\xc2\x01\x09\x0a\x03buy\x12\x02{}\x1b\x1c\xfe3\x0a\x013\xc2\x01\0\xfe2\x0a\x011\x82\x02\0"),
    ("protocol = 'colyseus'", b"2\x15\x01\xa3buy\xd4\x72\x40\x92\xa3key\xa1b\x01\x92\xd4\x72\x41\x91\xa1n\x01\x41\x02"),
    ("protocol = 'colyseus'", b"2\x15\xcd\x2c\x01\xa3buy\x82\xa3key\x92\x01\xd9\x01x\x02\xc4\x01\xff\xfe3\x16\0\0\x80\xfe2\x0d\x01\x92\0\x81\xa3key\xcb12345678"),
    ("protocol = 'signalr'", b"0{\"protocol\":\"messagepack\"}\x1e\xfe3{}\x1e\x02\x91\x06\xfe2\x0e\x95\x01\x80\xa11\xa1a\x91\x81\xa3key\x01\x02\x91\x06\xfe3\x07\x95\x03\x80\xa11\x03\x01"),
    ("protocol = 'pitaya'", b"2\x01\0\0\x02{}\xfe3\x01\0\0\x1d{\"sys\":{\"serializer\":\"json\"}}\xfe2\x04\0\0\x18\x10\x01\x01a\x78\x01\x01\x09\0\xf6\xff{\"key\":1}\x0f\x29\x02\xf1"),
    ("protocol = 'pitaya'", b"2\x01\0\0\x02{}\xfe3\x01\0\0\x21{\"sys\":{\"serializer\":\"protobuf\"}}\xfe2\x04\0\0\x07\0\x01\x01a\x12\x01b"),
    ("protocol = 'pitaya'", b"3\x01\0\0\x21{\"sys\":{\"serializer\":\"protobuf\"}}\xfe0\x04\0\0\x07\0\x01\x01a\x12\x01b"),
    ("protocol = 'tsrpc'", b"0[\"Buy\",{\"key\":1},1]\xfe2\x03\x29\x01\x2c\x03\x01\x29\x07\x31\xac\x02\xfe3\x03\x2f\x02\x28\x02no\x2d\x03\x31\x01\x35\x02\xfe3\x03\x28\x01\0\x31\x01\x35\x01\xfe2\0"),
    (include_str!("../../docs/examples/in-house.toml"), b"2\0\0\0\x0d\x07\xd1\0\0\0\x01\x12\x01a\0\0\0\x0a\0\x01\0\0\0\0\xfe3\0\0\0\x0e\x07\xd1\0\0\0\x07\0\0\0\0"),
    (include_str!("../../docs/examples/leaf.toml"), b"2\0\x0a{\"Buy\":{}}\0\x0c{\"Login\":{}}\xfe3\0\x10{\"BuyResult\":{}}"),
];

static RULES: LazyLock<Vec<Arc<Rules>>> = LazyLock::new(|| {
    let whole_file = |text| Some(Config::parse(text, "example").ok()?.proxies.remove(0));
    GAMES.iter().map(|(text, _)| whole_file(text).unwrap_or_else(|| proxy(text)).rules).collect()
});

fn seeds() -> Vec<Vec<u8>> {
    (0..).zip(GAMES).map(|(choice, (_, session))| [&[choice], *session].concat()).collect()
}

/// The first byte chooses the protocol.
fn choose(input: &[u8]) -> (&'static Rules, &[u8]) {
    let (choice, rest) = input.split_first().unwrap_or((&0, input));
    (&RULES[usize::from(*choice) % RULES.len()], rest)
}

/// No byte is lost, and whatever answers a request carries its id.
fn converse(input: &[u8]) {
    let (rules, input) = choose(input);
    let mut codec = Codec::new(rules.protocol.clone(), &websocket(), LIMIT);
    let (mut fed, mut pieces) = (0, Vec::new());
    for (from, message) in conversation::messages(input) {
        fed += message.bytes.len();
        if read(&mut codec, from, message, &mut pieces).is_err() {
            return;
        }
    }
    // Socket.IO holds an event back for its attachments, and Pomelo's handshake may lose a field.
    let mut kinds = pieces.iter().flat_map(|(_, piece)| piece.packets()).map(|packet| packet.kind);
    if !rules.protocol.is_engine_io() && !kinds.any(|kind| kind == Kind::Handshake) {
        assert_eq!(size(&mut codec, &pieces), fed, "bytes were lost or made up");
    }
    packets(&pieces).for_each(|(from, packet)| edit(&codec, from, packet));
    for request in requests(&pieces) {
        let error = timeout(&codec, request, rules.fallback.error.as_ref()).expect("an error");
        assert!(matches!(error.kind, Kind::Reply | Kind::HeartbeatAnswer), "{error:?}");
        assert_eq!(error.id, request.id);
        if let Some(renumbered) = codec.renumber(request, 7) {
            assert_eq!(codec.content(&renumbered), codec.content(request), "the id is content");
            assert_eq!(codec.readdress(&error, &codec.address(&renumbered)).id, renumbered.id);
        }
    }
}

fn size(codec: &mut Codec, pieces: &[(Side, Piece)]) -> usize {
    let read = pieces.iter().map(|(_, piece)| match piece {
        Piece::One(packet) => packet.message.bytes.len(),
        Piece::Batch { whole, .. } => whole.bytes.len(),
    });
    let rests = Side::BOTH.into_iter().filter_map(|side| codec.remainder(side));
    read.chain(rests.map(|rest| rest.bytes.len())).sum()
}

/// A stream gives the same messages, and the same fault, however it is split.
fn split_anywhere(input: &[u8]) {
    let (rules, input) = choose(input);
    if !rules.protocol.is_framed() {
        return;
    }
    for (from, stream) in conversation::messages(input) {
        let read_by = |step: usize| {
            let (mut codec, mut pieces) =
                (Codec::new(rules.protocol.clone(), &Opening::Stream, LIMIT), vec![]);
            let mut chunks = stream.bytes.chunks(step).map(|chunk| Message::binary(chunk.to_vec()));
            let end = chunks.try_for_each(|chunk| read(&mut codec, from, chunk, &mut pieces));
            let packets = pieces.iter().flat_map(|(_, piece)| piece.packets());
            let packets = packets.map(|it| (it.kind, it.id.clone(), it.message.clone()));
            (packets.collect::<Vec<_>>(), end.map(|()| codec.remainder(from)))
        };
        let whole = read_by(usize::MAX);
        for step in [1, 2 + input.len() % 13] {
            assert_eq!(read_by(step), whole, "in pieces of {step}");
        }
    }
}

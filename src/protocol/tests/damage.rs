//! Damaged messages must not panic, be changed in passing, or get an answer with the wrong id.

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;

#[test]
fn damaged_requests_pass_unchanged_and_are_answered_under_their_own_ids() {
    let json = r#"{"method":"b\u0075y","params":{"k":[1.5,"}\"",{}]},"id":"a"}"#;
    for (name, path, sample) in [
        ("json-rpc", "/params/k/1", text(json)),
        ("json-rpc", "/params/k", text(&format!("[{json}, 1]"))),
        ("socket.io", "/1/k", text(r#"42/game,12["buy",{"k":1}]"#)),
        ("signalr", "/a/0", text("{\"type\":1,\"invocationId\":\"1\",\"a\":[1]}\x1e")),
        ("phoenix", "/4/k", text(r#"["3","4","room:1","buy",{"k":1}]"#)),
        ("pomelo", "/k", binary(r#"04 00000c 00 ac02 01 'a{"k":1}'"#)),
        ("nakama", "/24/2", binary("0a01 '2' c201 09 0a03 'buy' 1202 '{}'")),
        ("colyseus", "/k/1", binary("15 cd2c01 a3 'buy' 82 a1'k' 92 01 d901'x' 05 c401ff")),
    ] {
        let protocol = preset(name).protocol().clone();
        let (path, template) = (protocol.field(path).unwrap(), protocol.template("[{route}]").ok());
        let template = template.filter(|_| !protocol.has_error_reply());
        let mut rng = SmallRng::seed_from_u64(1);
        let mut requests = 0;
        for _ in 0..2000 {
            let message = damaged(&sample, &mut rng);
            let mut codec = protocol.codec(&upgrade(), LIMIT);
            codec.feed(Side::Client, message.clone());
            let Ok(Some(Piece::One(packet))) = codec.next(Side::Client) else { continue };
            assert!(
                message.bytes.starts_with(&packet.message.bytes) || packet.kind == Kind::Handshake
            );
            codec.field(&packet, &path);
            codec.patch(&packet, &path, None);
            codec.patch(&packet, &path, Some(&Value::Int(1)));
            if packet.kind == Kind::Request {
                requests += 1;
                let error = timeout(&codec, &packet, template.as_ref());
                let error = codec.restore(Side::Server, codec.save(&error)).unwrap();
                assert_eq!((error.kind, error.id), (Kind::Reply, packet.id), "{message:?}");
            }
        }
        assert!(requests > 50 || sample.bytes.starts_with(b"[{"), "{name}: {requests} requests");
    }
}

fn damaged(sample: &Message, rng: &mut SmallRng) -> Message {
    let mut bytes = sample.bytes.to_vec();
    for _ in 0..rng.random_range(1..3) {
        let at = rng.random_range(0..bytes.len());
        let byte = match sample.format {
            Format::Text => bytes[rng.random_range(0..bytes.len())],
            Format::Binary => rng.random(),
        };
        match rng.random_range(0..4) {
            0 => bytes.insert(at, byte),
            1 => _ = bytes.remove(at),
            _ => bytes[at] = byte,
        }
    }
    Message { format: sample.format, bytes: bytes.into() }
}

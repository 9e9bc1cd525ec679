//! The parts of the description language that no preset uses.

use super::*;

const REQUESTS: &str = r#"
    messages = [{ kind = "request", from = "client" }, { kind = "reply", from = "server" }]"#;

fn stream(description: &str) -> Codec {
    codec_for(&format!("{description}\n{REQUESTS}"), &Opening::Stream)
}

#[test]
fn a_stream_is_cut_the_same_however_it_is_chunked() {
    for (description, frame) in [
        ("header = 'length:u8 id:u8'", "02 07 ff"),
        ("header = 'length:varint id:u8'", "8200 07 ff"),
        ("header = 'cafe length:u24le-5 id:u16'", "cafe 080000 0007 ff"),
        ("header = 'length:u32le+4 id:u32le'", "01000000 07000000 ff"),
        ("header = 'id:digits'\ndelimiter = \"\\r\\n\"", "'7 a' 0d 0d0a"),
    ] {
        let bytes = binary(frame).bytes.repeat(3);
        for size in 1..=bytes.len() {
            let mut codec = stream(description);
            let chunks = bytes.chunks(size).map(|chunk| Message::binary(chunk.to_vec()));
            let found: Vec<_> =
                chunks.flat_map(|chunk| packets(&mut codec, Side::Client, chunk)).collect();
            let found: Vec<_> =
                found.into_iter().map(|packet| (summary(&packet), packet.message)).collect();
            assert_eq!(found, vec![("Request 7".into(), binary(frame)); 3], "{description}");
            assert_eq!(codec.remainder(Side::Client), None);
        }
    }
}

#[test]
fn a_bad_length_ends_the_session_as_soon_as_it_is_read() {
    for (header, prefix, reason) in [
        ("length:u32 id:u8", "ffffffff", Reason::MessageTooLarge),
        ("length:u64 id:u8", "ffffffffffffffff", Reason::MessageTooLarge),
        ("length:u32-4 id:u8", "00000003", Reason::Malformed),
        ("length:i16 id:u8", "ffff", Reason::Malformed),
        ("length:varint id:u8", "80808080808080808080", Reason::Malformed),
    ] {
        let mut codec = stream(&format!("header = '{header}'"));
        codec.feed(Side::Client, binary(prefix));
        assert_eq!(codec.next(Side::Client).unwrap_err(), reason, "{header}");
    }
}

#[test]
fn a_delimiter_that_never_comes_ends_the_session_at_the_limit() {
    let mut codec = stream("header = 'id:digits'\ndelimiter = ';'");
    assert!(pieces(&mut codec, Side::Client, Message::binary(vec![b'a'; LIMIT])).is_empty());
    codec.feed(Side::Client, binary("'a'"));
    assert_eq!(codec.next(Side::Client).unwrap_err(), Reason::MessageTooLarge);
}

#[test]
fn a_value_cannot_smuggle_a_delimiter_into_an_error() {
    let mut codec =
        stream("header = 'id:u8'\nbody = 'json'\nroute = '/0'\ndelimiter = ';'\nerror = '[]'");
    let request = read(&mut codec, Side::Client, binary(r#"07 '["a\u003bb"];'"#));
    let template = codec.protocol().template("[{route}]").unwrap();
    assert_eq!(timeout(&codec, &request, Some(&template)).message, binary("07 '[];'"));
}

#[test]
fn an_error_takes_its_header_from_the_request_and_the_reply_shape() {
    let mut codec = websocket(
        r#"header = "module:u8 cmd:u16 id:u8 user:u16"
        route = ["module", "cmd & 0x7fff"]
        names = { "1.2" = "buy", 3 = "chat" }
        error = { user = "{user}", body = "{route}: {reason}" }
        messages = [{ kind = "reply", when = { "cmd & 0x8000" = 0x8000 } }, { kind = "request" }]"#,
    );
    let buy = read(&mut codec, Side::Client, binary("01 0002 09 0102"));
    let chat = read(&mut codec, Side::Client, binary("03 0005 09 0102"));
    assert_eq!([summary(&buy), summary(&chat)], ["Request buy 9", "Request chat.5 9"]);
    assert_eq!(timeout(&codec, &buy, None).message, binary("01 8002 09 0102 'buy: timeout'"));
    assert_eq!(timeout(&codec, &chat, None).message, binary("03 8005 09 0102 'chat.5: timeout'"));
    assert_eq!(summary(&codec.renumber(&buy, 1).unwrap()), "Request buy 254");
}

#[test]
fn an_error_repeats_a_binary_header_field_byte_for_byte() {
    let mut codec = stream("header = 'length:u8 id:u8 tag:bytes2'\nerror = { tag = '{tag}' }");
    let request = read(&mut codec, Side::Client, binary("03 07 fffe"));
    assert_eq!(timeout(&codec, &request, None).message, request.message);
}

#[test]
fn with_no_id_the_table_of_replies_decides() {
    let mut codec = stream("header = 'route:u32 length:u32'\nreplies = { 1 = '2' }\nerror = 'no'");
    let request = read(&mut codec, Side::Client, binary("00000001 00000000"));
    let error = timeout(&codec, &request, None);
    assert_eq!(error.message, binary("00000002 00000002 'no'"));
    assert_eq!(read(&mut codec, Side::Server, error.message).id, request.id);
    assert_eq!(read(&mut codec, Side::Client, binary("00000009 00000000")).kind, Kind::Unknown);
    assert!(codec.renumber(&request, 1).is_none());
}

#[test]
fn binary_bodies_are_patched_with_their_lengths_and_counts() {
    let long = Value::Text("x".repeat(200).into());
    let xs = format!("'{}'", "x".repeat(200));
    for (body, path, before, value, after) in [
        ("protobuf", "/2/1", "1203 0a01 'a' 1801", Some(&long), format!("12cb01 0ac801 {xs} 1801")),
        ("protobuf", "/2/3", "1200", Some(&Value::Int(-1)), "120b 18ffffffffffffffffff01".into()),
        ("protobuf", "/1", "0d01000000", Some(&Value::Int(2)), "0d02000000".into()),
        ("protobuf", "/1", "0801 1002 0803", None, "1002".into()),
        ("msgpack", "/1/a", "92 00 81 a1'a' c0", Some(&long), format!("92 00 81 a1'a' d9c8 {xs}")),
        ("msgpack", "/b", "81 a1'a' 01", Some(&Value::Bool(true)), "82 a1'a' 01 a1'b' c3".into()),
        ("msgpack", "/5", "82 05 92 01 02 06 03", None, "81 06 03".into()),
    ] {
        let mut codec = websocket(&format!("header = 'id:u8'\nbody = '{body}'\n{REQUESTS}"));
        let request = read(&mut codec, Side::Client, binary(&format!("01 {before}")));
        let path = codec.protocol().field(path).unwrap();
        let patched = codec.patch(&request, &path, value).unwrap();
        assert_eq!(patched.message, binary(&format!("01 {after}")));
        assert_eq!(codec.field(&patched, &path).as_ref(), value);
    }
}

#[test]
fn a_protobuf_field_that_is_left_out_is_zero() {
    let mut codec = websocket(&format!("header = 'id:u8'\nbody = 'protobuf'\n{REQUESTS}"));
    let failed = codec.protocol().condition(&"'/1' = { not = 0 }".parse().unwrap()).unwrap();
    for (reply, expected) in [("01 1007", false), ("01 0805", true)] {
        let reply = read(&mut codec, Side::Server, binary(reply));
        assert_eq!(codec.matches(&reply, &failed), expected);
    }
}

#[test]
fn a_description_adds_to_its_preset() {
    let mut codec = codec_for(
        r#"preset = "json-rpc"
        delimiter = "\n"
        messages = [{ kind = "heartbeat", when = { "/method" = "ping" }, template = '{"method":"ping"}' }]"#,
        &Opening::Stream,
    );
    let lines = Message::binary("{\"method\":\"ping\"}\r\n{\"method\":\"buy\",\"id\":1}\n{\"me");
    assert_eq!(summaries(&mut codec, Side::Client, lines), ["Heartbeat ping", "Request buy 1"]);
    assert_eq!(codec.remainder(Side::Client), Some(Message::binary("{\"me")));
    assert_eq!(
        codec.make_heartbeat(Side::Server).unwrap().message,
        Message::binary("{\"method\":\"ping\"}\n")
    );
}

#[test]
fn an_empty_websocket_message_is_not_lost_in_a_framer() {
    for (name, message) in [("pomelo", binary("")), ("signalr", text(""))] {
        assert_eq!(read(&mut preset(name), Side::Client, message.clone()).message, message);
    }
}

#[test]
fn depth_costs_no_stack_and_hides_no_field() {
    const DEPTH: usize = 100_000;
    let nest = |open: &[u8], core: &[u8], close: &[u8]| {
        [&open.repeat(DEPTH), core, &close.repeat(DEPTH)].concat()
    };
    let mut messages_in_messages = Vec::new();
    for _ in 0..DEPTH {
        let mut head = vec![0x0a];
        header::write_varint(messages_in_messages.len() as u64, &mut head);
        messages_in_messages.extend(head.iter().rev());
    }
    messages_in_messages.reverse();
    let cases = [
        ("json", [b"[0,", &nest(br#"{"a":["#, b"", b"]}")[..], br#","buy"]"#].concat()),
        ("msgpack", [b"\x93\x00", &nest(b"\x81\x01\x91", b"\xc0", b"")[..], b"\xa3buy"].concat()),
        ("protobuf", [&messages_in_messages[..], b"\x12\x03buy"].concat()),
        ("protobuf", [&nest(b"\x0b", b"", b"\x0c")[..], b"\x12\x03buy"].concat()),
    ];
    let read_all = || {
        for (body, bytes) in cases {
            let mut codec =
                websocket(&format!("header = 'id:u8'\nbody = '{body}'\nroute = '/2'\n{REQUESTS}"));
            let message = Message::binary([&[7], &bytes[..]].concat());
            let request = read(&mut codec, Side::Client, message);
            assert_eq!(summary(&request), "Request buy 7", "{body}");
            let deep = codec.protocol().field("/1").unwrap();
            let stripped = codec.patch(&request, &deep, None).unwrap();
            codec.field(&request, &deep);
            assert!(stripped.message.bytes.len() < 20, "{body}");
        }
    };
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    small_stack.spawn(read_all).unwrap().join().unwrap();
}

#[test]
fn an_error_is_written_in_the_reply_shape_that_has_its_fields() {
    let failure = "{ kind = 'reply', from = 'server', header = 'code:u8', when = { type = 3 } }";
    let success = "{ kind = 'reply', from = 'server', when = { type = 2 } }";
    let description = |replies: [&str; 2], field: &str| {
        let request = "{ kind = 'request', from = 'client', when = { type = 1 } }";
        let replies = replies.join(", ");
        format!(
            "header = 'type:u8 id:u8'\nerror = {{ {field} = 9 }}\nmessages = [{request}, {replies}]"
        )
    };
    for replies in [[failure, success], [success, failure]] {
        let mut codec = websocket(&description(replies, "code"));
        let request = read(&mut codec, Side::Client, binary("01 07"));
        assert_eq!(timeout(&codec, &request, None).message, binary("03 07 09"));
        let of_a_route: Template =
            toml::from_str::<toml::Table>("code = 5").unwrap().try_into().unwrap();
        assert_eq!(timeout(&codec, &request, Some(&of_a_route)).message, binary("03 07 05"));

        let misspelt = Protocol::new(toml::from_str(&description(replies, "cod")).unwrap());
        assert_eq!(misspelt.unwrap_err().cause, "the header has no field `cod`");
    }
}

#[test]
fn a_heartbeat_has_the_format_of_the_real_ones() {
    let mut codec = websocket(
        "messages = [
            { kind = 'heartbeat', from = 'client', header = \"'ping'\" },
            { kind = 'heartbeat_answer', from = 'server', header = \"'pong'\", format = 'text' },
            { kind = 'push', body = 'json', route = '/0' },
        ]",
    );
    let ping = read(&mut codec, Side::Client, binary("'ping'"));
    read(&mut codec, Side::Server, text(r#"["Tick"]"#));
    assert_eq!(codec.make_heartbeat(Side::Client).unwrap().message, binary("'ping'"));
    assert_eq!(codec.answer_heartbeat(&ping).unwrap().message, text("pong"));
}

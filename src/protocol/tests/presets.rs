//! Messages as the stock clients and servers send them.

use super::*;

#[test]
fn socket_io_reads_its_packets() {
    let mut codec = preset("socket.io");
    let table = r#"
        < | 0{"sid":"w","pingInterval":25000} | Handshake
        > | 40{"token":"T1"}                  | Handshake
        > | 420["buy",{"item":7}]             | Request buy "/" 0
        > | 42/game,12["buy"]                 | Request buy "/game" 12
        > | 42["move",1]                      | Notification move
        < | 43/game,12[{"ok":2}]              | Reply "/game" 12
        < | 42["tick"]                        | Push tick
        < | 420["ask"]                        | Request ask "/" 0
        < | 2                                 | Heartbeat
        > | 3                                 | HeartbeatAnswer
        > | 2probe                            | Unknown
        > | 41                                | Goodbye"#;
    assert_reads(&mut codec, text, table);
    assert_eq!(codec.protocol().speaks_first(), Some(Side::Server));
    let every_25_s = Heartbeat { interval: Some(Duration::from_secs(25)), answered: true };
    assert_eq!(
        (codec.heartbeat(Side::Server), codec.heartbeat(Side::Client)),
        (Some(every_25_s), None)
    );
    let ping = codec.make_heartbeat(Side::Server).unwrap();
    assert_eq!(
        (&ping.message, codec.answer_heartbeat(&ping).unwrap().message),
        (&text("2"), text("3"))
    );
}

#[test]
fn socket_io_keeps_attachments_with_their_packet() {
    let mut codec = preset("socket.io");
    let mut send = |from, head: &str, attachment| {
        assert!(pieces(&mut codec, from, text(head)).is_empty());
        read(&mut codec, from, binary(attachment))
    };
    let request = send(Side::Client, r#"451-/g,2["bin",{"num":0}]"#, "01");
    let retry = send(Side::Client, r#"451-/g,10["bin",{"num":0}]"#, "01");
    let other = send(Side::Client, r#"451-/g,3["bin",{"num":0}]"#, "02");
    let reply = send(Side::Server, r#"461-/g,2[{"num":0}]"#, "03");
    assert_eq!(codec.content(&request), codec.content(&retry));
    assert_ne!(codec.content(&request), codec.content(&other));

    let copy = codec.readdress(
        &codec.restore(Side::Server, codec.save(&reply)).unwrap(),
        &codec.address(&retry),
    );
    assert_eq!(
        (copy.message, copy.attachments),
        (text(r#"461-/g,10[{"num":0}]"#), vec![binary("03")])
    );
    assert!(!codec.protocol().has_error_reply());
    let template = codec.protocol().template(r#"[{"error":"{reason}"}]"#).unwrap();
    assert_eq!(
        timeout(&codec, &retry, Some(&template)).message,
        text(r#"43/g,10[{"error":"timeout"}]"#)
    );
}

#[test]
fn socket_io_takes_attachments_in_base64() {
    let mut codec = preset("socket.io");
    assert!(pieces(&mut codec, Side::Client, text(r#"451-2["bin",{"num":0}]"#)).is_empty());
    assert_eq!(read(&mut codec, Side::Client, text("bAQI=")).attachments, [text("bAQI=")]);
}

#[test]
fn socket_io_lets_no_event_pass_under_an_odd_header() {
    for event in [r#"42 1["buy"]"#, "42/g,\u{a0}[\"buy\"]", r#"451e0-["buy"]"#] {
        let mut codec = preset("socket.io");
        codec.feed(Side::Client, text(event));
        assert_eq!(codec.next(Side::Client).err(), Some(Reason::Malformed), "{event}");
    }
    let unparsable = read(&mut preset("socket.io"), Side::Client, text(r#"42["move",NaN]"#));
    assert_eq!(unparsable.kind, Kind::Unknown);
}

const DICTIONARY: &[u8] = br#"{"sys":{"heartbeat":3,"dict":{"shop.buy":2},"dictVersion":"v1"}}"#;
const CODED_REQUEST: &str = "04 000006 01 01 0002 '{}'";

#[test]
fn pomelo_learns_its_routes_from_a_plain_or_compressed_handshake() {
    for body in [DICTIONARY, &miniz_oxide::deflate::compress_to_vec_zlib(DICTIONARY, 6)] {
        let mut codec = preset("pomelo");
        assert_eq!(read(&mut codec, Side::Server, pomelo(1, body)).message, pomelo(1, body));
        let table = format!(
            "> | {CODED_REQUEST}                  | Request shop.buy 1
             > | 04 000007 00 ac02 01 'a{{}}'     | Request a 300
             > | 04 000003 03 0009                | Notification 9
             < | 04 000004 04 01 '{{}}'           | Reply 1
             < | 04 000005 06 01 'p{{}}'          | Push p
             < | 03 000000                        | Heartbeat
             < | 05 000000                        | Goodbye"
        );
        assert_reads(&mut codec, binary, &table);
        assert_eq!(codec.heartbeat(Side::Client).unwrap().interval, Some(Duration::from_secs(3)));
        assert_eq!(codec.make_heartbeat(Side::Client).unwrap().message, binary("03 000000"));
    }
}

#[test]
fn pomelo_never_runs_without_the_dictionary() {
    let mut first = preset("pomelo");
    let offer = pomelo(1, br#"{"sys":{"dictVersion":"v1"}}"#);
    assert_eq!(read(&mut first, Side::Client, offer.clone()).message, pomelo(1, br#"{"sys":{}}"#));
    read(&mut first, Side::Server, pomelo(1, DICTIONARY));

    let mut second = Codec::new(first.protocol().clone(), &Opening::Stream, LIMIT);
    assert_eq!(read(&mut second, Side::Client, offer.clone()).message, offer);
    read(&mut second, Side::Server, pomelo(1, br#"{"sys":{"useDict":true}}"#));
    assert_eq!(read(&mut second, Side::Client, binary(CODED_REQUEST)).route(), b"shop.buy");
}

#[test]
fn pomelo_recomputes_the_length_when_an_id_grows() {
    let mut codec = preset("pomelo");
    let request = read(&mut codec, Side::Client, binary("04 000005 01 ac02 0002"));
    let reply = read(&mut codec, Side::Server, binary("04 000004 04 01 '{}'"));
    assert_eq!(
        codec.readdress(&reply, &codec.address(&request)).message,
        binary("04 000005 04 ac02 '{}'")
    );
    let template = codec.protocol().template("{}").unwrap();
    assert_eq!(
        timeout(&codec, &request, Some(&template)).message,
        binary("04 000005 24 ac02 '{}'")
    );
}

#[test]
fn pomelo_gives_pitaya_clients_the_error_that_they_can_read() {
    let error_after = |description: &str, handshake: &str| {
        let mut codec = websocket(&format!("preset = 'pomelo'\n{description}"));
        read(&mut codec, Side::Client, pomelo(1, b"{}"));
        read(&mut codec, Side::Server, pomelo(1, handshake.as_bytes()));
        let request = read(&mut codec, Side::Client, binary(CODED_REQUEST));
        let error = timeout(&codec, &request, None).message.bytes;
        assert_eq!(error[4..6], [0x24, 1]);
        error.slice(6..)
    };
    let pitaya = r#"{"sys":{"serializer":"json"}}"#;
    assert!(error_after("", "{}").starts_with(br#"{"code":500,"#));
    assert!(
        error_after("", pitaya).starts_with(br#"{"code":"PIT-500","msg":"tideover: timeout","#)
    );
    let protobuf = error_after("", &pitaya.replace("json", "protobuf"));
    assert!(protobuf.starts_with(b"\x0a\x07PIT-500\x12\x11tideover: timeout"));
    assert_eq!(error_after("error = { flag = 0x24, body = '{}' }", pitaya), "{}");
}

#[test]
fn nakama_reads_json_and_protobuf_alike() {
    let mut codec = preset("nakama");
    let json = r#"
        > | {"rpc":{"id":"Buy"},"cid":"2"}          | Request rpc.buy "2"
        > | {"cid":"3","match_join":{}}             | Request match_join "3"
        > | {"match_data_send":{"op_code":"24"}}    | Notification match_data_send.24
        > | {"cid":"3","matchJoin":{}}              | Request match_join "3"
        > | {"matchDataSend":{"opCode":"24"}}       | Notification match_data_send.24
        < | {"cid":"2","rpc":{}}                    | Reply rpc "2"
        < | {"match_data":{"op_code":"1"}}          | Push match_data.1"#;
    assert_reads(&mut codec, text, json);
    let protobuf = r#"
        > | 0a01 '2' c201 05 0a03 'Buy'                 | Request rpc.buy "2"
        > | 0a01 '2' c201 05 0a03 'buy' c201 00 9806 00 | Request rpc.buy "2"
        > | 7a02 1018                                   | Notification match_data_send.24
        > | 0a01 '1' 8202 00                            | Heartbeat ping "1"
        < | 0a01 '2' c201 00                            | Reply rpc "2""#;
    assert_reads(&mut codec, binary, protobuf);
    let ping = read(&mut codec, Side::Client, binary("0a01 '1' 8202 00"));
    assert_eq!(codec.answer_heartbeat(&ping).unwrap().message, binary("0a01 '1' 8a02 00"));
    assert_eq!(codec.make_heartbeat(Side::Client).unwrap().message.format, Format::Binary);
}

#[test]
fn signalr_cuts_records_and_keeps_the_type_of_an_id() {
    let mut codec = preset("signalr");
    let records = "{}\x1e{\"type\":6}\x1e{\"type\":2,\"invocationId\":\"0\"}\x1e{\"type\":1,\"target\":\"Tick\"}\x1e";
    assert_eq!(
        summaries(&mut codec, Side::Server, text(records)),
        ["Handshake", "Heartbeat", r#"StreamItem "0""#, "Push tick"]
    );
    let request = read(
        &mut codec,
        Side::Client,
        text("{\"type\":1,\"target\":\"Buy\",\"invocationId\":\"1\"}\x1e"),
    );
    assert_eq!(request.route(), codec.protocol().route_pattern("BUY").as_bytes());
    let error = "{\"type\":3,\"invocationId\":\"1\",\"error\":\"tideover: timeout (unknown)\"}\x1e";
    assert_eq!(timeout(&codec, &request, None).message, text(error));
    assert_eq!(read(&mut codec, Side::Client, binary("02 1e 91")).message, binary("02 1e 91"));
}

#[test]
fn phoenix_answers_under_the_current_join_ref() {
    let mut codec = preset("phoenix");
    let first = read(&mut codec, Side::Client, text(r#"["3","4","room:1","buy",{}]"#));
    let rejoined = read(&mut codec, Side::Client, text(r#"["9","10","room:1","buy",{}]"#));
    assert_eq!(summary(&first), r#"Request room:1.buy "4""#);
    assert_eq!(codec.content(&first), codec.content(&rejoined));
    let reply = read(&mut codec, Side::Server, text(r#"["3","4","room:1","phx_reply",{}]"#));
    let copy = codec.readdress(&reply, &codec.address(&rejoined));
    assert_eq!(copy.message, text(r#"["9","10","room:1","phx_reply",{}]"#));

    let heartbeat = codec.make_heartbeat(Side::Client).unwrap();
    let answer = codec.answer_heartbeat(&heartbeat).unwrap().message;
    let answer = read(&mut codec, Side::Server, answer);
    assert_eq!((answer.kind, answer.id), (Kind::HeartbeatAnswer, heartbeat.id));
}

#[test]
fn colyseus_numbers_are_little_endian() {
    let mut codec = preset("colyseus");
    let table = "
        > | 15 cd2c01 a3 'buy' 80 | Request buy 300
        > | 0d cd2c01             | Notification 300
        < | 16 00 00 80           | Reply 0
        < | 8f 0000000000000000   | Push
        > | 0c                    | Goodbye";
    assert_reads(&mut codec, binary, table);
    let request = read(&mut codec, Side::Client, binary("15 cd2c01 a3 'buy' 81 a4 'item' 07"));
    let template = codec.protocol().template(r#"{"message":"{reason}"}"#).unwrap();
    let error = timeout(&codec, &request, Some(&template));
    assert_eq!(error.message, binary("16 cd2c01 02 81 a7 'message' a7 'timeout'"));
    assert_eq!(codec.field(&request, &"/item".parse().unwrap()), Some(Value::Int(7)));
    assert!(codec.protocol().hold_objection().is_some());
}

#[test]
fn a_description_reaches_an_edge_unchanged() {
    let own = r#"
        header = "'' 'é' length:u32le-4 flags:i8 id:varint route:text16le pad:bytes2"
        body = "json"
        fields = { low = "flags & 0x0e", odd = "/a~1b/~0" }
        error = { flags = 1, body = '{"why":"{reason}","a":{}}' }
        messages = [
          { kind = "heartbeat", when = { low = 2 }, every = "1m 30s" },
          { kind = "request", when = { low = { not = [4, 6] }, odd = ["x", true] }, open_ended = true },
          { kind = "reply" },
        ]
    "#;
    let own = Protocol::new(toml::from_str(own).unwrap()).unwrap();
    let presets = Protocol::PRESETS.iter().map(|name| Protocol::preset(name).unwrap());
    for protocol in presets.filter(|preset| !preset.is_opaque()).chain([own]) {
        assert_eq!(Protocol::import(protocol.exported().unwrap().clone()), Some(protocol));
    }
}

#[test]
fn each_preset_knows_its_servers_errors() {
    for (name, error, success) in [
        (
            "json-rpc",
            text(r#"{"id":1,"error":{"code":1}}"#),
            text(r#"{"id":1,"result":1,"error":null}"#),
        ),
        ("socket.io", text(r#"431[{"error":"no"}]"#), text(r#"431["error"]"#)),
        (
            "signalr",
            text(concat!(r#"{"type":3,"invocationId":"1","error":"no"}"#, "\x1e")),
            text(concat!(r#"{"type":3,"invocationId":"1"}"#, "\x1e")),
        ),
        ("nakama", text(r#"{"cid":"1","error":{}}"#), text(r#"{"cid":"1","rpc":{}}"#)),
        ("nakama", binary("0a0131 5a00"), binary("0a0131 c20100")),
        (
            "phoenix",
            text(r#"["1","2","a","phx_reply",{"status":"error"}]"#),
            text(r#"["1","2","a","phx_reply",{"status":"ok"}]"#),
        ),
        ("colyseus", binary("16 01 01 c0"), binary("16 01 00 c0")),
        ("pomelo", binary("04 000004 24 01 '{}'"), binary("04 000004 04 01 '{}'")),
        (
            "pomelo",
            binary(r#"04 00000e 04 01 '{"code":500}'"#),
            binary(r#"04 00000e 04 01 '{"code":200}'"#),
        ),
    ] {
        let codec = preset(name);
        let replies = [error, success].map(|message| codec.classify(Side::Server, message));
        let verdicts = replies.map(|reply| (reply.kind, codec.is_declined(&reply)));
        assert_eq!(verdicts, [(Kind::Reply, true), (Kind::Reply, false)], "{name}");
    }
}

#[test]
fn the_quick_hash_leaves_out_only_the_ids() {
    use std::hash::{DefaultHasher, Hasher};

    let codec = preset("phoenix");
    let hash = |request: &str| {
        let mut hasher = DefaultHasher::new();
        codec.hash_content(&codec.classify(Side::Client, text(request)), &mut hasher);
        hasher.finish()
    };
    let first = hash(r#"["1","9","shop","buy",{"n":1}]"#);
    assert_eq!(first, hash(r#"["20","100","shop","buy",{"n":1}]"#));
    assert_ne!(first, hash(r#"["1","9","shop","buy",{"n":2}]"#));
}

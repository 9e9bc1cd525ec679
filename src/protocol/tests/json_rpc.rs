use super::*;

fn from_client(codec: &mut Codec, json: &str) -> Packet {
    read(codec, Side::Client, text(json))
}

#[test]
fn reads_kind_route_and_id() {
    let mut codec = preset("json-rpc");
    for (from, json, expected) in [
        (Side::Client, r#"{"method":"buy","params":{"id":"}\"]"},"id":7}"#, "Request buy 7"),
        (Side::Client, r#" { "id" : "a" , "m\u0065thod" : "b\u0075y" } "#, r#"Request buy "a""#),
        (Side::Client, r#"{"method":"buy","id":null}"#, "Request buy null"),
        (Side::Client, r#"{"method":"chat","id":1,"method":"buy"}"#, "Request buy 1"),
        (Side::Client, r#"{"method":"move"}"#, "Notification move"),
        (Side::Client, r#"{"result":1,"id":2}"#, "Reply 2"),
        (Side::Server, r#"{"result":null,"id":7}"#, "Reply 7"),
        (Side::Server, r#"{"method":"ask","id":7}"#, "Request ask 7"),
        (Side::Server, r#"{"method":"tick"}"#, "Push tick"),
        (Side::Server, r#"{"notification":"tick","params":[1]}"#, "Push tick"),
    ] {
        assert_eq!(summary(&read(&mut codec, from, text(json))), expected, "{json}");
    }
}

#[test]
fn what_is_not_json_rpc_passes_unread() {
    let mut codec = preset("json-rpc");
    let unclosed = "[".repeat(500_000);
    let cut = r#"{"method":"buy","id":1"#;
    for json in [
        "",
        "hello",
        "{}",
        "[]",
        "[1,2]",
        cut,
        &format!("{cut},}}"),
        &format!("{cut}}}x"),
        &unclosed,
    ] {
        let packet = from_client(&mut codec, json);
        assert_eq!((packet.kind, packet.message), (Kind::Unknown, text(json)));
    }
}

#[test]
fn ids_are_equal_when_a_server_would_echo_one_for_the_other() {
    let mut codec = preset("json-rpc");
    let mut id = |id: &str| from_client(&mut codec, &format!(r#"{{"method":"m","id":{id}}}"#)).id;
    for (one, other) in
        [("1", "1.0"), ("100", "1e2"), (r#""a""#, r#""\u0061""#), ("[1, 2]", "[1,2]")]
    {
        assert_eq!(id(one), id(other));
    }
    for (one, other) in [("1", r#""1""#), ("9007199254740993", "9007199254740992"), ("1.5", "1")] {
        assert_ne!(id(one), id(other));
    }
}

#[test]
fn an_error_echoes_the_id_with_its_type() {
    let mut codec = preset("json-rpc");
    for id in ["7", "1.50", r#""a\"b""#, "null", r#"{"a":1}"#] {
        let request = from_client(&mut codec, &format!(r#"{{"method":"buy","id":{id}}}"#));
        let failure = Failure::not_executed(Cause::RateLimited);
        let extra = [("current", Value::Int(4))];
        let error = codec.error(&codec.address(&request), failure, None, &extra).unwrap();
        let data = r#"{"reason":"rate_limited","outcome":"not_executed","current":4}"#;
        let expected = format!(
            r#"{{"jsonrpc":"2.0","id":{id},"error":{{"code":-32000,"message":"tideover: rate_limited","data":{data}}}}}"#
        );
        assert_eq!(
            (error.kind, error.id, error.message),
            (Kind::Reply, request.id, text(&expected))
        );
    }
}

#[test]
fn a_template_escapes_what_it_fills_in_and_gets_the_id_it_left_out() {
    let mut codec = preset("json-rpc");
    let template = codec.protocol().template(r#"{"error":"{route}: {reason}"}"#).unwrap();
    let request = from_client(&mut codec, r#"{"method":"a\",\"b","id":3}"#);
    let error = timeout(&codec, &request, Some(&template));
    assert_eq!(error.message, text(r#"{"error":"a\",\"b: timeout","id":3}"#));
}

#[test]
fn a_saved_reply_is_readdressed_and_otherwise_unchanged() {
    let mut codec = preset("json-rpc");
    let reply = read(&mut codec, Side::Server, text(r#"{ "result": {"id": 1.10}, "id": 1 }"#));
    let reply = codec.restore(Side::Server, codec.save(&reply)).unwrap();
    let retry = from_client(&mut codec, r#"{"method":"buy","id":"x"}"#);
    let copy = codec.readdress(&reply, &codec.address(&retry));
    assert_eq!(copy.message, text(r#"{ "result": {"id": 1.10}, "id": "x" }"#));
    assert_eq!(copy.id, retry.id);
}

#[test]
fn content_ignores_the_id_and_nothing_else() {
    let mut codec = preset("json-rpc");
    let request = from_client(&mut codec, r#"{"method":"buy","id":1,"params":[1]}"#);
    let renumbered = codec.renumber(&request, 2).unwrap();
    assert_eq!(summary(&renumbered), "Request buy 2147483645");
    assert_eq!(codec.content(&renumbered), codec.content(&request));
    let other = from_client(&mut codec, r#"{"method":"buy","id":1,"params":[2]}"#);
    assert_ne!(codec.content(&other), codec.content(&request));
}

#[test]
fn content_ignores_spacing_and_the_order_of_keys() {
    let mut codec = preset("json-rpc");
    let mut content = |json: &str| {
        let request = from_client(&mut codec, json);
        codec.content(&request)
    };
    let buy = |params: &str| format!(r#"{{"method":"buy","id":1,"params":{params}}}"#);
    assert_eq!(
        content(&buy(r#"[{"a":1,"b":"x y"}]"#)),
        content(r#" { "params" : [ {"b" : "x y", "a": 1} ], "id": 22, "method": "buy" } "#),
    );
    for (one, other) in [
        ("[1,2]", "[2,1]"),
        ("[[1],2]", "[[1,2]]"),
        ("[]", "{}"),
        (r#"["x y"]"#, r#"["xy"]"#),
        (r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#),
        ("[100000000000000000001]", "[100000000000000000002]"),
    ] {
        assert_ne!(content(&buy(one)), content(&buy(other)), "{one}");
    }
}

#[test]
fn patches_set_add_and_strip() {
    let mut codec = preset("json-rpc");
    let path = codec.protocol().field("/params/seq").unwrap();
    let five = Some(&Value::Int(5));
    for (before, value, after) in [
        (r#"{"seq": 1, "a": 2}"#, five, r#"{"seq": 5, "a": 2}"#),
        ("{}", five, r#"{"seq":5}"#),
        (r#"{"a":2}"#, five, r#"{"a":2,"seq":5}"#),
        (r#"{"seq":1, "a":2, "seq":3, "b":4}"#, None, r#"{"a":2, "b":4}"#),
        (r#"{ "seq":1 }"#, None, "{  }"),
    ] {
        let wrap = |params| format!(r#"{{"method":"buy","params":{params},"id":1}}"#);
        let request = from_client(&mut codec, &wrap(before));
        let patched = codec.patch(&request, &path, value).unwrap();
        assert_eq!(patched.message, text(&wrap(after)));
        assert_eq!(codec.field(&patched, &path).as_ref(), value);
    }
}

#[test]
fn conditions_test_values_and_presence() {
    let mut codec = preset("json-rpc");
    let reply =
        read(&mut codec, Side::Server, text(r#"{"id":1,"result":null,"error":{"code":2}}"#));
    for (condition, expected) in [
        (r#""/error/code" = [1, 2]"#, true),
        (r#""/error/code" = { not = 2 }"#, false),
        (r#""/result" = { present = true }"#, false),
        ("'/error' = { present = true }\nid = 1", true),
    ] {
        let compiled = codec.protocol().condition(&condition.parse().unwrap()).unwrap();
        assert_eq!(codec.matches(&reply, &compiled), expected, "{condition}");
    }
}

#[test]
fn a_batch_is_split_and_joined() {
    let mut codec = preset("json-rpc");
    let batch = text(r#"[{"method":"a","id":1},5,{"method":"b"}]"#);
    let [Piece::Batch { whole, members }] = &pieces(&mut codec, Side::Client, batch.clone())[..]
    else {
        panic!("not a batch");
    };
    assert_eq!(
        members.iter().map(summary).collect::<Vec<_>>(),
        ["Request a 1", "Unknown", "Notification b"]
    );
    assert_eq!((whole, &codec.join(members)), (&batch, &batch));
}

#[test]
fn a_huge_id_or_batch_is_refused() {
    let long_id = format!(r#"{{"method":"a","id":"{}"}}"#, "x".repeat(2000));
    let long_batch = format!("[{}1]", r#"{"method":"a"},"#.repeat(5000));
    for json in [long_id, long_batch] {
        let mut codec = preset("json-rpc");
        codec.feed(Side::Client, text(&json));
        assert_eq!(codec.next(Side::Client).unwrap_err(), Reason::MessageTooLarge);
    }
}

#[test]
fn a_client_s_key_in_another_case_stands_in_for_a_missing_one() {
    let mut codec = preset("json-rpc");
    let first = from_client(&mut codec, r#"{"Method":"buy","ID":1,"Params":{"Key":5,"a":1}}"#);
    let retry = from_client(&mut codec, r#"{"Method":"buy","ID":2,"Params":{"Key":5,"a":1}}"#);
    assert_eq!(summary(&first), "Request buy 1");
    assert_eq!(codec.content(&first), codec.content(&retry));
    let key = codec.protocol().field("/params/key").unwrap();
    assert_eq!(codec.field(&first, &key), Some(Value::Int(5)));
    let stripped = codec.patch(&first, &key, None).unwrap();
    assert_eq!(stripped.message, text(r#"{"Method":"buy","ID":1,"Params":{"a":1}}"#));

    let both = from_client(&mut codec, r#"{"method":"buy","params":{"key":1,"Key":2}}"#);
    assert_eq!(codec.field(&both, &key), Some(Value::Int(1)));
    let push = read(&mut codec, Side::Server, text(r#"{"method":"spawn","ID":7}"#));
    assert_eq!(summary(&push), "Push spawn");
}

#[test]
fn a_reply_with_capitalised_keys_answers_its_request() {
    let mut codec = preset("json-rpc");
    let retry = from_client(&mut codec, r#"{"Id":2,"Method":"buy"}"#);
    for json in [r#"{"Id":1,"Result":null}"#, r#"{"Jsonrpc":"2.0","Error":{},"ID":1}"#] {
        let reply = read(&mut codec, Side::Server, text(json));
        assert_eq!(summary(&reply), "Reply 1");
        let copy = codec.readdress(&reply, &codec.address(&retry));
        assert_eq!(copy.message, text(&json.replace(":1", ":2")));
    }
    let push = read(&mut codec, Side::Server, text(r#"{"Type":"spawn","Id":1}"#));
    assert_eq!(push.kind, Kind::Unknown);
}

#[test]
fn two_spellings_of_the_method_end_the_session() {
    for json in [
        r#"{"method":"chat","Method":"buy","id":1}"#,
        r#"{"METHOD":"buy","method":null}"#,
        r#"{"method":"buy","method":null,"id":1,"result":0}"#,
        r#"[{"method":"chat"},{"method":"chat","Method":"buy"}]"#,
    ] {
        let mut codec = preset("json-rpc");
        codec.feed(Side::Client, text(json));
        assert_eq!(codec.next(Side::Client).unwrap_err(), Reason::Malformed, "{json}");
    }
}

//! Pitaya's compressed bodies, and its two serializers.

use miniz_oxide::deflate::compress_to_vec_zlib;

use super::*;

fn connected(serializer: &str) -> Codec {
    let mut codec = preset("pitaya");
    let handshake = format!(r#"{{"code":200,"sys":{{"serializer":"{serializer}"}}}}"#);
    read(&mut codec, Side::Client, pomelo(1, b"{}"));
    read(&mut codec, Side::Server, pomelo(1, &compress_to_vec_zlib(handshake.as_bytes(), 6)));
    codec
}

fn plain(body: &[u8]) -> Message {
    pomelo(4, &[b"\0\x01\x03buy", body].concat())
}

fn compressed(body: &[u8]) -> Message {
    pomelo(4, &[b"\x10\x01\x03buy", &compress_to_vec_zlib(body, 6)[..]].concat())
}

#[test]
fn rules_see_inside_a_compressed_body_which_passes_as_it_came() {
    let bodies: [(_, &[u8], _, &[u8]); 2] = [
        ("json", br#"{"item":7,"seq":1}"#, "/seq", br#"{"item":7}"#),
        ("protobuf", b"\x08\x07\x10\x01", "/2", b"\x08\x07"),
    ];
    for (serializer, body, path, without_field) in bodies {
        let mut codec = connected(serializer);
        let request = read(&mut codec, Side::Client, compressed(body));
        assert_eq!(request.message, compressed(body));

        let condition = codec.protocol().condition(&format!("'{path}' = 1").parse().unwrap());
        assert!(codec.matches(&request, &condition.unwrap()));
        let path = codec.protocol().field(path).unwrap();
        assert_eq!(codec.field(&request, &path), Some(Value::Int(1)));
        assert_eq!(codec.patch(&request, &path, None).unwrap().message, plain(without_field));

        let uncompressed = read(&mut codec, Side::Client, plain(body));
        let content = |request| codec.canonical_content(request, &[]);
        assert_eq!(content(&request), content(&uncompressed));
        assert_eq!(codec.former_content(&request), Some(codec.content(&request)));
    }
}

#[test]
fn compression_does_not_hide_a_key_in_two_spellings() {
    let mut codec = connected("json");
    let request = read(&mut codec, Side::Client, compressed(br#"{"item":7,"Item":8}"#));
    assert_eq!(
        codec.check_unambiguous(&request, &"/item".parse().unwrap()),
        Err(Reason::Malformed)
    );
}

#[test]
fn a_body_is_inflated_once_and_freed_with_the_next_message() {
    let mut codec = connected("json");
    let body = format!(r#"{{"item":7{}}}"#, " ".repeat(10_000));
    let request = read(&mut codec, Side::Client, compressed(body.as_bytes()));
    let path = "/item".parse().unwrap();
    assert_eq!(codec.growth(), 0);
    assert_eq!(codec.check_unambiguous(&request, &path), Ok(()));
    assert_eq!(codec.field(&request, &path), Some(Value::Int(7)));
    codec.canonical_content(&request, &[]);
    assert!((9_000..body.len()).contains(&codec.growth()));
    assert!(codec.buffered_bytes() > body.len());
    read(&mut codec, Side::Client, plain(b"{}"));
    assert!(codec.buffered_bytes() < body.len());
}

#[test]
fn inflating_stops_if_nothing_paces_it() {
    let mut codec = connected("json");
    let message = compressed(&vec![b' '; LIMIT]);
    let results = [(); 6].map(|()| {
        let request = read(&mut codec, Side::Client, message.clone());
        codec.check_readable(&request, &"/item".parse().unwrap())
    });
    assert_eq!((results[0], results[5]), (Ok(()), Err(Reason::Overloaded)));
}

#[test]
fn a_body_is_not_inflated_past_the_message_limit() {
    let mut codec = connected("json");
    let body = format!(r#"{{"item":7{}}}"#, " ".repeat(LIMIT));
    let request = read(&mut codec, Side::Client, compressed(body.as_bytes()));
    assert_eq!(summary(&request), "Request buy 1");
    assert_eq!(codec.field(&request, &"/item".parse().unwrap()), None);
}

#[test]
fn the_error_is_in_the_servers_serializer() {
    for (serializer, start) in [
        ("json", &br#"{"code":"PIT-500","msg":"tideover: timeout","#[..]),
        ("", br#"{"code":"PIT-500","msg":"tideover: timeout","#),
        ("protobuf", b"\x0a\x07PIT-500\x12\x11tideover: timeout"),
    ] {
        let mut codec = connected(serializer);
        let request = read(&mut codec, Side::Client, compressed(b""));
        let error = timeout(&codec, &request, None);
        assert!(error.message.bytes[4..].starts_with(&[b"\x24\x01", start].concat()));
        assert!(codec.is_declined(&error) && codec.is_inconclusive(&error));
    }
}

#[test]
fn text_is_no_request_even_from_a_client_that_skips_its_handshake() {
    let mut codec = preset("pitaya");
    read(&mut codec, Side::Server, pomelo(1, br#"{"sys":{"serializer":"protobuf"}}"#));
    let request = plain(b"{}");
    let as_text = read(&mut codec, Side::Client, Message::text(request.bytes.clone()));
    assert_eq!(as_text.kind, Kind::Unknown);
    assert_eq!(read(&mut codec, Side::Client, request).kind, Kind::Request);
}

//! TSRPC's messages, as its own client and server write them.

use std::hash::{DefaultHasher, Hasher};

use super::*;

fn tsrpc() -> Codec {
    websocket("preset = 'tsrpc'\nnames = { 0 = 'Buy', 300 = 'Tick' }")
}

/// A purchase whose data is `length` times one byte.
fn purchase(byte: u8, length: u64, id: u64) -> Message {
    let mut bytes = b"\x03\x29\0\x2c".to_vec();
    header::write_varint(length, &mut bytes);
    bytes.extend(std::iter::repeat_n(byte, length as usize).chain([0x31]));
    header::write_varint(id, &mut bytes);
    Message::binary(bytes)
}

#[test]
fn json_and_binary_are_read_alike() {
    let mut codec = tsrpc();
    let json = r#"
        > | ["Buy",{"item":7},1]                | Request Buy 1
        > | ["Tick",{}]                         | Notification Tick
        < | ["Buy",{"isSucc":true,"res":{}},1]  | Reply Buy 1
        < | ["Tick",{}]                         | Push Tick"#;
    assert_reads(&mut codec, text, json);
    let buffers = "
        > | 03 29 00 2c 03 012907 31 01  | Request Buy 1
        > | 02 29 ac02 2c 01 00          | Notification Tick
        < | 03 28 01 00 31 00 35 8001    | Reply Buy 128
        < | 02 28 01 00 31 ac02          | Push Tick
        > | 00                           | Heartbeat
        < | 00                           | HeartbeatAnswer";
    assert_reads(&mut codec, binary, buffers);
}

#[test]
fn a_binary_request_of_any_size_is_known_by_its_data() {
    let mut codec = tsrpc();
    for length in [1, 127, 128, 16_383, 16_384] {
        let [first, retry, other] = [(b'1', 1), (b'1', 128), (b'5', 1)]
            .map(|(byte, id)| read(&mut codec, Side::Client, purchase(byte, length, id)));
        assert_eq!(summary(&retry), "Request Buy 128");
        let content = |request| {
            let mut hasher = DefaultHasher::new();
            codec.hash_content(request, &mut hasher);
            (codec.canonical_content(request, &[]), hasher.finish())
        };
        assert_eq!(content(&first), content(&retry));
        assert_ne!(content(&first).0, content(&other).0);
        assert_ne!(content(&first).1, content(&other).1);
    }
}

#[test]
fn a_servers_error_is_matched_whatever_fields_it_has() {
    let mut codec = tsrpc();
    let retry = read(&mut codec, Side::Client, purchase(0, 1, 300));
    for (fields, is_failure) in [
        ("02 28 02 'no' 2d 03", false),
        ("03 28 02 'no' 2d 01 33 01 05 08", true),
        // These extra fields end as the message does.
        ("03 28 02 'no' 2d 03 00 01 'a' 04 31003505", false),
    ] {
        let error = read(&mut codec, Side::Server, binary(&format!("032f {fields} 31 00 35 07")));
        assert_eq!(summary(&error), "Reply Buy 7");
        assert!(codec.is_declined(&error));
        assert_eq!(codec.is_inconclusive(&error), is_failure);
        let replayed = codec.readdress(&error, &codec.address(&retry));
        assert_eq!(replayed.message, binary(&format!("032f {fields} 31 00 35 ac02")));
    }
    let success = read(&mut codec, Side::Server, binary("03 28 01 00 31 00 35 07"));
    assert!(!codec.is_declined(&success));
}

#[test]
fn a_configured_error_reaches_only_the_encoding_that_it_was_written_for() {
    let mut codec = tsrpc();
    let json = read(&mut codec, Side::Client, text(r#"["Buy",{},1]"#));
    let buffer = read(&mut codec, Side::Client, purchase(0, 1, 1));
    let for_json =
        codec.protocol().template(r#"[{route},{"isSucc":false,"err":{}},{id}]"#).unwrap();
    let for_binary: Template = toml::from_str("message = 'no'").unwrap();

    let error = |request, template| timeout(&codec, request, template).message;
    assert_eq!(error(&json, Some(&for_json)), text(r#"["Buy",{"isSucc":false,"err":{}},1]"#));
    assert_eq!(error(&json, Some(&for_binary)), error(&json, None));
    assert_eq!(error(&buffer, Some(&for_json)), error(&buffer, None));
    assert_eq!(
        error(&buffer, Some(&for_binary)),
        binary(
            r#"032f04 28 02 'no' 2d01 330100 07 'timeout' 0007 'outcome' 09 '"unknown"' 3100 3501"#
        )
    );
}

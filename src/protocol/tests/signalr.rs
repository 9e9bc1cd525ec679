//! SignalR connections whose handshake chooses their encoding.

use super::*;

const MESSAGEPACK: &str = "{\"protocol\":\"messagepack\",\"version\":1}\x1e";
const PURCHASE: &str = "0b 95 01 80 a1 '1' a3 'Buy' 91 07";

fn after_handshake(handshake: Message) -> Codec {
    let mut codec = preset("signalr");
    assert_eq!(summaries(&mut codec, Side::Client, handshake), ["Handshake"]);
    codec
}

#[test]
fn messagepack_follows_each_sides_handshake() {
    // The JavaScript client sends its handshake as text, and the .NET client as binary.
    for handshake in [text(MESSAGEPACK), Message::binary(MESSAGEPACK)] {
        let mut codec = after_handshake(handshake);
        let welcome = binary("'{}' 1e 0a 95 01 80 c0 a4 'Tick' 90 02 91 06");
        let welcome = summaries(&mut codec, Side::Server, welcome);
        assert_eq!(welcome, ["Handshake", "Push tick", "Heartbeat"]);
        let table = format!(
            r#"> | {PURCHASE}                        | Request buy "1"
               > | 09 95 01 80 c0 a3 'Buy' 90        | Notification buy
               > | 09 95 01 80 a0 a3 'Buy' 90        | Notification buy
               < | 07 95 03 80 a1 '1' 03 1e          | Reply "1"
               < | 06 94 02 80 a1 '2' 07             | StreamItem "2"
               < | 03 92 07 c0                       | Goodbye"#
        );
        assert_reads(&mut codec, binary, &table);
        assert_eq!(codec.make_heartbeat(Side::Server).unwrap().message, binary("02 91 06"));
    }
}

#[test]
fn a_messagepack_client_gets_no_error_that_was_written_for_json() {
    let mut codec = after_handshake(text(MESSAGEPACK));
    let request = read(&mut codec, Side::Client, binary(PURCHASE));
    let error = |template: &str| {
        timeout(&codec, &request, Some(&codec.protocol().template(template).unwrap())).message
    };
    assert_eq!(
        error(r#"{"type":3,"invocationId":{id},"error":"no"}"#),
        binary("22 95 03 80 a1 '1' 01 bb 'tideover: timeout (unknown)'")
    );
    assert_eq!(error(r#"[3,{},{id},1,"no"]"#), binary("09 95 03 80 a1 '1' 01 a2 'no'"));
}

#[test]
fn json_is_read_in_binary_messages_too() {
    let mut codec = after_handshake(Message::binary("{\"protocol\":\"json\",\"version\":1}\x1e"));
    let request = Message::binary("{\"type\":1,\"target\":\"Buy\",\"invocationId\":\"1\"}\x1e");
    assert_eq!(summaries(&mut codec, Side::Client, request), [r#"Request buy "1""#]);
}

#[test]
fn another_hub_protocol_passes_unread() {
    let mut codec = after_handshake(text(&MESSAGEPACK.replace("messagepack", "protobuf")));
    for (from, message) in [(Side::Server, "'{}' 1e"), (Side::Client, "7f 1e 00")] {
        let packet = read(&mut codec, from, binary(message));
        assert_eq!((packet.kind, packet.message), (Kind::Unknown, binary(message)));
    }
}

#[test]
fn a_mistake_in_a_variant_is_named() {
    let variant = "[[variants]]\nfrom = 'client'\nwhen = { '/a' = 1 }";
    for (description, key) in [
        (format!("preset = 'json-rpc'\n{variant}"), "variants.0"),
        (format!("preset = 'signalr'\n{variant}\nerror = '[1'"), "variants.0.error"),
        (format!("preset = 'signalr'\n{variant}\nid = 'serial'"), "variants.0.id"),
        ("preset = 'signalr'\nzlib = '/a'".into(), "zlib"),
    ] {
        let error = Protocol::new(toml::from_str(&description).unwrap()).unwrap_err();
        assert_eq!(error.key.join("."), key, "{error}");
    }
}

//! The JSON reader beside serde_json, and templates in each body format.

use std::sync::{Arc, LazyLock};

use serde_json::{Value as Json, json};
use tideover::{
    message::{Message, Side},
    protocol::{Codec, Packet, Protocol, Value},
};

use crate::{
    Target,
    conversation::{read, timeout},
    proxy, seeds_of, websocket,
};

pub const JSON: Target = Target { name: "json", check: agrees_with_serde, seeds: json_seeds };
pub const TEMPLATES: Target = Target { name: "templates", check: stays_text, seeds: text_seeds };

fn described(keys: &str) -> Arc<Protocol> {
    proxy(&format!("[proxy.protocol]\n{keys}")).rules.protocol.clone()
}

fn read_one(protocol: &Arc<Protocol>, bytes: Vec<u8>) -> (Codec, Packet) {
    let (mut codec, mut pieces) =
        (Codec::new(protocol.clone(), &websocket(), usize::MAX), Vec::new());
    read(&mut codec, Side::Client, Message::binary(bytes), &mut pieces).unwrap();
    (codec, pieces[0].1.packets()[0].clone())
}

fn json_seeds() -> Vec<Vec<u8>> {
    let long = format!("{}\\\\\\\"]", "x".repeat(58));
    seeds_of(&[
        r#"{"a":{"b":"\u00e9\"}","0":[1,{}]},"b":-1.5e3,"\u0061":{"b":null,"b":true}}"#,
        r#" [ [ 18446744073709551616 , "\ud83d\ude00" ] , { "a" : 1.0 } ] "#,
        &format!(r#"{{"b":["{long}",{{"{long}":[]}}],"{long}":"{long}","a":[false]}}"#),
    ])
}

/// In whatever serde_json takes, each field is read, set and stripped as it would be there.
fn agrees_with_serde(input: &[u8]) {
    static PROTOCOL: LazyLock<Arc<Protocol>> = LazyLock::new(|| {
        described("body = 'json'\nroute = '/a'\nmessages = [{ kind = 'notification' }]")
    });
    let (codec, packet) = read_one(&PROTOCOL, input.into());
    let parse = |bytes: &[u8]| serde_json::from_slice::<Json>(bytes).ok();
    // serde_json gives some keys that start with a dollar a meaning of its own.
    let document = parse(input).filter(|_| !input.contains(&b'$'));
    let content = codec.content(&packet);
    for pointer in ["/a", "/b", "/a/b", "/a/0", "/0/1", "/1/a"] {
        let path = PROTOCOL.field(pointer).unwrap();
        let ours = codec.field(&packet, &path).unwrap_or(Value::Null);
        let [set, stripped] =
            [Some(&Value::Int(7)), None].map(|it| codec.patch(&packet, &path, it));
        let Some(document) = &document else { continue };
        let theirs = document.pointer(pointer).unwrap_or(&Json::Null);
        assert!(is_same(&ours, theirs), "{pointer} is {ours:?}, not {theirs}");

        let (parent, key) = pointer.rsplit_once('/').unwrap();
        for (patched, new) in [(set, Some(json!(7))), (stripped, None)] {
            // What counts as the same content is the same to a server.
            if let Some(patched) = patched.as_ref().filter(|it| codec.content(it) == content) {
                assert_eq!(parse(&patched.message.bytes).as_ref(), Some(document));
            }
            let mut expected = document.clone();
            let Some(Json::Object(members)) = expected.pointer_mut(parent) else { continue };
            match new {
                Some(value) => members.insert(key.into(), value),
                None => members.remove(key),
            };
            assert_eq!(parse(&patched.unwrap().message.bytes), Some(expected), "{pointer}");
        }
    }
}

fn is_same(ours: &Value, theirs: &Json) -> bool {
    match (ours, theirs) {
        (Value::Null, Json::Null) => true,
        (Value::Bool(ours), Json::Bool(theirs)) => ours == theirs,
        (Value::Text(ours), Json::String(theirs)) => ours == theirs,
        // Past 64 bits we stay exact, where serde_json rounds.
        (Value::Int(ours), Json::Number(theirs)) => match theirs.as_i128() {
            Some(theirs) => *ours == theirs,
            None => (*ours as f64 - theirs.as_f64().unwrap()).abs() <= (*ours as f64).abs() / 1e14,
        },
        (Value::Raw(ours), _) => {
            **ours == *theirs.to_string().as_bytes()
                || serde_json::from_slice(ours).is_ok_and(|ours: Json| ours == *theirs)
        }
        _ => false,
    }
}

fn text_seeds() -> Vec<Vec<u8>> {
    seeds_of(&[&b"buy"[..], b"a\",\"3\":\"b", b"\\\n\0\xc3\xa9{reason}", b"\"\xe1\"", b"[\xff]"])
}

/// A client's text comes out of an error as it went in, and adds no field.
fn stays_text(input: &[u8]) {
    static PROTOCOLS: LazyLock<[Arc<Protocol>; 3]> = LazyLock::new(|| {
        ["json", "msgpack", "protobuf"].map(|body| {
            described(&format!(
                r#"header = 'id:u8 route:text8'
                body = '{body}'
                error = '{{"1":"<{{route}}>","2":{{"1":{{route}}}}}}'
                messages = [{{ kind = 'request', from = 'client' }}, {{ kind = 'reply' }}]"#
            ))
        })
    });
    let input = &input[..input.len().min(255)];
    for protocol in &*PROTOCOLS {
        let (codec, request) = read_one(protocol, [&[1, input.len() as u8], input].concat());
        let error = timeout(&codec, &request, None).expect("an error");
        let field = |path| codec.field(&error, &protocol.field(path).unwrap());
        let text = String::from_utf8_lossy(input);
        assert_eq!(field("/1"), Some(Value::Text(format!("<{text}>").into())));
        assert_eq!(field("/2/1"), Some(Value::Text(text.into_owned().into())));
        assert_eq!(field("/3"), None);
    }
}

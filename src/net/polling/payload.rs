//! Engine.IO 4's polling bodies: packets joined by a separator, with binary ones in base64.

use std::time::Duration;

use bytes::Bytes;
use data_encoding::BASE64;
use serde_json::{Map, Value, json};

use crate::message::{Format, Message, Reason};

pub const CLOSE: &str = "1";
pub const NOOP: &str = "6";
const OPEN: &[u8] = b"0";
const BINARY: &[u8] = b"b";
const SEPARATOR: u8 = 0x1e;

pub fn join(messages: impl IntoIterator<Item = Message>) -> Bytes {
    let mut payload = Vec::new();
    for message in messages {
        match message.format {
            Format::Text => payload.extend(&message.bytes),
            Format::Binary => {
                payload.extend(BINARY);
                payload.extend(BASE64.encode(&message.bytes).bytes());
            }
        }
        payload.push(SEPARATOR);
    }
    payload.pop();
    payload.into()
}

/// Takes the first packet off a payload, as the message that a WebSocket would have carried.
pub fn split_first(payload: &mut Bytes) -> Result<Message, Reason> {
    let end = memchr::memchr(SEPARATOR, payload);
    let packet = payload.slice(..end.unwrap_or(payload.len()));
    *payload = end.map_or(Bytes::new(), |end| payload.slice(end + 1..));
    match packet.strip_prefix(BINARY) {
        Some(base64) => BASE64.decode(base64).map(Message::binary).ok(),
        None => {
            let has_type = matches!(packet.first(), Some(b'0'..=b'6'));
            (has_type && str::from_utf8(&packet).is_ok()).then(|| Message::text(packet))
        }
    }
    .ok_or(Reason::Malformed)
}

/// The server's first packet.
pub struct Open(Map<String, Value>);

impl Open {
    pub fn parse(message: &Message) -> Option<Self> {
        serde_json::from_slice(message.bytes.strip_prefix(OPEN)?).map(Self).ok()
    }

    pub fn ping_timeout(&self) -> Option<Duration> {
        let milliseconds = u32::try_from(self.0.get("pingTimeout")?.as_u64()?).ok()?;
        Some(Duration::from_millis(milliseconds.into()))
    }

    /// The server wrote it for a WebSocket, so it offers no upgrade, and its id is not ours.
    pub fn for_polling(mut self, id: &str, largest_payload: usize) -> Message {
        let servers = self.0.get("maxPayload").and_then(Value::as_u64).unwrap_or(u64::MAX);
        self.0.insert("sid".into(), json!(id));
        self.0.insert("upgrades".into(), json!(["websocket"]));
        self.0.insert("maxPayload".into(), json!(servers.min(largest_payload as u64)));
        Message::text([OPEN, Value::Object(self.0).to_string().as_bytes()].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_binary_packets_survive_a_round_trip() {
        let messages = [Message::text("4é"), Message::binary(vec![1, 2, 3, 4]), Message::text("2")];
        let mut payload = join(messages.clone());
        assert_eq!(payload, "4é\x1ebAQIDBA==\x1e2");
        assert_eq!(messages.clone().map(|_| split_first(&mut payload).unwrap()), messages);
        assert!(payload.is_empty());
    }

    #[test]
    fn broken_base64_broken_text_and_unknown_types_are_malformed() {
        for packet in [&b"b!"[..], b"4\xff", b"abc", b"7", b""] {
            assert_eq!(split_first(&mut packet.into()), Err(Reason::Malformed));
        }
    }
}

//! A game's own ack envelopes: `{"type":"DATA","id":…,"payload":…}`, answered by `ACK` or `NACK`.

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::{Value, json, value::RawValue};

use crate::message::{Failure, Message};

/// A longer id is no id, and its message no envelope.
const MAX_ID_LEN: usize = 256;

/// The names of an envelope's three fields.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnvelopeFormat {
    pub kind: String,
    pub id: String,
    pub payload: String,
}

/// An id as JSON text.
pub type EnvelopeId = String;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Envelope {
    Data(EnvelopeId, Message),
    Ack(EnvelopeId),
    Nack(EnvelopeId),
}

impl Default for EnvelopeFormat {
    fn default() -> Self {
        Self { kind: "type".into(), id: "id".into(), payload: "payload".into() }
    }
}

impl EnvelopeFormat {
    /// A payload that is a string stands for that text, and any other for itself, byte for byte.
    pub(super) fn read(&self, message: &Message) -> Option<Envelope> {
        let fields: BTreeMap<Cow<str>, &RawValue> = serde_json::from_slice(&message.bytes).ok()?;
        let field = |name: &str| fields.get(name).map(|raw| raw.get());
        let id = field(&self.id).filter(|id| id.len() <= MAX_ID_LEN && *id != "null")?.to_owned();
        match serde_json::from_str::<String>(field(&self.kind)?).ok()?.as_str() {
            "DATA" => {
                let payload = field(&self.payload)?;
                let text = serde_json::from_str(payload).unwrap_or_else(|_| payload.to_owned());
                Some(Envelope::Data(id, message.with_bytes(text)))
            }
            "ACK" => Some(Envelope::Ack(id)),
            "NACK" => Some(Envelope::Nack(id)),
            _ => None,
        }
    }

    /// Wraps a message, unless it is not text.
    pub(super) fn data(&self, id: &str, inner: &Message) -> Option<Message> {
        let text = str::from_utf8(&inner.bytes).ok()?;
        let nests = text.starts_with(['{', '['])
            && text.ends_with(['}', ']'])
            && serde_json::from_str::<&RawValue>(text).is_ok();
        let payload = if nests { text.into() } else { json!(text).to_string() };
        let envelope = self.write("DATA", id, &format!(",{}:{payload}", json!(self.payload)));
        Some(inner.with_bytes(envelope.bytes))
    }

    /// An ACK, or for a failure a NACK that gives its cause.
    pub(super) fn ack(&self, id: &str, failure: Option<Failure>) -> Message {
        let Some(Failure { cause, outcome }) = failure else { return self.write("ACK", id, "") };
        self.write(
            "NACK",
            id,
            &format!(r#","reason":"{}","outcome":"{}""#, cause.label(), outcome.label()),
        )
    }

    fn write(&self, kind: &str, id: &str, rest: &str) -> Message {
        let [kind_name, id_name] = [&self.kind, &self.id].map(|name| Value::from(name.as_str()));
        Message::text(format!(r#"{{{kind_name}:"{kind}",{id_name}:{id}{rest}}}"#))
    }
}

/// Makes ids that no other session has used.
#[derive(Debug)]
pub(super) struct EnvelopeIds {
    prefix: u64,
    last: u64,
}

impl EnvelopeIds {
    pub fn new(prefix: u64) -> Self {
        Self { prefix, last: 0 }
    }

    pub fn next(&mut self) -> (u64, EnvelopeId) {
        self.last += 1;
        (self.last, format!("\"{:016x}-{}\"", self.prefix, self.last))
    }

    /// The serial number in one of these ids.
    pub fn serial(&self, id: &str) -> Option<u64> {
        let (prefix, serial) = id.trim_matches('"').split_once('-')?;
        if u64::from_str_radix(prefix, 16) == Ok(self.prefix) { serial.parse().ok() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_out_of_an_envelope_as_it_went_in() {
        let format = EnvelopeFormat { kind: "t\"".into(), ..EnvelopeFormat::default() };
        for text in [r#"{"a": 1.0}"#, "42[\"buy\"]", "\"quoted\"", "", "{broken}", "{} ", "7"] {
            let wrapped = format.data("5", &Message::text(text)).unwrap();
            assert_eq!(
                format.read(&wrapped),
                Some(Envelope::Data("5".into(), Message::text(text)))
            );
        }
    }
}

//! Pomelo's route dictionary, which the server sends in its handshake.
//!
//! Pinus leaves the dictionary out for a client that presents its current version. So the last one
//! seen is kept for all sessions, and a version that is not that one is taken out of the client's
//! handshake: with no dictionary, no rule would match.

use std::{collections::BTreeMap, sync::Arc};

use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;
use parking_lot::Mutex;

use super::Codec;
use crate::{
    message::Message,
    protocol::{FieldPath, Packet, Value, body::splice, routes::Table},
};

#[derive(Debug)]
pub struct Dictionary {
    version: Option<Value>,
    source: Vec<u8>,
    pub names: Table,
}

#[derive(Debug, Default)]
pub struct LastDictionary(Mutex<Option<Arc<Dictionary>>>);

impl LastDictionary {
    fn get(&self) -> Option<Arc<Dictionary>> {
        self.0.lock().clone()
    }

    fn set(&self, dictionary: Option<Arc<Dictionary>>) {
        *self.0.lock() = dictionary;
    }
}

/// What a protocol has learnt does not make it another protocol.
impl PartialEq for LastDictionary {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Codec {
    /// The client's handshake as it should go to the server.
    pub(super) fn offer_dictionary(&mut self, handshake: Packet) -> Packet {
        let Some(last) = &self.protocol.dictionary else { return handshake };
        let path = path("/sys/dictVersion");
        let Some(version) = self.field(&handshake, &path) else { return handshake };
        match last.get().filter(|last| last.version.as_ref() == Some(&version)) {
            None => self.patch(&handshake, &path, None).unwrap_or(handshake),
            known => {
                self.dictionary = known;
                handshake
            }
        }
    }

    pub(super) fn learn_dictionary(&mut self, handshake: &Packet) {
        let Some(last) = &self.protocol.dictionary else { return };
        let source = self.view(handshake).and_then(|view| view.raw(&path("/sys/dict")));
        let Some(source) = source else { return };
        let version = self.field(handshake, &path("/sys/dictVersion"));
        let same = last.get().filter(|last| last.version == version && last.source == source);
        self.dictionary = same.or_else(|| {
            let codes: BTreeMap<String, u16> = serde_json::from_slice(source).ok()?;
            let names =
                codes.into_iter().map(|(name, code)| (code.to_string().as_bytes().into(), name));
            Some(Arc::new(Dictionary { version, source: source.into(), names: names.collect() }))
        });
        last.set(self.dictionary.clone());
    }

    /// A copy to read from, if the handshake is compressed as Pitaya's may be.
    pub(super) fn inflate(&self, handshake: &Packet) -> Option<Packet> {
        let view = self.view(handshake).filter(|_| self.protocol.dictionary.is_some())?;
        let body = decompress_to_vec_zlib_with_limit(view.body(), self.message_limit).ok()?;
        let bytes = splice(view.message, view.spans.body.range(), &body);
        self.read_as(handshake.reading.as_ref()?.shape, Message::binary(bytes))
    }
}

fn path(text: &str) -> FieldPath {
    text.parse().expect("a constant path")
}

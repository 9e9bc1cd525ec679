//! Pomelo's route dictionary, which the server sends in its handshake.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::{FieldPath, Value, routes::Table};

#[derive(Debug)]
pub struct Dictionary {
    version: Option<Value>,
    /// The JSON that it was read from.
    source: Vec<u8>,
    names: Table,
}

/// The last dictionary that any session has seen. Pinus leaves its dictionary out for a client that
/// presents the current version, so such a session needs this one.
#[derive(Debug, Default)]
pub struct LastDictionary(Mutex<Option<Arc<Dictionary>>>);

impl Dictionary {
    fn parse(version: Option<Value>, source: &[u8]) -> Option<Self> {
        let codes: BTreeMap<String, u16> = serde_json::from_slice(source).ok()?;
        let names =
            codes.into_iter().map(|(name, code)| (code.to_string().as_bytes().into(), name));
        Some(Self { version, source: source.into(), names: names.collect() })
    }

    pub fn names(&self) -> &Table {
        &self.names
    }
}

impl LastDictionary {
    pub fn with_version(&self, version: &Value) -> Option<Arc<Dictionary>> {
        self.0.lock().clone().filter(|last| last.version.as_ref() == Some(version))
    }

    /// Records the dictionary in a server's handshake, and returns it. An unchanged one is shared.
    pub fn update(&self, version: Option<Value>, source: &[u8]) -> Option<Arc<Dictionary>> {
        let last = self.0.lock().clone();
        let dictionary = match last {
            Some(last) if last.version == version && last.source == source => Some(last),
            _ => Dictionary::parse(version, source).map(Arc::new),
        };
        self.0.lock().clone_from(&dictionary);
        dictionary
    }
}

/// What a protocol has learnt does not make it another protocol.
impl PartialEq for LastDictionary {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Where both sides' handshakes have the dictionary's version.
pub fn version_path() -> FieldPath {
    "/sys/dictVersion".parse().expect("a constant path")
}

/// Where the server's handshake has the dictionary.
pub fn source_path() -> FieldPath {
    "/sys/dict".parse().expect("a constant path")
}

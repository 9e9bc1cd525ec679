//! Reads the keys that verify tokens, from PEM or from a JSON Web Key Set.

use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey,
    jwk::{Jwk, KeyAlgorithm, KeyOperations, PublicKeyUse},
};
use serde::Deserialize;
use serde_json::Value;

#[derive(Debug)]
pub struct Key {
    pub decoding: DecodingKey,
    id: Option<String>,
    algorithm: Option<KeyAlgorithm>,
}

impl Key {
    /// Whether this key may verify a token with such a header. The key decides the family of
    /// algorithms, or a public key could be used as a shared secret.
    pub fn suits(&self, id: Option<&str>, algorithm: Algorithm) -> bool {
        self.id.as_deref().zip(id).is_none_or(|(own, wanted)| own == wanted)
            && self.decoding.family().algorithms().contains(&algorithm)
            && self.algorithm.is_none_or(|own| own == algorithm.into())
    }

    pub fn is_shared_secret(&self) -> bool {
        self.decoding.family() == AlgorithmFamily::Hmac
    }
}

impl From<DecodingKey> for Key {
    fn from(decoding: DecodingKey) -> Self {
        Self { decoding, id: None, algorithm: None }
    }
}

/// The error completes a sentence that starts with the file's name.
pub fn from_pem(pem: &[u8]) -> Result<Vec<Key>, String> {
    let pem = String::from_utf8_lossy(pem);
    // A private RSA key would be taken, and then verify no token.
    if pem.contains("PRIVATE KEY-----") {
        return Err("holds a private key: `openssl pkey -pubout` gives the public one".into());
    }
    let mut keys = Vec::new();
    // The library reads only the first block of a file.
    for (start, _) in pem.match_indices("-----BEGIN") {
        let end = pem[start + 1..].find("-----BEGIN").map_or(pem.len(), |at| start + 1 + at);
        let readers =
            [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
        let key = readers.into_iter().find_map(|read| read(pem[start..end].as_bytes()).ok());
        keys.push(key.map(Key::from).ok_or_else(|| {
            let line = pem[..start].matches('\n').count() + 1;
            format!("holds no public key in the PEM block at line {line}")
        })?);
    }
    if keys.is_empty() {
        return Err("holds no public key in PEM form; a JSON key set goes in `jwks`".into());
    }
    Ok(keys)
}

/// Passes over the keys that are of an unknown kind or for another use (RFC 7517, section 5). The
/// error completes a sentence that starts with the name of the source, and never quotes it.
pub fn from_jwks(json: &[u8]) -> Result<Vec<Key>, String> {
    #[derive(Deserialize)]
    struct KeySet {
        keys: Vec<Value>,
    }

    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let set: KeySet = serde_json::from_slice(json).map_err(|error| {
        format!("is not a JSON Web Key Set, which is {{\"keys\": […]}} (line {})", error.line())
    })?;
    let keys: Vec<_> = set.keys.into_iter().filter_map(from_jwk).collect();
    if keys.is_empty() {
        return Err("holds no key that can verify a signature".into());
    }
    Ok(keys)
}

fn from_jwk(json: Value) -> Option<Key> {
    let jwk: Jwk = serde_json::from_value(json).ok()?;
    let decoding = DecodingKey::from_jwk(&jwk).ok()?;
    let about = jwk.common;
    let verifies = about.public_key_use.is_none_or(|it| it == PublicKeyUse::Signature)
        && about.key_operations.is_none_or(|all| all.contains(&KeyOperations::Verify));
    verifies.then_some(Key { decoding, id: about.key_id, algorithm: about.key_algorithm })
}

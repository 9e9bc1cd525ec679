//! The `jwt` table, and the verifier that it builds.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Once},
};

use jsonwebtoken::{DecodingKey, Validation, errors::ErrorKind};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Secret;
use crate::rules::TokenVerifier;

/// The secret is a JSON Web Token, and one of its claims names the player.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { claim = "sub", secret = "…" }"#)]
pub(super) struct JwtTable {
    /// The claim that names the player. The default is "sub".
    claim: Option<String>,
    /// The shared secret, for HS256, HS384 and HS512.
    secret: Option<Secret>,
    /// A PEM file with the public key, for RSA, ECDSA and EdDSA.
    key: Option<String>,
    /// What the token's `iss` must be.
    issuer: Option<String>,
    /// What the token's `aud` must be. Without it, a token that has one is not taken.
    audience: Option<String>,
}

#[derive(Debug)]
struct Verifier {
    claim: String,
    key: DecodingKey,
    validation: Validation,
    warning: Once,
}

impl JwtTable {
    pub fn build(&self, folder: &Path) -> Result<Arc<dyn TokenVerifier>, String> {
        let key = self.key(folder)?;
        // The key alone decides the family of algorithms, whatever a token's header says.
        let mut validation = Validation::new_for_family(key.family());
        validation.validate_nbf = true;
        validation.required_spec_claims.clear();
        if let Some(issuer) = &self.issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        if let Some(audience) = &self.audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
        }
        let claim = self.claim.as_deref().unwrap_or("sub").trim().to_owned();
        Ok(Arc::new(Verifier { claim, key, validation, warning: Once::new() }))
    }

    pub fn key_file(&self, folder: &Path) -> Option<PathBuf> {
        self.key.as_ref().map(|path| folder.join(path.trim()))
    }

    fn key(&self, folder: &Path) -> Result<DecodingKey, String> {
        let path = match (&self.secret, self.key_file(folder)) {
            // Whoever has the public key could then sign for any player.
            (Some(secret), None) if secret.expose().contains("-----BEGIN") => {
                return Err(
                    "`secret` holds a PEM key: put it in a file, and name that in `key`".into()
                );
            }
            (Some(secret), None) => {
                let key = DecodingKey::from_secret(secret.expose().as_bytes());
                return key.map_err(|error| format!("this `secret` cannot be used: {error}"));
            }
            (None, Some(path)) => path,
            _ => return Err("`jwt` takes exactly one of `secret` and `key`".into()),
        };
        let pem = std::fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        // A private RSA key would be taken, and then verify no token.
        if memchr::memmem::find(&pem, b"PRIVATE KEY-----").is_some() {
            let path = path.display();
            return Err(format!(
                "{path} holds a private key: `openssl pkey -pubout` gives the public one"
            ));
        }
        [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem]
            .into_iter()
            .find_map(|read| read(&pem).ok())
            .ok_or_else(|| format!("{} holds no public key in PEM form", path.display()))
    }
}

impl TokenVerifier for Verifier {
    fn subject(&self, token: &str) -> Option<String> {
        let decoded =
            jsonwebtoken::decode::<Map<String, Value>>(token, &self.key, &self.validation);
        let cause = match decoded.as_ref().map(|token| token.claims.get(&self.claim)) {
            Ok(Some(Value::String(name))) if !name.is_empty() => return Some(name.clone()),
            Ok(Some(Value::Number(number))) => return Some(number.to_string()),
            Ok(_) => "it lacks the claim",
            Err(error) => match error.kind() {
                ErrorKind::ExpiredSignature => return None,
                ErrorKind::InvalidSignature | ErrorKind::InvalidAlgorithm => {
                    "it is not signed with this key"
                }
                ErrorKind::InvalidAudience => "its `aud` is not the configured `audience`",
                ErrorKind::InvalidIssuer => "its `iss` is not the configured `issuer`",
                _ => "it is malformed, incomplete or not valid yet",
            },
        };
        // A wrong key looks like this for every player. Any client can cause it too, so say it once.
        self.warning.call_once(|| tracing::warn!("a token names no player: {cause}"));
        None
    }
}

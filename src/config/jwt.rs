//! The `jwt` table, and the verifier that it builds.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use jsonwebtoken::{DecodingKey, Validation, errors::ErrorKind};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Secret;
use crate::{
    message::{Digest, Unprotected},
    rules::TokenVerifier,
    telemetry,
};

/// The secret is a JSON Web Token, and one of its claims names the player.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { claim = "sub", secret = "…" }"#)]
pub(super) struct JwtTable {
    /// Tells this issuer's players from those of the proxy's other issuers.
    name: Option<String>,
    /// The claim that names the player. The default is "sub".
    claim: Option<String>,
    /// The shared secret, for HS256, HS384 and HS512.
    secret: Option<Secret>,
    /// A PEM file with one or more public keys, for RSA, ECDSA and EdDSA.
    key: Option<String>,
    /// What the token's `iss` must be.
    issuer: Option<String>,
    /// What the token's `aud` must be. Without it, a token that has one is not taken.
    audience: Option<String>,
}

#[derive(Debug)]
struct Verifier {
    claim: String,
    name: Option<String>,
    /// There are several while the game's keys are being rotated.
    keys: Vec<(DecodingKey, Validation)>,
}

impl JwtTable {
    pub fn build(&self, folder: &Path) -> Result<Arc<dyn TokenVerifier>, String> {
        let keys = self.keys(folder)?.into_iter().map(|key| {
            let validation = self.validation(&key);
            (key, validation)
        });
        let (claim, name) = (self.claim().to_owned(), self.name().map(str::to_owned));
        Ok(Arc::new(Verifier { claim, name, keys: keys.collect() }))
    }

    /// Whether the players of two issuers would share records, since neither table has a `name`.
    pub fn is_confusable_with(&self, other: &Self) -> bool {
        self.name().is_none() && other.name().is_none() && self.issuer() != other.issuer()
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref().map(str::trim)
    }

    fn claim(&self) -> &str {
        self.claim.as_deref().unwrap_or("sub").trim()
    }

    /// Stands for whoever chooses the players' names. With no `issuer`, the key tells who that is.
    fn issuer(&self) -> Digest {
        let key = self.key.as_deref().or(self.secret.as_ref().map(|secret| secret.expose()));
        Digest::of([self.claim(), self.issuer.as_deref().or(key).unwrap_or_default()])
    }

    fn validation(&self, key: &DecodingKey) -> Validation {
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
        validation
    }

    pub fn key_file(&self, folder: &Path) -> Option<PathBuf> {
        self.key.as_ref().map(|path| folder.join(path.trim()))
    }

    fn keys(&self, folder: &Path) -> Result<Vec<DecodingKey>, String> {
        let path = match (&self.secret, self.key_file(folder)) {
            // Whoever has the public key could then sign for any player.
            (Some(secret), None) if secret.expose().contains("-----BEGIN") => {
                return Err(
                    "`secret` holds a PEM key: put it in a file, and name that in `key`".into()
                );
            }
            (Some(secret), None) => {
                let key = DecodingKey::from_secret(secret.expose().as_bytes());
                return key
                    .map(|key| vec![key])
                    .map_err(|error| format!("this `secret` cannot be used: {error}"));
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
        let pem = String::from_utf8_lossy(&pem);
        let mut keys = Vec::new();
        // The library reads only the first block of a file.
        for (start, _) in pem.match_indices("-----BEGIN") {
            let end = pem[start + 1..].find("-----BEGIN").map_or(pem.len(), |at| start + 1 + at);
            let readers =
                [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
            let key = readers.into_iter().find_map(|read| read(pem[start..end].as_bytes()).ok());
            keys.push(key.ok_or_else(|| {
                let line = pem[..start].matches('\n').count() + 1;
                format!("{} holds no public key in the PEM block at line {line}", path.display())
            })?);
        }
        if keys.is_empty() {
            return Err(format!("{} holds no public key in PEM form", path.display()));
        }
        Ok(keys)
    }
}

impl Verifier {
    fn verify(&self, token: &str) -> Result<String, Unprotected> {
        let mut fault = Unprotected::TokenSignature;
        for (key, validation) in &self.keys {
            let error = match jsonwebtoken::decode::<Map<String, Value>>(token, key, validation) {
                Ok(token) => {
                    return match token.claims.get(&self.claim) {
                        Some(Value::String(name)) if !name.is_empty() => Ok(name.clone()),
                        Some(Value::Number(number)) => Ok(number.to_string()),
                        _ => Err(Unprotected::TokenClaims),
                    };
                }
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::ExpiredSignature | ErrorKind::ImmatureSignature => {
                    return Err(Unprotected::TokenExpired);
                }
                ErrorKind::InvalidAudience
                | ErrorKind::InvalidIssuer
                | ErrorKind::MissingRequiredClaim(_) => return Err(Unprotected::TokenClaims),
                ErrorKind::InvalidToken
                | ErrorKind::Base64(_)
                | ErrorKind::Json(_)
                | ErrorKind::Utf8(_) => fault = Unprotected::TokenMalformed,
                _ => {}
            }
        }
        Err(fault)
    }
}

impl TokenVerifier for Verifier {
    fn issuer_name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn subject(&self, token: &str) -> Option<String> {
        self.verify(token).map_err(telemetry::unprotected).ok()
    }
}

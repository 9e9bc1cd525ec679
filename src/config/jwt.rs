//! The `jwt` table, and the verifier that it builds.

mod keys;
mod remote;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use jsonwebtoken::{DecodingKey, Validation, decode, decode_header, errors::ErrorKind};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use self::{keys::Key, remote::RemoteKeys};
use super::Secret;
use crate::{
    message::{Digest, Unprotected},
    net::http::ServiceUrl,
    rules::{KeyFetch, TokenVerifier},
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
    /// A JSON Web Key Set: a file, or an https:// or http:// URL.
    jwks: Option<Secret>,
    /// What the token's `iss` must be.
    issuer: Option<String>,
    /// What the token's `aud` must be. Without it, a token that has one is not taken.
    audience: Option<String>,
}

#[derive(Debug)]
struct Verifier {
    claim: String,
    name: Option<String>,
    validation: Validation,
    keys: Keys,
}

/// There are several while the game's keys are being rotated.
#[derive(Debug)]
enum Keys {
    Fixed(Arc<[Key]>),
    Remote(Arc<RemoteKeys>),
}

impl JwtTable {
    pub fn build(&self, folder: &Path) -> Result<Arc<dyn TokenVerifier>, String> {
        let (claim, name) = (self.claim().to_owned(), self.name().map(str::to_owned));
        Ok(Arc::new(Verifier {
            claim,
            name,
            validation: self.validation(),
            keys: self.keys(folder)?,
        }))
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
        let key =
            self.key.as_deref().or(self.secret.as_ref().or(self.jwks.as_ref()).map(Secret::expose));
        Digest::of([self.claim(), self.issuer.as_deref().or(key).unwrap_or_default()])
    }

    fn validation(&self) -> Validation {
        // Each token's key decides on the algorithm.
        let mut validation = Validation { validate_nbf: true, ..Validation::default() };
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
        let jwks = self.jwks.as_ref().map(Secret::expose).filter(|_| self.jwks_url().is_none());
        self.key.as_deref().or(jwks).map(|path| folder.join(path.trim()))
    }

    fn jwks_url(&self) -> Option<&str> {
        self.jwks.as_ref().map(Secret::expose).filter(|text| text.contains("://"))
    }

    fn keys(&self, folder: &Path) -> Result<Keys, String> {
        let from_file = |parse: fn(&[u8]) -> Result<Vec<Key>, String>| {
            let path = self.key_file(folder).unwrap_or_default();
            let name = path.display();
            let bytes = std::fs::read(&path).map_err(|error| format!("{name}: {error}"))?;
            Ok(Keys::Fixed(parse(&bytes).map_err(|cause| format!("{name} {cause}"))?.into()))
        };
        match (&self.secret, &self.key, &self.jwks) {
            // Whoever has the public key could then sign for any player.
            (Some(secret), None, None) if secret.expose().contains("-----BEGIN") => {
                Err("`secret` holds a PEM key: put it in a file, and name that in `key`".into())
            }
            (Some(secret), None, None) => DecodingKey::from_secret(secret.expose().as_bytes())
                .map(|key| Keys::Fixed([key.into()].into()))
                .map_err(|error| format!("this `secret` cannot be used: {error}")),
            (None, Some(_), None) => from_file(keys::from_pem),
            (None, None, Some(_)) if let Some(url) = self.jwks_url() => {
                let url = ServiceUrl::parse(url).map_err(|cause| format!("`jwks` {cause}"))?;
                RemoteKeys::at(url).map(Keys::Remote).map_err(|error| error.to_string())
            }
            (None, None, Some(_)) => from_file(keys::from_jwks),
            _ => Err("`jwt` takes exactly one of `secret`, `key` and `jwks`".into()),
        }
    }
}

impl Verifier {
    fn verify(&self, token: &str) -> Result<String, Unprotected> {
        let header = decode_header(token).map_err(|_| Unprotected::TokenMalformed)?;
        let keys = match &self.keys {
            Keys::Fixed(keys) => keys.clone(),
            Keys::Remote(remote) => remote.current(),
        };
        let mut validation = self.validation.clone();
        validation.algorithms = vec![header.alg];
        let mut fault = Unprotected::TokenSignature;
        for key in keys.iter().filter(|key| key.suits(header.kid.as_deref(), header.alg)) {
            let error = match decode::<Map<String, Value>>(token, &key.decoding, &validation) {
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
    fn claim(&self) -> &str {
        &self.claim
    }

    fn issuer_name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn subject(&self, token: &str) -> Option<String> {
        let subject = self.verify(token);
        if subject == Err(Unprotected::TokenSignature)
            && let Keys::Remote(remote) = &self.keys
        {
            // A token with no `kid` has not waited for a new key, but the next one will find it.
            remote.refresh();
        }
        subject.map_err(telemetry::unprotected).ok()
    }

    fn follow_keys(&self) {
        if let Keys::Remote(remote) = &self.keys {
            remote.follow();
        }
    }

    fn has_keys(&self) -> bool {
        match &self.keys {
            Keys::Fixed(_) => true,
            Keys::Remote(remote) => remote.is_loaded(),
        }
    }

    fn is_fetching_keys(&self) -> bool {
        matches!(&self.keys, Keys::Remote(remote) if remote.is_fetching())
    }

    fn fetch_key(&self, token: &str) -> Option<KeyFetch> {
        let Keys::Remote(remote) = &self.keys else { return None };
        let header = decode_header(token).ok()?;
        if remote.current().iter().any(|key| key.suits(header.kid.as_deref(), header.alg)) {
            return None;
        }
        Some(Box::pin(remote.refresh()?))
    }
}

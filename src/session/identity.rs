//! Tells who is playing from a secret that the client presents.

use std::{fmt::Debug, sync::Arc};

use http::{HeaderMap, HeaderName, header::COOKIE, uri::PathAndQuery};

use crate::{
    message::Digest,
    protocol::{Codec, FieldPath, Packet, Value},
};

#[derive(Clone, Debug)]
pub struct Identity {
    pub source: PlayerSource,
    /// With one, the secret is a token that names the player, and may change.
    pub verifier: Option<Arc<dyn TokenVerifier>>,
}

/// Where a client presents its secret.
#[derive(Clone, Debug)]
pub enum PlayerSource {
    Query(String),
    Header(HeaderName),
    Cookie(String),
    /// In the login message.
    Field(FieldPath),
}

/// Implemented at the rim, since a token's expiry needs the clock.
pub trait TokenVerifier: Debug + Send + Sync {
    /// Whom a valid token names.
    fn subject(&self, token: &str) -> Option<String>;
}

impl Identity {
    /// The player of an HTTP request or an upgrade. A secret that is given twice names nobody: the
    /// server might believe the other one.
    pub fn identify(&self, target: &PathAndQuery, headers: &HeaderMap) -> Option<Digest> {
        match &self.source {
            PlayerSource::Query(name) => {
                let pairs = url::form_urlencoded::parse(target.query()?.as_bytes());
                self.player(&only(pairs.filter(|(key, _)| key == name))?.1)
            }
            PlayerSource::Header(name) => self.player(only(headers.get_all(name))?.to_str().ok()?),
            PlayerSource::Cookie(name) => {
                let lines = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
                let pairs =
                    lines.flat_map(|line| line.split(';')).filter_map(|c| c.split_once('='));
                self.player(only(pairs.filter(|(key, _)| key.trim() == name))?.1.trim())
            }
            PlayerSource::Field(_) => None,
        }
    }

    /// The player of a login message. Only text or bytes can be a secret: a number is a user id.
    pub(super) fn identify_login(&self, codec: &Codec, login: &Packet) -> Option<Digest> {
        let PlayerSource::Field(path) = &self.source else { return None };
        match codec.field(login, path)? {
            Value::Text(secret) => self.player(&secret),
            Value::Raw(secret) if self.verifier.is_none() && secret.len() >= SHORTEST_RAW => {
                Some(Digest::of([b"bytes", &secret[..]]))
            }
            _ => None,
        }
    }

    pub(super) fn is_in_login(&self) -> bool {
        matches!(self.source, PlayerSource::Field(_))
    }

    fn player(&self, secret: &str) -> Option<Digest> {
        let token = match secret.split_once(' ') {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim(),
            _ => secret,
        };
        match &self.verifier {
            Some(verifier) => Some(Digest::of(["subject", &verifier.subject(token)?])),
            None if BLANKS.iter().any(|blank| token.eq_ignore_ascii_case(blank)) => None,
            None => Some(Digest::of(["player", token])),
        }
    }
}

/// What clients send when they have no token yet. All of them would be one player.
const BLANKS: [&str; 5] = ["", "null", "undefined", "none", "bearer"];
/// Shorter raw values are empty containers and the like, not secrets.
const SHORTEST_RAW: usize = 8;

fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}

#[cfg(test)]
mod tests {
    use http::header::AUTHORIZATION;

    use super::*;

    #[test]
    fn a_secret_names_the_same_player_wherever_it_stands() {
        let target = "/play?token=a%2Fb&twice=1&twice=2&empty=&unset=undefined".parse().unwrap();
        let mut headers = HeaderMap::new();
        headers.insert(COOKIE, "theme=dark; sid=a/b".parse().unwrap());
        headers.insert(AUTHORIZATION, "Bearer a/b".parse().unwrap());
        let player = |source| Identity { source, verifier: None }.identify(&target, &headers);
        let query = |name: &str| player(PlayerSource::Query(name.into()));
        assert!(query("token").is_some());
        assert_eq!(query("token"), player(PlayerSource::Cookie("sid".into())));
        assert_eq!(query("token"), player(PlayerSource::Header(AUTHORIZATION)));
        assert_eq!(["twice", "empty", "unset", "absent"].map(query), [None; 4]);
    }
}

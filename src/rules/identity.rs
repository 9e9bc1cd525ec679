//! Tells who is playing from a secret that the client presents.

use std::{borrow::Cow, fmt::Debug, pin::Pin, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, header::COOKIE, uri::PathAndQuery};

use crate::{
    message::Digest,
    protocol::{Codec, FieldPath, Packet, Value},
};

/// Where clients present their secret. The first source that is present counts.
#[derive(Clone, Debug)]
pub struct Identity {
    pub sources: Vec<PlayerSource>,
}

#[derive(Clone, Debug)]
pub struct PlayerSource {
    pub place: SecretPlace,
    /// With one, the secret is a token that names the player, and may change.
    pub verifier: Option<Arc<dyn TokenVerifier>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SecretPlace {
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

    /// The operator's name for the tokens' issuer. Two issuers may give one id to different players.
    fn issuer_name(&self) -> Option<&str>;

    /// The claim that names the player.
    fn claim(&self) -> &str;

    /// Starts to fetch keys that an issuer publishes, and to follow their rotation.
    fn follow_keys(&self) {}

    /// This is false until published keys have been fetched once.
    fn has_keys(&self) -> bool {
        true
    }

    /// Starts a fetch if the token names a key that its issuer may have published since the last.
    fn fetch_key(&self, _token: &str) -> Option<KeyFetch> {
        None
    }

    fn is_fetching_keys(&self) -> bool {
        false
    }
}

/// A client waits this long for its token's key, and then goes on as no player.
pub const MAX_KEY_WAIT: Duration = Duration::from_secs(2);

/// Ends when a token's key has come, or is not worth waiting for any longer.
pub type KeyFetch = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The secret in an HTTP request or an upgrade.
#[derive(Clone, Copy, Debug)]
pub struct Presented {
    /// `None` for a token that is not valid, and for a secret that is given twice, since the
    /// server might believe the other one.
    pub player: Option<Digest>,
    /// Whether a signature vouches for the player.
    pub is_verified: bool,
    /// The position of its source.
    source: usize,
}

impl Identity {
    /// The player of an HTTP request or an upgrade.
    pub fn identify(&self, target: &PathAndQuery, headers: &HeaderMap) -> Option<Digest> {
        self.presented(target, headers)?.player
    }

    pub fn presented(&self, target: &PathAndQuery, headers: &HeaderMap) -> Option<Presented> {
        self.sources.iter().enumerate().find_map(|(position, source)| {
            let secrets = source.place.values(target, headers);
            if secrets.iter().all(|secret| is_blank(secret)) {
                return None;
            }
            let player = if let [secret] = &secrets[..] { source.player(secret) } else { None };
            Some(Presented { player, is_verified: source.verifier.is_some(), source: position })
        })
    }

    /// Returns what to wait for before a request is identified, if its token has a new key.
    pub fn fetch_key(&self, target: &PathAndQuery, headers: &HeaderMap) -> Option<KeyFetch> {
        self.sources.iter().find_map(|source| {
            let verifier = source.verifier.as_ref()?;
            let secrets = source.place.values(target, headers);
            verifier.fetch_key(str::from_utf8(token_in(secrets.first()?)).ok()?)
        })
    }

    /// Does the same for the token in a login message. The fetch goes on if this is dropped.
    pub fn fetch_login_key(&self, codec: &Codec, login: &Packet) -> Option<KeyFetch> {
        self.sources.iter().find_map(|source| {
            let verifier = source.verifier.as_ref()?;
            let SecretPlace::Field(path) = &source.place else { return None };
            let Value::Text(secret) = codec.field(login, path)? else { return None };
            verifier.fetch_key(str::from_utf8(token_in(secret.as_bytes())).ok()?)
        })
    }

    pub fn verifiers(&self) -> impl Iterator<Item = &dyn TokenVerifier> {
        self.sources.iter().filter_map(|source| source.verifier.as_deref())
    }

    /// The player of a login message, on a connection whose upgrade `presented` a secret. Only
    /// text or bytes can be a secret: a number is a user id.
    pub fn identify_login(
        &self,
        codec: &Codec,
        login: &Packet,
        presented: Option<Presented>,
    ) -> Option<Digest> {
        let earlier = presented.map_or(self.sources.len(), |presented| presented.source);
        for source in self.sources.iter().take(earlier) {
            let SecretPlace::Field(path) = &source.place else { continue };
            // The server might believe another value, so this names no player.
            codec.check_unambiguous(login, path).ok()?;
            match codec.field(login, path) {
                Some(Value::Text(secret)) if !is_blank(secret.as_bytes()) => {
                    return source.player(secret.as_bytes());
                }
                Some(Value::Raw(secret))
                    if source.verifier.is_none() && secret.len() >= MIN_RAW_LEN =>
                {
                    return Some(Digest::of([b"bytes", &secret[..]]));
                }
                _ => {}
            }
        }
        presented?.player
    }

    /// The player of a secret that nothing verifies.
    pub fn player_of_secret(secret: &[u8]) -> Digest {
        Digest::of([b"player", token_in(secret)])
    }

    /// The player that a token of this verifier's names.
    pub fn player_of_subject(verifier: &dyn TokenVerifier, subject: &str) -> Digest {
        Digest::of(["subject", subject].into_iter().chain(verifier.issuer_name()))
    }

    /// Whether a login message can name the player.
    pub fn is_in_login(&self) -> bool {
        self.login_fields().next().is_some()
    }

    /// The fields of a login message that may hold the secret.
    pub fn login_fields(&self) -> impl Iterator<Item = &FieldPath> {
        self.sources.iter().filter_map(|source| match &source.place {
            SecretPlace::Field(path) => Some(path),
            _ => None,
        })
    }

    /// The query parameters that can hold a secret.
    pub fn query_parameters(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().filter_map(|source| match &source.place {
            SecretPlace::Query(name) => Some(name.as_str()),
            _ => None,
        })
    }
}

impl SecretPlace {
    pub fn values<'a>(
        &self,
        target: &'a PathAndQuery,
        headers: &'a HeaderMap,
    ) -> Vec<Cow<'a, [u8]>> {
        match self {
            Self::Query(name) => form_urlencoded::parse(target.query().unwrap_or("").as_bytes())
                .filter(|(key, _)| key == name)
                .map(|(_, value)| value.into_owned().into_bytes().into())
                .collect(),
            Self::Header(name) => {
                headers.get_all(name).iter().map(|value| value.as_bytes().into()).collect()
            }
            Self::Cookie(name) => cookies(headers)
                .filter(|(key, _)| *key == name.as_bytes())
                .map(|(_, value)| value.into())
                .collect(),
            Self::Field(_) => Vec::new(),
        }
    }
}

impl PlayerSource {
    fn player(&self, secret: &[u8]) -> Option<Digest> {
        let token = token_in(secret);
        match &self.verifier {
            Some(verifier) => {
                let subject = verifier.subject(str::from_utf8(token).ok()?)?;
                Some(Identity::player_of_subject(&**verifier, &subject))
            }
            None => Some(Identity::player_of_secret(secret)),
        }
    }
}

/// What clients send when they have no token yet, as their languages print a missing value. All of
/// them would be one player. `Og==` is an empty name and password in `Basic` authorization.
const BLANKS: &[&str] = &[
    "",
    "null",
    "(null)",
    "<null>",
    "nil",
    "<nil>",
    "undefined",
    "none",
    "false",
    "[object object]",
    "og==",
    "basic",
    "bearer",
    "jwt",
    "token",
];
/// Shorter raw values are empty containers and the like, not secrets.
const MIN_RAW_LEN: usize = 8;

/// Whether a secret is only a placeholder, by itself or behind a scheme such as `Token`.
pub(super) fn is_blank(secret: &[u8]) -> bool {
    let behind_scheme = memchr::memchr(b' ', secret).map(|space| secret[space..].trim_ascii());
    let is_listed = |text: &[u8]| BLANKS.iter().any(|it| text.eq_ignore_ascii_case(it.as_bytes()));
    is_listed(secret) || behind_scheme.is_some_and(is_listed)
}

/// A secret without its `Bearer` scheme.
pub fn token_in(secret: &[u8]) -> &[u8] {
    match secret.split_at_checked("bearer ".len()) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"bearer ") => token.trim_ascii(),
        _ => secret,
    }
}

/// The names and values of a request's cookies. One with no `=` has no name.
pub(super) fn cookies(headers: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8])> {
    let lines = headers.get_all(COOKIE).into_iter();
    let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies.map(<[u8]>::trim_ascii).filter(|cookie| !cookie.is_empty()).map(|cookie| {
        match memchr::memchr(b'=', cookie) {
            Some(equals) => (cookie[..equals].trim_ascii(), cookie[equals + 1..].trim_ascii()),
            None => (&[][..], cookie),
        }
    })
}

#[cfg(test)]
mod tests {
    use http::header::AUTHORIZATION;

    use super::{SecretPlace::*, *};

    fn player(places: impl IntoIterator<Item = SecretPlace>) -> Option<Digest> {
        let target = "/play?token=a%2Fb&other=c&twice=1&twice=2&empty=&unset=undefined";
        let mut headers = HeaderMap::new();
        headers.insert(COOKIE, "theme=dark; sid=a/b".parse().unwrap());
        headers.insert(AUTHORIZATION, "Bearer a/b".parse().unwrap());
        let sources = places.into_iter().map(|place| PlayerSource { place, verifier: None });
        Identity { sources: sources.collect() }.identify(&target.parse().unwrap(), &headers)
    }

    fn by_query(names: &[&str]) -> Option<Digest> {
        player(names.iter().map(|name| Query(name.to_string())))
    }

    #[test]
    fn a_secret_names_the_same_player_wherever_it_stands() {
        assert!(by_query(&["token"]).is_some());
        assert_eq!(by_query(&["token"]), player([Cookie("sid".into())]));
        assert_eq!(by_query(&["token"]), player([Header(AUTHORIZATION)]));
        assert_eq!(["twice", "empty", "unset", "absent"].map(|it| by_query(&[it])), [None; 4]);
    }

    #[test]
    fn a_placeholder_behind_any_scheme_is_no_secret() {
        for blank in
            ["Token undefined", "Bearer (null)", "Basic Og==", "JWT [object Object]", "nil"]
        {
            assert!(is_blank(blank.as_bytes()), "{blank}");
        }
        assert!(!is_blank(b"Token null7"));
    }

    #[test]
    fn the_first_source_that_is_present_counts_even_if_it_names_nobody() {
        assert_eq!(by_query(&["absent", "unset", "token", "other"]), by_query(&["token"]));
        assert_eq!(by_query(&["twice", "token"]), None);
    }
}

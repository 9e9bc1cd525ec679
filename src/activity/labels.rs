//! Finds what support can search a request by: its player's token, and its account id.
//!
//! Nothing here is verified, since a label never decides what happens to a request.

use data_encoding::BASE64URL_NOPAD;
use http::{HeaderMap, header::AUTHORIZATION, uri::PathAndQuery};

use crate::{
    config::{self, AccountSource},
    message::Digest,
    protocol::{FieldPath, Value},
    rules::{Identity, SecretPlace, token_in},
};

/// What a request offers to look for labels in.
pub(super) struct Sources<'a> {
    pub head: Option<(&'a PathAndQuery, &'a HeaderMap)>,
    pub field: &'a dyn Fn(&FieldPath) -> Option<Value>,
}

impl Sources<'_> {
    pub fn account(&self, settings: &config::Proxy) -> Option<u64> {
        settings.account.iter().find_map(|source| {
            let text = match source {
                AccountSource::At(place) => self.text_at(place)?,
                AccountSource::Claim(name) => {
                    let places = settings.rules.player.iter().flat_map(|it| &it.sources);
                    let bearer = SecretPlace::Header(AUTHORIZATION);
                    let mut places = places.map(|source| &source.place).chain([&bearer]);
                    places.find_map(|place| claim(&self.text_at(place)?, name))?
                }
            };
            (!text.trim().is_empty()).then(|| account_label(&text))
        })
    }

    /// Stands in for the player, where `player` names none.
    pub fn bearer(&self) -> Option<u64> {
        let line = self.text_at(&SecretPlace::Header(AUTHORIZATION))?;
        Some(Identity::player_of_secret(line.as_bytes()).short())
    }

    fn text_at(&self, place: &SecretPlace) -> Option<String> {
        if let SecretPlace::Field(path) = place {
            return match (self.field)(path)? {
                Value::Text(text) => Some(text.into_owned()),
                Value::Int(number) => Some(number.to_string()),
                _ => None,
            };
        }
        let (target, headers) = self.head?;
        Some(String::from_utf8_lossy(place.values(target, headers).first()?).into_owned())
    }
}

/// People copy ids from tickets, so letter case and outer spaces make no difference.
pub fn account_label(text: &str) -> u64 {
    Digest::of(["account", &text.trim().to_lowercase()]).short()
}

/// Each player that a person may mean by this text: a secret, a token that may have expired, the
/// name that a token gives its player, or the hash that the log shows.
pub fn players_named(text: &str, settings: &config::Proxy) -> Vec<u64> {
    let text = text.trim();
    let mut players = vec![
        Identity::player_of_secret(text.as_bytes()).short(),
        Digest::of(["bytes", text]).short(),
    ];
    if text.len() == 16 {
        players.extend(u64::from_str_radix(text, 16));
    }
    let sources = settings.rules.player.iter().flat_map(|identity| &identity.sources);
    for verifier in sources.filter_map(|source| source.verifier.as_deref()) {
        let subject = claim(text, verifier.claim());
        players.push(
            Identity::player_of_subject(verifier, subject.as_deref().unwrap_or(text)).short(),
        );
    }
    players.sort_unstable();
    players.dedup();
    players
}

/// A claim of a JSON Web Token.
fn claim(token: &str, name: &str) -> Option<String> {
    let payload = token_in(token.as_bytes()).split(|&byte| byte == b'.').nth(1)?;
    let claims: serde_json::Value =
        serde_json::from_slice(&BASE64URL_NOPAD.decode(payload).ok()?).ok()?;
    match claims.get(name)? {
        serde_json::Value::String(text) => Some(text.clone()),
        serde_json::Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

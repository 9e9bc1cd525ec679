//! Which requests are the same: the claims that a request makes in the store.

use std::collections::BTreeSet;

use http::{HeaderMap, HeaderName, StatusCode};

use super::exchange::Exchange;
use crate::{
    config::{HttpDedupBy, KeyRule},
    message::{Claim, Digest},
    proxy::Problem,
};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const LONGEST_KEY: usize = 255;

/// Whether the head gives any reason to read the body and look for duplicates.
pub(super) fn apply_to(exchange: &Exchange) -> bool {
    exchange.route().dedup.is_some() || !matches!(key(exchange), Ok(None))
}

/// The `Idempotency-Key`, if there is one to honour.
pub(super) fn key(exchange: &Exchange) -> Result<Option<&str>, Problem> {
    let rule = exchange.route().key;
    if rule == KeyRule::Ignored {
        return Ok(None);
    }
    let given = parse(&exchange.head.headers)?;
    let honoured = given.filter(|key| exchange.credential().is_some() || is_unguessable(key));
    let detail = match (rule, given, honoured) {
        (KeyRule::Required, None, _) => "This route needs an Idempotency-Key header.",
        (KeyRule::Required, _, None) => "Without a credential, the Idempotency-Key must be a UUID.",
        _ => return Ok(honoured),
    };
    Err(Problem::refused(StatusCode::BAD_REQUEST, "key_required", detail))
}

pub(super) fn too_large() -> Problem {
    let detail = "The body of a request with a key must fit in `limits.message`.";
    Problem::refused(StatusCode::PAYLOAD_TOO_LARGE, "message_too_large", detail)
}

/// One for the key and one for the route's `dedup`, where each applies, always in this order.
pub(super) fn claims(exchange: &Exchange, key: Option<&str>, body: &[u8]) -> Vec<Claim> {
    let (head, route, credential) = (&exchange.head, exchange.route(), exchange.credential());
    let fingerprint = Digest::of([head.uri.query().unwrap_or_default().as_bytes(), body]);
    let claim = |kind: &str, name: &[u8], window| {
        let scope: [&[u8]; 6] = [
            kind.as_bytes(),
            exchange.service().sessions.shared().scope.as_ref(),
            credential.as_ref().map_or(&[], Digest::as_ref),
            head.method.as_str().as_bytes(),
            head.uri.path().as_bytes(),
            name,
        ];
        Claim { key: Digest::of(scope), fingerprint, window }
    };
    let by_key = key.map(|key| claim("http key", key.as_bytes(), route.key_window));
    let by_rule = route.dedup.as_ref().and_then(|(by, window)| match by {
        // Two strangers may well send the same bytes.
        HttpDedupBy::Content => credential.map(|_| claim("http content", &fingerprint.0, *window)),
        HttpDedupBy::Field(pointer) => field(body, pointer)
            .filter(|value| credential.is_some() || is_unguessable(value))
            .map(|value| claim("http field", value.as_bytes(), *window)),
    });
    by_key.into_iter().chain(by_rule).collect()
}

fn parse(headers: &HeaderMap) -> Result<Option<&str>, Problem> {
    let mut keys = headers.get_all(IDEMPOTENCY_KEY).iter().map(|value| {
        let text = str::from_utf8(value.as_bytes()).ok()?;
        let quoted = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        Some(quoted.unwrap_or(text)).filter(|key| (1..=LONGEST_KEY).contains(&key.len()))
    });
    match keys.next() {
        None => Ok(None),
        Some(Some(key)) if keys.all(|other| other == Some(key)) => Ok(Some(key)),
        Some(_) => {
            let detail = "Give one Idempotency-Key, of 1 to 255 bytes.";
            Err(Problem::refused(StatusCode::BAD_REQUEST, "malformed", detail))
        }
    }
}

/// A field of a JSON body, as JSON.
fn field(body: &[u8], pointer: &str) -> Option<String> {
    let document: serde_json::Value = serde_json::from_slice(body).ok()?;
    let value = document.pointer(pointer).filter(|value| !value.is_null() && *value != "")?;
    Some(value.to_string())
}

/// Whether a key holds a UUID, or a random token as long as a ULID.
fn is_unguessable(key: &str) -> bool {
    let is_varied = |run: &str| run.bytes().collect::<BTreeSet<_>>().len() >= 7;
    let is_mixed = |run: &str| run.contains(char::is_numeric) && run.contains(char::is_alphabetic);
    let undashed = key.replace('-', "");
    let mut hex = undashed.split(|c: char| !c.is_ascii_hexdigit());
    let mut tokens = key.split(|c: char| !c.is_ascii_alphanumeric());
    hex.any(|run| run.len() >= 32 && is_varied(run))
        || tokens.any(|run| run.len() >= 26 && is_varied(run) && is_mixed(run))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_random_keys_from_counted_ones() {
        for (key, expected) in [
            ("8e03978e-40d5-43e8-bc93-6894a57f9324", true),
            ("order:8E03978E40D543E8BC936894A57F9324", true),
            ("01ARZ3NDEKTSV4RRFFQ69G5FAV", true),
            ("1", false),
            ("00000000-0000-4000-8000-000000000017", false),
            ("purchase-player42-item7-1767340800000", false),
        ] {
            assert_eq!(is_unguessable(key), expected, "{key}");
        }
    }
}

//! Which requests are the same: the claims that a request makes in the store.

use http::{HeaderMap, HeaderName, StatusCode};

use super::{caller::Key, exchange::Exchange};
use crate::{
    config::{HttpDedupBy, even_path},
    message::{Claim, Digest},
    proxy::Problem,
    rules::KeyRule,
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
    let honoured =
        given.filter(|key| Key::of(key) == Key::Random || exchange.credential().is_some());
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
    let (head, route, caller) = (&exchange.head, exchange.route(), exchange.caller());
    // Another spelling of the path finds the same record and is a conflict, since a server may
    // take it for the same request or for another.
    let path = even_path(head.uri.path());
    let target = [head.uri.path(), head.uri.query().unwrap_or_default()].map(str::as_bytes);
    let content = Digest::of(target.into_iter().chain([body]));
    let claim = |kind: &str, name: &[u8], key: Key, window| {
        let credential = caller.credential(key);
        let scope: [&[u8]; 6] = [
            kind.as_bytes(),
            exchange.service().sessions.shared().scope.as_ref(),
            credential.as_ref().map_or(&[], Digest::as_ref),
            head.method.as_str().as_bytes(),
            path.as_bytes(),
            name,
        ];
        let claim =
            Claim { key: Digest::of(scope), fingerprint: caller.sign(content, key), window };
        // Two strangers may well choose the same key, or send the same bytes.
        (credential.is_some() || key == Key::Random).then_some(claim)
    };
    let by_key =
        key.and_then(|key| claim("http key", key.as_bytes(), Key::of(key), route.key_window));
    let by_rule = route.dedup.as_ref().and_then(|(by, window)| match by {
        HttpDedupBy::Content => {
            let signed = caller.sign(content, Key::Guessable);
            claim("http content", signed.as_ref(), Key::Guessable, *window)
        }
        HttpDedupBy::Field(pointer) => {
            let value = field(body, pointer)?;
            claim("http field", value.as_bytes(), Key::of(&value), *window)
        }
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

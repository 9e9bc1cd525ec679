//! Tells callers apart where `player` does not, without guessing what any header means.

use http::{
    HeaderMap, HeaderName,
    header::{AUTHORIZATION, CONTENT_TYPE, COOKIE},
};
use parking_lot::Mutex;

use super::content::boundary;
use crate::{
    message::Digest,
    rules::identity::{cookies, is_blank},
};

/// The headers that may change with each try, and cannot name a caller. `docs/http.md` lists them.
const PER_TRY: &[&str] = &[
    // How the request travels.
    "connection",
    "content-digest",
    "content-encoding",
    "content-length",
    "content-md5",
    "expect",
    "keep-alive",
    "priority",
    "te",
    "transfer-encoding",
    // Tracing.
    "b3",
    "baggage",
    "cf-ray",
    "newrelic",
    "request-id",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "x-amz-cf-id",
    "x-amzn-trace-id",
    "x-b3-parentspanid",
    "x-b3-sampled",
    "x-b3-spanid",
    "x-b3-traceid",
    "x-cloud-trace-context",
    "x-correlation-id",
    "x-datadog-parent-id",
    "x-datadog-trace-id",
    "x-request-id",
    // Retry counts.
    "amz-sdk-request",
    "retry-attempt",
    "retry-count",
    "x-attempt",
    "x-envoy-attempt-count",
    "x-retry-attempt",
    "x-retry-count",
    "x-stainless-retry-count",
    // Dates.
    "date",
    "x-amz-date",
    "x-request-start",
    // Forwarding.
    "cf-connecting-ip",
    "forwarded",
    "true-client-ip",
    "via",
    "x-forwarded-for",
    "x-forwarded-port",
    "x-forwarded-proto",
    "x-real-ip",
];

/// Standard headers, besides `Accept*`, `Content-*` and `Sec-*`, that hold no secret of a game's.
const STANDARD: &[&str] = &["host", "idempotency-key", "origin", "referer", "user-agent"];

pub fn is_per_try(name: &HeaderName) -> bool {
    PER_TRY.contains(&name.as_str())
}

/// Stands for every header by which a server could tell one caller from another.
pub fn digest_of_headers(headers: &HeaderMap) -> Digest {
    let mut lines: Vec<[&[u8]; 3]> = Vec::new();
    for (name, value) in headers {
        if name == COOKIE || is_per_try(name) {
            continue;
        }
        let value = match value.to_str() {
            Ok(text) if name == CONTENT_TYPE && boundary(text).is_some() => {
                text.split(';').next().unwrap_or(text).as_bytes()
            }
            // The key is the same with or without its quotes.
            Ok(text) if name == "idempotency-key" => text.trim_matches('"').as_bytes(),
            _ => value.as_bytes(),
        };
        lines.push([name.as_ref(), b"", value]);
    }
    lines.extend(cookies(headers).map(|(name, value)| [b"cookie", name, value]));
    // The sort is stable, since servers go by the order among lines or cookies of one name.
    lines.sort_by_key(|&[header, cookie, _]| (header, cookie));
    Digest::of(lines.into_iter().flatten())
}

pub fn has_credentials(headers: &HeaderMap) -> bool {
    has_authorization(headers) || cookies(headers).next().is_some()
}

pub fn has_authorization(headers: &HeaderMap) -> bool {
    headers.get_all(AUTHORIZATION).iter().any(|line| !is_blank(line.as_bytes()))
}

/// Whether the key is a UUID of version 4 or 7, which no two callers share by chance.
pub fn is_random_uuid(key: &str) -> bool {
    uuid::Uuid::try_parse(key).is_ok_and(|uuid| {
        uuid.get_variant() == uuid::Variant::RFC4122 && matches!(uuid.get_version_num(), 4 | 7)
    })
}

/// The owner under which release 0.1.0 stored a request with a UUID for its key, if that involved
/// no guess: the request has no header but `Authorization` that could name its caller.
pub fn former_owner(headers: &HeaderMap) -> Option<Vec<u8>> {
    let is_standard = |name: &str| {
        let has_prefix = ["accept", "content-", "sec-"].iter().any(|it| name.starts_with(it));
        has_prefix || STANDARD.contains(&name) || PER_TRY.contains(&name)
    };
    if !headers.keys().all(|name| name == AUTHORIZATION || is_standard(name.as_str())) {
        return None;
    }
    if !headers.contains_key(AUTHORIZATION) {
        return Some(Vec::new());
    }
    let lines = headers.get_all(AUTHORIZATION).iter().map(|line| line.as_bytes());
    Some(Digest::of([&b"authorization"[..], b""].into_iter().chain(lines)).0.into())
}

/// Notices a key that comes again in a request that is not its repeat, so that the operator hears
/// of it. The table has a fixed size, and a key that it has lost only goes uncounted.
#[derive(Debug, Default)]
pub struct RecentKeys(Mutex<Vec<(u64, u64)>>);

const RECENT_KEYS: usize = 8192;

impl RecentKeys {
    /// Notes the record that a key has led to, and gives the one that it led to last time.
    pub(super) fn replace(&self, key: Digest, record: u64) -> Option<u64> {
        let mut slots = self.0.lock();
        slots.resize(RECENT_KEYS, (0, 0));
        let slot = &mut slots[(key.short() % RECENT_KEYS as u64) as usize];
        let (last_key, last_record) = std::mem::replace(slot, (key.short(), record));
        (last_key == key.short()).then_some(last_record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_uuid_of_version_4_or_7_is_random() {
        for (key, expected) in [
            ("8e03978e-40d5-43e8-bc93-6894a57f9324", true),
            ("8E03978E40D543E8BC936894A57F9324", true),
            ("01943a5e-7c2b-7f1e-9a3d-2b6c8d4e0f11", true),
            ("8e03978e-40d5-53e8-bc93-6894a57f9324", false),
            ("a516b1e2dfca57c6e70f0868bd11ce04", false),
            ("dailyLoginReward20270102Slot1", false),
        ] {
            assert_eq!(is_random_uuid(key), expected, "{key}");
        }
    }

    #[test]
    fn the_manual_lists_every_header_that_does_not_count() {
        let manual = include_str!("../../../docs/http.md").to_ascii_lowercase();
        for name in PER_TRY {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}

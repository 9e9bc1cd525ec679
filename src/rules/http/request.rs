//! Names the records of an HTTP request: which other requests it is a repeat of.
//!
//! With a player, a record is that player's. Without one, a request repeats another only if it is
//! equal in all that a server could tell callers apart by. Any other request has no record.

use http::{HeaderName, Method, header::AUTHORIZATION, request::Parts};

use super::{
    content::{Content, digest_of_query},
    owner::{
        RecentKeys, digest_of_headers, former_owner, has_authorization, has_credentials,
        is_random_uuid,
    },
    routes::normalize_path,
};
use crate::{
    message::{Digest, Outcome, Unprotected},
    protocol::Value,
    rules::{
        admission::RecordName,
        identity::Identity,
        route::{Dedup, DedupBy, Ignored, KeyRule, Route, Window},
    },
};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const MAX_KEY_LEN: usize = 255;

#[derive(Clone, Copy)]
pub struct HttpRequest<'a> {
    /// Keeps the proxy's records apart from those of others.
    pub scope: Digest,
    pub route: &'a Route,
    pub head: &'a Parts,
    pub player: Option<Digest>,
    pub identity: Option<&'a Identity>,
}

/// Why a route that requires a key refuses a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyError {
    Missing,
    Malformed,
    NoOwner,
}

#[derive(Debug, Default)]
pub struct Records {
    /// One for the key and one for the route's `dedup`, where each applies, always in this order.
    pub names: Vec<RecordName>,
    /// Why a rule could not be applied, or not in full.
    pub gaps: Vec<Unprotected>,
    /// Whether any earlier copy of the request would show in these records.
    pub are_conclusive: bool,
}

/// What makes two requests the same.
struct Sameness<'a> {
    /// Stored records depend on these words.
    kind: &'static str,
    /// This is `None` if it is the content.
    key: Option<&'a str>,
    is_random: bool,
    window: Window,
}

/// A request's target and body.
#[derive(Clone, Copy)]
struct Fingerprints {
    canonical: Digest,
    /// Byte for byte, as release 0.1.0 compared them.
    former: Digest,
}

impl<'a> HttpRequest<'a> {
    /// The `Idempotency-Key`, if there is one to honour.
    pub fn key(self) -> Result<Option<&'a str>, Unprotected> {
        let mut keys = self.head.headers.get_all(IDEMPOTENCY_KEY).iter().map(|value| {
            let text = str::from_utf8(value.as_bytes()).ok()?;
            let quoted = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
            Some(quoted.unwrap_or(text)).filter(|key| (1..=MAX_KEY_LEN).contains(&key.len()))
        });
        match keys.next() {
            None => Ok(None),
            Some(_) if self.route.idempotency_key == KeyRule::Ignored => Ok(None),
            Some(_) if !self.takes_keys() => Err(Unprotected::KeyOnSafeMethod),
            Some(Some(key)) if keys.all(|other| other == Some(key)) => {
                if self.can_be_owned(is_random_uuid(key)) {
                    Ok(Some(key))
                } else {
                    Err(Unprotected::NoOwner)
                }
            }
            Some(_) => Err(Unprotected::KeyMalformed),
        }
    }

    pub fn requires_key(self) -> bool {
        self.route.idempotency_key == KeyRule::Required && self.takes_keys()
    }

    pub fn check_required_key(self) -> Result<(), KeyError> {
        if !self.requires_key() {
            return Ok(());
        }
        match self.key() {
            Ok(Some(_)) => Ok(()),
            Ok(None) => Err(KeyError::Missing),
            Err(Unprotected::NoOwner) => Err(KeyError::NoOwner),
            Err(_) => Err(KeyError::Malformed),
        }
    }

    /// What an error may say, given the outcome of this copy alone. A request that the client may
    /// mean as a retry is `not_executed` only once earlier copies are ruled out.
    pub fn outcome(self, own: Outcome, earlier_copies_ruled_out: bool) -> Outcome {
        let has_key = self.takes_keys() && self.head.headers.contains_key(IDEMPOTENCY_KEY);
        let may_be_retry = has_key || self.dedup().is_some();
        if may_be_retry && !earlier_copies_ruled_out { Outcome::Unknown } else { own }
    }

    /// Whether the request can have a record, so that its body has to be read.
    pub fn needs_body(self) -> bool {
        let has_key = matches!(self.key(), Ok(Some(_)));
        has_key
            || self.dedup().is_some_and(|dedup| {
                self.can_be_owned(false) || matches!(dedup.by, DedupBy::Field(_))
            })
    }

    /// `body` is `None` if it was not needed, or is too large.
    pub fn records(self, body: Option<&[u8]>, recent: &RecentKeys) -> Records {
        let mut records = Records::default();
        let key = self.key().unwrap_or_else(|gap| {
            records.gaps.push(gap);
            None
        });
        match body {
            Some(body) if self.needs_body() => self.name_records(key, body, recent, &mut records),
            _ if self.needs_body() => records.gaps.push(Unprotected::BodyTooLarge),
            _ => records.gaps.extend(self.dedup().map(|_| Unprotected::NoOwner)),
        }
        records.gaps.dedup();
        // A copy that an idempotent route lets run again has left no record.
        records.are_conclusive = !records.names.is_empty()
            && !records.gaps.contains(&Unprotected::RepeatDiffers)
            && !self.route.idempotent;
        records
    }

    /// A digest that is equal for requests that ask for the same thing, under any key.
    pub fn content(self, body: &[u8]) -> Digest {
        let content = Content::read(&self.head.headers, body);
        let ignored = self.route.dedup.as_ref().map(Dedup::ignored_with_key).unwrap_or_default();
        let target_and_body =
            self.fingerprints(body, content.as_ref(), ignored, &mut Vec::new()).canonical;
        Digest::of([self.head.method.as_str().as_bytes(), target_and_body.as_ref()])
    }

    fn name_records(self, key: Option<&str>, body: &[u8], recent: &RecentKeys, out: &mut Records) {
        let content = Content::read(&self.head.headers, body);
        let ignored = self.route.dedup.as_ref().map(|it| it.ignore.clone()).unwrap_or_default();
        let fingerprints = self.fingerprints(body, content.as_ref(), ignored, &mut out.gaps);
        let add = |sameness: Sameness, out: &mut Records| match self.player {
            Some(player) => out.names.push(self.players_record(player, &sameness, fingerprints)),
            None if self.can_be_owned(sameness.is_random) => {
                let record = self.callers_record(&sameness, fingerprints);
                out.gaps.extend(self.note_key(&sameness, fingerprints, record, recent));
                out.names.push(record);
            }
            // A UUID in the header already makes equal requests repeats.
            None if key.is_some() => {}
            None => out.gaps.push(Unprotected::NoOwner),
        };
        if let Some(key) = key {
            let (is_random, window) = (is_random_uuid(key), self.route.key_window());
            add(Sameness { kind: "http key", key: Some(key), is_random, window }, out);
        }
        let Some(&Dedup { ref by, window, .. }) = self.dedup() else { return };
        let DedupBy::Field(path) = by else {
            return add(
                Sameness { kind: "http content", key: None, is_random: false, window },
                out,
            );
        };
        let (json, is_random) = match content.and_then(|content| content.field(path)) {
            Some(Value::Text(text)) if !text.is_empty() => {
                (serde_json::Value::from(&*text).to_string(), is_random_uuid(&text))
            }
            Some(Value::Int(number)) => (number.to_string(), false),
            Some(Value::Raw(raw)) => (raw.escape_ascii().to_string(), false),
            _ => return out.gaps.push(Unprotected::KeyMissing),
        };
        add(Sameness { kind: "http field", key: Some(&json), is_random, window }, out);
    }

    fn fingerprints(
        self,
        body: &[u8],
        content: Option<&Content>,
        mut ignored: Ignored,
        gaps: &mut Vec<Unprotected>,
    ) -> Fingerprints {
        let (path, query) = (self.head.uri.path(), self.head.uri.query().unwrap_or_default());
        let content = content.and_then(|content| content.digest(&ignored)).unwrap_or_else(|| {
            gaps.push(Unprotected::BodyUnreadable);
            Digest::of([body])
        });
        // A player's secret is no part of what it asks for, and may be renewed between two tries.
        if let (Some(identity), Some(_)) = (self.identity, self.player) {
            ignored.parameters.extend(identity.query_parameters().map(str::to_owned));
        }
        let canonical_query = digest_of_query(query, &ignored);
        Fingerprints {
            canonical: Digest::of([b"http", path.as_bytes(), &canonical_query.0, &content.0]),
            former: Digest::of([path.as_bytes(), query.as_bytes(), body]),
        }
    }

    /// Other content under the player's own key is a conflict. So is another spelling of the path,
    /// which a server may take for the same request or for another.
    fn players_record(self, player: Digest, by: &Sameness, prints: Fingerprints) -> RecordName {
        let key = |content| self.record_key(by, player.as_ref(), content);
        RecordName::new(key(prints.canonical), prints.canonical, by.window)
            .or_former(key(prints.former), prints.former)
    }

    /// The whole request names the record, so there can be no conflict.
    fn callers_record(self, by: &Sameness, prints: Fingerprints) -> RecordName {
        let headers = &self.head.headers;
        let caller = Digest::of([digest_of_headers(headers), prints.canonical]);
        let key = self.record_key(by, caller.as_ref(), prints.canonical);
        let record = RecordName::new(key, prints.canonical, by.window);
        match former_owner(headers) {
            Some(owner) if by.is_random => {
                record.or_former(self.record_key(by, &owner, prints.former), prints.former)
            }
            _ => record,
        }
    }

    fn record_key(self, by: &Sameness, owner: &[u8], content: Digest) -> Digest {
        Digest::of([
            by.kind.as_bytes(),
            self.scope.as_ref(),
            owner,
            self.head.method.as_str().as_bytes(),
            normalize_path(self.head.uri.path()).as_bytes(),
            by.key.map_or(content.as_ref(), str::as_bytes),
        ])
    }

    /// Notes the request, and reports it if what looks like its first try had another record.
    fn note_key(
        self,
        by: &Sameness,
        prints: Fingerprints,
        record: RecordName,
        recent: &RecentKeys,
    ) -> Option<Unprotected> {
        let headers = &self.head.headers;
        if by.key.is_none() && !has_authorization(headers) {
            return None;
        }
        // Callers with different credentials may well choose the same counter or content.
        let credential = match headers.get(AUTHORIZATION) {
            Some(line) if !by.is_random => line.as_bytes(),
            _ => b"",
        };
        // A new key under equal content is a new request.
        let header_key = headers.get(IDEMPOTENCY_KEY).map_or(&b""[..], |line| line.as_bytes());
        let owner = Digest::of([credential, if by.key.is_none() { header_key } else { b"" }]);
        let record = record.claim.key.short();
        let last = recent.replace(self.record_key(by, &owner.0, prints.canonical), record)?;
        (last != record).then_some(Unprotected::RepeatDiffers)
    }

    /// The route's `dedup`, unless that only sets the window of keys.
    fn dedup(self) -> Option<&'a Dedup> {
        self.route.dedup.as_ref().filter(|dedup| !matches!(dedup.by, DedupBy::Id))
    }

    fn takes_keys(self) -> bool {
        [Method::POST, Method::PUT, Method::PATCH, Method::DELETE].contains(&self.head.method)
    }

    /// Two strangers may well choose the same key, or send the same bytes.
    fn can_be_owned(self, has_random_key: bool) -> bool {
        self.player.is_some() || has_random_key || has_credentials(&self.head.headers)
    }
}

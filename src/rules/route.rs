//! What the configuration asks for the messages or HTTP requests that one route matches.

use std::time::Duration;

use serde::Deserialize;

use crate::{
    policy::Rate,
    protocol::{Condition, FieldPath, OnRestart, Template},
};

/// How long the reply to an `Idempotency-Key` is kept by default.
pub const HTTP_KEY_WINDOW: Duration = Duration::from_hours(24);
/// How long a client may go on retrying a request whose reply it has not seen.
const RETRY_WINDOW: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default)]
pub struct Route {
    /// What the message must also satisfy, besides its name.
    pub when: Option<Condition>,
    pub timeout: Option<Duration>,
    pub rate: Option<RateLimit>,
    pub dedup: Option<Dedup>,
    /// Names the replies that mean "it did not happen".
    pub release: Option<Condition>,
    pub idempotency_key: KeyRule,
    /// Running it twice does no harm, so it may be sent again when its reply is overdue.
    pub idempotent: bool,
    /// For how long its unacked messages are kept in the store.
    pub durable: Option<Duration>,
    pub error: Option<Template>,
    /// Its message presents the player's credentials.
    pub login: bool,
    /// Names the answers that accept a login, or a request that is replayed.
    pub accepted: Option<Condition>,
    /// Who answers a login that a returning client repeats. By default the kind of answer decides.
    pub on_return: Option<OnReturn>,
    /// What `reconnect` does about its messages. By default the protocol decides.
    pub on_restart: Option<OnRestart>,
    /// Its message, from either side, means that the session is over.
    pub goodbye: bool,
    pub held: Held,
    /// With [`Held::Latest`], one push is kept for each value of this field.
    pub held_by: Option<FieldPath>,
    /// It must carry the current sequence number.
    pub sequenced: bool,
    /// Where it carries the balance that the player saw, for each resource that it spends.
    pub spends: Vec<(String, FieldPath)>,
}

impl Route {
    /// Whether a rule acts on the reply, or makes other messages wait for it.
    pub fn needs_reply(&self) -> bool {
        self.dedup.is_some()
            || self.durable.is_some()
            || self.idempotent
            || self.login
            || self.checks_sequence_or_balance()
    }

    /// Whether one of its rules reads a field of the client's message.
    pub fn reads_fields(&self) -> bool {
        self.login || self.sequenced || self.guarded_fields().next().is_some()
    }

    /// Where a message carries its dedup key and its balances.
    pub fn guarded_fields(&self) -> impl Iterator<Item = &FieldPath> {
        let key = match &self.dedup {
            Some(Dedup { by: DedupBy::Field(path), .. }) => Some(path),
            _ => None,
        };
        key.into_iter().chain(self.spends.iter().map(|(_, path)| path))
    }

    fn checks_sequence_or_balance(&self) -> bool {
        self.sequenced || !self.spends.is_empty()
    }

    /// The rules of a route for messages, as they apply to the HTTP requests that carry those.
    pub fn over_http(&self) -> Self {
        // An HTTP request has neither a message's id nor its fields, so only its content can be
        // compared. A window that was chosen with those in mind could swallow an intended repeat.
        let dedup = self.dedup.as_ref().and_then(|dedup| {
            let window = match dedup.by {
                DedupBy::Id => return None,
                DedupBy::Content if self.release.is_none() => dedup.window,
                DedupBy::Content | DedupBy::Field(_) => Window::UntilSeen,
            };
            Some(Dedup { by: DedupBy::Content, window, ignore: Ignored::default() })
        });
        let Self { timeout, rate, idempotent, .. } = *self;
        Self { timeout, rate, idempotent, dedup, ..Self::default() }
    }

    /// Whether a message of this route loses some protection if it is sent under that HTTP route.
    pub fn protects_more_than(&self, http: &Self) -> bool {
        self.checks_sequence_or_balance()
            || (self.dedup.is_some() && http.dedup.is_none())
            || (self.rate.is_some() && http.rate.is_none())
    }

    /// How long the reply to an `Idempotency-Key` is kept.
    pub fn key_window(&self) -> Window {
        match self.dedup {
            Some(Dedup { by: DedupBy::Id, window, .. }) => window,
            _ => Window::Fixed(HTTP_KEY_WINDOW),
        }
    }

    /// Whether any of its rules depends on who the player is.
    pub fn follows_player(&self) -> bool {
        let has_records = self.dedup.is_some() || self.durable.is_some();
        has_records || self.rate.is_some() || self.checks_sequence_or_balance()
    }
}

/// Who answers the login that a returning client repeats to its held session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum OnReturn {
    /// The sidecar, with the answer that the server gave the first time.
    Recorded,
    /// The server.
    Forward,
}

/// What becomes of a route's pushes while the client is away or behind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Held {
    #[default]
    Queue,
    Latest,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RateLimit {
    pub rate: Rate,
    pub over: OverRate,
    /// Stands for what the route matches, so that its tokens stay with it when a reload moves it.
    pub bucket: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum OverRate {
    /// Answers a request with an error, and drops any other message.
    #[default]
    Refuse,
    /// Keeps the message, and those behind it, until there is a token.
    Delay,
    Close,
}

#[derive(Clone, Debug)]
pub struct Dedup {
    pub by: DedupBy,
    pub window: Window,
    pub ignore: Ignored,
}

impl Dedup {
    /// What is no part of what a request asks for. A purchase under a new key is an equal purchase.
    pub fn ignored_with_key(&self) -> Ignored {
        let mut ignored = self.ignore.clone();
        if let DedupBy::Field(path) = &self.by {
            ignored.fields.push(path.clone());
        }
        ignored
    }
}

#[derive(Clone, Debug)]
pub enum DedupBy {
    /// The id of a message, or the `Idempotency-Key` of an HTTP request.
    Id,
    Content,
    Field(FieldPath),
}

/// How long after its answer a request still has duplicates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    Fixed(Duration),
    /// It lasts until `DOUBLE_TAP` after the client has seen the reply.
    UntilSeen,
}

impl Window {
    pub fn longest(self) -> Duration {
        match self {
            Self::Fixed(window) => window,
            Self::UntilSeen => RETRY_WINDOW,
        }
    }
}

/// What changes with each try of a request, and is no part of its content.
#[derive(Clone, Debug, Default)]
pub struct Ignored {
    pub fields: Vec<FieldPath>,
    /// Parameters of an HTTP request's query or form.
    pub parameters: Vec<String>,
}

/// What an HTTP route makes of the `Idempotency-Key` header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum KeyRule {
    #[default]
    Optional,
    Required,
    Ignored,
}

//! A `[[proxy.route]]` table: the rules for the messages that it matches.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;

use super::{
    Scheme,
    diagnostic::{At, Mistake, forbid, forbid_on, is_on, optional},
    guards, http,
    units::{Frequency, Period, Timeout},
    values::{OneOrMany, Word},
};
use crate::{
    message::Digest,
    policy,
    protocol::{OnRestart, Protocol, Template},
    rules::{
        Dedup, DedupBy, HTTP_KEY_WINDOW, Held, Ignored, KeyRule, OnReturn, OverRate, RateLimit,
        Route, Window,
        http::{HttpRules, route_name},
    },
};

/// A repeated id or key is never meant, so it is remembered for as long as a client keeps trying.
const KEY_WINDOW: Duration = Duration::from_secs(60);

/// Some servers take minutes over a reply, or send none. So a request has a timeout by default only
/// where a rule needs its reply.
const RULE_TIMEOUT: Duration = Duration::from_secs(60);

const FIELD_MISMATCH: &str = "`by = \"field\"` and `field = \"…\"` go together";

/// Rules for some messages. The first route that matches wins.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a [[proxy.route]] table")]
pub(super) struct RouteTable {
    /// The route's name in the protocol, or for HTTP a method and a path; `*` stands for any text.
    #[serde(rename = "match")]
    pattern: At<String>,
    /// Fields that must also match, such as { "/params/type" = "chat" }.
    #[cfg_attr(feature = "server", schemars(with = "Option<Fields>"))]
    when: Option<At<toml::Table>>,
    /// How long a request waits for its reply. The default is the proxy's.
    timeout: Option<Timeout>,
    /// The most that one player may send.
    rate: Option<Frequency>,
    /// What happens to messages over `rate`.
    over_rate: Option<At<Word<OverRate>>>,
    pub dedup: Option<At<DedupTable>>,
    /// The replies that mean "it did not happen", so that a retry runs.
    #[cfg_attr(feature = "server", schemars(with = "Option<Fields>"))]
    release: Option<At<toml::Table>>,
    /// Running the request twice does no harm, so the sidecar may retry it.
    #[serde(default)]
    pub idempotent: bool,
    /// For how long a message that the server has not acked is kept, to be sent again.
    pub durable: Option<At<Period>>,
    /// What an HTTP route makes of the `Idempotency-Key` header.
    idempotency_key: Option<At<Word<KeyRule>>>,
    /// The template of the sidecar's own error replies. The default is the proxy's.
    error: Option<At<Template>>,
    /// This message presents the player's credentials.
    pub login: Option<At<bool>>,
    /// With `solo_hold`, who answers a `login` that a returning client repeats.
    pub on_return: Option<At<Word<OnReturn>>>,
    /// With `reconnect`, what to do about this message once the server has restarted.
    pub on_restart: Option<At<Word<OnRestart>>>,
    /// The answers that accept a `login`, or a request that is replayed.
    #[cfg_attr(feature = "server", schemars(with = "Option<Fields>"))]
    pub accepted: Option<At<toml::Table>>,
    /// This message, a logout or a kick, means that the session is not to be held.
    goodbye: Option<At<bool>>,
    /// What becomes of these pushes while the client is away, or its path is slower than they come.
    pub held: Option<At<Word<Held>>>,
    /// With `held = "latest"`, one push is kept for each value of this field, such as "/params/id".
    held_by: Option<At<String>>,
    /// The request must carry the player's current sequence number.
    pub sequenced: Option<At<bool>>,
    /// For each resource that the request spends, where it carries the balance that the player saw.
    pub spends: Option<At<BTreeMap<String, String>>>,
}

#[cfg(feature = "server")]
type Fields = serde_json::Map<String, serde_json::Value>;

/// Runs a request once, and gives its duplicates the same reply.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { by = "content", window = "3s" }"#)]
pub(super) struct DedupTable {
    /// What makes two requests the same.
    by: Word<Sameness>,
    /// With `by = "field"`, where the game's own key is, such as "/params/key".
    field: Option<At<String>>,
    /// How long a reply is remembered. By content, the default is until the client has seen it.
    window: Option<Period>,
    /// Fields and query parameters that change with each try, such as "/params/sent_at".
    ignore: Option<At<OneOrMany<String>>>,
}

#[derive(Clone, Copy, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
enum Sameness {
    Id,
    Content,
    Field,
}

/// What a route is for, which decides how its fields are written.
#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Messages,
    Http,
}

/// Builds the routes for messages. A key that a route leaves out is taken from `fallback`.
pub(super) fn build(
    tables: &[RouteTable],
    protocol: &Protocol,
    fallback: &Route,
    proxy_timeout: Option<Timeout>,
) -> Result<policy::RouteTable<Route>, Mistake> {
    let routes = in_order(for_messages(tables, protocol).collect(), |table| {
        let mut route = table.build(Traffic::Messages, protocol, fallback)?;
        if table.timeout.or(proxy_timeout).is_none() && route.needs_reply() {
            route.timeout = Some(RULE_TIMEOUT);
        }
        Ok(route)
    })?;
    Ok(routes.into_iter().collect())
}

/// Builds the routes that name a method and a path, and after them those that follow from the
/// routes for messages.
pub(super) fn build_http(
    tables: &[RouteTable],
    server: Scheme,
    protocol: &Protocol,
    timeout: Option<Duration>,
) -> Result<HttpRules, Mistake> {
    let named = tables.iter().filter_map(|table| Some((http::pattern(&table.pattern)?, table)));
    let fallback = Route { timeout, ..Route::default() };
    let mut routes = in_order(named.collect(), |table| {
        if !server.is_web() {
            let cause = format!("an HTTP route has no effect with a {}:// upstream", server.name());
            return Err(table.pattern.mistake(cause));
        }
        table.build(Traffic::Http, protocol, &fallback)
    })?;
    if server.is_web() {
        routes.extend(build_carried(tables, protocol, &fallback)?);
    }
    let retried = protocol.http_transports().iter().filter_map(|transport| {
        Some((route_name(transport.method_pattern(), &transport.retried_paths()?), ()))
    });
    let (routes, retried) = (routes.into_iter().collect(), retried.collect());
    Ok(HttpRules { is_engine_io: protocol.is_engine_io(), fallback, routes, retried })
}

/// Builds routes for the HTTP requests that carry the messages of other routes. A `when` cannot be
/// tested on such a request, so a route that has one gives none.
fn build_carried(
    tables: &[RouteTable],
    protocol: &Protocol,
    fallback: &Route,
) -> Result<Vec<(String, Route)>, Mistake> {
    let mut routes = Vec::new();
    for (pattern, table) in for_messages(tables, protocol).filter(|(_, it)| it.when.is_none()) {
        for transport in protocol.http_transports() {
            for path in transport.paths_of(&pattern) {
                let route = table.build(Traffic::Messages, protocol, fallback)?.over_http();
                routes.push((route_name(transport.method_pattern(), &path), route));
            }
        }
    }
    Ok(routes)
}

/// The tables that are for messages, each with its pattern.
fn for_messages<'a>(
    tables: &'a [RouteTable],
    protocol: &Protocol,
) -> impl Iterator<Item = (String, &'a RouteTable)> {
    let tables = tables.iter().filter(|table| http::pattern(&table.pattern).is_none());
    tables.map(|table| (protocol.route_pattern(table.pattern.trim()), table))
}

fn in_order<R>(
    named: Vec<(String, &RouteTable)>,
    build: impl Fn(&RouteTable) -> Result<R, Mistake>,
) -> Result<Vec<(String, R)>, Mistake> {
    let routes = named.iter().map(|(pattern, table)| Ok((pattern.clone(), build(table)?)));
    let routes = routes.collect::<Result<_, Mistake>>()?;
    let tables: policy::RouteTable<&RouteTable> = named.into_iter().collect();
    for (position, (pattern, table)) in tables.iter().enumerate() {
        // A pattern that matches another's text, stars and all, matches all that the other does.
        let first = tables.find(pattern.as_bytes(), |table| table.when.is_none());
        if let Some((_, earlier)) = first.filter(|(earlier, _)| *earlier < position) {
            let earlier = earlier.pattern.trim();
            return Err(table.pattern.mistake(format!(
                "this route never applies: the first match wins, and `{earlier}` comes before it"
            )));
        }
    }
    Ok(routes)
}

impl RouteTable {
    fn build(
        &self,
        traffic: Traffic,
        protocol: &Protocol,
        fallback: &Route,
    ) -> Result<Route, Mistake> {
        self.pattern.build(|text| http::check_not_foreign(text))?;
        match traffic {
            Traffic::Messages => self.check_for_messages(protocol)?,
            Traffic::Http => self.check_for_http(protocol)?,
        }
        Ok(Route {
            when: optional(&self.when, |fields| protocol.condition(fields))?,
            timeout: self.timeout.map_or(fallback.timeout, |timeout| timeout.0),
            rate: self.rate()?,
            dedup: self.dedup(traffic, protocol)?,
            release: match traffic {
                Traffic::Messages => optional(&self.release, |fields| protocol.condition(fields))?,
                Traffic::Http => optional(&self.release, http::release)?,
            },
            idempotency_key: self.idempotency_key.as_deref().map(|word| word.0).unwrap_or_default(),
            idempotent: self.idempotent,
            durable: self.durable.as_deref().map(|time| time.0),
            error: optional(&self.error, |template| protocol.error_template(template))?
                .or_else(|| fallback.error.clone()),
            login: is_on(&self.login),
            accepted: optional(&self.accepted, |fields| protocol.condition(fields))?,
            on_return: self.on_return.as_deref().map(|word| word.0),
            on_restart: self.on_restart.as_deref().map(|word| word.0),
            goodbye: is_on(&self.goodbye),
            held: self.held.as_deref().map(|word| word.0).unwrap_or_default(),
            held_by: optional(&self.held_by, |path| protocol.field(path.trim()))?,
            sequenced: is_on(&self.sequenced),
            spends: optional(&self.spends, |table| guards::spends(table, protocol))?
                .unwrap_or_default(),
        })
    }

    fn check_for_messages(&self, protocol: &Protocol) -> Result<(), Mistake> {
        if self.pattern.trim().is_empty() {
            return Err(self.pattern.mistake("`match` is empty: write a route's name, or \"*\""));
        }
        if protocol.is_opaque() {
            let why = "needs a `protocol` on its proxy: the default, \"opaque\", reads no messages";
            forbid(&self.dedup, &format!("`dedup` {why}"))?;
            let hint = "for HTTP, match a method and a path, as in \"POST /buy\"";
            return Err(self.pattern.mistake(format!("a route {why}; {hint}")));
        }
        forbid(&self.idempotency_key, "`idempotency_key` is for routes like \"POST /buy\"")?;
        if !matches!(self.held.as_deref(), Some(Word(Held::Latest))) {
            forbid(&self.held_by, "`held_by` needs `held = \"latest\"`")?;
        }
        if self.dedup.is_none() {
            forbid(&self.release, "`release` needs `dedup`")?;
        }
        Ok(())
    }

    fn check_for_http(&self, protocol: &Protocol) -> Result<(), Mistake> {
        if !protocol.is_opaque() {
            self.pattern.build(|text| http::check_unambiguous(text))?;
        }
        if self.pattern.contains('?') {
            return Err(self.pattern.mistake("an HTTP route matches the path, not the query"));
        }
        forbid(&self.when, "an HTTP route takes no `when`")?;
        let for_messages = "this key is for WebSocket and TCP messages, not for an HTTP route";
        [&self.login, &self.goodbye, &self.sequenced]
            .into_iter()
            .try_for_each(|flag| forbid_on(flag, for_messages))?;
        forbid(&self.held, for_messages)?;
        forbid(&self.held_by, for_messages)?;
        forbid(&self.on_return, for_messages)?;
        forbid(&self.on_restart, for_messages)?;
        forbid(&self.durable, for_messages)?;
        forbid(&self.spends, for_messages)?;
        forbid(&self.error, "an HTTP route's errors are always application/problem+json")
    }

    fn rate(&self) -> Result<Option<RateLimit>, Mistake> {
        let Some(Frequency(rate)) = self.rate else {
            return forbid(&self.over_rate, "`over_rate` needs a `rate`").map(|()| None);
        };
        let over = self.over_rate.as_deref().map(|word| word.0).unwrap_or_default();
        let when = self.when.as_deref().map(ToString::to_string).unwrap_or_default();
        let bucket = Digest::of([self.pattern.trim(), &when]).short();
        Ok(Some(RateLimit { rate, over, bucket }))
    }

    fn dedup(&self, traffic: Traffic, protocol: &Protocol) -> Result<Option<Dedup>, Mistake> {
        let Some(table) = &self.dedup else { return Ok(None) };
        let field = |path: &str| match traffic {
            Traffic::Messages => protocol.field(path.trim()).map_err(|error| error.to_string()),
            Traffic::Http => http::field(path.trim()),
        };
        let id_window = if traffic == Traffic::Http { HTTP_KEY_WINDOW } else { KEY_WINDOW };
        let (by, window) = match (table.by.0, optional(&table.field, |path| field(path))?) {
            (Sameness::Id, None) => (DedupBy::Id, Window::Fixed(id_window)),
            (Sameness::Content, None) => (DedupBy::Content, Window::UntilSeen),
            (Sameness::Field, Some(path)) => (DedupBy::Field(path), Window::Fixed(KEY_WINDOW)),
            _ => return Err(table.mistake(FIELD_MISMATCH)),
        };
        let ignore = optional(&table.ignore, |names| {
            let mut ignored = Ignored::default();
            for name in names.0.iter().map(|name| name.trim()) {
                match traffic {
                    Traffic::Http if !name.starts_with('/') => ignored.parameters.push(name.into()),
                    _ => ignored.fields.push(field(name)?),
                }
            }
            Ok::<_, String>(ignored)
        })?;
        let window = table.window.map_or(window, |time| Window::Fixed(time.0));
        Ok(Some(Dedup { by, window, ignore: ignore.unwrap_or_default() }))
    }
}

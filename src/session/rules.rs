//! What a proxy's configuration asks of its sessions.

use std::{ops::Deref, sync::Arc, time::Duration};

use http::{Method, Uri, header::SEC_WEBSOCKET_PROTOCOL};
use serde::Deserialize;

use super::acks::EnvelopeFormat;
use crate::{
    message::{Digest, Opening, RouteTerms, Side, Terms},
    policy::{Backoff, RouteTable},
    protocol::{Carried, Condition, FieldPath, Protocol, Template},
    rules::{Dedup, DedupBy, Identity, Route, http::HttpRules},
};

#[derive(Clone, Debug)]
pub struct Rules {
    pub protocol: Arc<Protocol>,
    /// How long a dropped session is kept.
    pub hold: Duration,
    pub player: Option<Identity>,
    /// Count what the rules would do, and change nothing.
    pub observe: bool,
    /// Hold the sessions of clients that have no edge too.
    pub solo_hold: bool,
    /// Keep the client connected while the server restarts.
    pub reconnect: bool,
    /// On an origin, whether links compress the messages of a game that does not.
    pub compress: bool,
    pub sequence: Option<Sequence>,
    /// Where the server's messages give each resource's balance.
    pub resources: Vec<(String, Vec<FieldPath>)>,
    pub client_envelopes: Option<ClientEnvelopes>,
    pub server_envelopes: Option<ServerEnvelopes>,
    pub limits: Limits,
    pub retry: Retry,
    /// This applies to messages that match no route.
    pub fallback: Route,
    pub routes: RouteTable<Route>,
}

#[derive(Clone, Debug)]
pub struct Sequence {
    /// Where a guarded request carries its number.
    pub field: FieldPath,
    /// Where an answer gets the next one: the first place that it has room for.
    pub reply_fields: Vec<FieldPath>,
    pub issuer: Issuer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Issuer {
    Sidecar,
    Server,
}

/// The rule for clients that speak ack envelopes.
#[derive(Clone, Debug)]
pub struct ClientEnvelopes {
    pub format: EnvelopeFormat,
    /// How long an id is remembered.
    pub window: Duration,
    pub wrap_pushes: bool,
}

/// The rule for a server that speaks ack envelopes, and drops duplicates by their id.
#[derive(Clone, Debug)]
pub struct ServerEnvelopes {
    pub format: EnvelopeFormat,
    /// Its `first` applies until the round trip has been measured.
    pub backoff: Backoff,
    pub resends: u32,
    pub retry_nack: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    /// The first try counts.
    pub tries: u32,
    pub backoff: Backoff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Bytes in one message.
    pub message: usize,
    /// Bytes queued for one side before the session stops reading.
    pub buffer: usize,
    /// Requests awaiting an answer.
    pub pending: usize,
    /// Bytes of replies that one session keeps for duplicates.
    pub cache: usize,
}

impl Limits {
    /// Bytes queued for a client that is away. The default holds a minute of 8 kB pushes at 60 Hz.
    pub fn outage_buffer(&self) -> usize {
        self.buffer.saturating_mul(32)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self { message: 4 << 20, buffer: 1 << 20, pending: 4096, cache: 16 << 20 }
    }
}

impl Default for Retry {
    fn default() -> Self {
        let backoff = Backoff { first: Duration::from_millis(200), cap: Duration::from_secs(2) };
        Self { tries: 3, backoff }
    }
}

impl Rules {
    /// An edge with no file leaves the size of a message to its origin and the game.
    pub const EDGE_MESSAGE_LIMIT: usize = 256 << 20;

    /// The defaults for a protocol.
    pub fn new(protocol: Arc<Protocol>) -> Self {
        Self {
            protocol,
            hold: Duration::from_secs(60),
            player: None,
            observe: false,
            solo_hold: false,
            reconnect: false,
            compress: false,
            sequence: None,
            resources: Vec::new(),
            client_envelopes: None,
            server_envelopes: None,
            limits: Limits::default(),
            retry: Retry::default(),
            fallback: Route::default(),
            routes: RouteTable::default(),
        }
    }

    /// The rules of an edge with no file, which its origin's terms complete.
    pub fn for_edge() -> Self {
        let limits = Limits { message: Self::EDGE_MESSAGE_LIMIT, ..Limits::default() };
        Self { limits, ..Self::new(Arc::new(Protocol::opaque())) }
    }

    pub fn has_login_route(&self) -> bool {
        self.routes.iter().any(|(_, route)| route.login)
    }

    pub fn has_durable_route(&self) -> bool {
        self.routes.iter().any(|(_, route)| route.durable.is_some())
    }

    /// Whether a login message can tell who is playing.
    pub fn names_player_in_login(&self) -> bool {
        self.player.as_ref().is_some_and(|identity| identity.is_in_login())
    }

    /// Whether a client can send its login before it has heard from a server.
    pub fn login_comes_first(&self) -> bool {
        match self.protocol.speaks_first() {
            Some(Side::Server) => false,
            Some(Side::Client) => !self.has_login_route(),
            None => true,
        }
    }

    /// Whether the server is dialled only once the client has spoken, so that it never sees a player
    /// who turns out to be returning.
    pub fn dials_late(&self, opening: &Opening) -> bool {
        self.solo_hold && self.may_dial_late(opening)
    }

    /// A dial cannot wait if the server has to greet the client, or to choose a subprotocol.
    pub fn may_dial_late(&self, opening: &Opening) -> bool {
        let negotiates = match opening {
            Opening::WebSocket(upgrade) => upgrade.headers.contains_key(SEC_WEBSOCKET_PROTOCOL),
            Opening::Stream | Opening::Http => false,
        };
        self.names_player_in_login()
            && !negotiates
            && self.protocol.speaks_first() != Some(Side::Server)
    }

    /// The key of the held session that an upgrade request may resume, if it names its player.
    pub fn resume_key(&self, opening: &Opening) -> Option<Digest> {
        match (opening, &self.player) {
            (Opening::WebSocket(upgrade), Some(identity)) if self.solo_hold => {
                let player = identity.identify(&upgrade.target, &upgrade.headers)?;
                Some(Digest::of([player, self.destination(opening)]))
            }
            _ => None,
        }
    }

    /// Two connections have one destination if they differ only in their secret, and in the `t` that
    /// Socket.IO clients add to get past caches. Another room or subprotocol is another session.
    pub(super) fn destination(&self, opening: &Opening) -> Digest {
        let Opening::WebSocket(upgrade) = opening else { return Digest::of([b"stream"]) };
        let secrets = || self.player.iter().flat_map(|identity| identity.query_parameters());
        let is_secret = |key: &str| secrets().any(|name| name == key);
        let query = upgrade.target.query().unwrap_or_default().split('&').filter(|pair| {
            let key = pair.split('=').next().unwrap_or_default();
            !(is_secret(key) || (key == "t" && self.protocol.is_engine_io()))
        });
        let offered = upgrade.headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().map(|v| v.as_bytes());
        Digest::of(
            [upgrade.target.path()].into_iter().chain(query).map(str::as_bytes).chain(offered),
        )
    }

    /// Whether an HTTP request carries messages that a route would have protected better on a
    /// WebSocket.
    pub fn is_bypassed_by(&self, method: &Method, uri: &Uri, http: &HttpRules) -> bool {
        let (path, query) = (uri.path(), uri.query().unwrap_or_default());
        match self.protocol.carried_over_http(method.as_str(), path, query) {
            Some(Carried::AnyRoute) => !self.routes.is_empty() && http.find(method, path).is_none(),
            Some(Carried::Route(name)) => {
                let (_, over_http) = http.get(http.find(method, path));
                let route = self.routes.find(name.as_bytes(), |_| true);
                route.is_some_and(|(_, route)| route.protects_more_than(over_http))
            }
            None => false,
        }
    }

    /// Whether the operator has asked for anything that needs the session's messages.
    pub fn acts_on_messages(&self) -> bool {
        let has_envelopes = self.client_envelopes.is_some() || self.server_envelopes.is_some();
        let has_limits = !self.routes.is_empty() || self.fallback.timeout.is_some();
        has_limits || has_envelopes || self.solo_hold || self.reconnect
    }

    /// Whether the routes were written for names, so that they miss a message whose route is a number.
    pub fn matches_only_names(&self) -> bool {
        let patterns = || self.routes.iter().map(|(pattern, _)| pattern.as_bytes());
        !patterns().any(|pattern| pattern.first().is_some_and(u8::is_ascii_digit))
            && patterns().any(|pattern| pattern.iter().any(u8::is_ascii_alphabetic))
    }

    /// Rules that leave all traffic as it is.
    pub fn pass_through(&self) -> Self {
        let opaque = Self::new(Arc::new(self.protocol.to_opaque()));
        Self { hold: self.hold, limits: self.limits, ..opaque }
    }

    /// Whether a request on this route may be known as the duplicate of an earlier one.
    pub(super) fn dedups(&self, route: &Route) -> bool {
        route.dedup.is_some() || route.sequenced || self.client_envelopes.is_some()
    }

    /// What an edge must know. It sees only a route's name, so where a condition decides, it is told
    /// the longest timeout that could apply, and of any dedup that could.
    pub fn terms(&self) -> Terms {
        let longer = |a: Option<Duration>, b: Option<Duration>| Some(a?.max(b?));
        // An open-ended request has a timeout only on a route, so the edge must know every route.
        let is_open_ended = self.protocol.has_open_ended_requests();
        let mut longest_below = if is_open_ended { None } else { self.fallback.timeout };
        let fallback_dedups = self.dedups(&self.fallback);
        let mut dedups_below = fallback_dedups;
        let mut routes = Vec::new();
        for (pattern, route) in self.routes.iter().rev() {
            longest_below = longer(longest_below, route.timeout);
            let timeout = if route.when.is_some() { longest_below } else { route.timeout };
            dedups_below |= self.dedups(route);
            let dedups = if route.when.is_some() { dedups_below } else { self.dedups(route) };
            let has_own_error = route.when.is_none() && route.error != self.fallback.error;
            let error =
                if has_own_error { route.error.as_ref().map(Template::export) } else { None };
            if is_open_ended
                || error.is_some()
                || !routes.is_empty()
                || (timeout, dedups) != (self.fallback.timeout, fallback_dedups)
            {
                routes.push(RouteTerms { pattern: pattern.to_owned(), timeout, dedups, error });
            }
        }
        routes.reverse();
        let by_id = |route: &Route| matches!(route.dedup, Some(Dedup { by: DedupBy::Id, .. }));
        let keeps_ids =
            !self.protocol.matches_by_order() && self.routes.iter().any(|(_, route)| by_id(route));
        let logins = self.routes.iter().filter(|(_, route)| route.login);
        let logins = logins.map(|(pattern, _)| pattern.to_owned()).collect();
        Terms {
            timeout: self.fallback.timeout,
            dedups: fallback_dedups,
            keeps_ids,
            routes,
            compress: self.compress,
            logins,
            protocol: self.protocol.exported().cloned(),
            error: self.fallback.error.as_ref().map(Template::export),
            ..Terms::default()
        }
    }
}

/// A route together with the rules that it came from, which a reload leaves as they were.
#[derive(Clone, Debug)]
pub struct Matched {
    rules: Arc<Rules>,
    position: Option<usize>,
}

impl Matched {
    pub fn find(rules: &Arc<Rules>, name: &[u8], holds: impl Fn(&Condition) -> bool) -> Self {
        let found = rules.routes.find(name, |route| route.when.as_ref().is_none_or(&holds));
        Self { rules: rules.clone(), position: found.map(|(position, _)| position) }
    }

    pub(super) fn fallback(rules: &Arc<Rules>) -> Self {
        Self { rules: rules.clone(), position: None }
    }

    /// The position in the route table, if a route matched.
    pub fn position(&self) -> Option<usize> {
        self.position
    }

    /// The configured pattern: safe as a metric label, since no client chose it.
    pub fn label(&self) -> &str {
        self.entry().0
    }

    pub fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    fn entry(&self) -> (&str, &Route) {
        let entry = self.position.and_then(|position| self.rules.routes.get(position));
        entry.unwrap_or(("other", &self.rules.fallback))
    }
}

impl Deref for Matched {
    type Target = Route;

    fn deref(&self) -> &Route {
        self.entry().1
    }
}

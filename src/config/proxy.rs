//! A `[[proxy]]` table: its listeners, its upstreams, and the rules for its sessions.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::Deserialize;

use super::{
    Endpoint, GameUrl, Health, Limits, ProxyProtocol, Scheme, TlsFiles,
    balancing::{HealthTable, ProxyProtocolTable},
    diagnostic::{At, Mistake, forbid, is_on, optional},
    edges::{Edges, EdgesKey},
    envelopes::{ClientEnvelopesTable, ServerEnvelopesTable},
    guards::{self, ResourcesTable, SequenceTable},
    history::{self, AccountSource, AccountTable},
    limits::LimitsTable,
    player::{self, PlayerTable},
    protocol::{self, ProtocolKey},
    route::{self, RouteTable},
    tls::TlsTable,
    units::{Count, Period, Time, Timeout, backoff},
    values::{OneOrMany, OneOrManyTables, Tables, Word},
};
use crate::{
    link::Pairing,
    net::{Networks, in_ascii},
    protocol::{Protocol, Template},
    rules::{Identity, TokenVerifier, http::HttpRules},
    session::{Retry, Route, Rules},
};

/// These tries fill `limits.connect`. A refused connection costs the server nothing.
const CONNECT_TRIES: u32 = 12;

#[derive(Clone, Debug)]
pub struct Proxy {
    pub name: Option<String>,
    /// This list is never empty.
    pub listen: Vec<Endpoint>,
    /// This list is never empty, and all its addresses are of one kind: web, stream or link.
    pub upstream: Vec<Endpoint>,
    pub tls: TlsFiles,
    pub link: TlsFiles,
    pub limits: Limits,
    pub rules: Arc<Rules>,
    pub http: HttpRules,
    pub account: Vec<AccountSource>,
    pub connect_tries: u32,
    pub health: Health,
    pub trusted: Networks,
    pub proxy_protocol: ProxyProtocol,
    token_keys: Vec<PathBuf>,
    /// Its scheme is `http` or `https`.
    pub public_url: Option<Endpoint>,
    /// Only an edge has this.
    pub pairing: Option<Pairing>,
    /// An edge with this has a link only while it has a session.
    pub links_on_demand: bool,
    /// With this, the web listeners take links too.
    pub edges: Option<Edges>,
}

impl Proxy {
    /// Returns an edge that finds its origin at the game's own address.
    pub(super) fn edge(server: &Endpoint, listen: Endpoint) -> Self {
        Self {
            name: None,
            listen: vec![listen],
            upstream: vec![server.clone()],
            tls: TlsFiles::default(),
            link: TlsFiles::default(),
            limits: Limits::default(),
            rules: Arc::new(Rules::for_edge()),
            http: HttpRules::default(),
            account: Vec::new(),
            connect_tries: CONNECT_TRIES,
            health: Health::default(),
            trusted: Networks::default(),
            proxy_protocol: ProxyProtocol::default(),
            token_keys: Vec::new(),
            public_url: public_url(&server.to_string(), Scheme::Link).ok(),
            pairing: Some(Pairing::Url),
            links_on_demand: true,
            edges: None,
        }
    }

    pub fn is_edge(&self) -> bool {
        self.pairing.is_some()
    }

    /// Any HTTP request may carry a key. On a byte stream, only a player's records are stored.
    pub fn may_store(&self) -> bool {
        !self.is_edge() && (self.upstream[0].scheme.is_web() || self.rules.player.is_some())
    }

    pub fn token_verifiers(&self) -> impl Iterator<Item = &dyn TokenVerifier> {
        self.rules.player.iter().flat_map(Identity::verifiers)
    }

    /// Lists the certificates and keys that this proxy names. A change to one calls for a reload.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.tls
            .paths()
            .chain(self.link.paths())
            .chain(self.token_keys.iter().map(PathBuf::as_path))
    }
}

/// One service: where its clients connect, where its server is, and the rules in between.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a [[proxy]] table")]
pub(super) struct ProxyTable {
    /// The name under which this proxy's records are stored, wherever it stands in the file.
    pub name: Option<At<String>>,
    /// Where clients connect, such as "ws://0.0.0.0:7000": ws, wss, http, https, tcp, tls or link.
    pub listen: At<OneOrMany<Endpoint>>,
    /// The game server, such as "ws://127.0.0.1:9000". On an edge, the origin's link.
    pub upstream: At<OneOrMany<Endpoint>>,
    /// On an edge, the address that the game would dial without it, such as "wss://game.example.com".
    public_url: Option<At<String>>,
    /// Take links from edges on the ws or wss listeners too, and over UDP on the same port number.
    edges: Option<At<EdgesKey>>,
    /// How to read messages: a preset's name, or a description. The default, "opaque", does not look inside them.
    protocol: Option<At<ProtocolKey>>,
    /// How long a request waits for its reply.
    timeout: Option<Timeout>,
    /// How long a dropped session is kept.
    hold: Option<Time>,
    /// The template of the sidecar's own error replies.
    error: Option<At<Template>>,
    /// "observe" changes no traffic, and counts and logs what the rules would have done.
    mode: Option<Word<Mode>>,
    /// Where the client presents its secret. Of several sources, the first that is present counts.
    pub player: Option<At<OneOrManyTables<PlayerTable>>>,
    /// Where the account id is, by which support can search. Of several places, the first that is present counts.
    account: Option<At<OneOrManyTables<AccountTable>>>,
    /// Keep the server's connection for `hold` when a client with no edge drops.
    pub solo_hold: Option<At<bool>>,
    /// Keep the client connected for `hold` while the server restarts.
    pub reconnect: Option<At<bool>>,
    /// On an origin, compress messages on the link. Sizes of compressed data can give secrets away.
    compress: Option<At<bool>>,
    pub sequence: Option<At<SequenceTable>>,
    /// For each resource, where the server's messages give its balance.
    resources: Option<At<ResourcesTable>>,
    pub client_envelopes: Option<At<ClientEnvelopesTable>>,
    pub server_envelopes: Option<At<ServerEnvelopesTable>>,
    retry: Option<At<RetryTable>>,
    health: Option<At<HealthTable>>,
    /// The networks of balancers that are trusted to name a client's address, such as "10.0.0.0/8".
    trusted: Option<At<OneOrMany<String>>>,
    proxy_protocol: Option<At<ProxyProtocolTable>>,
    #[serde(default)]
    limits: LimitsTable,
    /// For wss, https and tls endpoints.
    tls: Option<At<TlsTable>>,
    /// For link endpoints: `cert` and `key` on an origin, `trust` on an edge.
    link: Option<At<TlsTable>>,
    #[serde(default)]
    pub route: Tables<RouteTable>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
enum Mode {
    Enforce,
    Observe,
}

/// Retries towards the server, made only where they are safe.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table, such as { tries = 3 }")]
struct RetryTable {
    /// Tries in all, the first included.
    tries: Option<Count>,
    /// The longest wait before the first retry. It doubles for each one after.
    first: Option<Period>,
    /// The longest wait before any retry.
    cap: Option<Period>,
}

impl ProxyTable {
    pub fn build(&self, folder: &Path) -> Result<Proxy, Mistake> {
        let tls = TlsFiles::build(&self.tls, folder)?;
        let link = TlsFiles::build(&self.link, folder)?;
        let edges = optional(&self.edges, |key| key.build(&self.listen.0))?.flatten();
        self.check_endpoints(edges.is_some())?;
        self.check_certificates(&tls, &link)?;
        let server = self.upstream.0[0].scheme;
        let rules = self.rules(folder)?;
        let trusted = optional(&self.trusted, |list| Networks::parse(&list.0))?.unwrap_or_default();
        let proxy_protocol =
            optional(&self.proxy_protocol, |table| table.build(&trusted, server == Scheme::Link))?;
        let tries = self.retry.as_ref().and_then(|retry| retry.tries);
        // A long poll may wait for any time, so HTTP has no timeout unless the file gives one.
        let http_timeout = self.timeout.and_then(|timeout| timeout.0);
        Ok(Proxy {
            name: self.name()?,
            listen: self.listen.0.clone(),
            upstream: self.upstream.0.clone(),
            tls,
            link,
            limits: self.limits.for_listeners(),
            http: route::build_http(&self.route.0, server, &rules.protocol, http_timeout)?,
            account: optional(&self.account, |tables| {
                history::account_sources(tables, &rules.protocol, server.is_web())
            })?
            .unwrap_or_default(),
            rules: Arc::new(rules),
            connect_tries: tries.map_or(CONNECT_TRIES, |count| count.0),
            health: optional(&self.health, |table| table.build(server.is_web()))?
                .unwrap_or_default(),
            trusted,
            pairing: (server == Scheme::Link).then_some(Pairing::Link),
            links_on_demand: false,
            edges,
            public_url: optional(&self.public_url, |text| public_url(text, server))?,
            proxy_protocol: proxy_protocol.unwrap_or_default(),
            token_keys: (self.player.iter().flat_map(|sources| &sources.0))
                .filter_map(|source| source.key_file(folder))
                .collect(),
        })
    }

    /// Letter case and outer spaces make no difference to a name.
    pub fn name(&self) -> Result<Option<String>, Mistake> {
        optional(&self.name, |name| {
            let name = name.trim().to_lowercase();
            let is_allowed = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
            if name.is_empty() || !name.chars().all(is_allowed) {
                return Err(
                    "a `name` is made of letters, digits, `-`, `_` and `.`, such as \"shop\"",
                );
            }
            Ok(name)
        })
    }

    fn rules(&self, folder: &Path) -> Result<Rules, Mistake> {
        let protocol = Arc::new(self.protocol()?);
        let default = Rules::new(protocol.clone());
        let fallback = Route {
            timeout: self.timeout.and_then(|timeout| timeout.0),
            error: optional(&self.error, |template| protocol.error_template(template))?,
            ..Route::default()
        };
        Ok(Rules {
            hold: self.hold.map_or(default.hold, |time| time.0),
            observe: self.mode.is_some_and(|mode| mode.0 == Mode::Observe),
            player: self
                .player
                .as_ref()
                .map(|table| player::build(table, &protocol, folder))
                .transpose()?,
            solo_hold: is_on(&self.solo_hold),
            reconnect: is_on(&self.reconnect),
            compress: is_on(&self.compress),
            sequence: optional(&self.sequence, |table| table.build(&protocol))?,
            resources: optional(&self.resources, |table| guards::resources(table, &protocol))?
                .unwrap_or_default(),
            client_envelopes: optional(&self.client_envelopes, ClientEnvelopesTable::build)?,
            server_envelopes: optional(&self.server_envelopes, ServerEnvelopesTable::build)?,
            limits: self.limits.for_sessions(),
            retry: optional(&self.retry, RetryTable::build)?.unwrap_or_default(),
            routes: route::build(&self.route.0, &protocol, &fallback, self.timeout)?,
            fallback,
            protocol,
        })
    }

    fn protocol(&self) -> Result<Protocol, Mistake> {
        let protocol = self.protocol.as_ref().map_or(Ok(Protocol::opaque()), protocol::compile)?;
        if protocol.is_opaque() {
            forbid(&self.error, "`error` needs a `protocol`: \"opaque\" sees no requests")?;
        } else if !protocol.is_framed() && self.endpoints().any(|at| at.scheme.is_stream()) {
            let cause = "raw TCP needs a `length` in the protocol's header, or a delimiter, as in \
                         protocol = { preset = \"json-rpc\", delimiter = \"\\n\" }";
            forbid(&self.protocol, cause)?;
        } else if protocol.has_requests()
            && !protocol.has_error_reply()
            && self.error.is_none()
            && self.upstream.0[0].scheme != Scheme::Link
        {
            let cause = "this protocol has no error reply of its own: in a configuration file, give \
                         the [[proxy]] an `error` template in the game's convention, as in \
                         error = '[{\"error\":\"{reason}\"}]'";
            forbid(&self.protocol, cause)?;
        }
        Ok(protocol)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.listen.0.iter().chain(&self.upstream.0)
    }

    fn check_endpoints(&self, has_edges: bool) -> Result<(), Mistake> {
        let kind = |endpoint: &Endpoint| (endpoint.scheme.is_web(), endpoint.scheme.is_stream());
        let server = &self.upstream.0[0];
        if let Some(other) = self.upstream.0.iter().find(|other| kind(other) != kind(server)) {
            return Err(self.upstream.mistake(format!("{server} and {other} differ in kind")));
        }
        if let Some(server) = self.upstream.0.iter().find(|server| server.port == 0) {
            return Err(self.upstream.mistake(format!("{server} needs the server's real port")));
        }
        if has_edges && server.scheme == Scheme::Link {
            forbid(&self.edges, "a proxy is an edge or an origin, not both")?;
        }
        let is_origin = has_edges || self.listen.0.iter().any(|it| it.scheme == Scheme::Link);
        if is_on(&self.compress) && !is_origin {
            let cause =
                "`compress` belongs on an origin: one with `edges`, or that listens on link://";
            forbid(&self.compress, cause)?;
        }
        for listener in &self.listen.0 {
            let cause = match (listener.scheme, server.scheme) {
                (Scheme::Link, Scheme::Link) => "a proxy is an edge or an origin, not both",
                (Scheme::Link, _) | (_, Scheme::Link) => continue,
                _ if kind(listener) == kind(server) => continue,
                _ => "tideover does not convert between raw TCP and WebSocket or HTTP",
            };
            return Err(self.listen.mistake(format!("{listener} cannot feed {server}: {cause}")));
        }
        Ok(())
    }

    fn check_certificates(&self, tls: &TlsFiles, link: &TlsFiles) -> Result<(), Mistake> {
        for listener in &self.listen.0 {
            let table = match listener.scheme {
                Scheme::Link if link.cert.is_none() => "link",
                scheme if scheme.is_tls() && tls.cert.is_none() => "tls",
                _ => continue,
            };
            return Err(self.listen.mistake(format!(
                "{listener} needs a certificate: set {table} = {{ cert = \"cert.pem\", \
                 key = \"key.pem\" }} (`tideover keygen` makes a pair)"
            )));
        }
        if !self.endpoints().any(|endpoint| endpoint.scheme.is_tls()) {
            forbid(&self.tls, "`tls` is set, but no address here is wss://, https:// or tls://")?;
        }
        if !self.endpoints().any(|endpoint| endpoint.scheme == Scheme::Link) {
            forbid(&self.link, "`link` is set, but no address here is link://")?;
        }
        Ok(())
    }
}

fn public_url(text: &str, server: Scheme) -> Result<Endpoint, &'static str> {
    if server != Scheme::Link {
        return Err(
            "`public_url` belongs on an edge: others pass on the `Host` that they are sent",
        );
    }
    let shape = "`public_url` is a scheme and a host, such as \"wss://game.example.com\"";
    let server = in_ascii(text).parse::<GameUrl>().map_err(|_| shape)?.server;
    Ok(Endpoint {
        scheme: if server.scheme.is_tls() { Scheme::Https } else { Scheme::Http },
        ..server
    })
}

impl RetryTable {
    fn build(&self) -> Result<Retry, &'static str> {
        let default = Retry::default();
        let backoff = backoff(self.first, self.cap, default.backoff)?;
        Ok(Retry { tries: self.tries.map_or(default.tries, |count| count.0), backoff })
    }
}

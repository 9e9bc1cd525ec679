//! How a session starts: what the client asked for, and the server's verdict.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, uri::PathAndQuery};

/// The kind of connection that a client made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Opening {
    WebSocket(Upgrade),
    /// Raw TCP.
    Stream,
    /// Plain HTTP, which an edge passes to its origin as a byte stream.
    Http,
}

/// A WebSocket upgrade request, less the headers that belong to one hop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upgrade {
    pub target: PathAndQuery,
    pub headers: HeaderMap,
}

impl Upgrade {
    pub fn head_size(&self) -> usize {
        let fields = self.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        self.target.as_str().len() + fields.sum::<usize>()
    }
}

/// The server took the connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Acceptance {
    /// The headers of its 101, less those that belong to one hop.
    pub headers: HeaderMap,
    /// Set by an origin for its edge.
    pub terms: Option<Terms>,
}

/// The server, or the sidecar in its place, turned the connection down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// What an edge must know of its origin's rules, to answer requests while the link is down.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// For requests that match no route. `None` is never.
    pub timeout: Option<Duration>,
    /// As [`RouteTerms::dedups`], for requests that match no route.
    pub dedups: bool,
    /// The origin tells duplicates by their ids, so the edge must not change any.
    pub keeps_ids: bool,
    /// The first match wins.
    pub routes: Vec<RouteTerms>,
    /// The link compresses this session's messages, even if the game does not.
    pub compress: bool,
    /// The patterns of the routes whose messages hold credentials.
    pub logins: Vec<String>,
    /// The protocol's description, as JSON.
    pub protocol: Option<Bytes>,
    /// The template of an error, as JSON, where the route has none of its own.
    pub error: Option<Bytes>,
    /// The interval that the server announced before the session moved onto the link.
    pub server_heartbeat: Option<Duration>,
    /// In the terms of HTTP, whether polling should end at the edge, where no outage can break it.
    pub is_engine_io: bool,
    /// In the terms of HTTP, the patterns of the requests that clients retry after a 5xx status.
    pub retried: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteTerms {
    pub pattern: String,
    pub timeout: Option<Duration>,
    /// The origin may know a request as the duplicate of one that has run, so an edge can never
    /// tell that it was not executed.
    pub dedups: bool,
    /// The route's own template of an error, as JSON.
    pub error: Option<Bytes>,
}

impl Terms {
    /// How much longer than its origin an edge waits, so that the origin's answer comes first
    /// whenever the link works.
    pub const EDGE_MARGIN: Duration = Duration::from_secs(1);
}

//! What a proxy knows of the balancers in front of it and the servers behind it.

use std::time::Duration;

use http::uri::PathAndQuery;
use serde::Deserialize;

use super::{units::Period, values::Word};
use crate::net::Networks;

#[derive(Clone, Copy, Debug, Default)]
pub struct ProxyProtocol {
    pub accept: bool,
    pub send: Option<ProxyVersion>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum ProxyVersion {
    V1,
    V2,
}

/// The PROXY protocol, which carries a client's address at the start of a TCP connection.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { accept = true, send = "v2" }"#)]
pub(super) struct ProxyProtocolTable {
    /// Connections from `trusted` networks start with a header of either version.
    #[serde(default)]
    accept: bool,
    /// The version of the header that the server gets.
    send: Option<Word<ProxyVersion>>,
}

impl ProxyProtocolTable {
    pub fn build(&self, trusted: &Networks, is_edge: bool) -> Result<ProxyProtocol, &'static str> {
        if self.accept && trusted.is_empty() {
            return Err("`accept` needs `trusted`: the networks that the balancer connects from");
        }
        if self.send.is_some() && is_edge {
            return Err("an edge has no server to `send` to: set it on the origin");
        }
        Ok(ProxyProtocol { accept: self.accept, send: self.send.map(|word| word.0) })
    }
}

#[derive(Clone, Debug)]
pub struct Health {
    pub path: Option<PathAndQuery>,
    pub every: Duration,
}

impl Default for Health {
    fn default() -> Self {
        Self { path: None, every: Duration::from_secs(2) }
    }
}

/// How several servers are checked.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { path = "/healthz" }"#)]
pub(super) struct HealthTable {
    /// A server is healthy while a GET of this path gives a 2xx. Without it, connecting is enough.
    path: Option<String>,
    /// The time between checks.
    every: Option<Period>,
}

impl HealthTable {
    pub fn build(&self, speaks_http: bool) -> Result<Health, &'static str> {
        let path = self.path.as_deref().map(|path| {
            if !speaks_http {
                return Err("`path` needs a server that speaks HTTP or WebSocket");
            }
            let path = Some(path.trim()).filter(|path| path.starts_with('/'));
            path.and_then(|path| path.parse().ok()).ok_or("`path` is a path, such as \"/healthz\"")
        });
        let every = self.every.map_or(Health::default().every, |time| time.0);
        Ok(Health { path: path.transpose()?, every })
    }
}

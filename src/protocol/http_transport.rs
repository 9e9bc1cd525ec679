//! Recognises HTTP requests that carry a protocol's messages past the rules for messages.

use serde::{Deserialize, Serialize};

/// One way in which a client sends over HTTP what it could have sent over its WebSocket.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct HttpTransport {
    /// The request's method. By default, any.
    method: Option<String>,
    /// Text that the path contains.
    #[serde(default)]
    path: String,
    /// A query parameter that the request has.
    query: Option<String>,
    /// If the rest of the path names the message, the text that its route starts with.
    route: Option<String>,
}

/// The messages that an HTTP request carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Carried {
    /// They may be of any route, as in long-polling.
    AnyRoute,
    Route(String),
}

impl HttpTransport {
    /// What the request carries, if it is one of this transport's.
    pub fn carried(&self, method: &str, path: &str, query: &str) -> Option<Carried> {
        if self.method.as_ref().is_some_and(|wanted| !wanted.eq_ignore_ascii_case(method)) {
            return None;
        }
        if let Some(name) = &self.query
            && !query.split('&').any(|pair| pair.split('=').next() == Some(name))
        {
            return None;
        }
        let (_, rest) = path.split_once(&self.path)?;
        Some(match &self.route {
            Some(start) => Carried::Route(format!("{start}{rest}")),
            None => Carried::AnyRoute,
        })
    }
}

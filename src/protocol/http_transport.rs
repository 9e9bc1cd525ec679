//! The HTTP requests by which a client sends a protocol's messages without its WebSocket.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// One way in which a client sends over HTTP what it could have sent over its WebSocket.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct HttpTransport {
    /// The request's method. By default, any.
    method: Option<String>,
    /// Text that the path contains. For `route` and `retried` to apply, the path starts with it.
    #[serde(default)]
    path: String,
    /// A query parameter that the request has.
    query: Option<String>,
    /// If the rest of the path names the message, the text that its route starts with. The routes
    /// for those messages then apply to these requests too.
    route: Option<String>,
    /// The client sends the request again by itself if it gets a 5xx status.
    #[serde(default)]
    retried: bool,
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
    pub(super) fn carried(&self, method: &str, path: &str, query: &str) -> Option<Carried> {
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

    /// The method, as an HTTP route writes it.
    pub fn method_pattern(&self) -> &str {
        self.method.as_deref().unwrap_or("*")
    }

    /// The patterns of the paths that carry the messages which `pattern` matches. There are none
    /// if it takes a query to tell, since an HTTP route cannot match that.
    pub fn paths_of(&self, pattern: &str) -> Vec<String> {
        let (Some(start), None) = (&self.route, &self.query) else { return Vec::new() };
        let rests = rests_after(pattern, start).into_iter().filter(|rest| !rest.is_empty());
        rests.map(|rest| format!("{}{rest}", self.path)).collect()
    }

    /// The pattern of the paths whose requests the client retries by itself, if it does.
    pub fn retried_paths(&self) -> Option<String> {
        self.retried.then(|| format!("{}*", self.path))
    }
}

/// The patterns that the rest of a name must match, if the name begins with `start` and is to match
/// `pattern`. A `*` may end within `start` or after it, so there can be several.
fn rests_after<'a>(pattern: &'a str, start: &str) -> BTreeSet<&'a str> {
    start.chars().fold(BTreeSet::from([pattern]), |rests, letter| {
        let within_star = rests.iter().copied().filter(|rest| rest.starts_with('*'));
        let past_letter = rests.iter().filter_map(|rest| {
            rest.trim_start_matches('*').strip_prefix(|it: char| it.eq_ignore_ascii_case(&letter))
        });
        within_star.chain(past_letter).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_for_messages_gives_the_paths_that_carry_them() {
        let transport: HttpTransport = toml::from_str("path = '/call/'\nroute = 'rpc.'").unwrap();
        for (pattern, paths) in [
            ("rpc.buy", &["/call/buy"][..]),
            ("RPC.shop_*", &["/call/shop_*"]),
            ("*", &["/call/*"]),
            ("*.buy", &["/call/*.buy", "/call/buy"]),
            ("r*buy", &["/call/*buy"]),
            ("rpc", &[]),
            ("match_*", &[]),
        ] {
            assert_eq!(transport.paths_of(pattern), paths, "{pattern}");
        }
    }
}

//! Routes for plain HTTP, which match a method and a path.

use std::time::Duration;

use http::{Method, StatusCode};
use serde_json::Value;

use crate::{
    message::{RouteTerms, Terms},
    policy::RouteTable,
    rules::{KeyRule, RateLimit},
};

#[derive(Clone, Debug)]
pub struct HttpRules {
    /// For requests that match no route.
    pub fallback: HttpRoute,
    pub routes: RouteTable<HttpRoute>,
}

#[derive(Clone, Debug)]
pub struct HttpRoute {
    pub timeout: Option<Duration>,
    pub rate: Option<RateLimit>,
    pub idempotent: bool,
    pub key: KeyRule,
    /// How long the reply to an `Idempotency-Key` is kept.
    pub key_window: Duration,
    /// What else makes a duplicate, and for how long.
    pub dedup: Option<(HttpDedupBy, Duration)>,
    /// A reply did not happen if each of these places holds one of its values.
    pub(super) release: Vec<(Place, Vec<Value>)>,
}

#[derive(Clone, Debug)]
pub enum HttpDedupBy {
    Content,
    /// A JSON pointer into the body.
    Field(String),
}

#[derive(Clone, Debug)]
pub(super) enum Place {
    Status,
    /// A JSON pointer into the body.
    Field(String),
}

impl HttpRules {
    /// The position of the first route that matches. Servers run their `GET` handler for a `HEAD`.
    pub fn find(&self, method: &Method, path: &str) -> Option<usize> {
        self.routes.get(0)?;
        let position = |name: String| Some(self.routes.find(name.as_bytes(), |_| true)?.0);
        // To a server that resolves nothing, `/shop/..` is one more item of `/shop/*`.
        let as_sent = |method: &Method| format!("{method} {}", path.to_lowercase());
        let find = |method: &Method| {
            position(name(method.as_str(), path)).or_else(|| position(as_sent(method)))
        };
        let as_get = (method == Method::HEAD).then(|| find(&Method::GET)).flatten();
        find(method).into_iter().chain(as_get).min()
    }

    pub fn timeout(&self, method: &Method, path: &str) -> Option<Duration> {
        self.get(self.find(method, path)).1.timeout
    }

    /// The label and the route at a position, or else the fallback's.
    pub fn get(&self, position: Option<usize>) -> (&str, &HttpRoute) {
        position.and_then(|position| self.routes.get(position)).unwrap_or(("other", &self.fallback))
    }

    /// The timeouts, for an edge.
    pub fn terms(&self) -> Terms {
        let routes = self.routes.iter().map(|(pattern, route)| RouteTerms {
            pattern: pattern.to_owned(),
            timeout: route.timeout,
            dedups: route.dedup.is_some(),
        });
        Terms { timeout: self.fallback.timeout, routes: routes.collect(), ..Terms::default() }
    }
}

impl From<Terms> for HttpRules {
    fn from(terms: Terms) -> Self {
        // An edge only needs to know whether a route has duplicates.
        let route = |RouteTerms { pattern, timeout, dedups }| {
            let dedup = dedups.then_some((HttpDedupBy::Content, Duration::ZERO));
            (pattern, HttpRoute { dedup, ..HttpRoute::new(timeout) })
        };
        let routes = terms.routes.into_iter().map(route).collect();
        Self { fallback: HttpRoute::new(terms.timeout), routes }
    }
}

impl HttpRoute {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            rate: None,
            idempotent: false,
            key: KeyRule::Optional,
            key_window: Duration::from_hours(24),
            dedup: None,
            release: Vec::new(),
        }
    }

    /// Whether the route's `release` rule names this reply.
    pub fn releases(&self, status: StatusCode, body: &[u8]) -> bool {
        let document = std::cell::LazyCell::new(|| serde_json::from_slice::<Value>(body).ok());
        let holds = |(place, values): &(Place, Vec<Value>)| match place {
            Place::Status => values.contains(&status.as_u16().into()),
            Place::Field(pointer) => (document.as_ref())
                .and_then(|document| document.pointer(pointer))
                .is_some_and(|value| values.contains(value)),
        };
        !self.release.is_empty() && self.release.iter().all(holds)
    }
}

/// The pattern in its matching form, if it is a method and a path.
pub(super) fn pattern(text: &str) -> Option<String> {
    let (method, path) = text.trim().split_once(char::is_whitespace)?;
    let is_method = method == "*" || method.bytes().all(|byte| byte.is_ascii_alphabetic());
    let path = path.trim_start();
    (is_method && path.starts_with(['/', '*'])).then(|| name(method, path))
}

fn name(method: &str, path: &str) -> String {
    format!("{} {}", method.to_ascii_uppercase(), even_path(path))
}

/// Servers take many spellings of a path for the same one, so none of them may slip past a rule:
/// escapes, letter case, dot segments, `;` parameters and slashes of either kind are evened out.
pub fn even_path(path: &str) -> String {
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy().to_lowercase();
    let mut segments = Vec::new();
    for segment in path.split(['/', '\\']) {
        let segment = segment.split_once(';').map_or(segment, |(name, _)| name);
        match segment {
            "" | "." => {}
            ".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    format!("/{}", segments.join("/").replace(' ', "%20"))
}

pub(super) fn pointer(text: &str) -> Result<String, String> {
    match text.trim() {
        pointer if pointer.starts_with('/') => Ok(pointer.to_owned()),
        other => Err(format!("`{other}` is not a pointer into a JSON body, such as \"/order/id\"")),
    }
}

pub(super) fn release(table: &toml::Table) -> Result<Vec<(Place, Vec<Value>)>, String> {
    let condition = |(name, wanted): (&String, &toml::Value)| {
        let values = match serde_json::to_value(wanted).map_err(|error| error.to_string())? {
            Value::Array(values) => values,
            value => vec![value],
        };
        let is_status = |value: &Value| value.as_u64().is_some_and(|n| (200..1000).contains(&n));
        match name.as_str() {
            "status" if values.iter().all(is_status) => Ok((Place::Status, values)),
            "status" => Err("`status` is a number or a list of them, such as [409, 503]".into()),
            _ => Ok((Place::Field(pointer(name)?), values)),
        }
    };
    table.iter().map(condition).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_path_finds_its_route() {
        let routes = ["post  /Shop/buy/", "* /shop/*", "GET /draw"]
            .map(|text| (pattern(text).unwrap(), HttpRoute::new(None)));
        let rules =
            HttpRules { fallback: HttpRoute::new(None), routes: routes.into_iter().collect() };
        for path in ["/shop/buy", "/shop/%62uy", "//shop/./BUY/", "/bank/../shop/buy"] {
            assert_eq!(rules.find(&Method::POST, path), Some(0), "{path}");
        }
        for path in ["/shop;a/buy;jsessionid=1", "/bank/..;/shop/buy", "/shop\\buy"] {
            assert_eq!(rules.find(&Method::POST, path), Some(0), "{path}");
        }
        for path in ["/shop/buy", "/shop/", "/shop/..%2f"] {
            assert_eq!(rules.find(&Method::GET, path), Some(1), "{path}");
        }
        assert_eq!(rules.find(&Method::HEAD, "/draw"), Some(2));
        assert_eq!(rules.find(&Method::GET, "/bank%20/shop/buy"), None);
    }
}

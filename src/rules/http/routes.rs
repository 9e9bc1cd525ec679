//! Routes for plain HTTP, which match a method and a path.

use std::time::Duration;

use http::Method;

use crate::{
    message::{RouteTerms, Terms},
    policy::RouteTable,
    rules::route::{Dedup, DedupBy, Ignored, Route, Window},
};

#[derive(Clone, Debug, Default)]
pub struct HttpRules {
    /// Clients may start on Engine.IO's polling.
    pub is_engine_io: bool,
    /// This applies to requests that match no route.
    pub fallback: Route,
    pub routes: RouteTable<Route>,
    /// The requests that clients send again by themselves after a 5xx status.
    pub retried: RouteTable<()>,
}

impl HttpRules {
    /// The position of the first route that matches. Servers run their `GET` handler for a `HEAD`.
    pub fn find(&self, method: &Method, path: &str) -> Option<usize> {
        self.routes.get(0)?;
        let position = |name: String| Some(self.routes.find(name.as_bytes(), |_| true)?.0);
        // To a server that resolves nothing, `/shop/..` is one more item of `/shop/*`.
        let as_sent = |method: &Method| format!("{method} {}", path.to_lowercase());
        let find = |method: &Method| {
            position(route_name(method.as_str(), path)).or_else(|| position(as_sent(method)))
        };
        let as_get = (method == Method::HEAD).then(|| find(&Method::GET)).flatten();
        find(method).into_iter().chain(as_get).min()
    }

    pub fn is_retried(&self, method: &Method, path: &str) -> bool {
        self.retried.find(route_name(method.as_str(), path).as_bytes(), |()| true).is_some()
    }

    pub fn timeout(&self, method: &Method, path: &str) -> Option<Duration> {
        self.get(self.find(method, path)).1.timeout
    }

    /// The label and the route at a position, or else the fallback's.
    pub fn get(&self, position: Option<usize>) -> (&str, &Route) {
        position.and_then(|position| self.routes.get(position)).unwrap_or(("other", &self.fallback))
    }

    /// What an edge must know of these routes.
    pub fn terms(&self) -> Terms {
        let routes = self.routes.iter().map(|(pattern, route)| RouteTerms {
            pattern: pattern.to_owned(),
            timeout: route.timeout,
            dedups: route.dedup.as_ref().is_some_and(|dedup| !matches!(dedup.by, DedupBy::Id)),
            error: None,
        });
        Terms {
            timeout: self.fallback.timeout,
            routes: routes.collect(),
            is_engine_io: self.is_engine_io,
            retried: self.retried.iter().map(|(pattern, ())| pattern.to_owned()).collect(),
            ..Terms::default()
        }
    }
}

impl From<Terms> for HttpRules {
    fn from(terms: Terms) -> Self {
        let route = |RouteTerms { pattern, timeout, dedups, .. }| {
            // An edge only needs to know whether a route has duplicates.
            let (by, window, ignore) = (DedupBy::Content, Window::UntilSeen, Ignored::default());
            let dedup = dedups.then_some(Dedup { by, window, ignore });
            (pattern, Route { timeout, dedup, ..Route::default() })
        };
        let fallback = Route { timeout: terms.timeout, ..Route::default() };
        Self {
            is_engine_io: terms.is_engine_io,
            fallback,
            routes: terms.routes.into_iter().map(route).collect(),
            retried: terms.retried.into_iter().map(|pattern| (pattern, ())).collect(),
        }
    }
}

/// The form in which a request, or a pattern, is matched.
pub fn route_name(method: &str, path: &str) -> String {
    format!("{} {}", method.to_ascii_uppercase(), normalize_path(path))
}

/// Servers take many spellings of a path for the same one, so none of them may slip past a rule:
/// escapes, letter case, dot segments, `;` parameters and slashes of either kind are normalized.
pub fn normalize_path(path: &str) -> String {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_path_finds_its_route() {
        let routes = [("post", "/Shop/buy/"), ("*", "/shop/*"), ("GET", "/draw")]
            .map(|(method, path)| (route_name(method, path), Route::default()));
        let rules = HttpRules { routes: routes.into_iter().collect(), ..HttpRules::default() };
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

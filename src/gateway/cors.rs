//! Lets a web page read the sidecar's own errors if the server lets it read the server's responses.
//!
//! A browser hides a response from a page on another origin unless the response allows that origin.
//! The sidecar has no policy of its own, so it remembers what the server has said.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    mem,
    time::{Duration, Instant},
};

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode,
    header::{
        ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS,
        ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS,
        ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD,
        HOST, ORIGIN, VARY,
    },
    uri::PathAndQuery,
};
use parking_lot::Mutex;

use crate::net::http::{Body, has_token, tokens};

/// Each of the two generations of verdicts holds this many, in about 64 KiB.
const GENERATION: usize = 3500;
/// Errors cause at most this many preflights a second, whatever origins clients make up.
const PROBES_PER_SECOND: u32 = 16;
/// An error waits this long for the server's verdict.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// Marks a response that the sidecar made in place of the server's.
#[derive(Clone)]
pub(super) struct OwnError;

/// The parts of a request on which the server's verdict depends.
pub(super) struct PageRequest {
    origin: HeaderValue,
    host: Option<HeaderValue>,
    target: PathAndQuery,
    /// Holds the method that the page uses or, in a preflight, wants to use.
    method: HeaderValue,
    preflight: Option<Preflight>,
}

struct Preflight {
    headers: Option<HeaderValue>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Denied,
    Allowed { is_wildcard: bool, credentials: bool },
}

/// Remembers the server's verdicts for one proxy.
#[derive(Default)]
pub(super) struct Cors {
    /// Its secret key keeps a client from making two requests collide.
    hasher: RandomState,
    verdicts: Mutex<Verdicts>,
    /// Holds the start of the current second, and the number of probes in it.
    probes: Mutex<Option<(Instant, u32)>>,
}

/// When the newer generation is full, the older one is forgotten.
#[derive(Default)]
struct Verdicts {
    newer: HashMap<u64, Verdict>,
    older: HashMap<u64, Verdict>,
}

struct Keys {
    origin: u64,
    path: u64,
    preflight: Option<u64>,
}

impl PageRequest {
    /// Returns `None` unless the request comes from a web page.
    pub(super) fn of<B>(request: &Request<B>) -> Option<Self> {
        let headers = request.headers();
        let origin = headers.get(ORIGIN)?.clone();
        let (method, preflight) = match headers.get(ACCESS_CONTROL_REQUEST_METHOD) {
            Some(method) if request.method() == Method::OPTIONS => {
                let headers = headers.get(ACCESS_CONTROL_REQUEST_HEADERS).cloned();
                (method.clone(), Some(Preflight { headers }))
            }
            _ => (request.method().as_str().parse().ok()?, None),
        };
        let target = request.uri().path_and_query()?.clone();
        Some(Self { origin, host: headers.get(HOST).cloned(), target, method, preflight })
    }

    /// Builds the preflight with which a browser would ask about this request.
    fn probe(&self) -> Request<Body> {
        let mut request = Request::new(Body::default());
        *request.method_mut() = Method::OPTIONS;
        *request.uri_mut() = self.target.clone().into();
        let headers = request.headers_mut();
        headers.extend(self.host.clone().map(|host| (HOST, host)));
        headers.insert(ORIGIN, self.origin.clone());
        headers.insert(ACCESS_CONTROL_REQUEST_METHOD, self.method.clone());
        request
    }

    fn verdict(&self, response: &HeaderMap) -> Verdict {
        match response.get(ACCESS_CONTROL_ALLOW_ORIGIN) {
            Some(allowed) if allowed == "*" || allowed == self.origin => Verdict::Allowed {
                is_wildcard: allowed == "*",
                credentials: has_token(response, ACCESS_CONTROL_ALLOW_CREDENTIALS, "true"),
            },
            _ => Verdict::Denied,
        }
    }

    /// Whether a preflight's response allows the method and the headers that it asked about.
    fn passes_preflight(&self, response: &HeaderMap) -> bool {
        let takes_wildcard = !response.contains_key(ACCESS_CONTROL_ALLOW_CREDENTIALS);
        let allows = |list: HeaderName, item: &str| {
            tokens(response, list)
                .any(|it| it.eq_ignore_ascii_case(item) || takes_wildcard && it == "*")
        };
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let method = text(&self.method);
        let headers = self.preflight.as_ref().and_then(|it| it.headers.as_ref()).map(text);
        let mut headers = headers.iter().flat_map(|list| list.split(',')).map(str::trim);
        (["GET", "HEAD", "POST"].contains(&&*method)
            || allows(ACCESS_CONTROL_ALLOW_METHODS, &method))
            && headers.all(|name| name.is_empty() || allows(ACCESS_CONTROL_ALLOW_HEADERS, name))
    }
}

impl Cors {
    /// Learns from a response of the server's, or makes an error of the sidecar's readable.
    /// `ask_server` is used if the server has said nothing about the page's origin yet.
    pub(super) async fn complete(
        &self,
        request: &PageRequest,
        response: Response<Body>,
        ask_server: impl AsyncFnOnce(Request<Body>) -> Option<Response<()>>,
    ) -> Response<Body> {
        if response.extensions().get::<OwnError>().is_none() {
            self.learn(request, response.status(), response.headers());
            return response;
        }
        if response.headers().contains_key(ACCESS_CONTROL_ALLOW_ORIGIN) {
            return response;
        }
        let keys = self.keys(request);
        if self.recall(&keys).is_none()
            && request.preflight.is_none()
            && self.take_probe(Instant::now())
            && let Ok(Some(answer)) =
                tokio::time::timeout(PROBE_TIMEOUT, ask_server(request.probe())).await
        {
            self.learn(request, answer.status(), answer.headers());
        }
        match self.recall(&keys) {
            Some(Verdict::Allowed { is_wildcard, credentials }) => {
                allow(request, response, is_wildcard, credentials)
            }
            _ => response,
        }
    }

    fn learn(&self, request: &PageRequest, status: StatusCode, headers: &HeaderMap) {
        let (keys, verdict) = (self.keys(request), request.verdict(headers));
        let mut verdicts = self.verdicts.lock();
        if verdict != Verdict::Denied {
            verdicts.insert(keys.origin, verdict);
            verdicts.insert(keys.path, verdict);
        } else if status.is_success() {
            // A server's errors often lack the header, so only a success says no. If this path
            // allowed the origin before, the policy has changed.
            if verdicts.get(keys.path).is_some_and(|earlier| earlier != Verdict::Denied) {
                verdicts.insert(keys.origin, Verdict::Denied);
            }
            verdicts.insert(keys.path, Verdict::Denied);
        }
        if let Some(key) = keys.preflight
            && !status.is_server_error()
        {
            let passes = status.is_success() && request.passes_preflight(headers);
            verdicts.insert(key, if passes { verdict } else { Verdict::Denied });
        }
    }

    /// A preflight lets the page send a request, so only the very same one counts for it.
    fn recall(&self, keys: &Keys) -> Option<Verdict> {
        let verdicts = self.verdicts.lock();
        let verdict = verdicts.get(keys.path).or_else(|| verdicts.get(keys.origin))?;
        match keys.preflight {
            Some(key) if verdict != Verdict::Denied => verdicts.get(key),
            _ => Some(verdict),
        }
    }

    fn keys(&self, request: &PageRequest) -> Keys {
        let origin = self.hasher.hash_one((&request.host, &request.origin));
        let path = self.hasher.hash_one((origin, request.target.path()));
        let preflight = request.preflight.as_ref();
        let preflight =
            preflight.map(|it| self.hasher.hash_one((path, &request.method, &it.headers)));
        Keys { origin, path, preflight }
    }

    /// Counts one probe, unless this second has had its share.
    fn take_probe(&self, now: Instant) -> bool {
        let mut probes = self.probes.lock();
        probes.take_if(|(start, _)| now >= *start + Duration::from_secs(1));
        let (_, count) = probes.get_or_insert((now, 0));
        *count = count.saturating_add(1);
        *count <= PROBES_PER_SECOND
    }
}

impl Verdicts {
    fn get(&self, key: u64) -> Option<Verdict> {
        self.newer.get(&key).or_else(|| self.older.get(&key)).copied()
    }

    fn insert(&mut self, key: u64, verdict: Verdict) {
        if self.newer.len() >= GENERATION {
            self.older = mem::take(&mut self.newer);
        }
        self.newer.insert(key, verdict);
    }
}

fn allow(
    request: &PageRequest,
    mut response: Response<Body>,
    is_wildcard: bool,
    credentials: bool,
) -> Response<Body> {
    if let Some(preflight) = &request.preflight {
        // A browser shows nothing of a failed preflight. This one passes, as it did with the
        // server, and the request that follows gets an error that the page can read.
        response = Response::default();
        *response.status_mut() = StatusCode::NO_CONTENT;
        let headers = response.headers_mut();
        headers.insert(ACCESS_CONTROL_ALLOW_METHODS, request.method.clone());
        headers.extend(preflight.headers.clone().map(|list| (ACCESS_CONTROL_ALLOW_HEADERS, list)));
        headers.insert(ACCESS_CONTROL_MAX_AGE, 0.into());
    }
    let headers = response.headers_mut();
    let origin = if is_wildcard { HeaderValue::from_static("*") } else { request.origin.clone() };
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    if credentials {
        headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    }
    headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("Retry-After"));
    headers.append(VARY, HeaderValue::from_static("Origin"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(origin: &str, path: &str) -> PageRequest {
        PageRequest::of(&Request::get(path).header(ORIGIN, origin).body(()).unwrap()).unwrap()
    }

    fn allowing(origin: &str) -> HeaderMap {
        HeaderMap::from_iter([(ACCESS_CONTROL_ALLOW_ORIGIN, origin.parse().unwrap())])
    }

    fn is_allowed(cors: &Cors, request: &PageRequest) -> bool {
        matches!(cors.recall(&cors.keys(request)), Some(Verdict::Allowed { .. }))
    }

    #[test]
    fn a_verdict_follows_the_server() {
        let cors = Cors::default();
        let [shop, bank, other] = ["/shop", "/bank", "/other"].map(|path| page("https://a", path));
        cors.learn(&shop, StatusCode::OK, &allowing("https://a"));
        cors.learn(&shop, StatusCode::INTERNAL_SERVER_ERROR, &HeaderMap::new());
        cors.learn(&bank, StatusCode::OK, &allowing("https://b"));
        assert_eq!([&shop, &bank, &other].map(|it| is_allowed(&cors, it)), [true, false, true]);
        assert!(!is_allowed(&cors, &page("https://b", "/bank")));

        cors.learn(&shop, StatusCode::OK, &HeaderMap::new());
        assert_eq!([&shop, &other].map(|it| is_allowed(&cors, it)), [false; 2]);
    }

    #[test]
    fn made_up_origins_neither_grow_the_table_nor_evict_one_in_use() {
        let (cors, real, now) = (Cors::default(), page("https://a", "/"), Instant::now());
        for number in 0..20_000 {
            if number % 1000 == 0 {
                cors.learn(&real, StatusCode::OK, &allowing("*"));
            }
            cors.learn(&page(&format!("https://{number}"), "/"), StatusCode::OK, &allowing("*"));
            assert!(is_allowed(&cors, &real));
        }
        assert_eq!((0..100).filter(|_| cors.take_probe(now)).count(), PROBES_PER_SECOND as usize);
        let verdicts = cors.verdicts.lock();
        assert!(verdicts.newer.len() + verdicts.older.len() <= 2 * GENERATION);
    }
}

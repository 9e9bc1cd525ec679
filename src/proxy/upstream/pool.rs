//! HTTP connections to the server, kept between requests.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use http::{HeaderValue, Request, Response, header::HOST};
use hyper::body::Incoming;
use parking_lot::Mutex;

use crate::{
    config::{Endpoint, HttpRules},
    message::{Cause, Failure},
    proxy::http::Body,
    transport::{
        Stream,
        http::outbound::{self, SendError},
    },
};

/// Many servers close a connection after five idle seconds. A request that crossed that close could
/// not be resent, so the sidecar lets go first.
const LONGEST_IDLE: Duration = Duration::from_secs(4);
const MOST_IDLE: usize = 1024;

/// Oldest first.
#[derive(Default)]
pub(in crate::proxy) struct Pool(Mutex<VecDeque<(Instant, Lease)>>);

/// A connection for one request. It goes back to its pool if the response leaves it fit for another.
pub(in crate::proxy) struct Lease {
    stream: Stream,
    host: HeaderValue,
    /// The origin's timeouts, if this connection runs over a link.
    origin: Option<Box<HttpRules>>,
    pool: Weak<Pool>,
}

impl Pool {
    pub(super) fn take(&self) -> Option<Lease> {
        self.sweep();
        loop {
            let (_, mut lease) = self.0.lock().pop_back()?;
            if outbound::is_quiet(&mut lease.stream) {
                return Some(lease);
            }
        }
    }

    /// An origin closes no idle connection, so those over a link do not expire.
    pub(super) fn sweep(&self) {
        let mut idle = self.0.lock();
        let is_stale = |(since, lease): &(Instant, Lease)| {
            lease.origin.is_none() && since.elapsed() > LONGEST_IDLE
        };
        while idle.front().is_some_and(is_stale) {
            idle.pop_front();
        }
    }

    fn keep(&self, lease: Lease) {
        let mut idle = self.0.lock();
        if idle.len() < MOST_IDLE {
            idle.push_back((Instant::now(), lease));
        }
    }
}

impl Lease {
    pub(super) fn over(
        stream: Stream,
        endpoint: &Endpoint,
        origin: Option<HttpRules>,
        pool: Option<&Arc<Pool>>,
    ) -> Result<Self, Failure> {
        let failure = Failure::not_executed(Cause::UpstreamUnavailable);
        let host = endpoint.authority().try_into().map_err(|_| failure)?;
        let pool = pool.map(Arc::downgrade).unwrap_or_default();
        Ok(Self { stream, host, origin: origin.map(Box::new), pool })
    }

    pub(in crate::proxy) fn origin(&self) -> Option<&HttpRules> {
        self.origin.as_deref()
    }

    pub(in crate::proxy) fn send(
        self,
        mut request: Box<Request<Body>>,
    ) -> impl Future<Output = Result<Response<Incoming>, SendError<Body>>> {
        let Self { stream, host, origin, pool } = self;
        request.headers_mut().entry(HOST).or_insert_with(|| host.clone());
        outbound::send(stream, request, move |stream| {
            if let Some(home) = pool.upgrade() {
                home.keep(Self { stream, host, origin, pool });
            }
        })
    }
}

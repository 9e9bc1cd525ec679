//! Keeps HTTP connections to a server between requests.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Instant,
};
#[cfg(feature = "server")]
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

#[cfg(feature = "server")]
use http::{HeaderMap, header::AUTHORIZATION};
use http::{HeaderValue, Request, Response, header::HOST};
use hyper::body::Incoming;
use parking_lot::Mutex;

use crate::{
    config::Endpoint,
    limits::{Charge, Memory},
    message::{Cause, Failure},
    net::{
        Stream,
        http::{Body, Outbound, SendError},
    },
};

/// Some servers, such as gunicorn, close a connection after two idle seconds. A request that crossed
/// that close may have run, and so could not be resent. The sidecar therefore lets go first.
#[cfg(feature = "server")]
const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_IDLE: usize = 1024;

pub(crate) struct Pool {
    /// The oldest connection comes first.
    idle: Mutex<VecDeque<Idle>>,
    memory: Arc<Memory>,
    /// In a client's own pool, whether the server may have authenticated the connections.
    #[cfg(feature = "server")]
    is_authenticated: AtomicBool,
}

struct Idle {
    lease: Lease,
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    since: Instant,
    _charge: Charge,
}

/// A connection for one request. It goes back to its pool if the response leaves it fit for another.
pub(crate) struct Lease {
    connection: Outbound,
    host: HeaderValue,
    is_linked: bool,
    pool: Weak<Pool>,
}

impl Pool {
    pub(crate) fn new(memory: &Arc<Memory>) -> Arc<Self> {
        Arc::new(Self {
            idle: Mutex::default(),
            memory: memory.clone(),
            #[cfg(feature = "server")]
            is_authenticated: false.into(),
        })
    }

    /// Notes a request of the pool's client. NTLM and Negotiate authenticate a connection and not
    /// a request, so from then on the client shares no connection with another.
    #[cfg(feature = "server")]
    pub(super) fn note_request(&self, headers: &HeaderMap) {
        let is_for_connection = |line: &HeaderValue| {
            let scheme = line.as_bytes().split(|&byte| byte == b' ').next().unwrap_or_default();
            scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate")
        };
        if headers.get_all(AUTHORIZATION).iter().any(is_for_connection) {
            self.is_authenticated.store(true, Relaxed);
        }
    }

    #[cfg(feature = "server")]
    pub(super) fn is_authenticated(&self) -> bool {
        self.is_authenticated.load(Relaxed)
    }

    pub(super) fn take(&self) -> Option<Lease> {
        loop {
            let Idle { lease, .. } = self.idle.lock().pop_back()?;
            if let Some(connection) = lease.connection.checked() {
                return Some(Lease { connection, ..lease });
            }
        }
    }

    /// This is for a server's shared pool. A client's own connections last as long as the client's.
    #[cfg(feature = "server")]
    pub(super) fn close_expired(&self) {
        let mut idle = self.idle.lock();
        while idle.front().is_some_and(|idle| idle.since.elapsed() > IDLE_TIMEOUT) {
            idle.pop_front();
        }
    }

    /// Ends the idle connections in order. Dropping one would abort it.
    pub(crate) fn close_idle(&self) {
        for idle in std::mem::take(&mut *self.idle.lock()) {
            idle.lease.connection.close();
        }
    }

    fn keep(&self, lease: Lease) {
        let charge = self.memory.charge_shared(lease.connection.buffered_bytes());
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE && !self.memory.is_tight() {
            idle.push_back(Idle { lease, since: Instant::now(), _charge: charge });
        }
    }
}

impl Lease {
    pub(super) async fn over(
        stream: Stream,
        endpoint: &Endpoint,
        pool: Option<&Arc<Pool>>,
    ) -> Result<Self, Failure> {
        let failure = Failure::not_executed(Cause::UpstreamUnavailable);
        Ok(Self {
            connection: Outbound::handshake(stream).await.map_err(|_| failure)?,
            host: endpoint.authority().try_into().map_err(|_| failure)?,
            is_linked: false,
            pool: pool.map(Arc::downgrade).unwrap_or_default(),
        })
    }

    pub(super) async fn over_link(
        stream: Stream,
        endpoint: &Endpoint,
        pool: &Arc<Pool>,
    ) -> Result<Self, Failure> {
        Ok(Self { is_linked: true, ..Self::over(stream, endpoint, Some(pool)).await? })
    }

    pub(crate) fn is_linked(&self) -> bool {
        self.is_linked
    }

    pub(crate) async fn send(
        self,
        mut request: Box<Request<Body>>,
    ) -> Result<Response<Incoming>, SendError> {
        request.headers_mut().entry(HOST).or_insert_with(|| self.host.clone());
        let Self { connection, host, is_linked, pool } = self;
        let keep = move |connection| {
            if let Some(home) = pool.upgrade() {
                home.keep(Self { connection, host, is_linked, pool });
            }
        };
        connection.send(request, keep).await
    }
}

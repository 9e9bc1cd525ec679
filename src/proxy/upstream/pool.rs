//! HTTP connections to the server, kept between requests.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use http::{HeaderValue, Request, Response, header::HOST};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1::SendRequest},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use crate::{
    config::{Endpoint, HttpRules},
    message::{Cause, Failure},
    proxy::http::Body,
    transport::{Stream, http::client},
};

/// Many servers close a connection after five idle seconds. A request that crossed that close could
/// not be resent, so the sidecar lets go first.
const LONGEST_IDLE: Duration = Duration::from_secs(4);
const MOST_IDLE: usize = 1024;
/// A connection is given back a moment before its task is ready for more.
const SETTLING: Duration = Duration::from_millis(20);

/// Oldest first.
#[derive(Default)]
pub(in crate::proxy) struct Pool(Mutex<VecDeque<(Instant, Connection)>>);

struct Connection {
    sender: SendRequest<Body>,
    host: HeaderValue,
    /// The origin's timeouts, if this connection runs over a link.
    origin: Option<HttpRules>,
}

/// The use of a connection, which goes back to its pool on drop.
pub(in crate::proxy) struct Lease {
    /// Taken only on drop.
    connection: Option<Connection>,
    pool: Weak<Pool>,
}

impl Pool {
    pub(super) async fn take(self: &Arc<Self>) -> Option<Lease> {
        self.sweep();
        loop {
            let (_, mut connection) = self.0.lock().pop_back()?;
            if let Ok(Ok(())) = tokio::time::timeout(SETTLING, connection.sender.ready()).await {
                return Some(Lease { connection: Some(connection), pool: Arc::downgrade(self) });
            }
        }
    }

    /// An origin closes no idle connection, so those over a link do not expire.
    pub(super) fn sweep(&self) {
        let mut idle = self.0.lock();
        while idle.front().is_some_and(|(since, connection)| {
            connection.origin.is_none() && since.elapsed() > LONGEST_IDLE
        }) {
            idle.pop_front();
        }
    }
}

impl Lease {
    pub(super) async fn over(
        stream: Stream,
        endpoint: &Endpoint,
        origin: Option<HttpRules>,
        pool: Option<&Arc<Pool>>,
    ) -> Result<Self, Failure> {
        let failure = Failure::not_executed(Cause::UpstreamUnavailable);
        let host = endpoint.authority().try_into().map_err(|_| failure)?;
        let (sender, driver) =
            client().handshake(TokioIo::new(stream)).await.map_err(|_| failure)?;
        // An orderly shutdown would have a link deliver a request that its client gave up on.
        tokio::spawn(driver.without_shutdown());
        let pool = pool.map(Arc::downgrade).unwrap_or_default();
        Ok(Self { connection: Some(Connection { sender, host, origin }), pool })
    }

    pub(in crate::proxy) fn origin(&self) -> Option<&HttpRules> {
        self.connection.as_ref()?.origin.as_ref()
    }

    /// The error holds the request if none of it was written.
    pub(in crate::proxy) async fn send(
        &mut self,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Box<TrySendError<Request<Body>>>> {
        let connection = self.connection.as_mut().expect("present until dropped");
        request.headers_mut().entry(HOST).or_insert_with(|| connection.host.clone());
        connection.sender.try_send_request(request).await.map_err(Box::new)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let connection = self.connection.take().filter(|used| !used.sender.is_closed());
        if let Some((pool, connection)) = self.pool.upgrade().zip(connection) {
            let mut idle = pool.0.lock();
            if idle.len() < MOST_IDLE {
                idle.push_back((Instant::now(), connection));
            }
        }
    }
}

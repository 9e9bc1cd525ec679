//! What the requests of one client's HTTP connection share.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::HeaderMap;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::client_stream::ClientStream;
use crate::{
    accept::Rejection,
    config,
    limits::{Account, Charge, ConnectionPermit, Memory, Seniority},
    message::{Digest, Problem, Reason},
    net::{Client, Stream, http::BUFFER},
    rules::ConnectionEnd,
    upstream::Pool,
};
#[cfg(feature = "server")]
use {
    super::{server::replies::Replies, summary::LastReply},
    crate::telemetry::watch::HttpWatcher,
    std::sync::OnceLock,
};

/// A client may fall behind its response for this long while memory is tight.
const SLOW_READER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Connection {
    pub client: Client,
    /// A connection that came over a link has no permit of its own.
    pub permit: Option<Arc<ConnectionPermit>>,
    /// On an edge, this holds the client's streams to the origin.
    pub pool: Arc<Pool>,
    #[cfg(feature = "server")]
    pub replies: Arc<Replies>,
    /// It is set with the first plain request, if the proxy has watchers.
    #[cfg(feature = "server")]
    pub watcher: Arc<OnceLock<Arc<dyn HttpWatcher>>>,
    /// Only a link can tell that a reply has not arrived.
    #[cfg(feature = "server")]
    pub last_reply: Option<LastReply>,
    pub memory: Arc<Memory>,
    /// The latest request came from this address. A balancer's connection carries many clients'.
    address: Mutex<IpAddr>,
    /// The client has been served before, so it may use the last of the memory too.
    is_playing: AtomicBool,
}

impl Connection {
    pub fn new(
        client: Client,
        permit: Option<Arc<ConnectionPermit>>,
        memory: &Arc<Memory>,
    ) -> Self {
        Self {
            client,
            permit,
            pool: Pool::new(memory),
            #[cfg(feature = "server")]
            replies: Arc::default(),
            #[cfg(feature = "server")]
            watcher: Arc::default(),
            #[cfg(feature = "server")]
            last_reply: None,
            memory: memory.clone(),
            address: Mutex::new(client.address.ip()),
            is_playing: AtomicBool::new(false),
        }
    }

    /// Counts the connection against the address that a new request is from.
    pub fn assign(&self, headers: &HeaderMap, settings: &config::Proxy) -> Result<(), Problem> {
        let address = self.client.behind_proxies(headers, &settings.trusted);
        let most = settings.limits.connections_per_address;
        if address != self.client.address.ip()
            && let Some(permit) = &self.permit
            && !permit.assign(address, most)
        {
            Rejection::ConnectionsPerAddress.count(self.client.address);
            return Err(Reason::Overloaded.into());
        }
        *self.address.lock() = address;
        Ok(())
    }

    pub fn address(&self) -> IpAddr {
        *self.address.lock()
    }

    /// Returns whom the store and the dead letters charge for a request from `address`.
    pub fn account(&self, address: IpAddr, player: Option<Digest>) -> Account {
        Account::new(SocketAddr::new(address, self.client.address.port()), player)
    }

    pub fn mark_playing(&self) {
        self.is_playing.store(true, Relaxed);
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        self.memory.charge(self.address(), bytes)
    }

    /// Frees memory for this client if others hold more. Returns false if there is none for it.
    pub fn make_room(&self) -> bool {
        let is_playing = self.is_playing.load(Relaxed);
        let seniority = if is_playing { Seniority::Playing } else { Seniority::Newcomer };
        self.memory.make_room(self.address(), seniority)
    }

    /// Waits until the buffers that a slow reader keeps full are needed for a new client.
    pub async fn memory_needed(&self) {
        loop {
            sleep(SLOW_READER_TIMEOUT).await;
            let _new_client = self.charge(2 * BUFFER);
            if !self.memory.has_room(self.address(), Seniority::Newcomer) {
                return;
            }
        }
    }

    /// Follows the stream to its end, which shows whether the client saw its last replies.
    #[cfg_attr(not(feature = "server"), expect(unused_variables))]
    pub fn watch_end(&self, stream: Stream, settings: &config::Proxy) -> Stream {
        #[cfg(feature = "server")]
        if !settings.is_edge() {
            let (replies, watcher) = (self.replies.clone(), self.watcher.clone());
            return Box::new(ClientStream::new(stream, self.client.secure, move |end| {
                let end = replies.connection_ended(end);
                if let Some(watcher) = watcher.get() {
                    watcher.connection_ended(end);
                }
            }));
        }
        // The origin judges by how the streams to it end. Unless they are closed, they abort.
        let pool = self.pool.clone();
        Box::new(ClientStream::new(stream, self.client.secure, move |end| {
            if end == ConnectionEnd::Orderly {
                pool.close_idle();
            }
        }))
    }
}

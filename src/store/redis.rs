//! A backend in Redis or Valkey, which several sidecars can share.

mod address;
mod connection;

use std::{
    io,
    net::{IpAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use redis::{Cmd, ConnectionAddr, FromRedisValue, cmd};
use tokio::{net::lookup_host, sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use self::{
    address::Address,
    connection::{Connection, MemoryInfo, is_full},
};
use super::{
    change::{Change, StoreError, Swap},
    quota::Space,
};
use crate::message::Digest;

/// The arguments are the expected value, the new one, and its lifetime. A value has a leading `+`, so
/// that the empty string can stand for none. Deleting first lets a full Redis, which refuses only
/// a script's first write, still replace a value.
const SWAP: &str = "
local found = redis.call('GET', KEYS[1])
if (found and '+' .. found or '') ~= ARGV[1] then return {0, found} end
if found then redis.call('DEL', KEYS[1]) end
if ARGV[2] ~= '' then redis.call('SET', KEYS[1], ARGV[2]:sub(2), 'PX', ARGV[3]) end
return {1, false}";

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const MEASURE_EVERY: Duration = Duration::from_secs(1);
/// The room that clients' shares are reckoned from, if Redis has no `maxmemory` or does not tell.
const ASSUMED_ROOM: u64 = 1 << 30;

pub struct Redis {
    pub space: Arc<Space>,
    address: Arc<Address>,
    connection: watch::Receiver<Current>,
    _connector: AbortOnDropHandle<()>,
}

/// This is `None` until the first try at connecting has ended.
type Current = Option<Result<Arc<Connection>, StoreError>>;

impl Redis {
    pub fn connect(url: &str) -> Result<Self, StoreError> {
        let (address, space) = (Arc::new(parse(url)?), Arc::new(Space::default()));
        space.set(0, ASSUMED_ROOM);
        let (current, connection) = watch::channel(None);
        let connector = tokio::spawn(stay_connected(address.clone(), current, space.clone()));
        Ok(Self { space, address, connection, _connector: AbortOnDropHandle::new(connector) })
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        self.query(cmd("GET").arg(name(key))).await
    }

    pub async fn swap(&self, change: Change) -> Result<Swap, StoreError> {
        let (name, ttl_ms) = (name(change.key), change.ttl.as_millis().max(1) as u64);
        // Most claims are of new keys, which need no script. A full Redis refuses even the look.
        if let (None, Some(new)) = (&change.expected, &change.new) {
            match self
                .query(cmd("SET").arg(&name).arg(&**new).arg("NX").arg("PX").arg(ttl_ms))
                .await
            {
                Ok(true) => return Ok(Swap::Done),
                Ok(false) | Err(StoreError::Full) => {}
                Err(error) => return Err(error),
            }
        }
        let marked =
            |value: Option<Bytes>| value.map_or_else(Vec::new, |value| [b"+", &*value].concat());
        let mut eval = cmd("EVAL");
        eval.arg(SWAP).arg(1).arg(name).arg(marked(change.expected)).arg(marked(change.new));
        let (done, found) = self.query(eval.arg(ttl_ms)).await?;
        Ok(if done { Swap::Done } else { Swap::Found(found) })
    }

    pub async fn local_address(&self) -> io::Result<IpAddr> {
        let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
            self.address.nodes[0].addr()
        else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let remote =
            lookup_host((host.as_str(), *port)).await?.min().ok_or(io::ErrorKind::NotFound)?;
        // Connecting a UDP socket picks the route and sends nothing.
        let probe = UdpSocket::bind(if remote.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        probe.connect(remote)?;
        Ok(probe.local_addr()?.ip())
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        let current = self.connection.borrow().clone();
        let connection = match current {
            Some(current) => current,
            None => self.first_connection().await,
        };
        connection?.query(command).await.map_err(|error| failure(&self.address, &error))
    }

    async fn first_connection(&self) -> Result<Arc<Connection>, StoreError> {
        let mut connection = self.connection.clone();
        let first = connection.wait_for(Option::is_some).await.map_err(StoreError::unavailable)?;
        first.clone().expect("waited for")
    }
}

/// A connection serves until the next is open, since the fault may lie with one shard or a sentinel.
/// No caller's deadline can cut a slow look-up or handshake short.
async fn stay_connected(address: Arc<Address>, current: watch::Sender<Current>, space: Arc<Space>) {
    loop {
        let next_try = sleep(RECONNECT_PAUSE);
        match Connection::open(&address).await.map(Arc::new) {
            Ok(connection) => {
                let memory = connection.memory().await;
                memory.warn_of_eviction();
                record_space(&memory, &space);
                current.send_replace(Some(Ok(connection.clone())));
                tokio::select! {
                    () = connection.outdated() => {}
                    () = keep_measuring(&connection, &space) => {}
                }
            }
            Err(_) if matches!(&*current.borrow(), Some(Ok(old)) if !old.is_broken()) => {}
            Err(error) => drop(current.send_replace(Some(Err(failure(&address, &error))))),
        }
        next_try.await;
    }
}

async fn keep_measuring(connection: &Connection, space: &Space) {
    loop {
        sleep(MEASURE_EVERY).await;
        record_space(&connection.memory().await, space);
    }
}

fn record_space(memory: &MemoryInfo, space: &Space) {
    match memory.limit {
        0 => space.set(0, ASSUMED_ROOM),
        // A Redis that evicts is full in normal use, and still takes writes.
        limit if memory.eviction.is_some() => space.set(memory.used.min(limit / 8 * 7), limit),
        limit => space.set(memory.used, limit),
    }
}

pub fn parse(url: &str) -> Result<Address, StoreError> {
    let explain = |cause| StoreError::Unavailable(format!("the Redis URL in `state`: {cause}"));
    Address::parse(url).map_err(explain)
}

fn failure(address: &Address, error: &redis::RedisError) -> StoreError {
    if is_full(error) {
        return StoreError::Full;
    }
    if error.code() == Some("READONLY") {
        return StoreError::Unavailable(format!(
            "Redis at {address} is a read replica: `state` must name the primary"
        ));
    }
    // A server's demand for a certificate often arrives as no more than a closed connection.
    let hint =
        if address.lacks_certificate() && error.is_io_error() && !error.is_connection_refusal() {
            "; if it asks for a client certificate, add `cert` and `key` to the URL"
        } else {
            ""
        };
    StoreError::Unavailable(format!("Redis at {address}: {error}{hint}"))
}

fn name(key: Digest) -> Vec<u8> {
    [b"tideover:".as_slice(), &key.0].concat()
}

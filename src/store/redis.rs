//! A backend in Redis or Valkey, which several sidecars can share.

mod address;
mod connection;

use std::{
    io,
    net::{IpAddr, UdpSocket},
    sync::Arc,
};

use bytes::Bytes;
use redis::{Cmd, ConnectionAddr, FromRedisValue, cmd};
use tokio::{net::lookup_host, sync::Mutex};

use self::{address::Address, connection::Connection};
use super::{
    Store, StoreError, Swap,
    backend::{Backend, Change},
};
use crate::message::Digest;

/// Arguments: the expected value, the new one, and its lifetime. A value has a leading `+`, so
/// that the empty string can stand for none. Deleting first lets a full Redis, which refuses only
/// a script's first write, still replace a value.
const SWAP: &str = "
local found = redis.call('GET', KEYS[1])
if (found and '+' .. found or '') ~= ARGV[1] then return {0, found} end
if found then redis.call('DEL', KEYS[1]) end
if ARGV[2] ~= '' then redis.call('SET', KEYS[1], ARGV[2]:sub(2), 'PX', ARGV[3]) end
return {1, false}";

pub struct Redis {
    address: Address,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Store {
    /// Connects in the background, and again whenever it has to.
    pub fn redis(url: &str) -> Result<Self, StoreError> {
        let store = Self::new(Backend::Redis(Box::new(Redis::new(url)?)));
        store.start_upkeep();
        Ok(store)
    }

    pub fn check_redis_url(url: &str) -> Result<(), StoreError> {
        Redis::new(url).map(drop)
    }
}

impl Redis {
    /// Only reads the URL. Calls connect as they need to.
    pub fn new(url: &str) -> Result<Self, StoreError> {
        let address = Address::parse(url).map_err(|cause| {
            StoreError::unavailable(format_args!("the Redis URL in `state`: {cause}"))
        })?;
        Ok(Self { address, connection: Mutex::default() })
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        self.query(cmd("GET").arg(name(key))).await
    }

    pub async fn swap(&self, change: Change) -> Result<Swap, StoreError> {
        let marked =
            |value: Option<Bytes>| value.map_or_else(Vec::new, |value| [b"+", &*value].concat());
        let mut eval = cmd("EVAL");
        eval.arg(SWAP)
            .arg(1)
            .arg(name(change.key))
            .arg(marked(change.expected))
            .arg(marked(change.new));
        let (done, found) = self.query(eval.arg(change.ttl.as_millis().max(1) as u64)).await?;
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
        let connection = self.connection().await?;
        let error = match connection.query(command).await {
            Ok(value) => return Ok(value),
            Err(error) if error.code() == Some("OOM") => return Err(StoreError::Full),
            Err(error) => error,
        };
        // Whatever went wrong, the primary may have moved, so the next call looks for it afresh.
        if !connection.heals_itself() {
            self.connection.lock().await.take_if(|current| Arc::ptr_eq(current, &connection));
        }
        Err(self.failure(error))
    }

    async fn connection(&self) -> Result<Arc<Connection>, StoreError> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = &*slot {
            return Ok(connection.clone());
        }
        let connection =
            Box::pin(Connection::open(&self.address)).await.map_err(|error| self.failure(error))?;
        Ok(slot.insert(Arc::new(connection)).clone())
    }

    fn failure(&self, error: redis::RedisError) -> StoreError {
        StoreError::unavailable(format_args!("Redis at {}: {error}", self.address))
    }
}

fn name(key: Digest) -> Vec<u8> {
    [b"tideover:".as_slice(), &key.0].concat()
}

//! Finds the node or nodes that take writes, and connects to them.

use std::time::Duration;

use futures_util::future::select_ok;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue,
    InfoDict, RedisError, RedisResult, TlsCertificates, Value, aio::MultiplexedConnection,
    cluster::ClusterClient, cluster_async::ClusterConnection, cmd,
};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::address::{Address, Topology};

/// This is shorter than the store's own deadline, so that a silent node is noticed here and left.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// A primary that a sentinel has replaced goes on taking writes for seconds, and all of them are
/// lost. The crate's own client asks the sentinels only when it connects.
const ASK_SENTINEL_EVERY: Duration = Duration::from_millis(100);

pub struct Connection {
    nodes: Nodes,
    sentinel: Option<Sentinel>,
    failed: CancellationToken,
}

enum Nodes {
    One(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// A sentinel, and the primary that it named.
struct Sentinel {
    connection: MultiplexedConnection,
    question: Cmd,
    primary: (String, u16),
}

impl Connection {
    pub async fn open(address: &Address) -> RedisResult<Self> {
        let mut node = address.nodes[0].clone();
        let (nodes, sentinel) = match &address.topology {
            Topology::Single => {
                let mut connection = to_node(address, node).await?;
                refuse_cluster_node(&mut connection).await?;
                (Nodes::One(connection), None)
            }
            Topology::Sentinel { primary, credentials } => {
                let asks = address.nodes.iter().map(|node| {
                    let sentinel = node.clone().set_redis_settings(credentials.clone());
                    Box::pin(Sentinel::ask(address, sentinel, primary))
                });
                let (sentinel, _) = select_ok(asks).await?;
                let primary = sentinel.primary_like(node.addr().clone());
                node = node.set_addr(primary);
                (Nodes::One(to_node(address, node).await?), Some(sentinel))
            }
            Topology::Cluster => (Nodes::Cluster(to_cluster(address).await?), None),
        };
        Ok(Self { nodes, sentinel, failed: CancellationToken::new() })
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        self.send(command).await.inspect_err(|error| {
            // A cluster's client mends the rest itself, but keeps writing to a node that is silent.
            let is_fatal = if self.is_cluster() { error.is_timeout() } else { !is_full(error) };
            if is_fatal {
                self.failed.cancel();
            }
        })
    }

    /// Whether it should not be used even while there is no other connection.
    pub fn is_broken(&self) -> bool {
        self.failed.is_cancelled() && !self.is_cluster()
    }

    fn is_cluster(&self) -> bool {
        matches!(self.nodes, Nodes::Cluster(_))
    }

    /// Waits until the primary may have moved.
    pub async fn outdated(&self) {
        let Some(sentinel) = &self.sentinel else { return self.failed.cancelled().await };
        if let Some(Ok(())) = self.failed.run_until_cancelled(sentinel.primary_changed()).await {
            self.failed.cancel();
        }
    }

    async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match &self.nodes {
            Nodes::One(node) => command.query_async(&mut node.clone()).await,
            Nodes::Cluster(cluster) => command.query_async(&mut cluster.clone()).await,
        }
    }

    /// A user may not be allowed to ask, and the answer is then empty.
    pub async fn memory(&self) -> MemoryInfo {
        // A script with a key makes a cluster ask one node.
        let mut info = cmd("EVAL");
        info.arg("return redis.call('INFO', 'memory')").arg(1).arg("tideover:");
        let Ok(memory) = self.send::<InfoDict>(&info).await else { return MemoryInfo::default() };
        MemoryInfo {
            used: memory.get("used_memory").unwrap_or(0),
            limit: memory.get("maxmemory").unwrap_or(0),
            eviction: memory.get("maxmemory_policy").filter(|it: &String| it != "noeviction"),
        }
    }
}

#[derive(Default)]
pub struct MemoryInfo {
    pub used: u64,
    /// This is 0 if there is none.
    pub limit: u64,
    /// The policy by which a full Redis forgets keys, if it does.
    pub eviction: Option<String>,
}

impl MemoryInfo {
    pub fn warn_of_eviction(&self) {
        if let (Some(policy), 1..) = (&self.eviction, self.limit) {
            tracing::warn!(
                "Redis has maxmemory-policy {policy}: set noeviction, or a full Redis forgets requests and their retries run again"
            );
        }
    }
}

impl Sentinel {
    async fn ask(address: &Address, sentinel: ConnectionInfo, name: &str) -> RedisResult<Self> {
        let (mut connection, mut question) = (to_node(address, sentinel).await?, cmd("SENTINEL"));
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(name);
        let primary: Option<_> = question.query_async(&mut connection).await?;
        let unknown = (ErrorKind::Client, "the sentinels know no primary of that name");
        Ok(Self { connection, question, primary: primary.ok_or(unknown)? })
    }

    /// The primary's address, with the TLS settings of another.
    fn primary_like(&self, mut other: ConnectionAddr) -> ConnectionAddr {
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut other
        {
            (*host, *port) = self.primary.clone();
        }
        other
    }

    /// Waits until the sentinel names another primary.
    async fn primary_changed(&self) -> RedisResult<()> {
        let mut connection = self.connection.clone();
        while self.question.query_async::<(String, u16)>(&mut connection).await? == self.primary {
            sleep(ASK_SENTINEL_EVERY).await;
        }
        Ok(())
    }
}

pub fn is_full(error: &RedisError) -> bool {
    error.code() == Some("OOM")
}

/// One node of several takes only its own share of the keys, so it would seem to work at first.
/// A Redis that is not a cluster answers the question with an error.
async fn refuse_cluster_node(node: &mut MultiplexedConnection) -> RedisResult<()> {
    let slots = cmd("CLUSTER").arg("SLOTS").query_async::<Vec<Vec<Value>>>(node).await;
    let slots = slots.unwrap_or_default();
    let mut primaries = slots.iter().filter_map(|range| range.get(2));
    let first = primaries.next();
    if primaries.any(|primary| Some(primary) != first) {
        let cause = "it is a node of a cluster: start `state` with redis+cluster://";
        return Err((ErrorKind::Client, cause).into());
    }
    Ok(())
}

fn certificates(address: &Address) -> RedisResult<Option<TlsCertificates>> {
    address.certificates().map_err(|cause| std::io::Error::other(cause).into())
}

async fn to_node(address: &Address, node: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    let client = match certificates(address)? {
        Some(certificates) => Client::build_with_tls(node, certificates)?,
        None => Client::open(node)?,
    };
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(TIMEOUT))
        .set_response_timeout(Some(TIMEOUT));
    client.get_multiplexed_async_connection_with_config(&config).await
}

async fn to_cluster(address: &Address) -> RedisResult<ClusterConnection> {
    // Retries follow redirects. By default they would wait for minutes.
    let mut builder = ClusterClient::builder(address.nodes.clone())
        .tcp_settings(address.nodes[0].tcp_settings().clone())
        .connection_timeout(TIMEOUT / 2)
        .response_timeout(TIMEOUT)
        .retries(3)
        .min_retry_wait(10)
        .max_retry_wait(100);
    if let Some(certificates) = certificates(address)? {
        builder = builder.certs(certificates);
    }
    builder.build()?.get_async_connection().await
}

//! Finds the node or nodes that take writes, and connects to them.

use std::time::Duration;

use futures_util::future::select_ok;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue,
    InfoDict, RedisError, RedisResult, aio::MultiplexedConnection, cluster::ClusterClient,
    cluster_async::ClusterConnection, cmd,
};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::address::{Address, Topology};

/// Inside the store's own deadline, so that a silent node is noticed here and left.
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
            Topology::Single => (Nodes::One(to_node(address, node).await?), None),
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
        let connection = Self { nodes, sentinel, failed: CancellationToken::new() };
        connection.warn_of_eviction().await;
        Ok(connection)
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

    /// Whether it is no use even while there is no other.
    pub fn is_broken(&self) -> bool {
        self.failed.is_cancelled() && !self.is_cluster()
    }

    fn is_cluster(&self) -> bool {
        matches!(self.nodes, Nodes::Cluster(_))
    }

    /// Ready once the primary may have moved.
    pub async fn outdated(&self) {
        let Some(sentinel) = &self.sentinel else { return self.failed.cancelled().await };
        if let Some(Ok(())) = self.failed.run_until_cancelled(sentinel.change_of_mind()).await {
            self.failed.cancel();
        }
    }

    async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match &self.nodes {
            Nodes::One(node) => command.query_async(&mut node.clone()).await,
            Nodes::Cluster(cluster) => command.query_async(&mut cluster.clone()).await,
        }
    }

    async fn warn_of_eviction(&self) {
        // Through a script with a key, so that a cluster asks one node. A user may not be allowed to ask.
        let mut info = cmd("EVAL");
        info.arg("return redis.call('INFO', 'memory')").arg(1).arg("tideover:");
        let Ok(memory) = self.send::<InfoDict>(&info).await else { return };
        let policy =
            memory.get::<String>("maxmemory_policy").filter(|policy| policy != "noeviction");
        if let (Some(policy), Some(1..)) = (policy, memory.get::<u64>("maxmemory")) {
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

    /// Ready once it names another primary.
    async fn change_of_mind(&self) -> RedisResult<()> {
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

async fn to_node(address: &Address, node: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    let client = match &address.trust {
        Some(trust) => Client::build_with_tls(node, trust.clone())?,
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
    if let Some(trust) = &address.trust {
        builder = builder.certs(trust.clone());
    }
    builder.build()?.get_async_connection().await
}

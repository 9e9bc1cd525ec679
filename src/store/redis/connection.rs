//! Finds the node or nodes that take writes, and connects to them.

use std::time::Duration;

use rand::seq::SliceRandom;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, FromRedisValue, InfoDict,
    RedisConnectionInfo, RedisResult, TlsMode,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cmd,
    sentinel::{SentinelClientBuilder, SentinelServerType},
};

use super::address::{Address, Topology};

/// Inside the store's own deadline, so that a silent node is noticed here and left.
const TIMEOUT: Duration = Duration::from_millis(1500);

pub enum Connection {
    Node(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub async fn open(address: &Address) -> RedisResult<Self> {
        let connection = match &address.topology {
            Topology::Single => Self::to_node(address, address.nodes[0].clone()).await?,
            Topology::Sentinel { primary, credentials } => {
                Self::to_node(address, ask_sentinels(address, primary, credentials).await?).await?
            }
            Topology::Cluster => Self::to_cluster(address).await?,
        };
        connection.warn_of_eviction().await;
        Ok(connection)
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Node(node) => command.query_async(&mut node.clone()).await,
            Self::Cluster(cluster) => command.query_async(&mut cluster.clone()).await,
        }
    }

    pub fn heals_itself(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    async fn to_node(address: &Address, node: ConnectionInfo) -> RedisResult<Self> {
        let client = match &address.trust {
            Some(trust) => Client::build_with_tls(node, trust.clone())?,
            None => Client::open(node)?,
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        client.get_multiplexed_async_connection_with_config(&config).await.map(Self::Node)
    }

    async fn to_cluster(address: &Address) -> RedisResult<Self> {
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
        builder.build()?.get_async_connection().await.map(Self::Cluster)
    }

    async fn warn_of_eviction(&self) {
        // Through a script with a key, so that a cluster asks one node. A user may not be allowed to ask.
        let mut info = cmd("EVAL");
        info.arg("return redis.call('INFO', 'memory')").arg(1).arg("tideover:");
        let Ok(memory) = self.query::<InfoDict>(&info).await else { return };
        let policy =
            memory.get::<String>("maxmemory_policy").filter(|policy| policy != "noeviction");
        if let (Some(policy), Some(1..)) = (policy, memory.get::<u64>("maxmemory")) {
            tracing::warn!(
                "Redis has maxmemory-policy {policy}: set noeviction, or a full Redis forgets requests and their retries run again"
            );
        }
    }
}

async fn ask_sentinels(
    address: &Address,
    primary: &str,
    credentials: &RedisConnectionInfo,
) -> RedisResult<ConnectionInfo> {
    // Answers are read in order, so a silent sentinel must not always come first.
    let mut sentinels: Vec<_> = address.nodes.iter().map(|node| node.addr().clone()).collect();
    sentinels.shuffle(&mut rand::rng());
    let mut builder = SentinelClientBuilder::new(sentinels, primary, SentinelServerType::Master)?;
    let node = &address.nodes[0];
    if let Some(user) = node.redis_settings().username() {
        builder = builder.set_client_to_redis_username(user);
    }
    if let Some(password) = node.redis_settings().password() {
        builder = builder.set_client_to_redis_password(password);
    }
    if let Some(user) = credentials.username() {
        builder = builder.set_client_to_sentinel_username(user);
    }
    if let Some(password) = credentials.password() {
        builder = builder.set_client_to_sentinel_password(password);
    }
    if address.secure {
        builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
    }
    if let Some(trust) = &address.trust {
        builder = builder
            .set_client_to_redis_certificates(trust.clone())
            .set_client_to_sentinel_certificates(trust.clone());
    }
    let found = builder.build()?.async_get_client().await?;
    Ok(node.clone().set_addr(found.get_connection_info().addr().clone()))
}

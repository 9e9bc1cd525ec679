//! Sidecars that share a store. Each registers there the sessions that it holds, and a connection
//! that lands on another replica is forwarded to it.
//!
//! A registration carries its replica's address, certificate and secret, which are all made at the
//! start. So whoever can read the store belongs to the cluster, and there is nothing to configure.

mod listener;
mod liveness;
mod membership;
mod registration;
mod replica;

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{HeaderMap, uri::PathAndQuery};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{sync::OnceCell, time::sleep};
use tokio_util::sync::CancellationToken;

use self::{
    listener::ReplicaListener, liveness::LivenessProbes, membership::Membership,
    registration::LocalSessions,
};
pub use self::{
    liveness::ReplicaLost,
    registration::Registration,
    replica::{ForwardRequest, ReplicaAddress},
};
use crate::{
    config,
    message::{Digest, Upgrade},
    net::{Peer, Stream, websocket},
    store::{Store, Swap, json},
    telemetry::metrics,
};

const MEMBERSHIP_REFRESH: Duration = Duration::from_secs(1);
/// A registration outlives a replica that dies by up to this long.
const REGISTRATION_TTL: Duration = Duration::from_secs(180);
const REGISTRATION_REFRESH: Duration = Duration::from_secs(60);
const REGISTRATION_RETRY: Duration = Duration::from_secs(1);

pub struct Cluster {
    store: Store,
    local: Arc<LocalSessions>,
    /// It is opened for the first registration, unless the configuration names its address.
    listener: OnceCell<ReplicaListener>,
    membership: Membership,
    probes: LivenessProbes,
}

pub enum Holder {
    Reached(Stream, ReplicaAddress),
    /// No other living replica holds the session.
    Nobody,
    /// The replica that holds it does not answer just now.
    Unsure,
}

impl Cluster {
    /// Returns `None` unless the store is shared, and fails if the configured port cannot be bound.
    pub async fn start(
        store: &Store,
        settings: Option<&config::Fleet>,
    ) -> io::Result<Option<Arc<Self>>> {
        if !store.is_shared() {
            return Ok(None);
        }
        let (local, mut listener) = (Arc::default(), None);
        if let Some(config::Fleet { listen, advertise }) = settings {
            let address = (listen.host.as_str(), listen.port);
            listener =
                Some(ReplicaListener::bind(store, &local, address, advertise.as_ref()).await?);
        }
        let cluster = Arc::new(Self {
            store: store.clone(),
            local,
            listener: OnceCell::new_with(listener),
            membership: Membership::default(),
            probes: LivenessProbes::default(),
        });
        tokio::spawn(follow_membership(Arc::downgrade(&cluster)));
        Ok(Some(cluster))
    }

    /// Has connections for `name` that land on other replicas forwarded to `accept`, with what they
    /// say of their client. The store is told in the background, so no session waits for it.
    pub fn register<Client: DeserializeOwned>(
        self: &Arc<Self>,
        name: Digest,
        accept: impl Fn(Stream, Client) + Send + Sync + 'static,
    ) -> Registration {
        let registration = self.local.add(name, move |stream, client| {
            if let Ok(client) = serde_json::from_value(client) {
                accept(stream, client);
            }
        });
        tokio::spawn(self.clone().keep_published(name, registration.ended()));
        registration
    }

    /// Connects a client to the other replica that registered `name`.
    pub async fn forward(&self, name: Digest, client: impl Serialize) -> Holder {
        let client = serde_json::to_value(client).expect("plain data");
        let holder = match self.store.load(key(name)).await {
            Ok(stored) => match stored.as_deref().and_then(json::decode::<ReplicaAddress>) {
                Some(replica) if replica.owner != self.store.owner() => {
                    self.ask(replica, name, &client).await
                }
                _ => Holder::Nobody,
            },
            Err(_) => self.ask_all(name, &client).await,
        };
        if matches!(holder, Holder::Reached(..)) {
            metrics::passed_connections().increment(1);
        }
        holder
    }

    /// Becomes ready once a replica has stopped answering.
    pub fn watch(&self, replica: ReplicaAddress) -> ReplicaLost {
        self.probes.watch(replica)
    }

    async fn ask(&self, replica: ReplicaAddress, name: Digest, client: &Value) -> Holder {
        match replica.forward(name, client).await {
            Ok(Some(stream)) => Holder::Reached(stream, replica),
            Ok(None) => Holder::Nobody,
            Err(_) if self.store.is_alive(replica.owner).await == Ok(false) => Holder::Nobody,
            Err(error) => {
                tracing::warn!("cannot reach the replica at {replica}: {error}");
                Holder::Unsure
            }
        }
    }

    /// With no store to say who lives, a replica that does not answer counts as dead.
    async fn ask_all(&self, name: Digest, client: &Value) -> Holder {
        let ask =
            |replica: ReplicaAddress| async move { (replica.forward(name, client).await, replica) };
        let mut answers: FuturesUnordered<_> =
            self.membership.others().into_iter().map(ask).collect();
        while let Some((answer, replica)) = answers.next().await {
            if let Ok(Some(stream)) = answer {
                return Holder::Reached(stream, replica);
            }
        }
        Holder::Nobody
    }

    /// The record is removed at the end, or short sessions would pile up in the store.
    async fn keep_published(self: Arc<Self>, name: Digest, ended: CancellationToken) {
        let mut is_new = true;
        while !ended.is_cancelled() {
            let is_published = Box::pin(self.publish(name, is_new)).await.is_some();
            is_new &= !is_published;
            let pause = if is_published { REGISTRATION_REFRESH } else { REGISTRATION_RETRY };
            ended.run_until_cancelled(sleep(pause)).await;
        }
        Box::pin(self.withdraw(name)).await;
    }

    /// A new session takes the name from any other replica, and an old one only keeps what it has.
    async fn publish(&self, name: Digest, is_new: bool) -> Option<()> {
        let bind = async || {
            let host = self.store.local_address().await?.to_string();
            ReplicaListener::bind(&self.store, &self.local, (&host, 0), None).await
        };
        let own = json::encode(&self.listener.get_or_try_init(bind).await.ok()?.address);
        let mut expected = (!is_new).then(|| own.clone());
        loop {
            match self
                .store
                .swap(key(name), expected, Some(own.clone()), REGISTRATION_TTL)
                .await
                .ok()?
            {
                Swap::Found(found) if is_new || found.is_none() => expected = found,
                Swap::Found(_) | Swap::Done => return Some(()),
            }
        }
    }

    async fn withdraw(&self, name: Digest) {
        let Some(listener) = self.listener.get() else { return };
        if self.local.contains(name) {
            return;
        }
        // If this fails, the record expires.
        let own = Some(json::encode(&listener.address));
        let _ = self.store.swap(key(name), own, None, Duration::ZERO).await;
        // The player may have come back while the record was being removed.
        if self.local.contains(name) {
            self.publish(name, false).await;
        }
    }
}

async fn follow_membership(cluster: Weak<Cluster>) {
    while let Some(cluster) = cluster.upgrade() {
        let own = cluster.listener.get().map(|listener| &listener.address);
        // The store logs a failure, and the replicas that are known so far are kept.
        let _ = cluster.membership.refresh(&cluster.store, own).await;
        drop(cluster);
        sleep(MEMBERSHIP_REFRESH).await;
    }
}

fn key(name: Digest) -> Digest {
    Digest::of([b"listing".as_slice(), &name.0])
}

/// Speaks WebSocket to a holder, which keeps the bounds of the messages that are passed on.
pub async fn upgrade(holder: Stream, message_limit: usize) -> io::Result<Box<dyn Peer>> {
    let upgrade = Upgrade { target: PathAndQuery::from_static("/"), headers: HeaderMap::new() };
    let upgraded = websocket::connect(holder, "replica", upgrade, message_limit).await;
    Ok(upgraded.map_err(io::Error::other)?.1)
}

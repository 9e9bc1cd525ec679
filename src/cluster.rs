//! The other processes that may hold a client's session: replicas that share a store, and those
//! that an upgrade has replaced. A connection that lands here is forwarded to its holder.

mod fleet;
mod listener;
mod liveness;
mod membership;
mod predecessors;
mod registration;
mod replica;

use std::{io, sync::Arc};

use http::{HeaderMap, uri::PathAndQuery};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use self::{
    fleet::Fleet,
    listener::{ReplicaListener, Sources},
    liveness::LivenessProbes,
};
pub use self::{
    listener::Credentials,
    liveness::ReplicaLost,
    predecessors::{Predecessor, Predecessors},
    registration::Registration,
    replica::{ForwardRequest, Holder, ReplicaAddress},
};
use crate::{
    config,
    message::{Digest, Upgrade},
    net::{Peer, Ports, Shutdown, Stream, tcp, websocket},
    store::Store,
    telemetry::metrics,
};

pub struct Cluster {
    owner: u128,
    sources: Sources,
    /// There is one only if the store is shared.
    fleet: Option<Arc<Fleet>>,
    /// It is opened at the first upgrade.
    for_successors: OnceCell<ReplicaListener>,
    /// Only successors are told the name under which the admin API is registered.
    admin_name: Digest,
    probes: LivenessProbes,
}

impl Cluster {
    /// Fails if the port of `[fleet]` cannot be bound.
    pub async fn start(
        store: &Store,
        (settings, credentials): (Option<&config::Fleet>, Option<Credentials>),
        predecessors: Predecessors,
        ports: &Ports,
        shutdown: &Shutdown,
    ) -> io::Result<Arc<Self>> {
        let sources =
            Sources { local: Arc::default(), predecessors, clients: shutdown.clients.clone() };
        let mut fleet = None;
        if store.is_shared() {
            fleet = Some(Fleet::start(store, settings, credentials, &sources, ports).await?);
        }
        Ok(Arc::new(Self {
            owner: store.owner(),
            sources,
            fleet,
            for_successors: OnceCell::new(),
            admin_name: Digest(rand::random()),
            probes: LivenessProbes::default(),
        }))
    }

    /// Whether another process may hold a session, or may have held one.
    pub fn has_others(&self) -> bool {
        self.fleet.is_some() || !self.predecessors().0.is_empty()
    }

    pub fn predecessors(&self) -> &Predecessors {
        &self.sources.predecessors
    }

    /// Has connections for `name` that land on other processes forwarded to `accept`, with what they
    /// say of their client. A shared store is told in the background, so no session waits for it.
    pub fn register<Client: DeserializeOwned>(
        &self,
        name: Digest,
        accept: impl Fn(Stream, Client) + Send + Sync + 'static,
    ) -> Registration {
        let registration = self.register_for_successors(name, accept);
        if let Some(fleet) = &self.fleet {
            tokio::spawn(fleet.clone().keep_published(name, registration.ended()));
        }
        registration
    }

    /// Works as [`Cluster::register`] does, and tells no other replica.
    pub fn register_for_successors<Client: DeserializeOwned>(
        &self,
        name: Digest,
        accept: impl Fn(Stream, Client) + Send + Sync + 'static,
    ) -> Registration {
        self.sources.local.add(name, move |stream, client| {
            if let Ok(client) = serde_json::from_value(client) {
                accept(stream, client);
            }
        })
    }

    /// Takes the connections of [`Predecessor::connect_admin`].
    pub fn register_admin(&self, accept: impl Fn(Stream) + Send + Sync + 'static) -> Registration {
        self.register_for_successors(self.admin_name, move |stream, ()| accept(stream))
    }

    /// Connects a client to the other process that registered `name`.
    pub async fn forward(&self, name: Digest, client: impl Serialize) -> Holder {
        let client = serde_json::to_value(client).expect("plain data");
        let holder = match (self.predecessors().forward(name, &client).await, &self.fleet) {
            (Holder::Nobody, Some(fleet)) => fleet.forward(name, &client).await,
            (holder, _) => holder,
        };
        if matches!(holder, Holder::Reached(..)) {
            metrics::passed_connections().increment(1);
        }
        holder
    }

    /// Becomes ready once a process has stopped answering.
    pub fn watch(&self, replica: ReplicaAddress) -> ReplicaLost {
        self.probes.watch(replica)
    }

    /// Returns this process as those that replace it will know it.
    pub async fn listen_for_successors(&self) -> io::Result<Predecessor> {
        let listener = self.for_successors.get_or_try_init(async || {
            let socket = tcp::bind("127.0.0.1", 0).await?;
            let address = (self.owner, "127.0.0.1".into(), socket.local_addr()?.port());
            // A successor asks each of its predecessors itself.
            let sources = Sources { predecessors: Predecessors::default(), ..self.sources.clone() };
            ReplicaListener::start(
                socket,
                address,
                Credentials::for_loopback(),
                sources,
                Ports::default(),
            )
        });
        Ok(Predecessor {
            pid: std::process::id(),
            address: listener.await?.address.clone(),
            admin_name: self.admin_name.0,
            exited: CancellationToken::new(),
        })
    }

    /// A successor that takes the port of `[fleet]` answers there for this process too.
    pub fn fleet_credentials(&self) -> Option<Credentials> {
        self.fleet.as_ref()?.credentials()
    }
}

/// Speaks WebSocket to a holder, which keeps the bounds of the messages that are passed on.
pub async fn upgrade(holder: Stream, message_limit: usize) -> io::Result<Box<dyn Peer>> {
    let upgrade = Upgrade { target: PathAndQuery::from_static("/"), headers: HeaderMap::new() };
    let upgraded = websocket::connect(holder, "replica", upgrade, message_limit).await;
    Ok(upgraded.map_err(io::Error::other)?.1)
}

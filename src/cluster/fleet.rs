//! Replicas that share a store. Each registers there the sessions that it holds.
//!
//! A registration carries its replica's address, certificate and secret, which are all made at the
//! start. So whoever can read the store belongs to the fleet, and there is nothing to configure.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tokio::{net::TcpListener, sync::OnceCell, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    listener::{Credentials, ReplicaListener, Sources},
    membership::Membership,
    replica::{Holder, ReplicaAddress},
};
use crate::{
    config,
    message::Digest,
    net::{Ports, tcp},
    store::{Store, Swap, json},
};

const MEMBERSHIP_REFRESH: Duration = Duration::from_secs(1);
/// A registration outlives a replica that dies by up to this long.
const REGISTRATION_TTL: Duration = Duration::from_secs(180);
const REGISTRATION_REFRESH: Duration = Duration::from_secs(60);
const REGISTRATION_RETRY: Duration = Duration::from_secs(1);

pub struct Fleet {
    store: Store,
    sources: Sources,
    /// It is opened for the first registration, unless the configuration names its address.
    listener: OnceCell<ReplicaListener>,
    membership: Membership,
}

impl Fleet {
    pub async fn start(
        store: &Store,
        settings: Option<&config::Fleet>,
        inherited: Option<Credentials>,
        sources: &Sources,
        ports: &Ports,
    ) -> io::Result<Arc<Self>> {
        let mut listener = None;
        if let Some(config::Fleet { listen, advertise }) = settings {
            let socket = ports.tcp("fleet", &listen.host, listen.port).await?;
            let address = own_address(store, &socket, advertise.as_ref()).await?;
            let credentials = inherited.map_or_else(Credentials::new, Ok)?;
            let (sources, ports) = (sources.clone(), ports.clone());
            listener = Some(ReplicaListener::start(socket, address, credentials, sources, ports)?);
        }
        let fleet = Arc::new(Self {
            store: store.clone(),
            sources: sources.clone(),
            listener: OnceCell::new_with(listener),
            membership: Membership::default(),
        });
        tokio::spawn(follow_membership(Arc::downgrade(&fleet)));
        Ok(fleet)
    }

    pub fn credentials(&self) -> Option<Credentials> {
        Some(self.listener.get()?.credentials.clone())
    }

    pub async fn forward(&self, name: Digest, client: &Value) -> Holder {
        match self.store.load(key(name)).await {
            Ok(stored) => match stored.as_deref().and_then(json::decode::<ReplicaAddress>) {
                Some(replica) if replica.owner != self.store.owner() => {
                    self.ask(replica, name, client).await
                }
                _ => Holder::Nobody,
            },
            Err(_) => self.ask_all(name, client).await,
        }
    }

    async fn ask(&self, replica: ReplicaAddress, name: Digest, client: &Value) -> Holder {
        match replica.forward(name, client).await {
            Ok(holder) => holder,
            Err(_) if self.store.is_alive(replica.owner).await == Ok(false) => Holder::Nobody,
            Err(error) => {
                tracing::warn!("cannot reach the replica at {replica}: {error}");
                Holder::Unsure
            }
        }
    }

    /// With no store to say who lives, a replica that does not answer counts as dead.
    async fn ask_all(&self, name: Digest, client: &Value) -> Holder {
        let ask = |replica: ReplicaAddress| async move { replica.forward(name, client).await };
        let mut answers: FuturesUnordered<_> =
            self.membership.others().into_iter().map(ask).collect();
        while let Some(answer) = answers.next().await {
            if let Ok(holder @ (Holder::Reached(..) | Holder::Released)) = answer {
                return holder;
            }
        }
        Holder::Nobody
    }

    /// The record is removed at the end, or short sessions would pile up in the store.
    pub async fn keep_published(self: Arc<Self>, name: Digest, ended: CancellationToken) {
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
            // This process keeps such a port through an upgrade.
            let (socket, ports) = (tcp::bind(&host, 0).await?, Ports::default());
            let address = own_address(&self.store, &socket, None).await?;
            ReplicaListener::start(
                socket,
                address,
                Credentials::new()?,
                self.sources.clone(),
                ports,
            )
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
        if self.sources.local.contains(name) {
            return;
        }
        // If this fails, the record expires.
        let own = Some(json::encode(&listener.address));
        let _ = self.store.swap(key(name), own, None, Duration::ZERO).await;
        // The player may have come back while the record was being removed.
        if self.sources.local.contains(name) {
            self.publish(name, false).await;
        }
    }
}

async fn follow_membership(fleet: Weak<Fleet>) {
    while let Some(fleet) = fleet.upgrade() {
        let own = fleet.listener.get().map(|listener| &listener.address);
        // The store logs a failure, and the replicas that are known so far are kept.
        let _ = fleet.membership.refresh(&fleet.store, own).await;
        drop(fleet);
        sleep(MEMBERSHIP_REFRESH).await;
    }
}

fn key(name: Digest) -> Digest {
    Digest::of([b"listing".as_slice(), &name.0])
}

/// Returns this replica's id, and the host and port that the others dial.
async fn own_address(
    store: &Store,
    socket: &TcpListener,
    advertise: Option<&config::Endpoint>,
) -> io::Result<(u128, String, u16)> {
    let bound = socket.local_addr()?;
    let (host, port) = match advertise {
        Some(address) => (address.host.clone(), address.port),
        None if bound.ip().is_unspecified() => {
            (store.local_address().await?.to_string(), bound.port())
        }
        None => (bound.ip().to_string(), bound.port()),
    };
    tracing::info!("other replicas reach this one at {host}:{port}");
    Ok((store.owner(), host, port))
}

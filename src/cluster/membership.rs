//! The living replicas. Each remembers the others, so as to find a session while the store is away.

use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::replica::ReplicaAddress;
use crate::{
    message::Digest,
    store::{Store, StoreError, json},
};

/// Once the stored list has expired, each replica adds itself again.
const TTL: Duration = Duration::from_secs(30 * 24 * 3600);

/// The other replicas that lived when the store last answered.
#[derive(Default)]
pub struct Membership(Mutex<Vec<ReplicaAddress>>);

impl Membership {
    pub fn others(&self) -> Vec<ReplicaAddress> {
        self.0.lock().clone()
    }

    /// Removes the dead from the stored list, and adds this replica once it listens.
    pub async fn refresh(
        &self,
        store: &Store,
        own: Option<&ReplicaAddress>,
    ) -> Result<(), StoreError> {
        let key = Digest::of(["replicas"]);
        let stored = store.load(key).await?;
        let listed: Vec<ReplicaAddress> =
            stored.as_deref().and_then(json::decode).unwrap_or_default();
        let alive =
            try_join_all(listed.iter().map(|replica| store.is_alive(replica.owner))).await?;
        let living = listed.iter().zip(alive).filter(|(_, is_alive)| *is_alive);
        let mut living: Vec<_> = living.map(|(replica, _)| replica.clone()).collect();
        living.extend(own.filter(|own| !living.contains(own)).cloned());

        let others: Vec<_> =
            living.iter().filter(|it| it.owner != store.owner()).cloned().collect();
        let before = std::mem::replace(&mut *self.0.lock(), others.clone());
        for replica in others.iter().filter(|replica| !before.contains(replica)) {
            tracing::info!("found the replica at {replica}");
        }
        if living != listed {
            store.swap(key, stored, Some(json::encode(&living)), TTL).await?;
        }
        Ok(())
    }
}

//! The living replicas. Each remembers them, so as to find a session while the store is away.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::try_join_all;

use super::{Card, Fleet};
use crate::{
    message::Digest,
    store::{StoreError, json},
};

const REFRESH: Duration = Duration::from_secs(1);
/// Once it has run out, each replica puts itself back.
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// Goes on until the fleet is dropped.
pub(super) async fn follow(fleet: Weak<Fleet>) {
    while let Some(fleet) = fleet.upgrade() {
        // The store has logged it, and the replicas known so far are kept.
        let _ = fleet.refresh_roster().await;
        drop(fleet);
        tokio::time::sleep(REFRESH).await;
    }
}

impl Fleet {
    /// Strikes the dead from the stored roster, and adds this replica once it has a door.
    async fn refresh_roster(&self) -> Result<(), StoreError> {
        let key = Digest::of(["replicas"]);
        let stored = self.store.load(key).await?;
        let listed: Vec<Card> = stored.as_deref().and_then(json::decode).unwrap_or_default();
        let alive = try_join_all(listed.iter().map(|card| self.store.is_alive(card.owner))).await?;
        let living = listed.iter().zip(alive).filter(|(_, is_alive)| *is_alive);
        let mut living: Vec<_> = living.map(|(card, _)| card.clone()).collect();
        let own = self.door.get().map(|door| &door.card);
        living.extend(own.filter(|own| !living.contains(own)).cloned());
        self.remember(&living);
        if living != listed {
            self.store.swap(key, stored, Some(json::encode(&living)), LIFETIME).await?;
        }
        Ok(())
    }

    fn remember(&self, living: &[Card]) {
        let others: Arc<[Card]> =
            living.iter().filter(|card| card.owner != self.store.owner()).cloned().collect();
        let before = std::mem::replace(&mut *self.others.lock(), others.clone());
        for card in others.iter().filter(|card| !before.contains(card)) {
            tracing::info!("found the replica at {card}");
        }
    }
}

//! What this replica holds, as it knows it and as it tells the others.

use std::{collections::HashMap, error::Error, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Fleet, Visitor};
use crate::{
    message::Digest,
    store::{Swap, json},
    transport::Stream,
};

/// A listing is left to expire, since its replica turns away visitors to what it no longer holds.
const LIFETIME: Duration = Duration::from_secs(180);
const REFRESH: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(1);

/// Takes over a connection from another replica.
type Host = Arc<dyn Fn(Stream, Visitor) + Send + Sync>;

/// One name can be held several times, as by a player on two devices.
#[derive(Default)]
pub(super) struct Holdings(Mutex<HashMap<Digest, (Host, usize)>>);

/// Visitors are let in until it is dropped.
pub struct Listing {
    name: Digest,
    holdings: Arc<Holdings>,
    _publisher: AbortOnDropHandle<()>,
}

impl Fleet {
    /// Has connections for `name` that land on other replicas passed to `host`. The store is told in
    /// the background, so the session never waits for it.
    pub fn list(
        self: &Arc<Self>,
        name: Digest,
        host: impl Fn(Stream, Visitor) + Send + Sync + 'static,
    ) -> Listing {
        self.holdings.0.lock().entry(name).or_insert((Arc::new(host), 0)).1 += 1;
        let publisher = tokio::spawn(self.clone().keep_published(name));
        Listing {
            name,
            holdings: self.holdings.clone(),
            _publisher: AbortOnDropHandle::new(publisher),
        }
    }

    async fn keep_published(self: Arc<Self>, name: Digest) {
        let mut is_newest = true;
        loop {
            let published = Box::pin(self.publish(name, is_newest)).await.is_ok();
            is_newest &= !published;
            sleep(if published { REFRESH } else { RETRY }).await;
        }
    }

    /// A new session takes the name from any other replica. An old one only keeps what it has.
    async fn publish(
        &self,
        name: Digest,
        is_newest: bool,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let card = json::encode(&self.door().await?.card);
        let mut expected = (!is_newest).then(|| card.clone());
        loop {
            match self.store.swap(key(name), expected, Some(card.clone()), LIFETIME).await? {
                Swap::Found(found) if is_newest || found.is_none() => expected = found,
                Swap::Found(_) | Swap::Done => return Ok(()),
            }
        }
    }
}

impl Holdings {
    pub fn host(&self, name: &Digest) -> Option<Host> {
        self.0.lock().get(name).map(|(host, _)| host.clone())
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut table = self.holdings.0.lock();
        match table.get_mut(&self.name) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(table.remove(&self.name)),
        }
    }
}

pub(super) fn key(name: Digest) -> Digest {
    Digest::of([b"listing".as_slice(), &name.0])
}

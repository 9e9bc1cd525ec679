//! Sidecars that share a store. Each lists there the sessions that it holds, and a connection that
//! lands on another is passed to it.
//!
//! A listing carries its holder's address, certificate and secret, all made at start. So whoever
//! can read the store belongs to the fleet, and there is nothing to configure.

mod door;
mod listing;

use std::{sync::Arc, time::Duration};

use metrics::counter;
use serde::{Deserialize, Serialize};
use tokio::{sync::OnceCell, time::timeout};

pub use self::listing::Listing;
use self::{
    door::{Card, Door},
    listing::Holdings,
};
use super::{Client, StartError};
use crate::{config, message::Digest, store::Store, transport::Stream};

/// Replicas are close to one another, and a player is waiting.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Fleet {
    store: Store,
    holdings: Arc<Holdings>,
    /// Opened for the first listing, unless the file names its address.
    door: OnceCell<Door>,
}

/// The connection that is passed on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Visitor {
    pub client: Client,
    /// It is an edge with a client certificate.
    pub is_certified: bool,
    /// It is a link over UDP, so packets can be lost before they reach the replica in between.
    pub lossy: bool,
}

pub enum Holder {
    Reached(Stream),
    /// No other living replica holds the session.
    Nobody,
    /// The store or the holder does not answer just now.
    Unsure,
}

impl Fleet {
    /// `None` unless the store is shared.
    pub async fn start(
        store: &Store,
        settings: Option<&config::Fleet>,
    ) -> Result<Option<Arc<Self>>, StartError> {
        let fleet = Self { store: store.clone(), holdings: Arc::default(), door: OnceCell::new() };
        if let Some(config::Fleet { listen, advertise }) = settings {
            let door = Door::open(&fleet, (&listen.host, listen.port), advertise.as_ref()).await;
            let _ = fleet
                .door
                .set(door.map_err(|cause| StartError::Listen { endpoint: listen.clone(), cause })?);
        }
        Ok(store.is_shared().then(|| Arc::new(fleet)))
    }

    /// Connects a visitor to the other replica that listed `name`.
    pub async fn pass(&self, name: Digest, visitor: Visitor) -> Holder {
        let card = match self.store.load(listing::key(name)).await {
            Ok(listed) => listed.and_then(|bytes| Card::decode(&bytes)),
            Err(_) => return Holder::Unsure,
        };
        let Some(card) = card.filter(|card| card.owner != self.store.owner()) else {
            return Holder::Nobody;
        };
        match timeout(DIAL_TIMEOUT, card.knock(name, visitor))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(Some(stream)) => {
                counter!("tideover_passed_connections_total").increment(1);
                Holder::Reached(stream)
            }
            Ok(None) => Holder::Nobody,
            Err(_) if self.store.is_alive(card.owner).await == Ok(false) => Holder::Nobody,
            Err(error) => {
                tracing::warn!("cannot reach the replica at {}:{}: {error}", card.host, card.port);
                Holder::Unsure
            }
        }
    }

    async fn door(&self) -> std::io::Result<&Door> {
        let open = async || {
            Door::open(self, (&self.store.local_address().await?.to_string(), 0), None).await
        };
        self.door.get_or_try_init(open).await
    }
}

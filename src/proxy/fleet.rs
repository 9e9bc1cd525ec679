//! Sidecars that share a store. Each lists there the sessions that it holds, and a connection that
//! lands on another is passed to it.
//!
//! A listing carries its holder's address, certificate and secret, all made at start. So whoever
//! can read the store belongs to the fleet, and there is nothing to configure.

mod door;
mod listing;
mod roster;
mod silence;

use std::{collections::HashMap, io, sync::Arc};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    future::{BoxFuture, WeakShared},
    stream::FuturesUnordered,
};
use http::{HeaderMap, uri::PathAndQuery};
use metrics::counter;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

pub use self::{door::Knock, listing::Listing, silence::Silence};
use self::{
    door::{Card, Door},
    listing::Holdings,
};
use super::{Client, StartError};
use crate::{
    config,
    message::{Digest, Upgrade},
    store::{Store, json},
    transport::{Peer, Stream, websocket},
};

pub struct Fleet {
    store: Store,
    holdings: Arc<Holdings>,
    /// Opened for the first listing, unless the file names its address.
    door: OnceCell<Door>,
    /// The replicas that lived when the store last answered.
    others: Mutex<Arc<[Card]>>,
    /// The replicas that clients have been passed to, by their owner.
    watched: Mutex<HashMap<u128, WeakShared<BoxFuture<'static, ()>>>>,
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
    Reached(Stream, Card),
    /// No other living replica holds the session.
    Nobody,
    /// The holder does not answer just now.
    Unsure,
}

impl Fleet {
    /// `None` unless the store is shared.
    pub async fn start(
        store: &Store,
        settings: Option<&config::Fleet>,
    ) -> Result<Option<Arc<Self>>, StartError> {
        if !store.is_shared() {
            return Ok(None);
        }
        let (holdings, door, others, watched) = Default::default();
        let fleet = Arc::new(Self { store: store.clone(), holdings, door, others, watched });
        if let Some(config::Fleet { listen, advertise }) = settings {
            let open = || Door::open(&fleet, (&listen.host, listen.port), advertise.as_ref());
            let opened = fleet.door.get_or_try_init(open).await;
            opened.map_err(|cause| StartError::Listen { endpoint: listen.clone(), cause })?;
        }
        tokio::spawn(roster::follow(Arc::downgrade(&fleet)));
        Ok(Some(fleet))
    }

    /// Connects a visitor to the other replica that listed `name`.
    pub async fn pass(&self, name: Digest, visitor: Visitor) -> Holder {
        let holder = match self.store.load(listing::key(name)).await {
            Ok(listed) => self.ask_listed(listed, name, visitor).await,
            Err(_) => self.ask_all(name, visitor).await,
        };
        if matches!(holder, Holder::Reached(..)) {
            counter!("tideover_passed_connections_total").increment(1);
        }
        holder
    }

    async fn ask_listed(&self, listed: Option<Bytes>, name: Digest, visitor: Visitor) -> Holder {
        let card = listed.as_deref().and_then(json::decode::<Card>);
        let Some(card) = card.filter(|card| card.owner != self.store.owner()) else {
            return Holder::Nobody;
        };
        match card.knock(name, visitor).await {
            Ok(Some(stream)) => Holder::Reached(stream, card),
            Ok(None) => Holder::Nobody,
            Err(_) if self.store.is_alive(card.owner).await == Ok(false) => Holder::Nobody,
            Err(error) => {
                tracing::warn!("cannot reach the replica at {card}: {error}");
                Holder::Unsure
            }
        }
    }

    /// With no store to say who lives, a replica that does not answer counts as dead.
    async fn ask_all(&self, name: Digest, visitor: Visitor) -> Holder {
        let others = self.others.lock().to_vec();
        let knock = |card: Card| async move { (card.knock(name, visitor).await, card) };
        let mut answers: FuturesUnordered<_> = others.into_iter().map(knock).collect();
        while let Some((answer, card)) = answers.next().await {
            if let Ok(Some(stream)) = answer {
                return Holder::Reached(stream, card);
            }
        }
        Holder::Nobody
    }

    async fn door(&self) -> io::Result<&Door> {
        let open = async || {
            Door::open(self, (&self.store.local_address().await?.to_string(), 0), None).await
        };
        self.door.get_or_try_init(open).await
    }
}

/// Speaks WebSocket to a holder, which keeps the bounds of the messages that are passed on.
pub async fn upgrade(holder: Stream, message_limit: usize) -> io::Result<Box<dyn Peer>> {
    let upgrade = Upgrade { target: PathAndQuery::from_static("/"), headers: HeaderMap::new() };
    let upgraded = websocket::connect(holder, "replica", upgrade, message_limit).await;
    Ok(upgraded.map_err(io::Error::other)?.1)
}

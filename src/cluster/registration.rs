//! The sessions in this process that take connections from the others.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::{message::Digest, net::Stream};

/// Takes over a connection from another replica.
type Accept = Arc<dyn Fn(Stream, Value) + Send + Sync>;

#[derive(Clone)]
pub enum Listing {
    Held(Accept),
    /// The token is cancelled once another process has been told so.
    Released(CancellationToken),
}

/// Each name has a count, since a player on two devices registers the same name twice.
#[derive(Default)]
pub struct LocalSessions(Mutex<HashMap<Digest, (Listing, usize)>>);

/// Forwarded connections are taken until this is dropped.
pub struct Registration {
    name: Digest,
    sessions: Arc<LocalSessions>,
    ended: CancellationToken,
}

impl LocalSessions {
    pub fn add(
        self: &Arc<Self>,
        name: Digest,
        accept: impl Fn(Stream, Value) + Send + Sync + 'static,
    ) -> Registration {
        self.0.lock().entry(name).or_insert((Listing::Held(Arc::new(accept)), 0)).1 += 1;
        Registration { name, sessions: self.clone(), ended: CancellationToken::new() }
    }

    pub fn get(&self, name: Digest) -> Option<Listing> {
        self.0.lock().get(&name).map(|(listing, _)| listing.clone())
    }

    pub fn contains(&self, name: Digest) -> bool {
        self.0.lock().contains_key(&name)
    }
}

impl Registration {
    /// From now on, a process that asks hears that the session ended with nothing under way. The
    /// token is cancelled once one has.
    pub fn release(&self) -> CancellationToken {
        let asked = CancellationToken::new();
        if let Some((listing, _)) = self.sessions.0.lock().get_mut(&self.name) {
            *listing = Listing::Released(asked.clone());
        }
        asked
    }

    pub(super) fn ended(&self) -> CancellationToken {
        self.ended.clone()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut table = self.sessions.0.lock();
        match table.get_mut(&self.name) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(table.remove(&self.name)),
        }
        self.ended.cancel();
    }
}

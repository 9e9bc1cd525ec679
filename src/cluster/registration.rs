//! The sessions on this replica that take connections from the others.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::{message::Digest, net::Stream};

/// Takes over a connection from another replica.
type Accept = Arc<dyn Fn(Stream, Value) + Send + Sync>;

/// Each name has a count, since a player on two devices registers the same name twice.
#[derive(Default)]
pub struct LocalSessions(Mutex<HashMap<Digest, (Accept, usize)>>);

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
        self.0.lock().entry(name).or_insert((Arc::new(accept), 0)).1 += 1;
        Registration { name, sessions: self.clone(), ended: CancellationToken::new() }
    }

    pub fn get(&self, name: Digest) -> Option<Accept> {
        self.0.lock().get(&name).map(|(accept, _)| accept.clone())
    }

    pub fn contains(&self, name: Digest) -> bool {
        self.0.lock().contains_key(&name)
    }
}

impl Registration {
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

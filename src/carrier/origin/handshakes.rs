//! Lets carriers in to shake hands, at a pace that lets them finish and keeps the links going.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    task::yield_now,
    time::sleep,
};

/// Enough for as many handshakes as one core can compute, over a slow round trip.
const MAX_HANDSHAKES: usize = 1024;
/// A handshake that has taken longer gives its place to a newcomer who finds none.
const GRACE: Duration = Duration::from_secs(2);

pub struct HandshakeLimiter {
    places: Arc<Semaphore>,
    crowded: Arc<Notify>,
}

/// One handshake's place, given back on drop.
pub struct HandshakePermit {
    _place: OwnedSemaphorePermit,
    crowded: Arc<Notify>,
}

impl HandshakeLimiter {
    pub fn new() -> Self {
        Self { places: Arc::new(Semaphore::new(MAX_HANDSHAKES)), crowded: Arc::default() }
    }

    pub fn in_progress(&self) -> usize {
        MAX_HANDSHAKES - self.places.available_permits()
    }

    pub async fn acquire(&self) -> HandshakePermit {
        // After a stall of the origin's own, every edge is dialling. Its old carrier answers it far
        // more cheaply, and so gets a turn before each handshake.
        yield_now().await;
        if self.in_progress() == MAX_HANDSHAKES {
            self.crowded.notify_one();
        }
        let place = self.places.clone().acquire_owned().await.expect("it is never closed");
        HandshakePermit { _place: place, crowded: self.crowded.clone() }
    }
}

impl HandshakePermit {
    /// Gives `None` if the handshake had to make way. The oldest goes first.
    pub async fn run<T>(self, handshake: impl Future<Output = T>) -> Option<T> {
        let ousted = async {
            sleep(GRACE).await;
            self.crowded.notified().await;
        };
        tokio::select! {
            outcome = handshake => Some(outcome),
            () = ousted => None,
        }
    }
}

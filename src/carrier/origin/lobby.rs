//! Lets carriers in to shake hands, at a pace that lets them finish and keeps the links going.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    task::yield_now,
    time::sleep,
};

/// Enough for as many handshakes as one core can compute, over a slow round trip.
const PLACES: usize = 1024;
/// A handshake that has taken longer gives its place to a newcomer who finds none.
const GRACE: Duration = Duration::from_secs(2);

pub struct Lobby {
    places: Arc<Semaphore>,
    crowded: Arc<Notify>,
}

/// One handshake's place, given back on drop.
pub struct Guest {
    _place: OwnedSemaphorePermit,
    crowded: Arc<Notify>,
}

impl Lobby {
    pub fn new() -> Self {
        Self { places: Arc::new(Semaphore::new(PLACES)), crowded: Arc::default() }
    }

    pub fn guests(&self) -> usize {
        PLACES - self.places.available_permits()
    }

    pub async fn enter(&self) -> Guest {
        // After a stall of the origin's own, every edge is dialling. Its old carrier answers it far
        // more cheaply, and so gets a turn before each handshake.
        yield_now().await;
        if self.guests() == PLACES {
            self.crowded.notify_one();
        }
        let place = self.places.clone().acquire_owned().await.expect("it is never closed");
        Guest { _place: place, crowded: self.crowded.clone() }
    }
}

impl Guest {
    /// Gives `None` if the handshake had to make way. The oldest goes first.
    pub async fn stay_for<T>(self, handshake: impl Future<Output = T>) -> Option<T> {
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

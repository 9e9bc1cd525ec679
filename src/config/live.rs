//! A value that a reload replaces.

use std::sync::Arc;

use futures_util::{Stream, stream};
use tokio::sync::watch;

/// All clones of a `Live` see the same value.
pub struct Live<T>(watch::Sender<Arc<T>>);

impl<T> Live<T> {
    pub fn new(value: Arc<T>) -> Self {
        Self(watch::Sender::new(value))
    }

    pub fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    pub fn set(&self, value: Arc<T>) {
        self.0.send_replace(value);
    }

    /// The values that are set from now on. A slow reader skips to the latest.
    pub fn changes(&self) -> impl Stream<Item = Arc<T>> + use<T> {
        stream::unfold(self.0.subscribe(), |mut receiver| async {
            receiver.changed().await.ok()?;
            let value = receiver.borrow_and_update().clone();
            Some((value, receiver))
        })
    }
}

impl<T> Clone for Live<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

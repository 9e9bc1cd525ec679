//! One session's dealings with the store.

use std::{
    collections::BTreeMap,
    task::{Context, Poll},
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};

use crate::{
    message::{Claim, ClaimResult, Digest, Settlement},
    session::CallKey,
    store::Store,
};

pub(super) struct Records {
    store: Store,
    asked: FuturesUnordered<BoxFuture<'static, (CallKey, Claim, ClaimResult)>>,
    /// Settled as unknown if the session dies first, so that no duplicate waits on them for ever.
    won: BTreeMap<Digest, Claim>,
}

impl Records {
    pub fn new(store: Store) -> Self {
        Self { store, asked: FuturesUnordered::new(), won: BTreeMap::new() }
    }

    pub fn claim(&mut self, call: CallKey, claim: Claim) {
        let store = self.store.clone();
        self.asked.push(Box::pin(async move { (call, claim, store.claim(claim).await) }));
    }

    pub fn wait(&mut self, call: CallKey, claim: Claim) {
        let store = self.store.clone();
        self.asked.push(Box::pin(async move { (call, claim, store.wait(claim).await) }));
    }

    pub fn settle(&mut self, claim: Claim, settlement: Settlement) {
        self.won.remove(&claim.key);
        self.store.settle(claim, settlement);
    }

    pub fn poll_result(&mut self, cx: &mut Context<'_>) -> Option<(CallKey, Claim, ClaimResult)> {
        let Poll::Ready(Some((call, claim, result))) = self.asked.poll_next_unpin(cx) else {
            return None;
        };
        if result == ClaimResult::Won {
            self.won.insert(claim.key, claim);
        }
        Some((call, claim, result))
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        self.won.values().for_each(|&claim| self.store.settle(claim, Settlement::Unknown));
    }
}

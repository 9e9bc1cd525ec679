//! What a session waits for besides its peers: the store, a new server connection, a held session.

use std::{
    collections::BTreeMap,
    task::{Context, Poll},
    time::SystemTime,
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use http::StatusCode;

use super::{forward::ReplicaConnection, mailbox::ResumeSlot};
use crate::{
    host::StoreReply,
    limits::Account,
    message::{Claim, ClaimResult, Digest, Settlement},
    session::{Action, SequenceCheck, SequenceUpdate},
    store::Store,
    upstream::ServerConnection,
};

pub(super) enum Completion {
    Store(StoreReply),
    Dialled(Result<ServerConnection, StatusCode>),
    Searched(Option<ResumeSlot>),
    /// Another replica holds the session that was searched for.
    FoundElsewhere(ReplicaConnection),
    /// That replica has stopped answering.
    HolderLost,
}

pub(super) struct Jobs {
    store: Store,
    running: FuturesUnordered<BoxFuture<'static, Completion>>,
    /// These are settled as unknown if the session dies first, so that no duplicate waits for ever.
    won: BTreeMap<Digest, Claim>,
}

impl Jobs {
    pub fn new(store: Store) -> Self {
        Self { store, running: FuturesUnordered::new(), won: BTreeMap::new() }
    }

    pub fn charge_to(&mut self, account: Account) {
        self.store = self.store.charged_to(account);
    }

    pub fn start(&mut self, job: impl Future<Output = Completion> + Send + 'static) {
        self.running.push(Box::pin(job));
    }

    /// Carries out an action if it is for the store.
    pub fn ask_store(&mut self, action: Action) {
        let store = self.store.clone();
        let reply = |call, claim, result| Completion::Store(StoreReply::Claim(call, claim, result));
        match action {
            Action::Claim(call, claim) => {
                self.start(async move { reply(call, claim, store.claim(claim).await) });
            }
            Action::LookUp(call, claim) => {
                self.start(async move { reply(call, claim, store.look_up(claim).await) });
            }
            Action::Wait(call, claim) => {
                self.start(async move { reply(call, claim, store.wait(claim).await) });
            }
            Action::Delivery(claim, delivery) => store.note_delivery(claim, delivery),
            Action::Settle(claim, settlement) => {
                self.won.remove(&claim.key);
                store.settle(claim, settlement);
            }
            Action::Sequence(update) => self.start(async move {
                Completion::Store(StoreReply::Sequence(update_sequence(&store, &update).await))
            }),
            _ => {}
        }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Option<Completion> {
        let Poll::Ready(Some(completion)) = self.running.poll_next_unpin(cx) else { return None };
        if let Completion::Store(StoreReply::Claim(_, claim, ClaimResult::Won)) = &completion {
            self.won.insert(claim.key, *claim);
        }
        Some(completion)
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        for &claim in self.won.values() {
            self.store.settle(claim, Settlement::Unknown);
        }
    }
}

async fn update_sequence(store: &Store, update: &SequenceUpdate) -> Option<Vec<SequenceCheck>> {
    let apply = |stored| {
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (record, checks) = update.apply(stored, unix_time);
        (Some(record), checks)
    };
    store.update(update.key, SequenceUpdate::LIFETIME, apply).await.ok()
}

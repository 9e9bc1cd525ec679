//! What a session's task waits for besides its peers: the store, a new server connection, a seat.

use std::{
    collections::{BTreeMap, VecDeque},
    task::{Context, Poll},
    time::SystemTime,
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use http::StatusCode;

use super::{elsewhere::Passage, seats::Vacancy};
use crate::{
    limits::Account,
    message::{Claim, ClaimResult, Digest, Settlement},
    session::{Action, CallKey, LedgerUpdate, Ticket},
    store::Store,
    transport::Peer,
};

pub(super) enum News {
    Claim(CallKey, Claim, ClaimResult),
    Ledger(Option<Vec<Ticket>>),
    Dialled(Result<Box<dyn Peer>, StatusCode>),
    Seat(Option<Vacancy>),
    /// The seat is vacant on another replica, which this leads to.
    SeatElsewhere(Passage),
    /// That replica has stopped answering.
    HolderGone,
}

pub(super) struct Errands {
    store: Store,
    running: FuturesUnordered<BoxFuture<'static, News>>,
    /// Claims in the order that they were made, with their news once it has come. They are heard in
    /// that order, so that rate limits and guards meet requests as the client sent them.
    claims: VecDeque<(CallKey, Option<News>)>,
    /// Settled as unknown if the session dies first, so that no duplicate waits on them for ever.
    won: BTreeMap<Digest, Claim>,
}

impl Errands {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            running: FuturesUnordered::new(),
            claims: VecDeque::new(),
            won: BTreeMap::new(),
        }
    }

    pub fn charge_to(&mut self, account: Account) {
        self.store = self.store.charged_to(account);
    }

    pub fn start(&mut self, errand: impl Future<Output = News> + Send + 'static) {
        self.running.push(Box::pin(errand));
    }

    /// Carries out an action that is for the store, and hands back any other.
    pub fn take_on(&mut self, action: Action) -> Option<Action> {
        let store = self.store.clone();
        match action {
            Action::Claim(call, claim) => {
                self.claims.push_back((call, None));
                self.start(async move { News::Claim(call, claim, store.claim(claim).await) });
            }
            Action::LookUp(call, claim) => {
                self.claims.push_back((call, None));
                self.start(async move { News::Claim(call, claim, store.look_up(claim).await) });
            }
            Action::Delivery(claim, delivery) => store.note_delivery(claim, delivery),
            Action::Wait(call, claim) => {
                self.start(async move { News::Claim(call, claim, store.wait(claim).await) });
            }
            Action::Settle(claim, settlement) => {
                self.won.remove(&claim.key);
                store.settle(claim, settlement);
            }
            Action::Ledger(update) => {
                self.start(async move { News::Ledger(swap_in(&store, &update).await) });
            }
            other => return Some(other),
        }
        None
    }

    pub fn poll_news(&mut self, cx: &mut Context<'_>) -> Option<News> {
        loop {
            if let Some((_, news)) = self.claims.pop_front_if(|(_, news)| news.is_some()) {
                return news;
            }
            let Poll::Ready(Some(news)) = self.running.poll_next_unpin(cx) else { return None };
            let News::Claim(call, claim, result) = &news else { return Some(news) };
            if *result == ClaimResult::Won {
                self.won.insert(claim.key, *claim);
            }
            match self.claims.iter_mut().find(|(key, news)| key == call && news.is_none()) {
                Some((_, place)) => *place = Some(news),
                None => return Some(news),
            }
        }
    }
}

impl Drop for Errands {
    fn drop(&mut self) {
        self.won.values().for_each(|&claim| self.store.settle(claim, Settlement::Unknown));
    }
}

async fn swap_in(store: &Store, update: &LedgerUpdate) -> Option<Vec<Ticket>> {
    let apply = |stored| {
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (record, tickets) = update.apply(stored, unix_time);
        (Some(record), tickets)
    };
    store.update(update.key, LedgerUpdate::LIFETIME, apply).await.ok()
}

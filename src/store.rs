//! Records that outlive a session.
//!
//! A backend only loads values and compares-and-swaps them, with expiry. Claims, their owners and
//! waiting are built once, on top of that.

mod backend;
mod change;
mod claims;
mod deliveries;
mod health;
mod held;
pub mod json;
mod memory;
mod owner;
mod pending;
mod quota;
mod record;
mod redis;
mod sqlite;
mod values;

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

pub use self::change::{StoreError, Swap};
use self::{
    backend::Backend,
    claims::Claims,
    memory::InMemory,
    values::{UPDATE_TRIES, Values},
};
use crate::{
    limits::{Account, Memory},
    message::{Claim, ClaimResult, Delivery, Digest, Settlement},
};

/// A handle to the process's store. Clones share it.
#[derive(Clone)]
pub struct Store {
    values: Values,
    claims: Arc<Claims>,
    /// Until this is cancelled, the handle answers as if the store were down.
    unlocked: Option<CancellationToken>,
}

impl Store {
    /// Keeps up to `limit` bytes of records, until the process ends.
    pub fn memory(limit: u64) -> Self {
        Self::new(Backend::Memory(InMemory::new(limit)))
    }

    /// Keeps up to `limit` bytes of records in `folder`, which is made when it is first needed.
    pub fn sqlite(folder: &std::path::Path, limit: u64) -> Result<Self, StoreError> {
        Ok(Self::new(Backend::Sqlite(sqlite::Sqlite::open(folder, limit)?)))
    }

    /// Connects in the background, and again whenever it has to.
    pub fn redis(url: &str) -> Result<Self, StoreError> {
        let store = Self::new(Backend::Redis(redis::Redis::connect(url)?));
        store.await_first_write();
        Ok(store)
    }

    pub fn check_redis_url(url: &str) -> Result<(), StoreError> {
        redis::parse(url).map(drop)
    }

    fn new(backend: Backend) -> Self {
        let values = Values::new(backend);
        Self { claims: Arc::new(Claims::new(values.clone())), values, unlocked: None }
    }

    /// Counts what the store keeps in this process against `memory`.
    pub fn within(self, memory: &Arc<Memory>) -> Self {
        self.values.count_against(memory);
        self
    }

    /// Changes the limit of a store in memory. No record is dropped for it.
    pub fn resize(&self, limit: u64) {
        if let Some(records) = self.values.backend().in_memory() {
            records.resize(limit);
        }
    }

    /// A handle whose writes count against a client's share of the store. Past that share they fail
    /// with [`StoreError::Full`].
    pub fn charged_to(&self, account: Account) -> Self {
        Self { values: self.values.charged_to(Some(account)), ..self.clone() }
    }

    /// A handle that finds the store unavailable until `unlocked` is cancelled.
    pub fn locked_until(&self, unlocked: CancellationToken) -> Self {
        Self { unlocked: Some(unlocked), ..self.clone() }
    }

    pub fn is_locked(&self) -> bool {
        self.unlocked.as_ref().is_some_and(|unlocked| !unlocked.is_cancelled())
    }

    fn unlocked_values(&self) -> Result<&Values, StoreError> {
        if self.is_locked() {
            return Err(StoreError::unavailable("it has not confirmed the proxy's name"));
        }
        Ok(&self.values)
    }

    /// Finds out now, and not at the first purchase, whether a folder can be written.
    pub fn verify(&self) {
        if let Backend::Sqlite(sqlite) = self.values.backend()
            && !sqlite.looks_writable()
        {
            self.await_first_write();
        }
    }

    /// The liveness record is the write that is tried, once a second, and its failure is logged.
    fn await_first_write(&self) {
        self.values.health().await_first_write();
        self.claims.start_upkeep();
    }

    /// Waits until a folder has been made for the first record. Other stores exist from the start.
    pub async fn created(&self) {
        if let Backend::Sqlite(sqlite) = self.values.backend() {
            sqlite.created.wait().await;
        }
    }

    /// Whether sidecars on other machines can see these records.
    pub fn is_shared(&self) -> bool {
        self.values.backend().is_shared()
    }

    /// This machine's address on the way to a shared store, where its other users can reach it too.
    pub async fn local_address(&self) -> io::Result<IpAddr> {
        match self.values.backend() {
            Backend::Redis(redis) => redis.local_address().await,
            _ => Err(io::Error::other("the store is not shared")),
        }
    }

    /// This is false until the store has proved writable, so that a wrong setting stops a rollout. A
    /// later outage does not count: it would take every replica out, and most traffic needs no store.
    pub fn is_ready(&self) -> bool {
        self.values.health().is_ready()
    }

    /// Why requests that need the store are refused at present, if they are.
    pub fn fault(&self) -> Option<String> {
        let is_full = self.values.backend().space().is_nearly_full();
        self.values.health().fault().or_else(|| is_full.then(|| StoreError::Full.to_string()))
    }

    /// Whether there is room for values that no request needs.
    pub fn has_spare_room(&self) -> bool {
        self.values.backend().space().has_spare_room()
    }

    /// Names this process to the store's other users.
    pub fn owner(&self) -> u128 {
        self.claims.owner()
    }

    pub async fn is_alive(&self, owner: u128) -> Result<bool, StoreError> {
        owner::is_alive(&self.values, owner).await
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        self.unlocked_values()?.load(key).await
    }

    /// Replaces the value if it is `expected`. `None` stands for no value, and `new` lasts for `ttl`.
    pub async fn swap(
        &self,
        key: Digest,
        expected: Option<Bytes>,
        new: Option<Bytes>,
        ttl: Duration,
    ) -> Result<Swap, StoreError> {
        self.unlocked_values()?.swap(key, expected, new, ttl).await
    }

    /// Swaps in what `change` makes of the value, and asks it again if another was quicker.
    pub async fn update<T>(
        &self,
        key: Digest,
        ttl: Duration,
        change: impl Fn(Option<Bytes>) -> (Option<Bytes>, T),
    ) -> Result<T, StoreError> {
        let mut stored = self.load(key).await?;
        for _ in 0..UPDATE_TRIES {
            let (new, result) = change(stored.clone());
            match self.swap(key, stored, new, ttl).await? {
                Swap::Done => return Ok(result),
                Swap::Found(other) => stored = other,
            }
        }
        Err(StoreError::unavailable("too many writers of one value"))
    }

    /// Asks for the right to run a request. Dropping the future leaves nothing claimed.
    pub async fn claim(&self, claim: Claim) -> ClaimResult {
        let Ok(values) = self.unlocked_values() else { return ClaimResult::Unavailable };
        self.claims.claim(values, claim).await
    }

    /// Answers as [`claim`](Self::claim) would, but writes nothing. A key that is free is `Absent`.
    pub async fn look_up(&self, claim: Claim) -> ClaimResult {
        let Ok(values) = self.unlocked_values() else { return ClaimResult::Unavailable };
        self.claims.look_up(values, claim).await
    }

    /// Answers as [`look_up`](Self::look_up) does, but waits while the request runs elsewhere.
    pub async fn wait(&self, claim: Claim) -> ClaimResult {
        self.claims.wait(&self.values, claim).await
    }

    /// Ends a claim that was won. It is written in the background, however many tries that takes.
    pub fn settle(&self, claim: Claim, settlement: Settlement) {
        self.claims.settle(&self.values, claim, settlement);
    }

    /// Notes in a settled record whether its reply has reached the client.
    pub fn note_delivery(&self, claim: Claim, delivery: Delivery) {
        self.claims.note_delivery(&self.values, claim, delivery);
    }

    /// Waits until every settlement has been written. Call it before exiting, under a deadline.
    pub async fn flush(&self) {
        self.claims.flush().await;
    }
}

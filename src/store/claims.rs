//! The right to run a request: claimed before it is written, and settled with its result.

use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::time::{sleep, timeout};

use super::{
    Store, StoreError, Swap,
    deliveries::{self, unix_time},
    held::{Held, Phase, Rival},
    owner::LEASE,
    record::Record,
};
use crate::message::{Claim, ClaimResult, Delivery, Settlement};

/// Another process cannot wake us, so its claims are polled, at first often.
const FIRST_POLL: Duration = Duration::from_millis(2);
const LAST_POLL: Duration = Duration::from_millis(100);
const SETTLE_RETRY: Duration = Duration::from_millis(100);
/// A release leaves a mark for this long. The mark stops a claim that timed out on its way to the
/// backend from landing afterwards, with nobody to settle it.
const RELEASE_MARK: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Access {
    Read,
    Claim,
}

impl Store {
    /// Asks for the right to run a request. Dropping the future leaves nothing claimed.
    pub async fn claim(&self, claim: Claim) -> ClaimResult {
        self.ask(claim, Access::Claim).await.unwrap_or(ClaimResult::Running)
    }

    /// As [`claim`](Self::claim), but writes nothing. A key that is free is `Absent`.
    pub async fn look_up(&self, claim: Claim) -> ClaimResult {
        self.ask(claim, Access::Read).await.unwrap_or(ClaimResult::Running)
    }

    /// As [`look_up`](Self::look_up), but waits while the request runs elsewhere.
    pub async fn wait(&self, claim: Claim) -> ClaimResult {
        let mut pause = FIRST_POLL;
        loop {
            match self.ask(claim, Access::Read).await {
                Ok(ClaimResult::Running) => {
                    sleep(pause).await;
                    pause = LAST_POLL.min(pause * 2);
                }
                Ok(result) => return result,
                Err(mut rival) => {
                    let _ = rival.phase.wait_for(|phase| *phase != Phase::Running).await;
                    if let Some(result) = rival.result(&claim) {
                        return result;
                    }
                }
            }
        }
    }

    /// Ends a claim that was won. It is written in the background, however many tries that takes.
    pub fn settle(&self, claim: Claim, settlement: Settlement) {
        self.settle_from(Phase::Running, claim, settlement);
    }

    /// Notes in a settled record whether its reply has reached the client.
    pub fn note_delivery(&self, claim: Claim, delivery: Delivery) {
        deliveries::note(self, claim, delivery);
    }

    /// `Err` if this process is running the same request.
    async fn ask(&self, claim: Claim, access: Access) -> Result<ClaimResult, Rival> {
        if timeout(self.0.health.patience(), self.0.news.written(claim.key)).await.is_err() {
            return Ok(ClaimResult::Unavailable);
        }
        let held = Held { claim, ticket: self.0.owner.ticket(), since: Instant::now() };
        while let Err(mut rival) = self.0.held.hold(held) {
            let decided = rival.phase.wait_for(|phase| {
                !matches!(phase, Phase::Claiming | Phase::Settled(Settlement::Released))
            });
            if timeout(self.0.health.patience(), decided).await.is_err() {
                return Ok(ClaimResult::Unavailable);
            }
            match rival.result(&claim) {
                Some(ClaimResult::Running) => return Err(rival),
                Some(result) => return Ok(result),
                None => {}
            }
        }
        let mut attempt = Attempt { store: self, held, maybe_written: false };
        let result = match access {
            Access::Claim => attempt.run().await,
            Access::Read => attempt.read().await,
        };
        Ok(result.unwrap_or(ClaimResult::Unavailable))
    }

    fn settle_from(&self, phase: Phase, claim: Claim, mut settlement: Settlement) {
        let charges = self.admit_settlement(&mut settlement);
        let Some(held) = self.0.held.advance(claim.key, phase, Phase::Settled(settlement.clone()))
        else {
            return;
        };
        // With no runtime left the process is ending, and the claim will read as a dead owner's.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let store = self.clone();
        runtime.spawn(self.0.writes.track_future(async move {
            store.write_settlement(held, settlement).await;
            store.0.held.let_go(claim.key);
            drop(charges);
        }));
    }

    async fn write_settlement(&self, held: Held, settlement: Settlement) {
        let mut record = held.record(Some(settlement));
        let ttl = if record.is_released() { RELEASE_MARK } else { held.claim.window };
        let mut expected = Some(held.record(None).encode());
        let began = Instant::now();
        while began.elapsed() < held.claim.window.saturating_add(LEASE) {
            match self.swap(held.claim.key, expected.clone(), Some(record.encode()), ttl).await {
                Ok(Swap::Done) => return,
                // An earlier try got through, or the key has gone to someone else.
                Ok(Swap::Found(Some(other)))
                    if !Record::decode(other.clone()).is_some_and(|r| r.is_released()) =>
                {
                    return;
                }
                Ok(Swap::Found(vacant)) => expected = vacant,
                Err(StoreError::Full)
                    if matches!(record.settlement, Some(Settlement::Replied(_))) =>
                {
                    record.settlement = Some(Settlement::Executed);
                }
                Err(_) => sleep(SETTLE_RETRY).await,
            }
        }
    }
}

/// One try at writing a claim. However it ends short of winning, it leaves the key free.
struct Attempt<'a> {
    store: &'a Store,
    held: Held,
    maybe_written: bool,
}

impl Attempt<'_> {
    async fn read(&self) -> Result<ClaimResult, StoreError> {
        let Some(found) = self.store.load(self.held.claim.key).await? else {
            return Ok(ClaimResult::Absent);
        };
        Ok(self.judge(&found).await?.unwrap_or(ClaimResult::Absent))
    }

    async fn run(&mut self) -> Result<ClaimResult, StoreError> {
        let (store, claim) = (self.store, self.held.claim);
        match store.show_life().await {
            // No room for a pulse, so none for a claim. Earlier requests can still be answered.
            Err(StoreError::Full) => {
                return match self.read().await? {
                    ClaimResult::Absent => Err(StoreError::Full),
                    found => Ok(found),
                };
            }
            other => other?,
        }
        let running = self.held.record(None).encode();
        let mut expected = None;
        loop {
            self.maybe_written = true;
            let swap = store
                .swap(
                    claim.key,
                    expected,
                    Some(running.clone()),
                    claim.window.saturating_add(LEASE),
                )
                .await;
            self.maybe_written = !matches!(swap, Ok(Swap::Found(_)) | Err(StoreError::Full));
            expected = match swap? {
                // A backend that resent the command finds its own first copy.
                Swap::Found(found) if found.as_ref() != Some(&running) => found,
                _ => break,
            };
            if let Some(found) = &expected
                && let Some(result) = self.judge(found).await?
            {
                return Ok(result);
            }
        }
        self.maybe_written = true;
        store.0.held.advance(claim.key, Phase::Claiming, Phase::Running);
        Ok(ClaimResult::Won)
    }

    /// What a stored record means for this claim. `None` if the claim should be tried again.
    async fn judge(&self, found: &Bytes) -> Result<Option<ClaimResult>, StoreError> {
        let Some(record) = Record::decode(found.clone()) else {
            return Ok(Some(ClaimResult::Unknown));
        };
        if record.repeats.is_some_and(|period| period.contains(unix_time())) {
            return Ok(None);
        }
        let result = verdict(record.fingerprint == self.held.claim.fingerprint, record.settlement);
        // A claim of our own that we no longer hold lost its settlement, as in a failover.
        let owner = record.ticket.owner;
        if result == Some(ClaimResult::Running)
            && (owner == self.held.ticket.owner || !self.store.is_alive(owner).await?)
        {
            return Ok(Some(ClaimResult::Unknown));
        }
        Ok(result)
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if self.maybe_written {
            // Does nothing once the claim is won.
            self.store.settle_from(Phase::Claiming, self.held.claim, Settlement::Released);
        } else {
            self.store.0.held.let_go(self.held.claim.key);
        }
    }
}

impl Rival {
    /// What the rival's claim means for `claim`. `None` if it is no obstacle, or not yet.
    fn result(&self, claim: &Claim) -> Option<ClaimResult> {
        let settlement = match &*self.phase.borrow() {
            Phase::Claiming => return None,
            Phase::Running => None,
            Phase::Settled(settlement) => Some(settlement.clone()),
        };
        verdict(self.fingerprint == claim.fingerprint, settlement)
    }
}

fn verdict(same_content: bool, settlement: Option<Settlement>) -> Option<ClaimResult> {
    match settlement {
        Some(Settlement::Released) => None,
        _ if !same_content => Some(ClaimResult::Conflict),
        None => Some(ClaimResult::Running),
        Some(Settlement::Replied(reply)) => Some(ClaimResult::Replied(reply)),
        Some(Settlement::Executed) => Some(ClaimResult::Executed),
        Some(Settlement::Unknown) => Some(ClaimResult::Unknown),
    }
}

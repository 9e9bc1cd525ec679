//! The right to run a request: claimed before it is written, and settled with its result.

use std::{
    sync::{Arc, Once, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::{
    change::{StoreError, Swap},
    deliveries::{UnwrittenDeliveries, unix_time},
    held::{HeldClaim, HeldClaims, OtherClaim, Phase},
    owner::{self, Owner},
    record::{Record, verdict},
    values::Values,
};
use crate::message::{Claim, ClaimResult, Delivery, Settlement};

/// Another process cannot wake us, so its claims are polled, at first often.
const FIRST_POLL: Duration = Duration::from_millis(2);
const LAST_POLL: Duration = Duration::from_millis(100);
const SETTLE_RETRY: Duration = Duration::from_millis(100);
/// A release leaves a mark for this long. The mark stops a claim that timed out on its way to the
/// backend from landing afterwards, with nobody to settle it.
const RELEASE_MARK: Duration = Duration::from_secs(30);
const LIVENESS_INTERVAL: Duration = Duration::from_secs(1);
/// A running claim lasts for its window and this, so a dead owner's lasts for a whole window.
const LEASE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(3);
/// A claim may have expired in an outage, and must be back before a retry finds its key free.
const RENEWAL_RETRY: Duration = Duration::from_millis(50);
const RENEWALS_AT_ONCE: usize = 256;

#[derive(Clone, Copy)]
enum Access {
    Read,
    Claim,
}

/// This process's claims. Each call is given the handle that its client is charged through.
pub struct Claims {
    /// Renewals are charged to nobody.
    values: Values,
    owner: Owner,
    held: HeldClaims,
    deliveries: UnwrittenDeliveries,
    /// Settlements and deliveries on their way to the backend.
    writes: TaskTracker,
    upkeep: Once,
}

impl Claims {
    pub fn new(values: Values) -> Self {
        let (held, deliveries, writes) = Default::default();
        Self {
            owner: Owner::new(values.clone()),
            values,
            held,
            deliveries,
            writes,
            upkeep: Once::new(),
        }
    }

    pub fn owner(&self) -> u128 {
        self.owner.id
    }

    pub async fn claim(self: &Arc<Self>, values: &Values, claim: Claim) -> ClaimResult {
        self.ask(values, claim, Access::Claim).await.unwrap_or(ClaimResult::Running)
    }

    pub async fn look_up(self: &Arc<Self>, values: &Values, claim: Claim) -> ClaimResult {
        self.ask(values, claim, Access::Read).await.unwrap_or(ClaimResult::Running)
    }

    pub async fn wait(self: &Arc<Self>, values: &Values, claim: Claim) -> ClaimResult {
        let mut pause = FIRST_POLL;
        loop {
            match self.ask(values, claim, Access::Read).await {
                Ok(ClaimResult::Running) => {
                    sleep(pause).await;
                    pause = LAST_POLL.min(pause * 2);
                }
                Ok(result) => return result,
                Err(mut other) => {
                    let _ = other.phase.wait_for(|phase| *phase != Phase::Running).await;
                    if let Some(result) = other.result(&claim) {
                        return result;
                    }
                }
            }
        }
    }

    pub fn settle(self: &Arc<Self>, values: &Values, claim: Claim, settlement: Settlement) {
        self.settle_from(values, Phase::Running, claim, settlement);
    }

    pub fn note_delivery(self: &Arc<Self>, values: &Values, claim: Claim, delivery: Delivery) {
        // With no runtime left the process is ending, and the reply stays unconfirmed.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let Some(writer) = self.deliveries.push(claim, delivery) else { return };
        let (claims, values) = (self.clone(), values.clone());
        runtime.spawn(self.writes.track_future(async move {
            if let Some(mut other) = claims.held.other_claim(claim.key) {
                // The reply itself may still be on its way to the backend.
                let _ = other.phase.wait_for(|phase| !matches!(phase, Phase::Settled(_))).await;
            }
            claims.deliveries.write_all(&values, writer).await;
        }));
    }

    pub async fn flush(&self) {
        self.writes.close();
        self.writes.wait().await;
    }

    /// Keeps the liveness record and the running claims from expiring, for as long as the store exists.
    pub fn start_upkeep(self: &Arc<Self>) {
        self.upkeep.call_once(|| {
            tokio::spawn(repeat(Arc::downgrade(self), async |claims| {
                // A failure is logged, and the next claim renews the liveness record for itself.
                let _ = claims.owner.renew_liveness().await;
                LIVENESS_INTERVAL
            }));
            tokio::spawn(repeat(Arc::downgrade(self), async |claims| {
                let renewals = stream::iter(claims.held.older_than(RENEW_EVERY));
                let renewals = renewals.map(|held| claims.renew(held));
                let results: Vec<_> = renewals.buffer_unordered(RENEWALS_AT_ONCE).collect().await;
                let failed = results.iter().any(|it| matches!(it, Err(StoreError::Unavailable(_))));
                if failed { RENEWAL_RETRY } else { RENEW_EVERY }
            }));
        });
    }

    async fn renew(&self, held: HeldClaim) -> Result<(), StoreError> {
        let (key, ttl) = (held.claim.key, held.claim.window.saturating_add(LEASE));
        let running = Some(held.record(None).encode());
        let swap = self.values.swap(key, running.clone(), running.clone(), ttl).await?;
        if swap == Swap::Found(None) && self.held.is_running(held) {
            self.values.swap(key, None, running, ttl).await?;
        }
        Ok(())
    }

    /// Returns `Err` if this process is running the same request.
    async fn ask(
        self: &Arc<Self>,
        values: &Values,
        claim: Claim,
        access: Access,
    ) -> Result<ClaimResult, OtherClaim> {
        if timeout(values.health().wait_timeout(), self.deliveries.written(claim.key))
            .await
            .is_err()
        {
            return Ok(ClaimResult::Unavailable);
        }
        let held = HeldClaim { claim, attempt: self.owner.next_attempt(), since: Instant::now() };
        while let Err(mut other) = self.held.hold(held) {
            let decided = other.phase.wait_for(|phase| {
                !matches!(phase, Phase::Claiming | Phase::Settled(Settlement::Released))
            });
            if timeout(values.health().wait_timeout(), decided).await.is_err() {
                return Ok(ClaimResult::Unavailable);
            }
            match other.result(&claim) {
                Some(ClaimResult::Running) => return Err(other),
                Some(result) => return Ok(result),
                None => {}
            }
        }
        let mut attempt = Attempt { claims: self, values, held, maybe_written: false };
        let result = match access {
            Access::Claim => attempt.run().await,
            Access::Read => attempt.read().await,
        };
        Ok(result.unwrap_or(ClaimResult::Unavailable))
    }

    fn settle_from(
        self: &Arc<Self>,
        values: &Values,
        phase: Phase,
        claim: Claim,
        mut settlement: Settlement,
    ) {
        let charges = values.admit_settlement(&mut settlement);
        let Some(held) = self.held.advance(claim.key, phase, Phase::Settled(settlement.clone()))
        else {
            return;
        };
        // With no runtime left the process is ending, and the claim will read as a dead owner's.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (claims, values) = (self.clone(), values.clone());
        runtime.spawn(self.writes.track_future(async move {
            write_settlement(&values, held, settlement).await;
            claims.held.release(claim.key);
            drop(charges);
        }));
    }
}

/// Runs `job` for as long as the claims exist. The job returns the pause before its next run.
async fn repeat<F: Future<Output = Duration>>(
    claims: Weak<Claims>,
    job: impl Fn(Arc<Claims>) -> F,
) {
    while let Some(claims) = claims.upgrade() {
        let pause = job(claims).await;
        sleep(pause).await;
    }
}

async fn write_settlement(values: &Values, held: HeldClaim, settlement: Settlement) {
    let mut record = held.record(Some(settlement));
    let ttl = if record.is_released() { RELEASE_MARK } else { held.claim.window };
    let mut expected = Some(held.record(None).encode());
    let began = Instant::now();
    while began.elapsed() < held.claim.window.saturating_add(LEASE) {
        match values.swap(held.claim.key, expected.clone(), Some(record.encode()), ttl).await {
            Ok(Swap::Done) => return,
            // An earlier try got through, or the key has gone to someone else.
            Ok(Swap::Found(Some(other)))
                if !Record::decode(other.clone()).is_some_and(|r| r.is_released()) =>
            {
                return;
            }
            Ok(Swap::Found(vacant)) => expected = vacant,
            Err(StoreError::Full) if matches!(record.settlement, Some(Settlement::Replied(_))) => {
                record.settlement = Some(Settlement::Executed);
            }
            Err(_) => sleep(SETTLE_RETRY).await,
        }
    }
}

/// One try at writing a claim. However it ends short of winning, it leaves the key free.
struct Attempt<'a> {
    claims: &'a Arc<Claims>,
    values: &'a Values,
    held: HeldClaim,
    maybe_written: bool,
}

impl Attempt<'_> {
    async fn read(&self) -> Result<ClaimResult, StoreError> {
        let Some(found) = self.values.load(self.held.claim.key).await? else {
            return Ok(ClaimResult::Absent);
        };
        Ok(self.judge(&found).await?.unwrap_or(ClaimResult::Absent))
    }

    async fn run(&mut self) -> Result<ClaimResult, StoreError> {
        let (claims, claim) = (self.claims, self.held.claim);
        claims.start_upkeep();
        match claims.owner.ensure_liveness().await {
            // A store with no room for a liveness record has none for a claim. Earlier requests can still be answered.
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
            let swap = self
                .values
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
        claims.held.advance(claim.key, Phase::Claiming, Phase::Running);
        Ok(ClaimResult::Won)
    }

    /// Says what a stored record means for this claim, or `None` if the record is no obstacle.
    async fn judge(&self, found: &Bytes) -> Result<Option<ClaimResult>, StoreError> {
        let Some(record) = Record::decode(found.clone()) else {
            return Ok(Some(ClaimResult::Unknown));
        };
        if record.repeats.is_some_and(|period| period.contains(unix_time())) {
            return Ok(None);
        }
        let result = verdict(record.fingerprint == self.held.claim.fingerprint, record.settlement);
        // A claim of our own that we no longer hold lost its settlement, as in a failover.
        let owner = record.attempt.owner;
        if result == Some(ClaimResult::Running)
            && (owner == self.held.attempt.owner || !owner::is_alive(self.values, owner).await?)
        {
            return Ok(Some(ClaimResult::Unknown));
        }
        Ok(result)
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if self.maybe_written {
            // This does nothing once the claim is won.
            self.claims.settle_from(
                self.values,
                Phase::Claiming,
                self.held.claim,
                Settlement::Released,
            );
        } else {
            self.claims.held.release(self.held.claim.key);
        }
    }
}

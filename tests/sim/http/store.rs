//! The store's contract, with expiry and news of deliveries.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tideover::message::{Claim, ClaimResult, Delivery, Digest, RepeatPeriod, Settlement};

pub struct Store {
    pub forgets: bool,
    epoch: Instant,
    records: BTreeMap<Digest, Record>,
}

struct Record {
    claim: Claim,
    result: ClaimResult,
    expires: Duration,
    repeats: Option<RepeatPeriod>,
}

impl Store {
    pub fn new(epoch: Instant) -> Self {
        Self { forgets: false, epoch, records: BTreeMap::new() }
    }

    pub fn look_up(&self, claim: Claim, now: Instant) -> ClaimResult {
        let now = now - self.epoch;
        match self.records.get(&claim.key) {
            None => ClaimResult::Absent,
            Some(it) if it.expires <= now || it.repeats.is_some_and(|it| it.contains(now)) => {
                ClaimResult::Absent
            }
            Some(it) if it.claim.fingerprint != claim.fingerprint => ClaimResult::Conflict,
            Some(it) => it.result.clone(),
        }
    }

    pub fn claim(&mut self, claim: Claim, now: Instant) -> ClaimResult {
        let found = self.look_up(claim, now);
        if found != ClaimResult::Absent {
            return found;
        }
        let (result, expires) = (ClaimResult::Running, Duration::MAX);
        self.records.insert(claim.key, Record { claim, result, expires, repeats: None });
        ClaimResult::Won
    }

    pub fn settle(&mut self, claim: Claim, settlement: Settlement, now: Instant) {
        let old = self.records.remove(&claim.key).map(|record| record.result);
        assert_eq!(old, Some(ClaimResult::Running), "a claim was settled that was not held");
        let result = match settlement {
            Settlement::Released => return,
            _ if self.forgets => return,
            Settlement::Replied(reply) => ClaimResult::Replied(reply),
            Settlement::Executed => ClaimResult::Executed,
            Settlement::Unknown => ClaimResult::Unknown,
        };
        let expires = now - self.epoch + claim.window;
        self.records.insert(claim.key, Record { claim, result, expires, repeats: None });
    }

    pub fn note_delivery(&mut self, claim: Claim, delivery: Delivery, now: Instant) {
        let now = now - self.epoch;
        if let Some(record) = self.records.get_mut(&claim.key)
            && matches!(record.result, ClaimResult::Replied(_))
            && let Some(period) = RepeatPeriod::after(record.repeats, delivery, now)
        {
            record.repeats = Some(period);
            record.expires = now + period.time_to_live(claim.window, now);
        }
    }

    pub fn lose_sidecar(&mut self, now: Instant) {
        for record in self.records.values_mut().filter(|it| it.result == ClaimResult::Running) {
            record.result = ClaimResult::Unknown;
            record.expires = now - self.epoch + record.claim.window;
        }
    }

    pub fn has_running_claims(&self) -> bool {
        self.records.values().any(|record| record.result == ClaimResult::Running)
    }
}

//! The keys that this process is claiming, running or settling. It works on a key only while it
//! holds it here, and its other claimants watch the entry instead of asking the backend.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::record::{AttemptId, Record, verdict};
use crate::message::{Claim, ClaimResult, Digest, Settlement};

#[derive(Default)]
pub struct HeldClaims(Mutex<HashMap<Digest, (HeldClaim, watch::Sender<Phase>)>>);

#[derive(Clone, Copy)]
pub struct HeldClaim {
    pub claim: Claim,
    pub attempt: AttemptId,
    pub since: Instant,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Phase {
    Claiming,
    Running,
    Settled(Settlement),
}

/// Another task's hold on a key. The channel closes when that task releases the key.
pub struct OtherClaim {
    pub fingerprint: Digest,
    pub phase: watch::Receiver<Phase>,
}

impl HeldClaims {
    pub fn hold(&self, held: HeldClaim) -> Result<(), OtherClaim> {
        match self.0.lock().entry(held.claim.key) {
            Entry::Occupied(entry) => {
                let (other, phase) = entry.get();
                Err(OtherClaim { fingerprint: other.claim.fingerprint, phase: phase.subscribe() })
            }
            Entry::Vacant(entry) => {
                entry.insert((held, watch::Sender::new(Phase::Claiming)));
                Ok(())
            }
        }
    }

    pub fn other_claim(&self, key: Digest) -> Option<OtherClaim> {
        let table = self.0.lock();
        let (held, phase) = table.get(&key)?;
        Some(OtherClaim { fingerprint: held.claim.fingerprint, phase: phase.subscribe() })
    }

    /// Moves the key on to `next`, if it is in the phase `from`.
    pub fn advance(&self, key: Digest, from: Phase, next: Phase) -> Option<HeldClaim> {
        let table = self.0.lock();
        let (held, phase) = table.get(&key).filter(|(_, phase)| *phase.borrow() == from)?;
        phase.send_replace(next);
        Some(*held)
    }

    pub fn is_running(&self, HeldClaim { claim, attempt, .. }: HeldClaim) -> bool {
        let table = self.0.lock();
        let entry = table.get(&claim.key);
        entry.is_some_and(|(held, phase)| {
            held.attempt == attempt && *phase.borrow() == Phase::Running
        })
    }

    pub fn release(&self, key: Digest) {
        self.0.lock().remove(&key);
    }

    pub fn older_than(&self, age: Duration) -> Vec<HeldClaim> {
        let now = Instant::now();
        self.0
            .lock()
            .values()
            .map(|(held, _)| *held)
            .filter(|held| held.since + age <= now)
            .collect()
    }
}

impl HeldClaim {
    pub fn record(&self, settlement: Option<Settlement>) -> Record {
        Record {
            fingerprint: self.claim.fingerprint,
            attempt: self.attempt,
            settlement,
            repeats: None,
        }
    }
}

impl OtherClaim {
    /// Says what the other claim means for `claim`, or `None` if it is no obstacle, or not yet.
    pub fn result(&self, claim: &Claim) -> Option<ClaimResult> {
        let settlement = match &*self.phase.borrow() {
            Phase::Claiming => return None,
            Phase::Running => None,
            Phase::Settled(settlement) => Some(settlement.clone()),
        };
        verdict(self.fingerprint == claim.fingerprint, settlement)
    }
}

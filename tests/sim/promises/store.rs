//! The store's contract, with delays and outages. Records outlive the sidecar, and never expire.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use bytes::Bytes;
use tideover::{
    message::{Claim, ClaimResult, Digest, Settlement},
    session::{Action, Session},
};

const LATENCY: Duration = Duration::from_millis(8);

#[derive(Default)]
pub struct Store {
    pub is_down: bool,
    pub forgets: bool,
    records: BTreeMap<Digest, (Digest, ClaimResult)>,
    ledgers: BTreeMap<Digest, Bytes>,
}

/// What one session has asked, and when each answer is due.
#[derive(Default)]
pub struct Questions(VecDeque<(Instant, Action)>);

impl Questions {
    pub fn ask(&mut self, now: Instant, action: Action) {
        self.0.push_back((now + LATENCY, action));
    }

    pub fn next_answer(&self) -> Option<Instant> {
        self.0.iter().map(|(due, _)| *due).min()
    }
}

impl Store {
    pub fn answer(&mut self, questions: &mut Questions, session: &mut Session, now: Instant) {
        let (due, later) = std::mem::take(&mut questions.0).into_iter().partition(|q| q.0 <= now);
        questions.0 = later;
        for (_, question) in due {
            match question {
                Action::Claim(call, claim) => {
                    session.handle_claim(call, claim, self.claim(claim), now)
                }
                Action::Wait(call, claim) => match self.claim(claim) {
                    ClaimResult::Running => questions.ask(now + 10 * LATENCY, question),
                    result => session.handle_claim(call, claim, result, now),
                },
                Action::Ledger(_) if self.is_down => session.handle_ledger(None, now),
                Action::Ledger(update) => {
                    let (record, tickets) =
                        update.apply(self.ledgers.remove(&update.key), Duration::ZERO);
                    self.ledgers.insert(update.key, record);
                    session.handle_ledger(Some(tickets), now);
                }
                other => panic!("not for the store: {other:?}"),
            }
        }
    }

    fn claim(&mut self, claim: Claim) -> ClaimResult {
        match self.records.get(&claim.key).filter(|_| !self.forgets) {
            _ if self.is_down => ClaimResult::Unavailable,
            Some((fingerprint, _)) if *fingerprint != claim.fingerprint => ClaimResult::Conflict,
            Some((_, result)) => result.clone(),
            None => {
                self.records.insert(claim.key, (claim.fingerprint, ClaimResult::Running));
                ClaimResult::Won
            }
        }
    }

    pub fn settle(&mut self, claim: Claim, settlement: Settlement) {
        let old = self.records.remove(&claim.key).map(|(_, result)| result);
        assert!(self.forgets || old == Some(ClaimResult::Running), "settled {old:?}");
        let result = match settlement {
            Settlement::Replied(reply) => ClaimResult::Replied(reply),
            Settlement::Executed => ClaimResult::Executed,
            Settlement::Unknown => ClaimResult::Unknown,
            Settlement::Released => return,
        };
        self.records.insert(claim.key, (claim.fingerprint, result));
    }

    /// The claims that a killed sidecar held. Gives their number.
    pub fn orphan_claims(&mut self) -> usize {
        let running = self.records.values_mut().filter(|(_, it)| *it == ClaimResult::Running);
        running.map(|(_, result)| *result = ClaimResult::Unknown).count()
    }
}

//! The store's contract, with delays, outages and lost answers. Records outlive the sidecar, and
//! none is old enough to expire.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use tideover::{
    host::{OutboxEdits, StoreReply, StoredMessage},
    message::{Claim, ClaimResult, Digest, Settlement},
    protocol::Codec,
    session::{Action, DurableMessage, OutboxChange},
};

use super::{
    judge::Judge,
    words::{self, Method},
};

/// How long a session's task waits before it asks again.
const RETRY: Duration = Duration::from_millis(200);

pub struct Store {
    pub health: Health,
    pub forgets: bool,
    records: BTreeMap<Digest, (Digest, ClaimResult)>,
    ledgers: BTreeMap<Digest, Bytes>,
    outboxes: BTreeMap<Digest, Vec<StoredMessage>>,
    /// Changes to each outbox whose write has had no answer.
    edits: BTreeMap<Digest, OutboxEdits>,
    /// Writes that nobody waits for, and that die with the sidecar.
    unwritten: VecDeque<(Instant, Write)>,
    began: Instant,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Well,
    Slow,
    /// It does what it is asked, and the answer is lost.
    Mute,
    Down,
}

enum Write {
    Settle(Claim, Settlement),
    Outbox(Digest, OutboxChange),
}

/// What one session has asked, and when each answer is due.
#[derive(Default)]
pub struct Questions {
    asked: Vec<(Instant, Action)>,
    outbox: Option<Digest>,
}

impl Questions {
    pub fn next_answer(&self) -> Option<Instant> {
        self.asked.iter().map(|(due, _)| *due).min()
    }
}

impl Store {
    pub fn new(began: Instant) -> Self {
        let (health, forgets, records, ledgers, outboxes, edits, unwritten) = Default::default();
        Self { health, forgets, records, ledgers, outboxes, edits, unwritten, began }
    }

    pub fn ask(&mut self, questions: &mut Questions, action: Action, now: Instant) {
        let due = now + Duration::from_millis(if self.health == Health::Slow { 600 } else { 8 });
        let write = match action {
            Action::Settle(claim, settlement) => Write::Settle(claim, settlement),
            Action::Outbox(change) => match *change {
                OutboxChange::Open(key) => {
                    questions.outbox = Some(key);
                    return questions.asked.push((due, Action::Outbox(change)));
                }
                change => Write::Outbox(questions.outbox.unwrap(), change),
            },
            question => return questions.asked.push((due, question)),
        };
        self.unwritten.push_back((due, write));
    }

    /// The next reply that is due.
    pub fn answer(&mut self, questions: &mut Questions, now: Instant) -> Option<StoreReply> {
        let is_heard = matches!(self.health, Health::Well | Health::Slow);
        loop {
            let position = questions.asked.iter().position(|(due, _)| *due <= now)?;
            let (_, question) = questions.asked.remove(position);
            return Some(match &question {
                &Action::Claim(call, claim) => StoreReply::Claim(call, claim, self.claim(claim)),
                &Action::Wait(_, claim) if self.look_up(claim) == ClaimResult::Running => {
                    questions.asked.push((now + RETRY, question));
                    continue;
                }
                &Action::LookUp(call, claim) | &Action::Wait(call, claim) => {
                    StoreReply::Claim(call, claim, self.look_up(claim))
                }
                Action::Sequence(_) if self.health == Health::Down => StoreReply::Sequence(None),
                Action::Sequence(update) => {
                    let (record, checks) =
                        update.apply(self.ledgers.remove(&update.key), Duration::ZERO);
                    self.ledgers.insert(update.key, record);
                    StoreReply::Sequence(is_heard.then_some(checks))
                }
                Action::Outbox(change) => {
                    let OutboxChange::Open(key) = **change else { unreachable!() };
                    if !is_heard {
                        questions.asked.push((now + RETRY, question));
                    }
                    StoreReply::Outbox(key, is_heard.then(|| self.load(key, now)))
                }
                other => panic!("not for the store: {other:?}"),
            });
        }
    }

    fn claim(&mut self, claim: Claim) -> ClaimResult {
        let found = self.look_up(claim);
        if found == ClaimResult::Absent {
            self.records.insert(claim.key, (claim.fingerprint, ClaimResult::Running));
            return ClaimResult::Won;
        }
        if self.health == Health::Mute {
            self.records.entry(claim.key).or_insert((claim.fingerprint, ClaimResult::Unknown));
        }
        found
    }

    fn look_up(&self, claim: Claim) -> ClaimResult {
        match (self.records.get(&claim.key).filter(|_| !self.forgets), self.health) {
            (_, Health::Down | Health::Mute) => ClaimResult::Unavailable,
            (Some((fingerprint, _)), _) if *fingerprint != claim.fingerprint => {
                ClaimResult::Conflict
            }
            (Some((_, result)), _) => result.clone(),
            (None, _) => ClaimResult::Absent,
        }
    }

    fn wall_time(&self, now: Instant) -> SystemTime {
        SystemTime::UNIX_EPOCH + (now - self.began)
    }

    fn load(&self, key: Digest, now: Instant) -> Vec<DurableMessage> {
        let all = self.outboxes.get(&key).into_iter().flatten();
        all.filter_map(|stored| stored.to_durable(self.wall_time(now))).collect()
    }

    pub fn catch_up(&mut self, judge: &mut Judge, now: Instant) {
        let is_up = self.health != Health::Down;
        while let Some((due, write)) = self.unwritten.pop_front_if(|it| is_up && it.0 <= now) {
            match write {
                Write::Settle(claim, settlement) => self.settle(claim, settlement),
                Write::Outbox(key, change) => self.change_outbox(key, change, judge, due),
            }
        }
    }

    fn change_outbox(&mut self, key: Digest, change: OutboxChange, judge: &mut Judge, at: Instant) {
        if let OutboxChange::Add(DurableMessage { saved, .. }, ..) = &change {
            let message = &Codec::saved_messages(saved.clone()).unwrap()[0];
            let words = &words::read(str::from_utf8(&message.bytes).unwrap())[0];
            let params = words.params.unwrap();
            // A note may expire.
            judge.wish(params.account.unwrap(), params.wish).is_kept =
                words.method == Some(Method::Save);
        }
        let (mut edits, now) = (self.edits.remove(&key).unwrap_or_default(), self.wall_time(at));
        edits.note(change, now);
        let stored = self.outboxes.remove(&key).unwrap_or_default();
        self.outboxes.insert(key, edits.merge_into(stored, now).live);
        if self.health == Health::Mute {
            self.edits.insert(key, edits);
        }
    }

    fn settle(&mut self, claim: Claim, settlement: Settlement) {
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

    /// The sidecar is gone, with its last writes. Gives the number of claims that it held.
    pub fn lose_sidecar(&mut self) -> usize {
        self.unwritten.clear();
        self.edits.clear();
        let running = self.records.values_mut().filter(|(_, it)| *it == ClaimResult::Running);
        running.map(|(_, result)| *result = ClaimResult::Unknown).count()
    }

    /// The messages in all outboxes that have not expired.
    pub fn kept(&self, now: Instant) -> usize {
        self.outboxes.keys().map(|&key| self.load(key, now).len()).sum()
    }
}

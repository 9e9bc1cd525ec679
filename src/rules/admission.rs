//! Decides whether a request runs, gets an earlier copy's reply, or is refused.
//!
//! The order is: look for an earlier copy, pass the guards, claim the records. So a duplicate costs
//! no rate token, and a refusal writes nothing to the store. Where passing can be undone, it comes
//! first and the claim itself is the look-up, which saves a round trip.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use web_time::Instant;

use super::{
    guards::{Guards, Rejection},
    route::Window,
    spend::Spend,
};
use crate::message::{Cause, Claim, ClaimResult, Digest, Failure, Settlement};

/// How long a reply is still awaited once nobody waits for it. After that, its record says that
/// the request may have run.
pub const LATE_REPLY_WAIT: Duration = Duration::from_secs(300);

/// Names the record that a request shares with its duplicates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordName {
    pub claim: Claim,
    /// The key and fingerprint that release 0.1.0 gave the same request, where they differ.
    former: Option<Claim>,
    window: Window,
}

impl RecordName {
    pub fn new(key: Digest, fingerprint: Digest, window: Window) -> Self {
        Self { claim: Claim { key, fingerprint, window: window.longest() }, former: None, window }
    }

    /// Makes this name also find a record that was stored under an older name.
    pub fn or_former(mut self, key: Digest, fingerprint: Digest) -> Self {
        let former = Claim { key, fingerprint, ..self.claim };
        // Older records had no such window, and their default of seconds does not outlast an upgrade.
        if former != self.claim && self.window != Window::UntilSeen {
            self.former = Some(former);
        }
        self
    }

    /// The claim, if its record must be told whether the client saw the reply.
    pub fn awaiting_delivery(&self) -> Option<Claim> {
        (self.window == Window::UntilSeen).then_some(self.claim)
    }
}

/// What the caller does next. It passes the store's answer to [`Admission::resume`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Read the record.
    LookUp(Claim),
    Claim(Claim),
    /// Read the record once it is no longer running.
    Wait(Claim),
    /// The caller owes the store [`Admission::settle`], whatever the decision.
    Done(Decision),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Run,
    /// The reply to an earlier copy.
    Replay(Bytes),
    Refuse(Rejection),
}

impl Decision {
    /// The answer to a request that found this in place of a vacant record.
    pub fn for_duplicate(found: ClaimResult) -> Self {
        let failure = match found {
            ClaimResult::Replied(reply) => return Self::Replay(reply),
            ClaimResult::Executed => Failure::unknown(Cause::AlreadyExecuted),
            ClaimResult::Conflict => Failure::not_executed(Cause::Conflict),
            ClaimResult::Unavailable => Failure::unknown(Cause::StoreUnavailable),
            ClaimResult::Unknown
            | ClaimResult::Running
            | ClaimResult::Won
            | ClaimResult::Absent => Failure::unknown(Cause::UpstreamUnavailable),
        };
        Self::Refuse(failure.into())
    }

    /// Whether the request does not run because an earlier copy has, or may have.
    pub fn is_for_duplicate(&self) -> bool {
        self.settlement() != Settlement::Released
    }

    /// What the records that a request has claimed should say if it does not run. A duplicate by
    /// content may have come under a new key, which then gets the same answer.
    pub fn settlement(&self) -> Settlement {
        match self {
            Self::Replay(reply) => Settlement::Replied(reply.clone()),
            Self::Refuse(rejection) if rejection.failure.cause == Cause::AlreadyExecuted => {
                Settlement::Executed
            }
            Self::Refuse(rejection) if rejection.failure.cause == Cause::UpstreamUnavailable => {
                Settlement::Unknown
            }
            Self::Run | Self::Refuse(_) => Settlement::Released,
        }
    }
}

#[derive(Debug)]
pub struct Admission {
    records: Vec<RecordName>,
    /// How many of `records`, from the first, this request has claimed.
    won: usize,
    /// The records to read before the next claim.
    reads: VecDeque<Read>,
    guards: Guards,
}

#[derive(Clone, Copy, Debug)]
enum Read {
    Current(Claim),
    /// The key that release 0.1.0 used. Other content there is no conflict.
    Former(Claim),
    /// The fingerprint that release 0.1.0 used, which may explain a conflict with the current one.
    AfterConflict(Claim),
}

impl Read {
    fn claim(self) -> Claim {
        let (Self::Current(claim) | Self::Former(claim) | Self::AfterConflict(claim)) = self;
        claim
    }
}

impl Admission {
    /// `records` are those in the store. All requests must list theirs in the same order, so that
    /// no two wait for each other.
    pub fn new(records: Vec<RecordName>, guards: Guards) -> Self {
        Self { records, won: 0, reads: VecDeque::new(), guards }
    }

    /// Takes the first step. It may be called again after [`Admission::settle`], as when a rate token has come.
    pub fn start(&mut self, now: Instant) -> Step {
        let claims_at_once = self.guards.are_refundable() && self.guards.pass(now).is_ok();
        self.reads.clear();
        for record in &self.records {
            if let Some(former) = record.former
                && former.key != record.claim.key
            {
                self.reads.push_back(Read::Former(former));
            }
            if !claims_at_once {
                self.reads.push_back(Read::Current(record.claim));
            }
        }
        self.next(now)
    }

    /// Takes the store's answer to the last step.
    pub fn resume(&mut self, found: ClaimResult, now: Instant) -> Step {
        let read = self.reads.pop_front();
        let Some(asked) = read.or_else(|| Some(Read::Current(self.records.get(self.won)?.claim)))
        else {
            return Step::Done(Decision::for_duplicate(found));
        };
        match (found, asked) {
            (ClaimResult::Won, _) => self.won += 1,
            (ClaimResult::Absent, _) | (ClaimResult::Conflict, Read::Former(_)) => {}
            (ClaimResult::Running, _) => {
                self.refund();
                self.reads.push_front(asked);
                return Step::Wait(asked.claim());
            }
            (ClaimResult::Conflict, Read::Current(claim))
                if let Some(former) = self.former_fingerprint(claim) =>
            {
                self.reads.push_front(Read::AfterConflict(former));
            }
            (found, _) => {
                self.refund();
                return Step::Done(Decision::for_duplicate(found));
            }
        }
        self.next(now)
    }

    /// Ends the claims that were won.
    pub fn settle(&mut self, settlement: Settlement) -> impl Iterator<Item = (Claim, Settlement)> {
        let won = &self.records[..std::mem::take(&mut self.won)];
        won.iter().map(move |record| (record.claim, settlement.clone()))
    }

    /// The spend of a request that runs. Its owner drops it once the server has answered.
    pub fn take_spend(&mut self) -> Option<Box<Spend>> {
        self.guards.take_spend()
    }

    pub fn has_claims(&self) -> bool {
        self.won > 0
    }

    fn next(&mut self, now: Instant) -> Step {
        if let Some(read) = self.reads.front() {
            return Step::LookUp(read.claim());
        }
        if !self.has_claims()
            && let Err(rejection) = self.guards.pass(now)
        {
            return Step::Done(Decision::Refuse(rejection));
        }
        match self.records.get(self.won) {
            Some(record) => Step::Claim(record.claim),
            None => Step::Done(Decision::Run),
        }
    }

    fn former_fingerprint(&self, claim: Claim) -> Option<Claim> {
        let record = self.records.iter().find(|record| record.claim == claim)?;
        record.former.filter(|former| former.key == claim.key)
    }

    /// Gives back the rate token, unless the request has added a record to the store.
    fn refund(&mut self) {
        if !self.has_claims() {
            self.guards.refund();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{ClaimResult::*, *};
    use crate::{
        policy::Rate,
        rules::{OverRate, Player, RateCheck, RateLimit},
    };

    const HOUR: Duration = Duration::from_secs(3600);
    const REPLY: Bytes = Bytes::from_static(b"sword");

    fn name(text: &str) -> RecordName {
        RecordName::new(Digest::of([text]), Digest::of(["content"]), Window::Fixed(HOUR))
    }

    /// The steps of a request under a rate of one an hour, given the store's answers.
    fn steps(player: &Player, record: RecordName, answers: &[ClaimResult]) -> Vec<Step> {
        let rate = Rate { count: 1, period: HOUR };
        let limit = RateLimit { rate, over: OverRate::Refuse, bucket: 0 };
        let rate = RateCheck::new(player.clone(), limit);
        let mut admission = Admission::new(vec![record], Guards::for_http(Some(rate), false));
        let now = Instant::now();
        let mut steps = vec![admission.start(now)];
        steps.extend(answers.iter().map(|it| admission.resume(it.clone(), now)));
        steps
    }

    #[test]
    fn over_its_rate_a_request_only_reads_and_a_duplicate_is_still_answered() {
        let (player, first, second) = (Player::default(), name("first"), name("second"));
        let ran = [Step::Claim(first.claim), Step::Done(Decision::Run)];
        assert_eq!(steps(&player, first, &[Won]), ran);
        let replayed = [Step::LookUp(first.claim), Step::Done(Decision::Replay(REPLY))];
        assert_eq!(steps(&player, first, &[Replied(REPLY)]), replayed);
        let refused = steps(&player, second, &[Absent]);
        assert!(matches!(
            &refused[..],
            [Step::LookUp(_), Step::Done(Decision::Refuse(rejection))]
                if rejection.failure == Failure::not_executed(Cause::RateLimited)
        ));
    }

    #[test]
    fn a_duplicate_costs_no_token_until_it_has_to_run_itself() {
        let (player, record) = (Player::default(), name("first"));
        let claim = record.claim;
        assert_eq!(steps(&player, record, &[Replied(REPLY)])[0], Step::Claim(claim));
        let took_over =
            [Step::Claim(claim), Step::Wait(claim), Step::Claim(claim), Step::Done(Decision::Run)];
        assert_eq!(steps(&player, record, &[Running, Absent, Won]), took_over);
        assert_eq!(steps(&player, record, &[]), [Step::LookUp(claim)]);
    }

    #[test]
    fn a_former_fingerprint_is_tried_only_after_a_conflict() {
        let current = name("first");
        let former = Claim { fingerprint: Digest::of(["bytes"]), ..current.claim };
        let record = current.or_former(former.key, former.fingerprint);
        let steps = steps(&Player::default(), record, &[Conflict, Replied(REPLY)]);
        let replay = Step::Done(Decision::Replay(REPLY));
        assert_eq!(steps, [Step::Claim(current.claim), Step::LookUp(former), replay]);
    }
}

//! Guards critical routes with a number that each request must carry and each answer renews.

use std::collections::VecDeque;

use rand::RngExt;

use super::{
    action::Action,
    context::Context,
    dedup::{Place, Record},
    rules::Issuer,
    sequence_record::{
        Attempt, REPEAT_WINDOW, SentNumber, SequenceCheck, SequenceRecord, SequenceUpdate,
    },
};
use crate::{
    message::{Cause, Digest, Failure},
    protocol::{Packet, Value},
    rules::{RecordName, Window},
};

/// An epoch starts at a random number below this, so that a retry from an earlier one cannot pass
/// as new. It leaves a signed 32-bit field room to count.
const HIGHEST_START: u64 = 1 << 30;

#[derive(Debug, Default)]
pub(super) struct SequenceGuard {
    /// How many updates are with the store. Only those of two logins can overlap.
    under_way: u32,
    /// The checks for the guarded requests of the message that waits. One is `None` if the store
    /// could not be reached.
    checks: VecDeque<Option<SequenceCheck>>,
    /// How many checks the last update asked for.
    asked: usize,
    /// The number as this session last saw it.
    current: Option<u64>,
}

/// What the guard makes of a request.
pub(super) struct Guarded {
    pub record: Result<Option<Record>, Failure>,
    /// The number that its answer carries.
    pub next_number: Option<u64>,
}

impl SequenceGuard {
    /// Starts a new epoch for a login that the server has accepted.
    pub fn restart(&mut self, cx: &mut Context) {
        self.update(true, Vec::new(), cx);
    }

    /// Has the store check the numbers of these requests, unless it has done so or is busy.
    pub fn request_checks(&mut self, requests: &[&Packet], cx: &mut Context) {
        let Some(rule) = &cx.rules.sequence else { return };
        if self.is_busy() || !self.checks.is_empty() {
            return;
        }
        let attempt = |request: &&Packet| {
            let presented = cx.codec.field(request, &rule.field).and_then(|value| value.as_int());
            let number = match (rule.issuer, presented.and_then(|number| number.try_into().ok())) {
                (Issuer::Server, _) => SentNumber::NotOurs,
                (Issuer::Sidecar, Some(number)) => SentNumber::Number(number),
                (Issuer::Sidecar, None) => SentNumber::Missing,
            };
            Attempt { number, digest: cx.codec.content(request) }
        };
        let attempts = requests.iter().map(attempt).collect();
        self.update(false, attempts, cx);
    }

    fn update(&mut self, restart: bool, attempts: Vec<Attempt>, cx: &mut Context) {
        let Some(player) = cx.player.id() else { return };
        let key = Digest::of([b"sequence", cx.shared.scope.as_ref(), player.as_ref()]);
        let fresh = SequenceRecord::new(cx.rng.random(), cx.rng.random_range(1..HIGHEST_START));
        self.under_way += 1;
        self.asked = attempts.len();
        if restart {
            self.current = Some(fresh.current);
        }
        cx.emit(Action::Sequence(Box::new(SequenceUpdate { key, fresh, restart, attempts })));
    }

    /// Takes the store's answer, or `None` if it could not be reached.
    pub fn handle_checks(&mut self, checks: Option<Vec<SequenceCheck>>) {
        self.under_way = self.under_way.saturating_sub(1);
        self.checks = match checks {
            Some(checks) => checks.into_iter().take(self.asked).map(Some).collect(),
            None => vec![None; self.asked].into(),
        };
    }

    /// Drops the checks of a message that will not be admitted. They are good for no other.
    pub fn discard_checks(&mut self) {
        self.checks.clear();
        self.asked = 0;
    }

    /// Whether the store has yet to answer an update.
    pub fn is_busy(&self) -> bool {
        self.under_way > 0
    }

    /// Applies the next check to a guarded request, and strips the sidecar's number from it. A
    /// request from a player who has not logged in has no check.
    pub fn apply(&mut self, request: &mut Packet, cx: &Context) -> Guarded {
        let check = self.checks.pop_front();
        let next_number = check.flatten().map(|check| check.current);
        self.current = next_number.or(self.current);
        let record = match check {
            Some(None) => Err(Failure::unknown(Cause::StoreUnavailable)),
            Some(Some(SequenceCheck { record: Some(key), .. })) => {
                let name = RecordName::new(key, key, Window::Fixed(REPEAT_WINDOW));
                Ok(Some(Record { name, place: Place::Store, is_conclusive: true }))
            }
            // A stale number may be that of a request that ran long ago.
            None | Some(Some(_)) => Err(Failure::unknown(Cause::WrongSequence)),
        };
        match &cx.rules.sequence {
            Some(rule) if rule.issuer == Issuer::Sidecar => {
                if let Some(stripped) = cx.codec.patch(request, &rule.field, None) {
                    *request = stripped;
                }
                Guarded { record, next_number }
            }
            // The server judges its own numbers, and the sidecar only catches their duplicates.
            Some(rule) if check.is_some() && cx.codec.field(request, &rule.field).is_some() => {
                Guarded { record, next_number: None }
            }
            _ => Guarded { record: Ok(None), next_number: None },
        }
    }

    /// The number that the client's next guarded request must carry, if the sidecar issues them.
    pub fn number(&self, cx: &Context) -> Option<u64> {
        match cx.rules.sequence.as_ref()?.issuer {
            Issuer::Sidecar => self.current,
            Issuer::Server => None,
        }
    }
}

/// Writes a number to the first of the configured places that the answer has room for.
#[cold]
pub(super) fn write_number(answer: &mut Packet, number: u64, cx: &Context) {
    let number = Value::Int(number.into());
    let mut places = cx.rules.sequence.iter().flat_map(|rule| &rule.reply_fields);
    if let Some(written) = places.find_map(|path| cx.codec.patch(answer, path, Some(&number))) {
        *answer = written;
    }
}

//! Guards critical routes with a number that each request must carry and each answer renews.

use std::{collections::VecDeque, time::Instant};

use rand::RngExt;

use super::{
    Action, Issuer, Session,
    dedup::Record,
    ledger::{Attempt, Ledger, LedgerUpdate, Presented, REPEAT_WINDOW, Ticket},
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
pub(super) struct Sequencing {
    /// Updates that are with the store. Only two logins' can overlap.
    under_way: u32,
    /// For the guarded requests of the message that waits. `None` where the store failed.
    tickets: VecDeque<Option<Ticket>>,
    asked: usize,
    /// The number as this session last saw it.
    current: Option<u64>,
}

/// What the guard makes of a request.
pub(super) struct Guarded {
    /// Without its number.
    pub request: Packet,
    pub record: Result<Option<Record>, Failure>,
    /// For its answer.
    pub stamp: Option<u64>,
}

impl Session {
    /// Starts a new epoch for an accepted login, and adds its first number to the answer.
    pub(super) fn start_sequence(&mut self, answer: Packet) -> Packet {
        let Some(update) = self.ledger_update(true, Vec::new()) else { return answer };
        self.sequencing.get_or_insert_default().current = Some(update.fresh.current);
        self.actions.push_back(Action::Ledger(Box::new(update)));
        self.stamp(answer, self.sequence_number())
    }

    /// Whether these guarded requests have to wait for the store.
    pub(super) fn awaits_tickets(&mut self, requests: &[&Packet]) -> bool {
        let state = self.sequencing.get_or_insert_default();
        if state.under_way > 0 || !state.tickets.is_empty() {
            return state.under_way > 0;
        }
        if requests.iter().any(|request| self.player_behind(request).is_none()) {
            return false;
        }
        let attempts = requests.iter().filter_map(|request| self.attempt(request)).collect();
        let update = self.ledger_update(false, attempts);
        update.map(|update| self.actions.push_back(Action::Ledger(Box::new(update)))).is_some()
    }

    fn attempt(&self, request: &Packet) -> Option<Attempt> {
        let rule = self.rules.sequence.as_ref()?;
        let presented = self.codec.field(request, &rule.field).and_then(|value| value.as_int());
        let number = match (rule.issuer, presented.and_then(|number| number.try_into().ok())) {
            (Issuer::Server, _) => Presented::NotOurs,
            (Issuer::Sidecar, Some(number)) => Presented::Number(number),
            (Issuer::Sidecar, None) => Presented::Missing,
        };
        Some(Attempt { number, mark: self.codec.content(request) })
    }

    fn ledger_update(&mut self, restart: bool, attempts: Vec<Attempt>) -> Option<LedgerUpdate> {
        self.rules.sequence.as_ref()?;
        let key = Digest::of([b"sequence", self.shared.scope.as_ref(), self.player_id?.as_ref()]);
        let state = self.sequencing.get_or_insert_default();
        (state.under_way, state.asked) = (state.under_way + 1, attempts.len());
        let fresh = Ledger::new(self.rng.random(), self.rng.random_range(1..HIGHEST_START));
        Some(LedgerUpdate { key, fresh, restart, attempts })
    }

    /// Takes the tickets of an [`Action::Ledger`], or `None` if the store could not be reached.
    pub fn handle_ledger(&mut self, tickets: Option<Vec<Ticket>>, now: Instant) {
        let state = self.sequencing.get_or_insert_default();
        state.under_way = state.under_way.saturating_sub(1);
        state.tickets = match tickets {
            Some(tickets) => tickets.into_iter().take(state.asked).map(Some).collect(),
            None => vec![None; state.asked].into(),
        };
        self.advance(now);
    }

    /// Tickets are good only for the message that they were drawn for.
    pub(super) fn discard_tickets(&mut self) {
        if let Some(state) = &mut self.sequencing {
            state.tickets.clear();
            state.asked = 0;
        }
    }

    pub(super) fn is_sequence_busy(&self) -> bool {
        self.sequencing.as_ref().is_some_and(|state| state.under_way > 0)
    }

    /// Applies the next ticket to a guarded request. One from a player who has not logged in has
    /// none.
    pub(super) fn guard(&mut self, request: Packet) -> Guarded {
        let state = self.sequencing.get_or_insert_default();
        let ticket = state.tickets.pop_front();
        state.current = ticket.flatten().map(|ticket| ticket.current).or(state.current);
        let rule = self.rules.sequence.as_ref();
        let issued = rule.filter(|rule| rule.issuer == Issuer::Sidecar);
        let numbered = rule.is_some_and(|rule| self.codec.field(&request, &rule.field).is_some());
        let record = match ticket {
            _ if issued.is_none() && !numbered => Ok(None),
            None if issued.is_none() => Ok(None),
            Some(None) => Err(Failure::unknown(Cause::StoreUnavailable)),
            Some(Some(Ticket { record: Some(key), .. })) => {
                Ok(Some(Record::in_store(RecordName::new(key, key, Window::Fixed(REPEAT_WINDOW)))))
            }
            // A stale number may be that of a request that ran long ago.
            None | Some(Some(_)) => Err(Failure::unknown(Cause::WrongSequence)),
        };
        let stripped = issued.and_then(|rule| self.codec.patch(&request, &rule.field, None));
        let stamp = ticket.flatten().map(|ticket| ticket.current).filter(|_| issued.is_some());
        Guarded { request: stripped.unwrap_or(request), record, stamp }
    }

    pub(super) fn sequence_number(&self) -> Option<u64> {
        let issued = self.rules.sequence.as_ref()?.issuer == Issuer::Sidecar;
        self.sequencing.as_ref()?.current.filter(|_| issued)
    }

    /// Writes a number to the first of the configured places that the answer has room for.
    pub(super) fn stamp(&self, answer: Packet, number: Option<u64>) -> Packet {
        let Some((rule, number)) = self.rules.sequence.as_ref().zip(number) else { return answer };
        let number = Value::Int(number.into());
        let stamped =
            rule.stamps.iter().find_map(|path| self.codec.patch(&answer, path, Some(&number)));
        stamped.unwrap_or(answer)
    }
}

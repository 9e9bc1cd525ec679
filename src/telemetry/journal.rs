//! What an operator can ask about single requests: the latest outcomes, and a trace in the log.

use std::{
    collections::VecDeque,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;

use crate::{
    limits::Usage,
    message::{Digest, Outcome},
};

/// Each of the two lists takes some 10 MB when it is full.
const ENTRIES_KEPT: usize = 50_000;
/// A player or session that adds more entries than this in that time goes to the second list.
const ALLOWANCE: (u64, Duration) = (1000, Duration::from_secs(60));
/// Clients choose their ids, so longer ones are cut.
const MAX_ID_LEN: usize = 96;

/// The journal keeps nothing until the admin port opens it.
#[derive(Default)]
pub struct Journal {
    entries: OnceLock<Mutex<Entries>>,
    /// These two hold the [`Trace`], in a form that costs sessions no lock.
    traced_player: AtomicU64,
    traced_below: AtomicU64,
}

struct Entries {
    ordinary: VecDeque<Entry>,
    /// A flood pushes out only the entries of other floods.
    floods: VecDeque<Entry>,
    usage: Usage,
}

/// One answered request.
#[derive(Clone, Debug)]
pub struct Entry {
    /// A plain HTTP request has no session.
    pub session: Option<u64>,
    pub player: Option<Digest>,
    /// For HTTP this is the digest of its `Idempotency-Key`, since the key can unlock the reply.
    pub id: Option<String>,
    pub route: String,
    /// The `outcome` label of the metrics.
    pub state: &'static str,
    /// What the client was told, if the answer was the sidecar's own error.
    pub outcome: Option<Outcome>,
    pub started: SystemTime,
    pub elapsed: Duration,
    pub tries: u32,
}

/// Whose messages are logged.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trace {
    /// The player's [`Digest::short`].
    pub player: Option<u64>,
    /// The share of all sessions and HTTP requests, from 0 to 1.
    pub sample: f64,
}

impl Journal {
    pub fn open(&self) {
        self.entries.get_or_init(|| {
            let (ordinary, floods) = Default::default();
            Mutex::new(Entries { ordinary, floods, usage: Usage::new(Instant::now()) })
        });
    }

    pub fn set_trace(&self, trace: Trace) {
        self.traced_player.store(trace.player.unwrap_or(0), Relaxed);
        self.traced_below.store((trace.sample * u64::MAX as f64) as u64, Relaxed);
    }

    /// Returns the `most` newest entries of each list that are `wanted`.
    pub fn find(&self, wanted: impl Fn(&Entry) -> bool, most: usize) -> Vec<Entry> {
        let Some(entries) = self.entries.get().map(Mutex::lock) else { return Vec::new() };
        let lists = [&entries.ordinary, &entries.floods].into_iter();
        lists
            .flat_map(|list| list.iter().rev().filter(|entry| wanted(entry)).take(most))
            .cloned()
            .collect()
    }

    /// Sampling goes by session, so that a trace shows whole conversations.
    pub fn is_traced(&self, session: Option<u64>, player: Option<Digest>) -> bool {
        // 2^64 over the golden ratio spreads consecutive numbers evenly.
        let draw = || session.map_or_else(rand::random, |n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let below = self.traced_below.load(Relaxed);
        below > 0 && draw() <= below
            || player.is_some_and(|player| player.short() == self.traced_player.load(Relaxed))
    }

    /// Keeps an entry that is `notable` or `traced`. For any other request it costs a branch.
    pub fn record(&self, notable: bool, traced: bool, entry: impl FnOnce() -> Entry) {
        if !notable && !traced {
            return;
        }
        let Some(entries) = self.entries.get() else { return };
        let mut entry = entry();
        if let Some(id) = entry.id.as_mut().filter(|id| id.len() > MAX_ID_LEN) {
            *id = id[..id.floor_char_boundary(MAX_ID_LEN)].to_owned();
        }
        if traced {
            entry.log();
        }
        entries.lock().push(entry, Instant::now());
    }
}

impl Entries {
    fn push(&mut self, entry: Entry, now: Instant) {
        let client = entry.player.ok_or(entry.session);
        self.usage.expire(now);
        let list = if self.usage.of(client) < ALLOWANCE.0 {
            self.usage.add(client, 1, ALLOWANCE.1, now);
            &mut self.ordinary
        } else {
            &mut self.floods
        };
        if list.len() == ENTRIES_KEPT {
            list.pop_front();
        }
        list.push_back(entry);
    }
}

impl Entry {
    fn log(&self) {
        tracing::info!(
            target: super::log::UNLIMITED,
            session = self.session,
            player = self.player.map(display),
            id = self.id.as_ref().map(display),
            route = self.route,
            started = %humantime::format_rfc3339_micros(self.started),
            seconds = self.elapsed.as_secs_f64(),
            tries = self.tries,
            state = self.state,
            outcome = self.outcome.map(Outcome::label),
            "trace: request"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_does_not_push_out_another_session() {
        let journal = Journal::default();
        journal.open();
        for session in std::iter::once(1).chain(std::iter::repeat_n(2, 2 * ENTRIES_KEPT)) {
            journal.record(true, false, || Entry {
                session: Some(session),
                player: None,
                id: None,
                route: String::new(),
                state: "replied",
                outcome: None,
                started: SystemTime::UNIX_EPOCH,
                elapsed: Duration::ZERO,
                tries: 1,
            });
        }
        assert_eq!(journal.find(|entry| entry.session == Some(1), 10).len(), 1);
    }
}

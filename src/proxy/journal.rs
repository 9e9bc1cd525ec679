//! What an operator can ask about single requests: the latest outcomes, and a trace in the log.

use std::{
    collections::VecDeque,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use parking_lot::{Mutex, MutexGuard};

use crate::message::{Digest, Outcome};

/// Some 10 MB when full.
const ENTRIES_KEPT: usize = 50_000;
/// Clients choose their ids.
const LONGEST_ID: usize = 96;

/// Does nothing until the admin port opens it.
#[derive(Default)]
pub struct Journal {
    entries: OnceLock<Mutex<VecDeque<Entry>>>,
    /// [`Trace`], in a form that costs sessions no lock.
    traced_player: AtomicU64,
    traced_below: AtomicU64,
}

/// One answered request.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Plain HTTP has none.
    pub session: Option<u64>,
    pub player: Option<Digest>,
    /// For HTTP, the digest of its `Idempotency-Key`, since the key can unlock the reply.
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
    /// A [`Digest::short`].
    pub player: Option<u64>,
    /// The share of all sessions and HTTP requests, from 0 to 1.
    pub sample: f64,
}

impl Journal {
    pub fn open(&self) {
        self.entries.get_or_init(Mutex::default);
    }

    pub fn set_trace(&self, trace: Trace) {
        self.traced_player.store(trace.player.unwrap_or(0), Relaxed);
        self.traced_below.store((trace.sample * u64::MAX as f64) as u64, Relaxed);
    }

    /// The newest entries that are `wanted`, newest first.
    pub fn find(&self, wanted: impl Fn(&Entry) -> bool, most: usize) -> Vec<Entry> {
        let Some(entries) = self.entries() else { return Vec::new() };
        entries.iter().rev().filter(|entry| wanted(entry)).take(most).cloned().collect()
    }

    /// Sampling goes by session, so that a trace shows whole conversations.
    pub(super) fn is_traced(&self, session: Option<u64>, player: Option<Digest>) -> bool {
        // 2^64 over the golden ratio spreads consecutive numbers evenly.
        let lot = || session.map_or_else(rand::random, |n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let below = self.traced_below.load(Relaxed);
        below > 0 && lot() <= below
            || player.is_some_and(|player| player.short() == self.traced_player.load(Relaxed))
    }

    /// Keeps an entry that is `notable` or `traced`. For any other request it costs a branch.
    pub(super) fn record(&self, notable: bool, traced: bool, entry: impl FnOnce() -> Entry) {
        if !(notable || traced) || self.entries.get().is_none() {
            return;
        }
        let mut entry = entry();
        if let Some(id) = entry.id.as_mut().filter(|id| id.len() > LONGEST_ID) {
            *id = id[..id.floor_char_boundary(LONGEST_ID)].to_owned();
        }
        if traced {
            entry.log();
        }
        if let Some(mut entries) = self.entries() {
            if entries.len() == ENTRIES_KEPT {
                entries.pop_front();
            }
            entries.push_back(entry);
        }
    }

    fn entries(&self) -> Option<MutexGuard<'_, VecDeque<Entry>>> {
        Some(self.entries.get()?.lock())
    }
}

impl Entry {
    fn log(&self) {
        tracing::info!(
            target: crate::telemetry::UNLIMITED,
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

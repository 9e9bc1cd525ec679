//! The one timer of each host.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    time::{Duration, Instant},
};

use super::Host;

#[derive(Default)]
pub struct Timers {
    deadlines: BTreeMap<Host, Option<Instant>>,
    /// When each fires, whose it is, and its deadline. One that has been replaced is skipped.
    queue: BinaryHeap<Reverse<(Instant, Host, Instant)>>,
}

impl Timers {
    /// If the deadline is a new one, `lateness` says how long after it the timer fires.
    pub fn set(
        &mut self,
        host: Host,
        deadline: Option<Instant>,
        lateness: impl FnOnce(Instant) -> Duration,
    ) {
        if self.deadlines.insert(host, deadline) != Some(deadline)
            && let Some(deadline) = deadline
        {
            self.queue.push(Reverse((deadline + lateness(deadline), host, deadline)));
        }
    }

    /// Drops the replaced timers that are first in line, and gives the time of the next to fire.
    pub fn poll_next(&mut self) -> Option<Instant> {
        loop {
            let &Reverse((fires_at, host, deadline)) = self.queue.peek()?;
            if self.deadlines[&host] == Some(deadline) {
                return Some(fires_at);
            }
            self.queue.pop();
        }
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Host> {
        self.poll_next().filter(|&fires_at| fires_at <= now)?;
        let Reverse((_, host, _)) = self.queue.pop()?;
        self.deadlines.insert(host, None);
        Some(host)
    }
}

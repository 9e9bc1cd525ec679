//! The process's memory budget. When it gets tight, new work is refused and held sessions end,
//! oldest first. When it is used up, nothing large may grow.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;

/// A player in ordinary play stays below this, and so is never the one to go.
const LARGE: usize = 256 * 1024;

type Evict = Box<dyn FnOnce() + Send>;

pub(super) struct Memory {
    limit: AtomicUsize,
    used: AtomicUsize,
    /// Held sessions, by when they were left and their number.
    held: Mutex<BTreeMap<(Instant, u64), Option<Evict>>>,
}

/// What one session, connection or body counts for, until it is dropped.
pub(super) struct Charge {
    memory: Arc<Memory>,
    bytes: usize,
}

/// A held session's place in the line to be evicted, which it leaves on drop.
pub(super) struct Evictable {
    memory: Arc<Memory>,
    place: (Instant, u64),
}

impl Memory {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), used: 0.into(), held: Mutex::default() })
    }

    pub(super) fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        self.relieve();
    }

    /// The last fifth is left for those who are playing.
    pub(super) fn is_tight(&self) -> bool {
        self.used.load(Relaxed) >= self.limit.load(Relaxed) / 5 * 4
    }

    pub(super) fn is_full(&self) -> bool {
        self.used.load(Relaxed) >= self.limit.load(Relaxed)
    }

    pub(super) fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { memory: self.clone(), bytes: 0 };
        charge.set(bytes);
        charge
    }

    /// One goes at a time: the next is asked only if the memory of the last was not enough.
    fn relieve(&self) {
        if self.is_tight()
            && let Some(evict) = self.held.lock().values_mut().next().and_then(Option::take)
        {
            evict();
        }
    }
}

impl Charge {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Puts a held session in line, to be told by `evict` if its memory is needed.
    pub(super) fn offer(
        &self,
        place: (Instant, u64),
        evict: impl FnOnce() + Send + 'static,
    ) -> Evictable {
        self.memory.held.lock().insert(place, Some(Box::new(evict)));
        self.memory.relieve();
        Evictable { memory: self.memory.clone(), place }
    }

    /// Says whether the owner may keep that much.
    pub(super) fn set(&mut self, bytes: usize) -> bool {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes <= before {
            self.memory.used.fetch_sub(before - bytes, Relaxed);
            return true;
        }
        let used = self.memory.used.fetch_add(bytes - before, Relaxed) + bytes - before;
        self.memory.relieve();
        bytes < LARGE || used <= self.memory.limit.load(Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl Drop for Evictable {
    fn drop(&mut self) {
        self.memory.held.lock().remove(&self.place);
        self.memory.relieve();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn evicts_the_oldest_and_no_more_than_it_must() {
        let (memory, now) = (Memory::new(1000), Instant::now());
        let (evictions, evicted) = mpsc::channel();
        let mut sessions: Vec<_> = (0..3)
            .map(|number| {
                let evictions = evictions.clone();
                let evict = move || evictions.send(number).unwrap();
                let charge = memory.charge(200);
                let evictable = charge.offer((now, number), evict);
                (charge, evictable)
            })
            .collect();
        let _live = [memory.charge(250), memory.charge(250)];
        for expected in [Some(0), Some(1), None] {
            assert_eq!(evicted.try_iter().last(), expected);
            sessions.remove(0);
        }
    }
}

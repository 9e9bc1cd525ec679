//! Stands for a task's waker and its timer. Nobody acts unless woken, so a missed wake-up shows as
//! a stall.

use std::{cell::Cell, rc::Rc, time::Instant};

use tideover::policy::earliest;

#[derive(Clone, Default)]
pub struct Alarm(Rc<Cell<Option<Instant>>>);

impl Alarm {
    /// It rings at this time, unless it is set for an earlier one.
    pub fn set(&self, time: impl Into<Option<Instant>>) {
        self.0.set(earliest([self.0.get(), time.into()]));
    }

    pub fn time(&self) -> Option<Instant> {
        self.0.get()
    }

    /// Turns it off if it is ringing, and says whether it was.
    pub fn silence(&self, now: Instant) -> bool {
        self.0.get().is_some_and(|time| time <= now) && self.0.take().is_some()
    }
}

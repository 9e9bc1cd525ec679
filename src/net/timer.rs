//! A timer for a deadline that moves with nearly every packet.

use std::{
    pin::Pin,
    task::Context,
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep, sleep_until};

pub struct Timer(Pin<Box<Sleep>>);

impl Timer {
    /// Has the task woken at `deadline`, and no longer at the last one.
    pub fn arm(&mut self, cx: &mut Context<'_>, deadline: Instant) {
        // `Sleep::reset` to a later time would still wake the thread at the earlier one.
        if self.0.deadline().into_std() != deadline {
            self.0.set(sleep_until(deadline.into()));
        }
        if self.0.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    pub fn has_fired(&self) -> bool {
        self.0.is_elapsed()
    }
}

impl Default for Timer {
    fn default() -> Self {
        Self(Box::pin(sleep(Duration::ZERO)))
    }
}

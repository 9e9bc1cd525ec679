//! A timer for a deadline that moves with nearly every message.

use std::{
    pin::Pin,
    task::Context,
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep, sleep_until};

/// A timer that was set at least this far ahead stays when the deadline moves back. A few needless
/// wake-ups a second cost less than a new timer for each message.
const DISTANT: Duration = Duration::from_millis(200);

pub struct Timer {
    sleep: Pin<Box<Sleep>>,
    is_distant: bool,
}

impl Timer {
    /// Has the task woken at `deadline`. It may be woken earlier too, and then arms the timer again.
    pub fn arm(&mut self, cx: &mut Context<'_>, deadline: Instant) {
        let armed = self.sleep.deadline().into_std();
        let may_stay = self.is_distant && armed < deadline && !self.has_fired();
        if armed != deadline && !may_stay {
            // `Sleep::reset` to a later time would still wake the thread at the earlier one.
            self.sleep.set(sleep_until(deadline.into()));
            self.is_distant = deadline >= Instant::now() + DISTANT;
        }
        if self.sleep.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    pub fn has_fired(&self) -> bool {
        self.sleep.is_elapsed()
    }
}

impl Default for Timer {
    fn default() -> Self {
        Self { sleep: Box::pin(sleep(Duration::ZERO)), is_distant: false }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, task::Poll};

    use super::*;

    #[tokio::test]
    async fn a_deadline_is_met_whichever_way_it_has_moved() {
        for first in [Duration::ZERO, DISTANT * 3 / 2, Duration::from_secs(3600)] {
            let (mut timer, start) = (Timer::default(), Instant::now());
            let (mut first, deadline) = (Some(start + first), start + DISTANT * 2);
            let woken = poll_fn(|cx| {
                if let Some(first) = first.take() {
                    timer.arm(cx, first);
                }
                timer.arm(cx, deadline);
                if timer.has_fired() { Poll::Ready(Instant::now()) } else { Poll::Pending }
            });
            let woken = tokio::time::timeout(Duration::from_secs(60), woken).await.unwrap();
            assert!((deadline..start + Duration::from_secs(60)).contains(&woken));
        }
    }
}

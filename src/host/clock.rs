//! A clock that leaves out the time for which a device was suspended.
//!
//! On some systems the monotonic clock stands still in a suspension, and there is nothing to do. On
//! others it runs on, and the only sign is a turn that comes late. So whoever waits for a timeout on
//! a device takes a turn at every [`TICK`].

use std::time::Duration;

use web_time::Instant;

pub const TICK: Duration = Duration::from_millis(250);

/// How much of the gap between two ticks the process cannot have been running for.
pub fn suspended_in(gap: Duration) -> Duration {
    gap.saturating_sub(2 * TICK)
}

#[derive(Debug, Default)]
pub(super) struct AwakeClock {
    suspended: Duration,
    /// The real time of the last turn, if the next was due within a tick.
    last_tick: Option<Instant>,
}

impl AwakeClock {
    /// Starts a turn, and gives its time on this clock.
    pub fn advance(&mut self, real: Instant) -> Instant {
        if let Some(last) = self.last_tick.take() {
            self.suspended += suspended_in(real.saturating_duration_since(last));
        }
        real - self.suspended
    }

    /// Ends a turn at `real`, and gives the real time of the next tick.
    pub fn tick(&mut self, real: Instant) -> Instant {
        self.last_tick = Some(real);
        real + TICK
    }

    pub fn to_real(&self, time: Instant) -> Instant {
        time + self.suspended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gap_between_ticks_is_a_suspension() {
        let (mut clock, start, minute) = (AwakeClock::default(), Instant::now(), TICK * 240);
        let idle = start + minute;
        assert_eq!(clock.advance(idle), idle);
        let tick = clock.tick(idle);
        assert_eq!(clock.advance(tick), tick);
        clock.tick(tick);
        let woken = clock.advance(tick + minute);
        assert_eq!(woken, tick + 2 * TICK);
        assert_eq!(clock.to_real(woken), tick + minute);
    }
}

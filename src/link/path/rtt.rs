//! Measures a path's round trip, and from it how long to wait for an ack.

use std::time::Duration;

use web_time::Instant;

use super::queue::{Queue, blend};

/// Assumed until the first sample.
const GUESS: Duration = Duration::from_millis(150);
/// A longer sample counts as this, so that a peer cannot put every timer out of reach.
const MAX_RTT: Duration = Duration::from_secs(5);
/// A sample that is far above the others counts as this at most. It is more likely a stall than the
/// path, and the next loss should not wait as long.
const MAX_OUTLIER: Duration = Duration::from_secs(1);
/// What timers and schedulers add at both ends.
const TIMER_SLACK: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub struct Rtt {
    pub queue: Queue,
    samples: u32,
    smoothed: Duration,
    /// The mean distance of a sample from the smoothed value.
    deviation: Duration,
    latest: Duration,
    /// How much later than usual a packet has been seen to arrive after it was given up.
    lateness: Duration,
}

impl Rtt {
    pub fn new(now: Instant) -> Self {
        let [deviation, latest, lateness] = [Duration::ZERO; 3];
        Self {
            queue: Queue::new(now, GUESS),
            samples: 0,
            smoothed: GUESS,
            deviation,
            latest,
            lateness,
        }
    }

    pub fn handle_sample(&mut self, now: Instant, sample: Duration) {
        let previous = self.latest;
        let credible = (self.smoothed * 4).clamp(MAX_OUTLIER, MAX_RTT);
        self.latest = sample.min(if self.is_measured() { credible } else { MAX_RTT });
        self.samples = self.samples.saturating_add(1);
        let distance =
            if self.samples == 1 { self.latest / 8 } else { self.latest.abs_diff(self.smoothed) };
        self.deviation = blend(self.deviation, distance, self.samples.min(8));
        self.smoothed = blend(self.smoothed, self.latest, self.samples.min(8));
        self.lateness -= self.lateness / 256;
        self.queue.handle_sample(now, self.latest);
        if self.samples > 4 {
            self.forget_drained_queue(previous.max(self.latest));
        }
    }

    /// A game gives only a few samples a second, so the averages alone would keep timeouts long for
    /// many seconds after a queue has gone. `recent` is the higher of the last two samples.
    fn forget_drained_queue(&mut self, recent: Duration) {
        if self.smoothed > recent {
            let queued = recent.saturating_sub(self.queue.floor());
            self.deviation = self.deviation.min((queued / 2).max(self.queue.base() / 8));
            self.smoothed = recent;
        }
    }

    /// A packet that a later one had overtaken was acked after all, `age` after it was sent.
    pub fn handle_late(&mut self, age: Duration) {
        self.lateness = self.lateness.max(age.saturating_sub(self.smoothed)).min(self.smoothed);
    }

    pub fn is_measured(&self) -> bool {
        self.samples > 0
    }

    pub fn latest(&self) -> Duration {
        self.latest
    }

    pub fn smoothed(&self) -> Duration {
        self.smoothed
    }

    /// How long after it was sent a packet is given up, once a later one has been acked.
    pub fn reordering_timeout(&self) -> Duration {
        self.latest + (self.queue.floor() / 16).max(self.lateness * 2) + TIMER_SLACK / 2
    }

    /// How long after it was sent any other is given up, if it would have been acked at once.
    pub fn timeout(&self) -> Duration {
        let margin = (self.smoothed / 16).max(self.deviation * 4).max(self.lateness);
        self.smoothed.max(self.latest) + margin + TIMER_SLACK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timeout_is_short_again_soon_after_a_queue_has_gone() {
        let start = Instant::now();
        let mut rtt = Rtt::new(start);
        for (n, sample) in (0..).zip([[40; 20].as_slice(), &[300, 600, 400, 42, 41]].concat()) {
            rtt.handle_sample(
                start + Duration::from_millis(500 * n),
                Duration::from_millis(sample),
            );
        }
        assert!(rtt.timeout() < Duration::from_millis(70), "{rtt:?}");
    }
}

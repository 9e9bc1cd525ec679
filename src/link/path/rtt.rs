//! What round trips say of a path: how long to wait for an ack, and whether a queue is standing.

use std::time::{Duration, Instant};

/// Assumed until the first sample.
const GUESS: Duration = Duration::from_millis(150);
/// A longer sample counts as this, so that a peer cannot put every timer out of reach.
const LONGEST: Duration = Duration::from_secs(5);
/// The base is the lowest smoothed round trip of this period and the last. So a longer route, or
/// a queue that others keep standing, becomes the new base.
const BASE_PERIOD: Duration = Duration::from_secs(5);
/// What timers and schedulers add at both ends.
const TIMER_SLACK: Duration = Duration::from_millis(5);
/// A shorter queue is not told from noise.
const LEAST_QUEUE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Rtt {
    samples: u32,
    smoothed: Duration,
    /// The mean step from one sample to the next, which a growing queue barely moves.
    jitter: Duration,
    /// The newest first.
    recent: [Duration; 4],
    lowest: [Duration; 2],
    period_began: Instant,
    /// How much later than usual a packet has been seen to arrive after it was given up.
    lateness: Duration,
}

impl Rtt {
    pub fn new(now: Instant) -> Self {
        Self {
            samples: 0,
            smoothed: GUESS,
            jitter: Duration::ZERO,
            recent: [Duration::ZERO; 4],
            lowest: [LONGEST; 2],
            period_began: now,
            lateness: Duration::ZERO,
        }
    }

    pub fn handle_sample(&mut self, now: Instant, sample: Duration) {
        let sample = sample.min(LONGEST);
        let step = if self.samples == 0 { sample / 8 } else { sample.abs_diff(self.recent[0]) };
        self.samples = self.samples.saturating_add(1);
        let blend = |mean: Duration, new, weight: u32| (mean * (weight - 1) + new) / weight;
        self.smoothed = blend(self.smoothed, sample, self.samples.min(8));
        self.jitter = blend(self.jitter, step, self.samples.min(16));
        self.recent.rotate_right(1);
        self.recent[0] = sample;
        self.lateness -= self.lateness / 256;

        if now >= self.period_began + BASE_PERIOD {
            (self.lowest, self.period_began) = ([LONGEST, self.lowest[0]], now);
        }
        if self.samples as usize >= self.recent.len() {
            self.lowest[0] = self.lowest[0].min(self.smoothed);
        }
    }

    /// A packet that a later one had overtaken was acked after all, `age` after it was sent.
    pub fn handle_late(&mut self, age: Duration) {
        self.lateness = self.lateness.max(age.saturating_sub(self.smoothed)).min(self.smoothed);
    }

    pub fn is_measured(&self) -> bool {
        self.samples > 0
    }

    pub fn smoothed(&self) -> Duration {
        self.smoothed
    }

    pub fn jitter(&self) -> Duration {
        self.jitter
    }

    /// The round trip with no queue of ours. A raw minimum would mistake jitter for a queue.
    pub fn base(&self) -> Duration {
        self.lowest[0].min(self.lowest[1]).min(self.smoothed)
    }

    /// How long after it was sent a packet is given up, if it would have been acked at once.
    pub fn patience(&self) -> Duration {
        let margin = (self.smoothed / 16).max(self.jitter * 3).max(self.lateness);
        self.smoothed.max(self.recent[0]) + margin + TIMER_SLACK
    }

    pub fn has_queue(&self) -> bool {
        let least = self.recent.into_iter().min().unwrap_or_default();
        least > self.base() + LEAST_QUEUE.max(self.base() / 6).max(self.jitter * 3 / 2)
    }
}

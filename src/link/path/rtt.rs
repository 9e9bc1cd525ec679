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
    latest: Duration,
    /// The mean step from one tick's sample to the next, which a growing queue barely moves.
    jitter: Duration,
    /// Samples close together in time tell little more than one, so some of the estimates take
    /// only one in each tick of half a round trip. This is the last such, and its time.
    tick: (Instant, Duration),
    ticks: u32,
    mean: Duration,
    /// What the ticks' samples have added up to above the usual. One spike stays under the limit.
    excess: Duration,
    lowest: [Duration; 2],
    floor: [Duration; 2],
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
            latest: Duration::ZERO,
            tick: (now, Duration::ZERO),
            ticks: 0,
            mean: GUESS,
            excess: Duration::ZERO,
            lowest: [LONGEST; 2],
            floor: [LONGEST; 2],
            period_began: now,
            lateness: Duration::ZERO,
        }
    }

    pub fn handle_sample(&mut self, now: Instant, sample: Duration) {
        let sample = sample.min(LONGEST);
        self.samples = self.samples.saturating_add(1);
        self.smoothed = blend(self.smoothed, sample, self.samples.min(8));
        self.latest = sample;
        self.lateness -= self.lateness / 256;
        if now >= self.period_began + BASE_PERIOD {
            (self.lowest, self.period_began) = ([LONGEST, self.lowest[0]], now);
            self.floor = [LONGEST, self.floor[0]];
        }
        self.floor[0] = self.floor[0].min(sample);
        if self.ticks == 0 || now >= self.tick.0 + self.base() / 2 {
            self.handle_tick(now, sample);
        }
    }

    fn handle_tick(&mut self, now: Instant, sample: Duration) {
        let step = if self.ticks == 0 { sample / 8 } else { sample.abs_diff(self.tick.1) };
        (self.tick, self.ticks) = ((now, sample), self.ticks.saturating_add(1));
        self.mean = blend(self.mean, sample, self.ticks.min(8));
        if self.ticks >= 4 {
            self.lowest[0] = self.lowest[0].min(self.mean);
        }
        let margin = self.margin();
        self.jitter = blend(self.jitter, step, self.ticks.min(16));
        let added = sample.saturating_sub(self.base()).min(2 * margin);
        self.excess = (self.excess + added).saturating_sub(margin).min(2 * margin);
    }

    /// How far above the base a sample has to be to suggest a queue.
    fn margin(&self) -> Duration {
        let dip = self.base().saturating_sub(self.floor());
        LEAST_QUEUE.max(self.base() / 6).max((self.jitter * 2).max(dip * 3 / 2).min(self.base()))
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
        self.lowest[0].min(self.lowest[1]).min(self.mean)
    }

    /// The shortest recent round trip.
    pub fn floor(&self) -> Duration {
        self.floor[0].min(self.floor[1]).min(self.mean)
    }

    /// How long after it was sent a packet is given up, if it would have been acked at once.
    pub fn patience(&self) -> Duration {
        let margin = (self.smoothed / 16).max(self.jitter * 3).max(self.lateness);
        self.smoothed.max(self.latest) + margin + TIMER_SLACK
    }

    pub fn has_queue(&self) -> bool {
        let margin = self.margin();
        self.excess > margin && self.latest > self.base() + margin
    }
}

fn blend(mean: Duration, new: Duration, weight: u32) -> Duration {
    (mean * (weight - 1) + new) / weight
}

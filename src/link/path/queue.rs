//! Tells a standing queue from jitter, and finds the round trip that the path has without one.
//!
//! Samples close together in time tell little more than one, so most of this goes by ticks: one
//! sample in each half of a round trip.

use std::time::Duration;

use web_time::Instant;

/// The lowest values are those of this period and the last. So a longer route, or a queue that
/// others keep standing, soon becomes the new normal.
const PERIOD: Duration = Duration::from_secs(5);
/// While the base is held, it rises by this much in a period at most.
const CREEP: Duration = Duration::from_millis(1);
/// A shorter queue is not told from noise.
const MIN_QUEUE: Duration = Duration::from_millis(10);
/// Delay that is gone again after this many samples was a spike, and is remembered for this long.
const MAX_SPIKE: u8 = 2;
const SPIKE_MEMORY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
struct Lowest {
    sample: Duration,
    mean: Duration,
}

impl Lowest {
    const UNKNOWN: Self = Self { sample: Duration::MAX, mean: Duration::MAX };
}

#[derive(Debug)]
pub struct Queue {
    ticks: u32,
    /// The time and the sample of the last tick.
    tick: (Instant, Duration),
    mean: Duration,
    jitter: Duration,
    /// What recent ticks have added up to above the margin. One spike does not fill it.
    excess: Duration,
    /// This period's first.
    lowest: [Lowest; 2],
    period_began: Instant,
    is_base_held: bool,
    /// How far the latest sample is above the base, in margins.
    height: f64,
    /// The excess in margins, while the latest sample is above the margin too.
    evidence: f64,
    /// The samples in a row that have been above the margin.
    high_samples: u8,
    spiked_at: Option<Instant>,
}

impl Queue {
    pub fn new(now: Instant, guess: Duration) -> Self {
        Self {
            ticks: 0,
            tick: (now, guess),
            mean: guess,
            jitter: Duration::ZERO,
            excess: Duration::ZERO,
            lowest: [Lowest::UNKNOWN; 2],
            period_began: now,
            is_base_held: false,
            height: 0.0,
            evidence: 0.0,
            high_samples: 0,
            spiked_at: None,
        }
    }

    /// Keeps this period from raising the base, since the link's own redundancy may be queueing.
    pub fn hold_base(&mut self) {
        self.is_base_held = true;
    }

    pub fn handle_sample(&mut self, now: Instant, sample: Duration) {
        if now >= self.period_began + PERIOD {
            let [mut last, before] = self.lowest;
            if std::mem::take(&mut self.is_base_held) {
                last.mean = last.mean.min(before.mean.saturating_add(CREEP));
            }
            (self.lowest, self.period_began) = ([Lowest::UNKNOWN, last], now);
        }
        self.lowest[0].sample = self.lowest[0].sample.min(sample);
        if self.ticks == 0 || now >= self.tick.0 + self.base() / 2 {
            self.handle_tick(now, sample);
        }
        let margin = self.margin();
        self.height = sample.saturating_sub(self.base()).div_duration_f64(margin);
        if self.is_possible() {
            self.evidence = self.excess.div_duration_f64(margin);
            self.high_samples = self.high_samples.saturating_add(1);
        } else {
            if (1..=MAX_SPIKE).contains(&self.high_samples) {
                self.spiked_at = Some(now);
            }
            (self.evidence, self.high_samples) = (0.0, 0);
        }
    }

    fn handle_tick(&mut self, now: Instant, sample: Duration) {
        let step = if self.ticks == 0 { sample / 8 } else { sample.abs_diff(self.tick.1) };
        (self.tick, self.ticks) = ((now, sample), self.ticks.saturating_add(1));
        self.mean = blend(self.mean, sample, self.ticks.min(8));
        if self.ticks >= 4 {
            self.lowest[0].mean = self.lowest[0].mean.min(self.mean);
        }
        let margin = self.margin();
        self.jitter = blend(self.jitter, step, self.ticks.min(16));
        let added = sample.saturating_sub(self.base()).min(2 * margin);
        self.excess = (self.excess + added).saturating_sub(margin).min(4 * margin);
    }

    /// How far above the base a sample has to be to suggest a queue. Jitter reaches about as far
    /// above the base as it dips below it, while a queue only adds.
    fn margin(&self) -> Duration {
        let (base, dip) = (self.base(), self.base().saturating_sub(self.floor()));
        let noise = (self.jitter * 2).max(dip * 3 / 2).min(base);
        MIN_QUEUE.max(base / 6).max(noise)
    }

    /// The latest sample suggests a queue.
    pub fn is_possible(&self) -> bool {
        self.height > 1.0
    }

    /// The latest sample is above what a full window of this link's would cause.
    pub fn is_deep(&self) -> bool {
        self.height > 3.0
    }

    /// The latest sample is far beyond what jitter explains.
    pub fn is_long(&self) -> bool {
        self.height > 5.0
    }

    /// There has been a queue for two ticks or more.
    pub fn is_likely(&self) -> bool {
        self.evidence > 1.0
    }

    /// There has been one for four or more, which a handover or a busy host seldom causes.
    pub fn is_standing(&self) -> bool {
        self.evidence > 3.0
    }

    /// Delay has lately come and gone too quickly to be a queue.
    pub fn has_spikes(&self, now: Instant) -> bool {
        self.spiked_at.is_some_and(|at| now < at + SPIKE_MEMORY)
    }

    /// The usual round trip with no queue.
    pub fn base(&self) -> Duration {
        self.lowest[0].mean.min(self.lowest[1].mean).min(self.mean)
    }

    /// The shortest recent round trip.
    pub fn floor(&self) -> Duration {
        self.lowest[0].sample.min(self.lowest[1].sample).min(self.mean)
    }

    /// The mean step from one tick to the next, which a growing queue barely moves.
    pub fn jitter(&self) -> Duration {
        self.jitter
    }
}

/// Moves a mean of `weight` samples on by one.
pub fn blend(mean: Duration, new: Duration, weight: u32) -> Duration {
    (mean * (weight - 1) + new) / weight
}

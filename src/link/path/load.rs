//! Measures the rate at which a link has to send, with no redundancy.

use std::time::Duration;

use web_time::Instant;

/// In seconds: how far back the mean rate, and the largest burst, look.
const MEAN_SPAN: f64 = 1.0;
const BURST_SPAN: f64 = 2.0;
/// Packets that are closer together than this belong to one burst.
const BURST_GAP: Duration = Duration::from_millis(5);
/// On a shorter path, the round trip is mostly the time that the hosts take.
const MIN_ROUND_TRIP: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Load {
    mean: f64,
    /// The bytes of the latest burst, and of the largest recent one.
    burst: f64,
    largest_burst: f64,
    recorded_at: Instant,
    round_trip: Duration,
}

impl Load {
    pub fn new(now: Instant) -> Self {
        let round_trip = MIN_ROUND_TRIP;
        Self { mean: 0.0, burst: 0.0, largest_burst: 0.0, recorded_at: now, round_trip }
    }

    /// Counts a packet, and gives the time since the last one.
    pub fn record(&mut self, now: Instant, size: usize) -> Duration {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.recorded_at, now));
        let (size, seconds) = (size as f64, gap.as_secs_f64());
        self.mean = self.mean / (1.0 + seconds / MEAN_SPAN) + size / MEAN_SPAN;
        self.burst = if gap < BURST_GAP { self.burst + size } else { size };
        self.largest_burst = (self.largest_burst / (1.0 + seconds / BURST_SPAN)).max(self.burst);
        gap
    }

    pub fn set_round_trip(&mut self, round_trip: Duration) {
        self.round_trip = round_trip.max(MIN_ROUND_TRIP);
    }

    /// In bytes a second, and never zero.
    pub fn mean(&self) -> f64 {
        self.mean.max(1.0)
    }

    /// In bytes.
    pub fn largest_burst(&self) -> usize {
        self.largest_burst as usize
    }

    /// The rate in the busiest round trip. It is above the mean if messages are further apart than
    /// that.
    pub fn busiest(&self) -> f64 {
        self.mean().max(self.largest_burst / self.round_trip.as_secs_f64())
    }
}

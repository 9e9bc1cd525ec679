//! The distribution of a route's times, in a fixed amount of memory.

use std::time::Duration;

/// Each doubling of the time has four buckets, so a quantile is at most a quarter too high.
const STEPS: u32 = 4;
/// The buckets reach from 64 µs to over four minutes.
const MIN_MICROS: u64 = 64;
const BUCKETS: usize = 88;

#[derive(Clone, Debug)]
pub struct Latency {
    buckets: [u64; BUCKETS],
    count: u64,
    total_micros: u64,
    longest_micros: u64,
}

impl Default for Latency {
    fn default() -> Self {
        Self { buckets: [0; BUCKETS], count: 0, total_micros: 0, longest_micros: 0 }
    }
}

impl Latency {
    pub(super) fn record(&mut self, time: Duration) {
        let micros = time.as_micros() as u64;
        self.buckets[bucket_of(micros)] += 1;
        self.count += 1;
        self.total_micros += micros;
        self.longest_micros = self.longest_micros.max(micros);
    }

    pub(super) fn add(&mut self, other: &Self) {
        for (own, other) in self.buckets.iter_mut().zip(other.buckets) {
            *own += other;
        }
        self.count += other.count;
        self.total_micros += other.total_micros;
        self.longest_micros = self.longest_micros.max(other.longest_micros);
    }

    pub fn mean(&self) -> Option<Duration> {
        self.total_micros.checked_div(self.count).map(Duration::from_micros)
    }

    /// The time within which this share of the requests were over.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let (wanted, mut seen) = ((self.count as f64 * share).ceil().max(1.0) as u64, 0);
        let bucket = self.buckets.iter().position(|count| {
            seen += count;
            seen >= wanted
        })?;
        let limit = if bucket + 1 == BUCKETS { u64::MAX } else { start_of(bucket + 1) };
        Some(Duration::from_micros(limit.min(self.longest_micros)))
    }
}

fn bucket_of(micros: u64) -> usize {
    let micros = micros.max(MIN_MICROS);
    let doublings = micros.ilog2() - MIN_MICROS.ilog2();
    let step = (micros >> (micros.ilog2() - STEPS.ilog2())) as u32 - STEPS;
    ((doublings * STEPS + step) as usize).min(BUCKETS - 1)
}

fn start_of(bucket: usize) -> u64 {
    let (doublings, step) = (bucket as u32 / STEPS, bucket as u32 % STEPS);
    (MIN_MICROS << doublings) / u64::from(STEPS) * u64::from(STEPS + step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_never_too_low_and_at_most_a_quarter_too_high() {
        assert_eq!(Latency::default().quantile(0.99), None);
        for micros in (7..28).flat_map(|power| [(1 << power) - 1, 1 << power, 3 << (power - 1)]) {
            let (mut latency, time) = (Latency::default(), Duration::from_micros(micros));
            latency.record(time);
            latency.record(Duration::from_secs(3600));
            let median = latency.quantile(0.5).unwrap();
            assert!(time <= median && median <= time * 5 / 4, "{time:?} gave {median:?}");
            assert_eq!(latency.quantile(0.99), Some(Duration::from_secs(3600)));
        }
    }
}

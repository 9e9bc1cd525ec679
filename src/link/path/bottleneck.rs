//! Measures the rate of the narrowest link on the way here. Packets that were sent back to back
//! leave that link one transmission time apart, however little of it the sender uses.

use web_time::Instant;

/// The estimate is the third highest of this many samples. Other traffic and jitter widen a gap
/// more often than they narrow it.
const SAMPLES: usize = 8;
/// A sample that is this many times lower than the estimate suggests that the rate has fallen.
const FALL: f32 = 4.0;
/// In bytes a second. A higher rate is not told from this one.
const HIGHEST: f64 = 1e9;
/// An estimate that has changed is reported in this many packets, since any may be lost.
const REPORTS: u8 = 3;

#[derive(Debug, Default)]
pub struct BottleneckMeter {
    /// The highest packet number so far, and when it came.
    last: Option<(u64, Instant)>,
    /// In bytes a second, as a ring.
    samples: [f32; SAMPLES],
    count: usize,
    estimate: f32,
    reports_due: u8,
}

impl BottleneckMeter {
    /// `is_paired` says that the packet was sent right behind the one before it.
    pub fn handle_packet(&mut self, now: Instant, number: u64, size: usize, is_paired: bool) {
        match self.last {
            Some((last, _)) if number == last => return,
            // Where packets overtake each other, jitter is far wider than any gap.
            Some((last, _)) if number < last => return self.record(HIGHEST),
            Some((last, at)) if is_paired && number == last + 1 => {
                let gap = now.saturating_duration_since(at).as_secs_f64();
                self.record((size as f64 / gap).min(HIGHEST));
            }
            _ => {}
        }
        self.last = Some((number, now));
    }

    fn record(&mut self, rate: f64) {
        self.samples[self.count % SAMPLES] = rate as f32;
        self.count += 1;
        let mut sorted = self.samples;
        sorted.sort_unstable_by(|a, b| b.total_cmp(a));
        let usual = sorted[((self.count - 1) / 2).min(2)];
        let estimate = self.fallen_from(usual).unwrap_or(usual);
        if (estimate - self.estimate).abs() > self.estimate / 8.0 {
            (self.estimate, self.reports_due) = (estimate, REPORTS);
        } else if self.count.is_multiple_of(2 * SAMPLES) {
            self.reports_due = self.reports_due.max(1);
        }
    }

    /// The new rate, if the last two or more samples are far below `usual`. Where older ones were
    /// too, low samples are just noise.
    fn fallen_from(&self, usual: f32) -> Option<f32> {
        let ages = 1..=self.count.min(SAMPLES);
        let newest_first = ages.map(|age| self.samples[(self.count - age) % SAMPLES]);
        let is_low = |sample: &f32| sample * FALL < usual;
        let run = newest_first.clone().take_while(is_low);
        let length = run.clone().count();
        let is_fall = length >= 2 && newest_first.filter(is_low).count() == length;
        is_fall.then(|| run.fold(0.0, f32::max))
    }

    /// The rate in bytes a second, if the sender may not have heard it yet.
    pub fn report(&self) -> Option<u64> {
        (self.reports_due > 0).then_some(self.estimate as u64)
    }

    pub fn handle_reported(&mut self) {
        self.reports_due = self.reports_due.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// What is reported after pairs of 1,000 bytes that arrive these many microseconds apart.
    fn rate_after(gaps: &[u64]) -> Option<u64> {
        let (mut meter, start) = (BottleneckMeter::default(), Instant::now());
        for (pair, &gap) in (0..).zip(gaps) {
            let first = start + Duration::from_millis(100 * pair);
            meter.handle_packet(first, 2 * pair, 1000, false);
            meter.handle_packet(first + Duration::from_micros(gap), 2 * pair + 1, 1000, true);
        }
        meter.report()
    }

    #[test]
    fn pairs_give_the_rate_and_stray_gaps_do_not_move_it() {
        assert_eq!(rate_after(&[2000, 2000, 9000, 2000, 10, 2000, 30_000, 2000]), Some(500_000));
    }

    #[test]
    fn two_wide_gaps_show_a_fall_only_on_a_steady_path() {
        assert_eq!(rate_after(&[2000, 2000, 2000, 2000, 2000, 20_000, 25_000]), Some(50_000));
        assert_eq!(rate_after(&[2000, 2000, 2000, 20_000, 2000, 20_000, 25_000]), Some(500_000));
    }
}

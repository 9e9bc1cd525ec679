//! Exponential backoff.

use std::time::Duration;

use rand::{Rng, RngExt};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    pub first: Duration,
    pub cap: Duration,
}

impl Backoff {
    /// The longest wait before retry number `retry`, counted from 0.
    pub fn ceiling(&self, retry: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(retry)).min(self.cap)
    }

    /// A wait between zero and the ceiling. The jitter comes after the cap, so that a crowd that
    /// failed together stays spread out however long the outage lasts.
    pub fn full_jitter(&self, retry: u32, rng: &mut impl Rng) -> Duration {
        self.ceiling(retry).mul_f64(rng.random())
    }
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::SmallRng};

    use super::*;

    const BACKOFF: Backoff =
        Backoff { first: Duration::from_millis(100), cap: Duration::from_secs(1) };

    #[test]
    fn doubles_up_to_the_cap() {
        let ceilings = [0, 1, 3, 4, u32::MAX].map(|retry| BACKOFF.ceiling(retry).as_millis());
        assert_eq!(ceilings, [100, 200, 800, 1000, 1000]);
    }

    #[test]
    fn stays_spread_out_past_the_cap() {
        let mut rng = SmallRng::seed_from_u64(1);
        let mut tenths = [0; 10];
        for _ in 0..1000 {
            tenths[BACKOFF.full_jitter(50, &mut rng).as_millis() as usize / 100] += 1;
        }
        assert!(tenths.iter().all(|count| (60..140).contains(count)), "{tenths:?}");
    }
}

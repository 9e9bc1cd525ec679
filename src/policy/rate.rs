//! Rate limits, as token buckets.

use std::time::Duration;

use web_time::Instant;

/// `count` messages in each `period`, all of which may come at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u32,
    pub period: Duration,
}

impl Rate {
    fn per_second(self) -> f64 {
        f64::from(self.count) / self.period.as_secs_f64()
    }
}

#[derive(Clone, Debug)]
pub struct Bucket {
    /// Tokens spent and not yet earned back. Below zero, tokens earned during an outage.
    debt: f64,
    updated: Instant,
}

impl Bucket {
    pub fn full(now: Instant) -> Self {
        Self { debt: 0.0, updated: now }
    }

    /// Takes a token, or says how long it is until there is one.
    pub fn take(&mut self, rate: Rate, now: Instant) -> Result<(), Duration> {
        self.refill(rate, now);
        let missing = self.debt + 1.0 - f64::from(rate.count);
        // The tolerance lets a caller that waited exactly as told succeed despite rounding.
        if missing > 1e-6 {
            return Err(
                Duration::try_from_secs_f64(missing / rate.per_second()).unwrap_or(rate.period)
            );
        }
        self.debt += 1.0;
        Ok(())
    }

    /// Undoes a [`Bucket::take`].
    pub fn refund(&mut self) {
        self.debt = (self.debt - 1.0).max(self.debt.min(0.0));
    }

    /// Lets the tokens of an outage overfill the bucket, so that the backlog behind it passes. Time
    /// that the bucket has counted already earns nothing again.
    pub fn credit_outage(&mut self, rate: Rate, outage: Duration, end: Instant) {
        self.refill(rate, end.checked_sub(outage).unwrap_or(end));
        self.debt -= end.saturating_duration_since(self.updated).as_secs_f64() * rate.per_second();
        self.updated = end.max(self.updated);
    }

    /// Drops what an outage left unspent.
    pub fn drop_credit(&mut self) {
        self.debt = self.debt.max(0.0);
    }

    /// Whether forgetting this bucket would give its owner nothing.
    pub fn is_full(&self, rate: Rate, now: Instant) -> bool {
        self.debt <= self.earned(rate, now)
    }

    fn earned(&self, rate: Rate, now: Instant) -> f64 {
        now.saturating_duration_since(self.updated).as_secs_f64() * rate.per_second()
    }

    fn refill(&mut self, rate: Rate, now: Instant) {
        self.debt = (self.debt - self.earned(rate, now)).max(self.debt.min(0.0));
        self.updated = now.max(self.updated);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: Rate = Rate { count: 4, period: Duration::from_secs(1) };

    fn drain(bucket: &mut Bucket, now: Instant) -> usize {
        (0..100).take_while(|_| bucket.take(RATE, now).is_ok()).count()
    }

    #[test]
    fn admits_a_burst_then_one_for_each_interval() {
        let start = Instant::now();
        let mut bucket = Bucket::full(start);
        assert_eq!(drain(&mut bucket, start), 4);
        let wait = bucket.take(RATE, start).unwrap_err();
        assert_eq!(wait, Duration::from_millis(250));
        assert_eq!(drain(&mut bucket, start + wait), 1);
        assert_eq!(drain(&mut bucket, start + Duration::from_secs(60)), 4);
    }

    #[test]
    fn an_outage_earns_its_own_tokens_and_no_more() {
        let start = Instant::now();
        let mut bucket = Bucket::full(start);
        drain(&mut bucket, start);
        let outage = Duration::from_secs(5);
        bucket.credit_outage(RATE, outage, start + outage);
        assert_eq!(drain(&mut bucket, start + outage), 20);
        bucket.credit_outage(RATE, outage, start + outage);
        assert_eq!(drain(&mut bucket, start + outage), 0);
    }
}

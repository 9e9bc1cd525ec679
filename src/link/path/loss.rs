//! Estimates a path's random loss, and how much redundancy would hide it.

/// The share of messages that may wait for a resend. Both directions together stay well under the
/// one in a hundred that would show in the 99th percentile.
const RESIDUAL: f64 = 0.002;
/// The most redundant packets for each original one.
pub const MAX_REDUNDANCY: f64 = 3.0;
/// Until this many packets have been counted, the path is taken to be lossy. So connecting is quick,
/// and a lossy path is usually found out before a message has gone unprotected.
const YOUNG: f64 = 24.0;
const YOUNG_LOSS: f64 = 0.04;
/// A run of this many lost packets is an outage, not loss.
const OUTAGE_RUN: u64 = 8;
/// The packets that the steady and the quick estimate look back over.
const STEADY: f64 = 500.0;
const QUICK: f64 = 50.0;
/// Loss comes in bursts if it is this much more likely right behind another loss.
const BURSTY: f64 = 0.2;

/// The chance that a packet is lost when the one before it was not. A run of losses so counts once,
/// since redundancy does little against a long one.
#[derive(Debug, Default)]
pub struct Loss {
    outbound: Estimate,
    inbound: Estimate,
    /// The outbound packets lost since the last one that arrived.
    run: u64,
    /// The recent packets that were sent right behind a lost one, and how many of those were lost.
    followers: f64,
    lost_followers: f64,
}

impl Loss {
    /// Takes the fate of each outbound packet, in the order sent.
    pub fn handle_outbound(&mut self, has_arrived: bool, is_paired: bool) {
        // The rest of a long run would outweigh all the short ones.
        if is_paired && (1..=2).contains(&self.run) {
            self.followers += 1.0 - self.followers / QUICK;
            self.lost_followers += f64::from(!has_arrived) - self.lost_followers / QUICK;
        }
        if self.run == 0 {
            self.outbound.record(!has_arrived);
        } else if self.run == OUTAGE_RUN - 1 && !has_arrived {
            self.outbound.retract();
        }
        self.run = if has_arrived { 0 } else { self.run + 1 };
    }

    /// One of the peer's packets arrived, after `skipped` that have not. `None` means that it is
    /// one that had been skipped.
    pub fn handle_inbound(&mut self, skipped: Option<u64>) {
        match skipped {
            Some(skipped) => self.inbound.record((1..OUTAGE_RUN).contains(&skipped)),
            None => self.inbound.retract(),
        }
    }

    /// Whether packets that are sent together tend to be lost together. That is assumed until some
    /// have shown otherwise.
    pub fn is_bursty(&self) -> bool {
        (self.lost_followers + 1.0) / (self.followers + 2.0) > self.outbound.steady + BURSTY
    }

    /// Whether loss has been seen, and is not just assumed of a young path.
    pub fn is_evident(&self) -> bool {
        self.measured() > RESIDUAL
    }

    pub fn is_negligible(&self) -> bool {
        self.expected() <= RESIDUAL
    }

    /// The outbound loss of the last fifty packets or so.
    pub fn recent(&self) -> f64 {
        self.outbound.quick
    }

    /// The mean number of redundant packets that leave the residual loss for a group of `originals`,
    /// whose loss would hold up `held_up` messages. A copy is the parity of a group of one.
    pub fn redundancy_for(&self, originals: usize, held_up: usize) -> f64 {
        let (loss, residual) = (self.expected().min(0.9), RESIDUAL / held_up.clamp(1, 16) as f64);
        if loss <= RESIDUAL {
            return 0.0;
        }
        // `exactly` is the chance that the group needs just `extra` more packets to be complete.
        let mut exactly = (1.0 - loss).powi(originals as i32);
        let (mut failing, mut extra) = (1.0 - exactly, 0.0);
        while extra < MAX_REDUNDANCY * originals as f64 {
            exactly *= loss * (originals as f64 + extra) / (extra + 1.0);
            if failing - exactly <= residual {
                return extra + ((failing - residual) / exactly).max(0.0);
            }
            (failing, extra) = (failing - exactly, extra + 1.0);
        }
        extra
    }

    fn expected(&self) -> f64 {
        let is_young = self.outbound.samples + self.inbound.samples < YOUNG;
        self.measured().max(if is_young { YOUNG_LOSS } else { 0.0 })
    }

    fn measured(&self) -> f64 {
        self.outbound.expected().max(self.outbound.pooled(self.inbound).expected())
    }
}

/// Tells whether loss has risen above a baseline, by a cumulative sum of log-odds.
#[derive(Debug, Default)]
pub struct LossRise {
    baseline: Estimate,
    evidence: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Unchanged,
    Risen,
}

impl LossRise {
    /// Chance reaches this sum about once in several thousand packets.
    const ENOUGH: f64 = 4.5;

    pub fn record_baseline(&mut self, has_arrived: bool) {
        self.baseline.record(!has_arrived);
    }

    /// `prior_odds` are those against a rise, from other evidence.
    pub fn record(&mut self, has_arrived: bool, prior_odds: f64) -> Verdict {
        let usual = self.baseline.expected().clamp(0.01, 0.3);
        let risen = usual * 1.7 + 0.04;
        let odds = if has_arrived { (1.0 - risen) / (1.0 - usual) } else { risen / usual };
        self.evidence = (self.evidence + odds.ln()).max(0.0);
        if self.evidence < Self::ENOUGH + prior_odds.max(1.0).ln() {
            return Verdict::Unchanged;
        }
        self.evidence = 0.0;
        Verdict::Risen
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Estimate {
    steady: f64,
    quick: f64,
    samples: f64,
}

impl Estimate {
    fn record(&mut self, is_lost: bool) {
        self.samples = (self.samples + 1.0).min(STEADY);
        self.steady += (f64::from(is_lost) - self.steady) / self.samples;
        self.quick += (f64::from(is_lost) - self.quick) / QUICK;
    }

    /// Takes back a recent loss, which has turned out to be a late packet or an outage.
    fn retract(&mut self) {
        self.steady = (self.steady - 1.0 / self.samples.max(1.0)).max(0.0);
        self.quick = (self.quick - 1.0 / QUICK).max(0.0);
    }

    /// Both directions taken together, which learns twice as fast where they are alike.
    fn pooled(self, other: Self) -> Self {
        let samples = self.samples + other.samples;
        let lost = self.steady * self.samples + other.steady * other.samples;
        Self { steady: lost / samples.max(1.0), quick: self.quick.midpoint(other.quick), samples }
    }

    /// The loss to provide for. The steady estimate errs high by half its deviation. The quick one
    /// is there for a sudden change, and errs low by as much.
    fn expected(self) -> f64 {
        let steady = self.steady + (self.steady / self.samples.max(1.0)).sqrt() / 2.0;
        steady.max(self.quick - (self.quick / QUICK).sqrt() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn losing_one_in(period: u32) -> Loss {
        let mut loss = Loss::default();
        (1..3000).for_each(|number| loss.handle_outbound(number % period != 0, false));
        loss
    }

    #[test]
    fn a_rise_is_told_from_the_baseline() {
        let mut rise = LossRise::default();
        (1..500).for_each(|number| rise.record_baseline(number % 20 != 0));
        assert!((1..5000).all(|number| rise.record(number % 18 != 0, 1.0) == Verdict::Unchanged));
        assert!((1..100).any(|number| rise.record(number % 5 != 0, 1.0) == Verdict::Risen));
    }

    #[test]
    fn a_group_needs_far_less_than_copies_would() {
        let loss = losing_one_in(11);
        assert_eq!(loss.redundancy_for(1, 1).round(), 2.0);
        assert_eq!(loss.redundancy_for(8, 1).round(), 5.0);
        assert_eq!(losing_one_in(9999).redundancy_for(8, 1), 0.0);
    }
}

//! Estimates the loss in one direction: the chance that a packet is lost when the one before it
//! was not. A run of losses so counts once, since copies do little against a long one.

/// The packets that the steady and the quick estimate look back over.
const STEADY: f64 = 500.0;
const QUICK: f64 = 50.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Loss {
    steady: f64,
    quick: f64,
    samples: f64,
}

impl Loss {
    pub fn record(&mut self, is_lost: bool) {
        self.samples = (self.samples + 1.0).min(STEADY);
        self.steady += (f64::from(is_lost) - self.steady) / self.samples;
        self.quick += (f64::from(is_lost) - self.quick) / QUICK;
    }

    /// Takes back a recent loss, which has turned out to be a late packet or an outage.
    pub fn forgive(&mut self) {
        self.steady = (self.steady - 1.0 / self.samples.max(1.0)).max(0.0);
        self.quick = (self.quick - 1.0 / QUICK).max(0.0);
    }

    /// Both directions taken together, which learns twice as fast where they are alike.
    pub fn pooled(self, other: Self) -> Self {
        let samples = self.samples + other.samples;
        let lost = self.steady * self.samples + other.steady * other.samples;
        Self { steady: lost / samples.max(1.0), quick: self.quick.midpoint(other.quick), samples }
    }

    /// The loss to provide for. The steady estimate errs high by half its deviation; the quick one
    /// is there for a sudden change, and errs low by as much.
    pub fn expected(self) -> f64 {
        let steady = self.steady + (self.steady / self.samples.max(1.0)).sqrt() / 2.0;
        steady.max(self.quick - (self.quick / QUICK).sqrt() / 2.0)
    }

    pub fn samples(self) -> f64 {
        self.samples
    }
}

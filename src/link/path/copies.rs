//! How many copies of a packet to send: enough to hide the measured loss, and fewer while there
//! are signs that copies are what fills the path.

use std::time::{Duration, Instant};

/// The share of messages that may wait for a resend. Both directions together stay well under the
/// one in a hundred that would show in the 99th percentile.
const RESIDUAL: f64 = 0.002;
/// A path that loses less is clean.
const CLEAN: f64 = 0.003;
const MOST_COPIES: f64 = 3.0;
/// The packets that the steady and the quick estimate of loss look back over.
const STEADY: f64 = 500.0;
const QUICK: f64 = 40.0;
/// Until this many packets are settled the path is taken to be lossy, so that connecting is quick.
const YOUNG: f64 = 8.0;
const YOUNG_LOSS: f64 = 0.04;

/// In copies a second. Each full path in a row slows it, and each calm spell restores it.
const FASTEST_REGROWTH: f64 = 1.0;
const SLOWEST_REGROWTH: f64 = 1.0 / 64.0;
const CALM: Duration = Duration::from_secs(10);

/// Random loss takes either of two packets sent back to back equally often; a policer or a full
/// queue takes the second. These are the log-odds that each outcome adds for the latter...
const SECOND_LOST: f64 = 0.6;
const FIRST_LOST: f64 = -1.6;
/// ...and their sum that chance reaches once in several thousand such outcomes.
const POLICED: f64 = 6.5;

#[derive(Debug)]
pub struct Copies {
    /// The chance that a packet is lost when the one before it was not, so that a run counts once.
    steady_loss: f64,
    quick_loss: f64,
    samples: f64,
    last_arrived: bool,
    suspicion: f64,
    /// The most copies that the path is thought to have room for.
    allowance: f64,
    regrowth: f64,
    regrown_at: Instant,
    cut_at: Option<Instant>,
    calm_since: Instant,
    /// Carries fractions of a copy over to later packets.
    owed: f64,
}

impl Copies {
    pub fn new(now: Instant) -> Self {
        Self {
            steady_loss: 0.0,
            quick_loss: 0.0,
            samples: 0.0,
            last_arrived: true,
            suspicion: 0.0,
            allowance: MOST_COPIES,
            regrowth: FASTEST_REGROWTH,
            regrown_at: now,
            cut_at: None,
            calm_since: now,
            owed: 0.0,
        }
    }

    /// Takes the fate of each packet, in the order sent.
    pub fn handle_fate(&mut self, now: Instant, arrived: bool, is_twin: bool) {
        if self.last_arrived {
            let lost = f64::from(!arrived);
            self.samples = (self.samples + 1.0).min(STEADY);
            self.steady_loss += (lost - self.steady_loss) / self.samples;
            self.quick_loss += (lost - self.quick_loss) / QUICK;
        }
        if is_twin && arrived != self.last_arrived {
            let evidence = if arrived { FIRST_LOST } else { SECOND_LOST };
            self.suspicion = (self.suspicion + evidence).clamp(0.0, 2.0 * POLICED);
            if self.suspicion >= POLICED && !arrived {
                self.cut(now, 0.0, true);
            }
        }
        self.last_arrived = arrived;
    }

    /// A queue is standing. Halves the copies, once in each round trip.
    pub fn handle_queue(&mut self, now: Instant, rtt: Duration) {
        let since = self.cut_at.map_or(Duration::MAX, |at| now.saturating_duration_since(at));
        let in_use = self.allowance.min(self.wanted(1));
        if since >= rtt && in_use > 0.0 {
            self.cut(now, in_use / 2.0, since > 4 * rtt);
        }
    }

    fn cut(&mut self, now: Instant, allowance: f64, is_new_episode: bool) {
        if is_new_episode {
            self.regrowth = (self.regrowth / 4.0).max(SLOWEST_REGROWTH);
        }
        self.allowance = allowance;
        (self.cut_at, self.calm_since, self.regrown_at) = (Some(now), now, now);
    }

    /// The copies for the next packet, whose loss would hold up `crowd` fragments.
    pub fn take(&mut self, now: Instant, crowd: usize) -> u8 {
        let elapsed = now.saturating_duration_since(self.regrown_at).as_secs_f64();
        self.allowance = (self.allowance + elapsed * self.regrowth).min(MOST_COPIES);
        self.regrown_at = now;
        if now >= self.calm_since + CALM {
            (self.regrowth, self.calm_since) = ((self.regrowth * 2.0).min(FASTEST_REGROWTH), now);
        }
        self.owed += self.wanted(crowd).min(self.allowance);
        let copies = self.owed.floor();
        self.owed -= copies;
        copies as u8
    }

    /// The mean number of copies that leaves the residual loss.
    fn wanted(&self, crowd: usize) -> f64 {
        if self.is_clean() {
            return 0.0;
        }
        let loss = self.loss().min(0.9);
        let residual = RESIDUAL / crowd.clamp(1, 16) as f64;
        let whole = (residual.ln() / loss.ln()).floor().max(1.0);
        let fraction = (1.0 - residual / loss.powf(whole)) / (1.0 - loss);
        (whole - 1.0 + fraction).clamp(0.0, MOST_COPIES)
    }

    /// The loss to provide for. The quick estimate is noisy, so it counts less its deviation.
    fn loss(&self) -> f64 {
        let steady = self.steady_loss + 0.5 * (self.steady_loss / self.samples.max(1.0)).sqrt();
        let quick = self.quick_loss - (self.quick_loss / QUICK).sqrt();
        steady.max(quick).max(if self.samples < YOUNG { YOUNG_LOSS } else { 0.0 })
    }

    pub fn is_clean(&self) -> bool {
        self.loss() < CLEAN + 0.001
    }

    /// Whether to send the first copy right behind its original, which tells a policer from random
    /// loss. At lower loss the only copy is better spent a little later.
    pub fn wants_twin(&self) -> bool {
        self.wanted(1) > 1.0
    }

    pub fn is_held_back(&self) -> bool {
        self.allowance < 1.0
    }
}

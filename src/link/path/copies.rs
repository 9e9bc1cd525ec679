//! How many copies of a packet to send: enough to hide the measured loss, and fewer while there
//! are signs that copies are what fills the path.

use std::time::{Duration, Instant};

use super::loss::Loss;

/// The share of messages that may wait for a resend. Both directions together stay well under the
/// one in a hundred that would show in the 99th percentile.
const RESIDUAL: f64 = 0.002;
const MOST_COPIES: f64 = 3.0;
/// Until this many packets have been counted the path is taken to be lossy. So connecting is quick,
/// and a lossy path is usually found out before a message has gone without a copy.
const YOUNG: f64 = 24.0;
const YOUNG_LOSS: f64 = 0.04;
/// A run of this many lost packets is an outage, not loss.
const OUTAGE_RUN: u32 = 8;

/// In copies a second. Each full path in a row slows it, and each calm spell restores it.
const FASTEST_REGROWTH: f64 = 1.0;
const SLOWEST_REGROWTH: f64 = 1.0 / 64.0;
const CALM: Duration = Duration::from_secs(10);

/// Random loss takes either of two packets sent back to back equally often; a policer or a full
/// queue takes the second. These are the log-odds that each outcome adds for the latter...
const SECOND_LOST: f64 = 0.6;
const FIRST_LOST: f64 = -1.6;
/// ...and the sums at which copies are cut to one and to none. Chance reaches the first once in a
/// thousand such outcomes, and the second once in ten thousand.
const SUSPECTED: f64 = 5.0;
const POLICED: f64 = 7.5;
/// From this sum on, every packet is tested. Below it, the first few are, and then one in a period.
const DOUBTED: f64 = 1.5;
const FIRST_TRAINS: u64 = 64;
const TRAIN_PERIOD: u64 = 6;

#[derive(Debug)]
pub struct Copies {
    outbound: Loss,
    inbound: Loss,
    /// The packets lost since the last one that arrived.
    run: u32,
    suspicion: f64,
    /// The packets sent while the loss called for more than one copy.
    lossy_packets: u64,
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
            outbound: Loss::default(),
            inbound: Loss::default(),
            run: 0,
            suspicion: 0.0,
            lossy_packets: 0,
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
        let last_arrived = self.run == 0;
        self.run = if arrived { 0 } else { self.run.saturating_add(1) };
        if last_arrived {
            self.outbound.record(!arrived);
        } else if self.run == OUTAGE_RUN {
            self.outbound.forgive();
        }
        if is_twin && arrived != last_arrived {
            let evidence = if arrived { FIRST_LOST } else { SECOND_LOST };
            self.suspicion = (self.suspicion + evidence).clamp(0.0, POLICED + SUSPECTED);
            if self.suspicion >= POLICED && !arrived {
                self.cut(now, 0.0, SLOWEST_REGROWTH);
            } else if self.suspicion >= SUSPECTED && !arrived {
                self.cut(now, self.allowance.min(1.0), self.regrowth);
            }
        }
    }

    /// One of the peer's packets arrived, after `skipped` that have not. `None` means that it is
    /// one that had been skipped.
    pub fn handle_inbound(&mut self, skipped: Option<u64>) {
        match skipped {
            Some(skipped) => self.inbound.record((1..OUTAGE_RUN.into()).contains(&skipped)),
            None => self.inbound.forgive(),
        }
    }

    /// A queue is standing. Halves the copies, once in each round trip.
    pub fn handle_queue(&mut self, now: Instant, rtt: Duration) {
        let since = self.cut_at.map_or(Duration::MAX, |at| now.saturating_duration_since(at));
        let in_use = self.allowance.min(self.wanted(1));
        if since >= rtt && in_use > 0.0 {
            let slowing = if since > 4 * rtt { 4.0 } else { 1.0 };
            self.cut(now, in_use / 2.0, self.regrowth / slowing);
        }
    }

    /// The peer is back from a stall, and has every link's backlog to take. Copies would bury it.
    pub fn handle_stall(&mut self, now: Instant) {
        self.cut(now, 0.0, self.regrowth / 8.0);
    }

    fn cut(&mut self, now: Instant, allowance: f64, regrowth: f64) {
        (self.allowance, self.regrowth) = (allowance, regrowth.max(SLOWEST_REGROWTH));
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
        let loss = self.loss().min(0.9);
        if loss <= RESIDUAL {
            return 0.0;
        }
        let residual = RESIDUAL / crowd.clamp(1, 16) as f64;
        let whole = (residual.ln() / loss.ln()).floor().max(1.0);
        let fraction = (1.0 - residual / loss.powf(whole)) / (1.0 - loss);
        (whole - 1.0 + fraction).clamp(0.0, MOST_COPIES)
    }

    fn loss(&self) -> f64 {
        let pooled = self.outbound.pooled(self.inbound);
        let prior = if pooled.samples() < YOUNG { YOUNG_LOSS } else { 0.0 };
        self.outbound.expected().max(pooled.expected()).max(prior)
    }

    /// Whether nothing has lately suggested that the path is full.
    pub fn is_unrestrained(&self) -> bool {
        self.allowance >= MOST_COPIES
    }

    pub fn is_clean(&self) -> bool {
        self.loss() <= RESIDUAL
    }

    /// Whether to send the next packet's copies right behind it, which tells a policer from random
    /// loss. Copies that are spread out do better against a short burst of loss, so this is done
    /// only at a loss that copies might be causing, and only now and then once that looks random.
    pub fn wants_train(&mut self) -> bool {
        if self.wanted(1) <= 1.0 {
            return false;
        }
        self.lossy_packets += 1;
        self.lossy_packets < FIRST_TRAINS
            || self.lossy_packets.is_multiple_of(TRAIN_PERIOD)
            || self.suspicion >= DOUBTED
    }
}

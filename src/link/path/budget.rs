//! How much redundancy a path has room for.
//!
//! Each essential byte earns a share of a redundant one. The share has two parts. The free part is
//! what keeps the link far below the measured rate of the bottleneck. The tried part grows slowly on
//! top of that while the path shows no queue. Any sign that the path is full takes both away, and
//! each such setback makes the next try later and slower.
//!
//! The free part goes by the link's busiest round trip, not by its mean rate. If the rate of the
//! path falls, each sender learns of it only from its next message, and all that they send until
//! then is queued. That queue has to stay short beside the resend that it was meant to save.

use std::time::Duration;

use web_time::Instant;

use super::{
    load::Load,
    loss::{LossRise, MAX_REDUNDANCY, Verdict},
    queue::Queue,
};

/// A link may fill this part of the bottleneck at once. Twenty that share it then fill under half,
/// even though the measured rate errs high.
const FREE_PART: f64 = 1.0 / 60.0;
/// A link that needs no more than this part barely matters to the bottleneck.
const SMALL_PART: f64 = 1.0 / 80.0;
/// Twenty links that each need this part would still fit if the rate fell tenfold.
const TINY_PART: f64 = 1.0 / 600.0;
/// A link counts as that small for this long, since jitter makes the measured rate dip.
const TINY_SPAN: Duration = Duration::from_secs(2);
/// Redundancy never takes a link beyond this part of the bottleneck...
const MAX_PART: f64 = 0.5;
/// ...except for this share, whose packets measure the bottleneck again.
const MEASURING_SHARE: f64 = 0.02;
/// Enough for the most redundancy, and for prompt acks and copies of resends beside it.
const MAX_SHARE: f64 = MAX_REDUNDANCY + 1.0;
/// A shallow queue overflows before it shows in the round trip. So growth also has a ceiling, which
/// starts at this share or this part of the bottleneck...
const FIRST_CEILING: f64 = 0.04;
const FIRST_CEILING_PART: f64 = 1.0 / 400.0;
/// ...and is multiplied by these when the first or the second of two packets that were sent back to
/// back is lost alone. Random loss takes either equally often, and a full queue takes the second.
const FIRST_LOST: f64 = 3.0;
const SECOND_LOST: f64 = 0.6;
/// The bounds of that product.
const TRUST: (f64, f64) = (0.3, 300.0);
/// Prompt acks are paid for from this share on.
const ACK_SHARE: f64 = 0.25;
/// Each ack that shows no queue adds this much to what the link sends, and a round trip adds at most
/// the second figure. So the queue from one step too many is short by the time that it is seen.
const GROWTH_PER_ACK: f64 = 0.005;
const GROWTH_PER_ROUND_TRIP: f64 = 0.04;
/// After a setback, each such ack gives back this much of the free share.
const REGROWTH_PER_ACK: f64 = 0.06;
const SHORTAGE_ACKS: u8 = 8;
/// A rise in the essential rate by more than this factor is taken out of the share.
const LOAD_TOLERANCE: f64 = 1.25;
/// How far back the peak of that rate looks.
const PEAK_SPAN: Duration = Duration::from_secs(10);
/// A measured rate that is this many times lower than the last means another network.
const STEEP_FALL: f64 = 3.0;
/// The wait after the first setback. Each further one doubles it, and halves the growth.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const MAX_SETBACKS: u32 = 6;
/// One setback is forgotten after each such time without another.
const CALM: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub struct Budget {
    /// The rate of the bottleneck in bytes a second, as the peer has measured it.
    bottleneck: Option<f64>,
    load: Load,
    /// The highest recent mean of the load.
    peak_load: f64,
    /// What the path has carried beyond the free share, without a queue.
    tried_share: f64,
    grown_at: Instant,
    /// How many more acks may raise the share, since a purchase got less than it wanted.
    shortage: u8,
    credit: f64,
    /// The last round trip was long, so nothing is spent until one is not.
    is_paused: bool,
    /// How much of the free share is in use, from 0 to 1. It grows back after a setback.
    recovery: f64,
    /// The measured rate may be out of date.
    is_in_doubt: bool,
    rise: LossRise,
    /// What the ceiling is multiplied by.
    trust: f64,
    /// Until this time, the link counts as needing no more than `TINY_PART`.
    tiny_until: Instant,
    is_tiny: bool,
    setbacks: u32,
    /// Nothing is earned before this time.
    resumes_at: Instant,
    calm_since: Instant,
    spent_at: Option<Instant>,
    /// The path has overflowed with no queue to show for it, so its measured rate proves nothing.
    is_policed: bool,
}

impl Budget {
    pub fn new(now: Instant) -> Self {
        Self {
            bottleneck: None,
            load: Load::new(now),
            peak_load: 0.0,
            tried_share: 0.0,
            grown_at: now,
            shortage: 0,
            credit: 0.0,
            is_paused: false,
            recovery: 1.0,
            is_in_doubt: false,
            rise: LossRise::default(),
            trust: 1.0,
            tiny_until: now,
            is_tiny: false,
            setbacks: 0,
            resumes_at: now,
            calm_since: now,
            spent_at: None,
            is_policed: false,
        }
    }

    pub fn set_bottleneck(&mut self, rate: f64) {
        if self.bottleneck.replace(rate).is_some_and(|last| rate * STEEP_FALL < last) {
            // What the path carried at its old rate proves nothing now. The new rate may be a stray one.
            (self.tried_share, self.trust) = (0.0, self.trust.min(1.0));
            self.is_in_doubt = !self.is_roomy();
        }
    }

    pub fn bottleneck(&self) -> Option<f64> {
        self.bottleneck
    }

    pub fn is_measured(&self) -> bool {
        self.bottleneck.is_some()
    }

    /// Says once that the bottleneck should be measured afresh.
    pub fn take_doubt(&mut self) -> bool {
        std::mem::take(&mut self.is_in_doubt)
    }

    /// The rate of essential bytes, in bytes a second.
    pub fn load(&self) -> f64 {
        self.load.mean()
    }

    /// Counts a packet that had to be sent.
    pub fn handle_essential(&mut self, now: Instant, size: usize) {
        let decay = self.load.record(now, size).div_duration_f64(PEAK_SPAN).min(1.0);
        self.peak_load -= (self.peak_load - self.load()).max(0.0) * decay;
        if self.load() > self.peak_load * LOAD_TOLERANCE {
            let peak = self.load() / LOAD_TOLERANCE;
            self.tried_share = ((1.0 + self.tried_share) * self.peak_load / peak - 1.0).max(0.0);
            self.peak_load = peak;
            self.is_tiny &= self.fills_at_most(TINY_PART);
            if !self.is_tiny {
                self.tiny_until = now;
            }
        }
    }

    /// Takes the verdict on a new sample of the round trip.
    pub fn handle_round_trip(&mut self, now: Instant, queue: &Queue) {
        self.load.set_round_trip(queue.base());
        if self.fills_at_most(TINY_PART) {
            self.tiny_until = now + TINY_SPAN;
        }
        self.is_tiny = now < self.tiny_until;
        // A link that sends little is unlikely to be the cause of a spike of delay, above all where
        // such spikes are usual, as on a busy host.
        let ignores_spikes =
            self.is_tiny || self.is_roomy() && self.setbacks == 0 && queue.has_spikes(now);
        self.is_paused = if ignores_spikes { queue.is_long() } else { queue.is_possible() };
        let is_full =
            if self.is_tiny || self.is_roomy() { queue.is_standing() } else { queue.is_likely() };
        if is_full {
            self.handle_full(now);
        }
        if now >= self.calm_since + CALM {
            (self.setbacks, self.calm_since) = (self.setbacks.saturating_sub(1), now);
            self.is_policed &= self.setbacks > 0;
        }
        let elapsed = now.saturating_duration_since(self.grown_at.max(self.resumes_at));
        self.grown_at = now;
        if self.shortage > 0 && !self.is_paused {
            self.shortage -= 1;
            let round_trips = elapsed.as_secs_f64() / queue.base().as_secs_f64().max(0.1);
            let caution = f64::from(1 << self.setbacks.saturating_sub(1));
            let regrowth = REGROWTH_PER_ACK * (2.0 * round_trips).min(1.0);
            self.recovery = (self.recovery + regrowth / caution).min(1.0);
            let growth = GROWTH_PER_ACK.min(GROWTH_PER_ROUND_TRIP * round_trips) / caution;
            let tried = self.tried_share + (1.0 + self.proven_share()) * growth;
            self.tried_share = tried.min(self.ceiling());
        }
    }

    /// Takes the fate of each packet. Loss that rises along with the share is the share's doing.
    pub fn handle_fate(&mut self, now: Instant, has_arrived: bool) {
        let share = if self.is_spending(now) { self.share(now) } else { 0.0 };
        if share <= self.free_share() + FIRST_CEILING {
            self.rise.record_baseline(has_arrived);
        } else if self.rise.record(has_arrived, self.trust) == Verdict::Risen {
            self.trust = self.trust.min(1.0);
            self.handle_full(now);
        }
    }

    /// Just one of two packets that were sent back to back was lost.
    pub fn handle_pair(&mut self, is_second_lost: bool) {
        let factor = if is_second_lost { SECOND_LOST } else { FIRST_LOST };
        self.trust = (self.trust * factor).clamp(TRUST.0, TRUST.1);
    }

    /// The pattern of its losses says that the path is full.
    pub fn handle_overflow(&mut self, now: Instant) {
        self.is_policed |= self.is_spending(now);
        self.trust = TRUST.0;
        self.handle_full(now);
    }

    /// The path is full. That is a setback if redundancy may be the cause.
    fn handle_full(&mut self, now: Instant) {
        if now >= self.resumes_at && self.is_spending(now) {
            self.setbacks = (self.setbacks + 1).min(MAX_SETBACKS);
            self.is_in_doubt |= self.share_within(FREE_PART, self.load()) > Some(0.0);
            self.suspend(now + FIRST_WAIT * (1 << (self.setbacks - 1)));
        } else {
            self.suspend(now + FIRST_WAIT);
        }
    }

    /// Takes the share away, and lets nothing be earned before `until`.
    pub fn suspend(&mut self, until: Instant) {
        (self.tried_share, self.recovery, self.credit) = (0.0, 0.0, 0.0);
        self.resumes_at = self.resumes_at.max(until);
        self.calm_since = self.resumes_at;
    }

    /// Adds what `essential` bytes earn.
    pub fn earn(&mut self, now: Instant, essential: usize) {
        self.credit = self.credit.min(essential as f64);
        self.credit += self.share(now) * essential as f64;
    }

    /// Pays for as many of `wanted` packets of `size` bytes as it can, and says how many.
    pub fn buy(&mut self, now: Instant, wanted: usize, size: usize) -> usize {
        let bought = if self.is_paused { 0 } else { wanted.min(self.credit as usize / size) };
        self.credit -= (bought * size) as f64;
        if bought < wanted {
            self.shortage = SHORTAGE_ACKS;
        }
        if bought > 0 {
            self.spent_at = Some(now);
        }
        bought
    }

    /// Pays for the bare ack that a prompt packet may draw, if the share leaves room beside it.
    /// Says whether it did.
    pub fn buy_ack(&mut self, now: Instant, size: usize) -> bool {
        let is_bought = self.share(now) > ACK_SHARE && self.credit >= size as f64;
        if is_bought {
            self.credit -= size as f64;
        }
        is_bought
    }

    /// How long the bottleneck takes to pass `bytes`. It is zero until that has been measured.
    pub fn transmission_time(&self, bytes: usize) -> Duration {
        self.bottleneck.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(bytes as f64 / rate))
    }

    /// How long the bottleneck takes to pass the link's largest recent burst.
    pub fn burst_time(&self) -> Duration {
        self.transmission_time(self.load.largest_burst())
    }

    /// The credit that there would be after `essential` more bytes.
    pub fn credit_after(&self, now: Instant, essential: usize) -> usize {
        if self.is_paused { 0 } else { (self.credit + self.share(now) * essential as f64) as usize }
    }

    fn share(&self, now: Instant) -> f64 {
        if self.is_paused || now < self.resumes_at {
            return 0.0;
        }
        self.proven_share().max(MEASURING_SHARE)
    }

    fn proven_share(&self) -> f64 {
        let largest = self.share_within(MAX_PART, self.load()).unwrap_or(MAX_SHARE);
        (self.free_share() * self.recovery + self.tried_share.min(self.ceiling())).min(largest)
    }

    fn free_share(&self) -> f64 {
        if self.is_tiny && self.setbacks == 0 {
            return MAX_SHARE;
        }
        let part = FREE_PART / f64::from(1 << self.setbacks.min(2));
        if self.is_policed {
            0.0
        } else {
            self.share_within(part, self.load.busiest()).unwrap_or(0.0)
        }
    }

    /// The most that the tried share may be.
    fn ceiling(&self) -> f64 {
        let part = self.bottleneck.unwrap_or(0.0) * FIRST_CEILING_PART / self.load();
        (self.trust * part.clamp(FIRST_CEILING, 1.0)).min(MAX_SHARE)
    }

    /// The share with which `load` would fill this part of the bottleneck.
    fn share_within(&self, part: f64, load: f64) -> Option<f64> {
        Some((part * self.bottleneck? / load - 1.0).clamp(0.0, MAX_SHARE))
    }

    /// Whether the bottleneck is so fast that this link barely matters to it.
    pub fn is_roomy(&self) -> bool {
        self.fills_at_most(SMALL_PART)
    }

    /// Whether it would still barely matter if the rate had just fallen tenfold.
    pub fn is_tiny(&self) -> bool {
        self.is_tiny
    }

    fn fills_at_most(&self, part: f64) -> bool {
        !self.is_policed && self.bottleneck.is_some_and(|rate| self.load.busiest() <= rate * part)
    }

    /// Whether the path is worth measuring with every copy.
    pub fn is_watchful(&self) -> bool {
        self.recovery < 1.0 && self.shortage > 0 || !self.fills_at_most(TINY_PART)
    }

    /// Whether what was bought earlier should stay unsent.
    pub fn is_withheld(&self, now: Instant) -> bool {
        self.is_paused || now < self.resumes_at
    }

    /// Whether a queue that is seen now may be made of redundancy.
    pub fn is_spending(&self, now: Instant) -> bool {
        self.spent_at.is_some_and(|at| now < at + Duration::from_secs(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACKET: usize = 200;

    /// A link that sends ten packets a second, and wants two copies of each.
    struct Link {
        budget: Budget,
        queue: Queue,
        now: Instant,
    }

    impl Link {
        fn behind(bottleneck: f64) -> Self {
            let now = Instant::now();
            let mut budget = Budget::new(now);
            budget.set_bottleneck(bottleneck);
            Self { budget, queue: Queue::new(now, Duration::ZERO), now }
        }

        /// Gives the copies that `packets` get at this round trip.
        fn send(&mut self, packets: usize, rtt_ms: u64) -> usize {
            let send_one = |_| {
                self.now += Duration::from_millis(100);
                self.queue.handle_sample(self.now, Duration::from_millis(rtt_ms));
                self.budget.handle_round_trip(self.now, &self.queue);
                self.budget.handle_essential(self.now, PACKET);
                self.budget.earn(self.now, PACKET);
                self.budget.buy(self.now, 2, PACKET)
            };
            (0..packets).map(send_one).sum()
        }
    }

    #[test]
    fn a_wide_path_gets_all_at_once_and_loses_all_to_a_queue() {
        let mut link = Link::behind(2_000_000.0);
        assert_eq!(link.send(50, 60), 100);
        assert_eq!(link.send(10, 200), 0);
        assert_eq!(link.send(4, 60), 0);
        link.send(30, 60);
        assert_eq!(link.send(10, 60), 20);
    }

    #[test]
    fn a_wide_path_gets_less_at_once_for_messages_that_are_many_round_trips_apart() {
        assert_eq!(Link::behind(600_000.0).send(10, 100), 20);
        assert!(Link::behind(600_000.0).send(10, 20) <= 2);
    }

    #[test]
    fn a_narrow_path_gets_more_only_once_copies_have_helped() {
        let mut link = Link::behind(20_000.0);
        assert!(link.send(500, 60) <= 25);
        (0..4).for_each(|_| link.budget.handle_pair(false));
        link.send(300, 60);
        assert!(link.send(100, 60) >= 195);
    }

    #[test]
    fn redundancy_never_fills_more_than_half_of_the_bottleneck() {
        let mut link = Link::behind(4_000.0);
        (0..9).for_each(|_| link.budget.handle_pair(false));
        assert!(link.send(1000, 60) <= 25);
    }
}

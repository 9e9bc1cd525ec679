//! A seeded model of one direction of a network. Several flows may share it, and so its bottleneck.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

/// What a direction does to packets. It may be changed at any time; the default is a perfect wire.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub delay: Duration,
    /// Each packet's delay is up to this much more or less.
    pub jitter: Duration,
    pub jitter_kind: Jitter,
    pub loss: f64,
    pub duplication: f64,
    pub fades: Option<Fades>,
    pub bottleneck: Option<Bottleneck>,
    pub is_blacked_out: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Jitter {
    /// Drawn for each packet, which still waits for the one before it.
    #[default]
    InOrder,
    /// The delay wanders with time, so packets sent together are late together.
    Drifting,
    Reordering,
}

/// Short outages. Both times are the means of exponential distributions.
#[derive(Clone, Copy, Debug)]
pub struct Fades {
    pub every: Duration,
    pub lasting: Duration,
}

impl Fades {
    /// Moves `fade` on to the first that ends after `now`, and says whether that has begun.
    pub fn covers(self, now: Instant, fade: &mut (Instant, Instant), rng: &mut SmallRng) -> bool {
        while fade.1 <= now {
            let mut draw = |mean: Duration| mean.mul_f64(-(1.0 - rng.random::<f64>()).ln());
            let start = fade.1 + draw(self.every);
            *fade = (start, start + draw(self.lasting));
        }
        fade.0 <= now
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Bottleneck {
    pub bits_per_second: f64,
    /// A packet that would wait for longer is dropped.
    pub queue: Duration,
    /// A policer drops the same packets, and delays none.
    pub is_policer: bool,
}

pub struct Network<T> {
    pub conditions: Conditions,
    /// All that was offered, lost or not.
    pub bytes: usize,
    pub packets: usize,
    in_transit: BTreeMap<(Instant, usize), T>,
    last_arrival: Instant,
    drift: (Instant, f64, f64),
    bottleneck_free_at: Instant,
    /// The present or next fade. Fades have a generator of their own, so that two directions with
    /// the same `fade_seed` fade together.
    fade: (Instant, Instant),
    fade_rng: SmallRng,
    rng: SmallRng,
}

impl<T: Clone> Network<T> {
    /// Both directions of one network.
    pub fn both_ways(now: Instant, conditions: Conditions, seed: u64) -> [Self; 2] {
        [1, 2].map(|direction| Self {
            conditions,
            bytes: 0,
            packets: 0,
            in_transit: BTreeMap::new(),
            last_arrival: now,
            drift: (now, 0.5, 0.5),
            bottleneck_free_at: now,
            fade: (now, now),
            fade_rng: SmallRng::seed_from_u64(seed),
            rng: SmallRng::seed_from_u64(seed ^ direction << 60),
        })
    }

    /// `size` is what the packet takes on the wire.
    pub fn send(&mut self, now: Instant, size: usize, packet: T) {
        self.bytes += size;
        self.packets += 1;
        let Conditions { delay, jitter, jitter_kind, loss, duplication, .. } = self.conditions;
        if self.conditions.is_blacked_out || self.is_fading(now) || self.rng.random_bool(loss) {
            return;
        }
        let Some(left) = self.pass_bottleneck(now, size) else { return };
        for copy in 0..=usize::from(self.rng.random_bool(duplication)) {
            let draw =
                if jitter_kind == Jitter::Drifting { self.drift(left) } else { self.rng.random() };
            let spread = jitter.mul_f64(2.0 * draw);
            let mut arrival = left + (delay + spread).saturating_sub(jitter);
            if jitter_kind != Jitter::Reordering {
                arrival = arrival.max(self.last_arrival);
                self.last_arrival = arrival;
            }
            self.in_transit.insert((arrival, 2 * self.packets + copy), packet.clone());
        }
    }

    /// When a reliable stream's `size` bytes have passed the bottleneck, which drops none of them.
    pub fn pass_stream(&mut self, now: Instant, size: usize) -> Instant {
        let Some(bottleneck) = self.conditions.bottleneck else { return now };
        let time = Duration::from_secs_f64(size as f64 * 8.0 / bottleneck.bits_per_second);
        self.bottleneck_free_at = self.bottleneck_free_at.max(now) + time;
        self.bottleneck_free_at
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        self.in_transit.first_key_value().map(|(&(arrival, _), _)| arrival)
    }

    pub fn receive(&mut self, now: Instant) -> Option<T> {
        self.in_transit.first_entry().filter(|entry| entry.key().0 <= now).map(|e| e.remove())
    }

    /// A line through random points between 0 and 1.
    fn drift(&mut self, now: Instant) -> f64 {
        let span = (2 * self.conditions.jitter).max(Duration::from_millis(1));
        let (since, from, to) = &mut self.drift;
        while *since + span <= now {
            (*since, *from, *to) = (*since + span, *to, self.rng.random());
        }
        *from + (*to - *from) * (now - *since).div_duration_f64(span)
    }

    fn is_fading(&mut self, now: Instant) -> bool {
        self.conditions.fades.is_some_and(|it| it.covers(now, &mut self.fade, &mut self.fade_rng))
    }

    fn pass_bottleneck(&mut self, now: Instant, size: usize) -> Option<Instant> {
        let Some(bottleneck) = self.conditions.bottleneck else { return Some(now) };
        let start = self.bottleneck_free_at.max(now);
        if start > now + bottleneck.queue {
            return None;
        }
        self.bottleneck_free_at =
            start + Duration::from_secs_f64(size as f64 * 8.0 / bottleneck.bits_per_second);
        Some(if bottleneck.is_policer { now } else { self.bottleneck_free_at })
    }
}

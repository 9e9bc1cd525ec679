//! What one direction of the wire does to each packet. Fades and jitter follow the clock and the
//! seed, not the traffic, so every contender meets the same ones. The schedule's clock is in
//! seconds since the start of the warm-up, and stands at zero while the players connect.

use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::drawn::Network;
use super::scenario::{BLACKOUT_AT, Scenario, WARM_UP};

const IP_PROTOCOL_OFFSET: usize = 9;
const UDP: u8 = 17;

pub struct Path {
    scenario: Scenario,
    /// 0 for the uplink, and 1 for the downlink.
    direction: usize,
    /// As it was when the last packet was sent.
    network: Network,
    jitter_seed: u64,
    packet_dice: SmallRng,
    fade_dice: SmallRng,
    fade: std::ops::Range<f64>,
    /// When the bottleneck will have sent all that it holds.
    busy_until: Instant,
    last_arrival: Instant,
}

impl Path {
    /// The two directions, which fade together and are otherwise independent.
    pub fn pair(scenario: &Scenario, seed: u64) -> [Self; 2] {
        let mut seeds = SmallRng::seed_from_u64(seed);
        let fade_seed = seeds.random();
        std::array::from_fn(|direction| Self {
            direction,
            network: scenario.network(0.0),
            scenario: scenario.clone(),
            jitter_seed: seeds.random(),
            packet_dice: SmallRng::from_rng(&mut seeds),
            fade_dice: SmallRng::seed_from_u64(fade_seed),
            fade: 0.0..0.0,
            busy_until: Instant::now(),
            last_arrival: Instant::now(),
        })
    }

    /// When a packet sent at `now` arrives, or `None` if it is dropped.
    pub fn arrival(&mut self, now: Instant, clock: f64, packet: &[u8]) -> Option<Instant> {
        self.network = self.scenario.network(clock);
        let blocked = self.scenario.block_udp && packet.get(IP_PROTOCOL_OFFSET) == Some(&UDP);
        if blocked || self.is_dark(clock) || self.loses(clock) {
            return None;
        }
        let sent = self.pass_bottleneck(now, packet.len())?;
        let mut arrival = sent + self.delay(clock + (sent - now).as_secs_f64());
        if !self.scenario.reorder {
            arrival = arrival.max(self.last_arrival);
        }
        self.last_arrival = arrival;
        Some(arrival)
    }

    fn is_dark(&mut self, clock: f64) -> bool {
        while let Some(fades) = self.network.fades.filter(|_| self.fade.end <= clock) {
            let mut exponential = |ms: f64| -(1.0 - self.fade_dice.random::<f64>()).ln() * ms / 1e3;
            let start = self.fade.end + exponential(fades.every_ms);
            self.fade = start..start + exponential(fades.for_ms);
        }
        let blackout = 0.0..self.scenario.blackout_s;
        self.fade.contains(&clock) || blackout.contains(&(clock - BLACKOUT_AT.as_secs_f64()))
    }

    fn loses(&mut self, clock: f64) -> bool {
        let spared = self.scenario.clean_warm_up && clock < WARM_UP.as_secs_f64();
        !spared
            && self.packet_dice.random::<f64>() * 100.0 < self.network.loss_percent[self.direction]
    }

    fn pass_bottleneck(&mut self, now: Instant, bytes: usize) -> Option<Instant> {
        let Some(rate_kbit) = self.network.rate_kbit[self.direction] else { return Some(now) };
        let turn = self.busy_until.max(now);
        if (turn - now).as_secs_f64() > self.network.queue_ms / 1e3 {
            return None;
        }
        self.busy_until = turn + Duration::from_secs_f64(bytes as f64 * 8.0 / (rate_kbit * 1e3));
        Some(self.busy_until)
    }

    fn delay(&mut self, clock: f64) -> Duration {
        let rtt = match &self.scenario.trace {
            Some(trace) => trace.rtt(clock - WARM_UP.as_secs_f64()),
            None => self.network.rtt_ms / 1e3,
        };
        Duration::from_secs_f64((rtt / 2.0 + self.jitter(clock)).max(0.0))
    }

    /// A line through random points, spaced so that delay never falls faster than time passes.
    /// Drawing for each packet and keeping order would slow whoever sends the most packets.
    fn jitter(&mut self, clock: f64) -> f64 {
        let reach = self.network.jitter_ms / 1e3;
        if self.scenario.reorder || reach == 0.0 {
            return reach * self.packet_dice.random_range(-1.0..1.0);
        }
        let point = |index: i64| -> f64 {
            let seed = self.jitter_seed.wrapping_add_signed(index);
            SmallRng::seed_from_u64(seed).random_range(-reach..reach)
        };
        let position = clock / (2.0 * reach);
        let (index, along) = (position.floor() as i64, position.rem_euclid(1.0));
        point(index) * (1.0 - along) + point(index + 1) * along
    }
}

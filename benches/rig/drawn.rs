//! Draws a network and a load from a seed. The benchmark and the simulator both use this file, so a
//! seed means the same in each.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};

/// How long a drawn load is measured, after the warm-up.
pub const SECONDS: f64 = 20.0;
/// Where the server pushes, each player also sends one request of this size every second.
pub const REQUEST_BESIDE_PUSHES: usize = 130;

/// What IP, TCP and WebSocket add to each segment of a message, and the size of a bare ack.
const SEGMENT: usize = 1400;
const HEADERS: f64 = 70.0;
const BARE_ACK: f64 = 52.0;
/// Keeps a trial light enough to run beside others.
const MAX_PACKETS_A_SECOND: f64 = 400.0;
/// Gives the 99th percentile at least four messages to rest on.
const MIN_MESSAGES_A_SECOND: f64 = 20.0;

#[derive(Clone, Copy, Debug)]
pub struct Drawn {
    pub network: Network,
    pub change: Option<Change>,
    pub load: Load,
}

/// A network at one moment. Each pair is the uplink and then the downlink.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub rtt_ms: f64,
    /// Each direction's delay wanders by up to this much, up and down.
    pub jitter_ms: f64,
    pub loss_percent: [f64; 2],
    pub fades: Option<Fades>,
    /// Shared by all players.
    pub rate_kbit: [Option<f64>; 2],
    /// A packet that would wait longer for its turn is dropped.
    pub queue_ms: f64,
}

/// Outages in both directions. The lengths of gaps and of outages are exponential.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Fades {
    pub every_ms: f64,
    pub for_ms: f64,
}

/// Another network takes over for a part of the measured time, which these seconds count.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub from_s: f64,
    pub until_s: f64,
    pub network: Network,
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub players: u32,
    pub hz: f64,
    pub size: usize,
    /// The messages are pushes from the server. Otherwise they are requests, and replies as large.
    pub is_pushed: bool,
    /// The part of the narrower direction that the load fills over plain TCP, at its slowest.
    pub utilization: f64,
}

impl Drawn {
    pub fn from_seed(seed: u64) -> Self {
        let dice = &mut SmallRng::seed_from_u64(seed);
        let load = Load::draw(dice);
        let mut network = Network::draw(dice, &load);
        let mut changed = network;
        let from_s = dice.random_range(2.0..SECONDS / 2.0);
        let mut until_s = f64::MAX;
        match dice.random_range(0..8) {
            0 => network.rate_kbit = network.rate_kbit.map(|rate| Some(rate? * 10.0)),
            1 => changed.rtt_ms = (network.rtt_ms * spread(dice, 0.3, 3.0)).clamp(10.0, 500.0),
            2 => {
                (network.loss_percent, network.fades) = ([0.0; 2], None);
                changed.loss_percent = [spread(dice, 1.0, 15.0); 2];
                until_s = from_s + dice.random_range(3.0..SECONDS / 2.0);
            }
            _ => return Self { network, change: None, load },
        }
        Self { network, change: Some(Change { from_s, until_s, network: changed }), load }
    }
}

impl Network {
    fn draw(dice: &mut SmallRng, load: &Load) -> Self {
        let rtt_ms = spread(dice, 15.0, 300.0);
        let jitter_ms = rtt_ms * spread(dice, 0.01, 0.2);

        let loss = if dice.random_bool(0.25) { 0.0 } else { spread(dice, 0.3, 15.0) };
        let (mut loss_percent, mut fades) = ([loss; 2], None);
        if loss > 0.0 && dice.random_bool(0.3) {
            // Half of the loss comes in bursts.
            let for_ms = spread(dice, 5.0, 60.0);
            fades = Some(Fades { every_ms: for_ms * 200.0 / loss, for_ms });
            loss_percent = [loss / 2.0; 2];
        }
        if dice.random_bool(0.3) {
            loss_percent[dice.random_range(0..2)] *= dice.random_range(0.0..0.5);
        }

        let needed = load.kbit().map(|kbit| kbit / load.utilization);
        let mut rates = [needed[0].max(needed[1]); 2];
        if dice.random_bool(0.4) {
            let factor = spread(dice, 1.0, 10.0);
            if load.is_pushed {
                rates[0] = needed[0].max(rates[0] / factor);
            } else {
                rates[dice.random_range(0..2)] *= factor;
            }
        }
        // Any queue holds two of the load's packets.
        let packet_ms = (load.size.min(SEGMENT) as f64 + HEADERS) * 8.0 / needed[1];
        let queue_ms = spread(dice, 10.0, 1200.0).max(2.0 * packet_ms);
        Self { rtt_ms, jitter_ms, loss_percent, fades, rate_kbit: rates.map(Some), queue_ms }
    }
}

impl Load {
    fn draw(dice: &mut SmallRng) -> Self {
        let is_pushed = dice.random_bool(0.4);
        let utilization = if dice.random_bool(0.75) {
            dice.random_range(0.2..0.8)
        } else {
            spread(dice, 0.005, 0.2)
        };
        let size = spread(dice, 100.0, 8000.0) as usize;
        loop {
            let players = if dice.random_bool(0.3) { 1 } else { dice.random_range(2..=20) };
            let hz = [2.0, 5.0, 10.0, 20.0, 30.0, 60.0][dice.random_range(0..6)];
            let messages = f64::from(players) * hz;
            let packets = messages * size.div_ceil(SEGMENT) as f64;
            if messages >= MIN_MESSAGES_A_SECOND && packets <= MAX_PACKETS_A_SECOND {
                return Self { players, hz, size, is_pushed, utilization };
            }
        }
    }

    /// What plain TCP puts on the uplink and on the downlink when nothing is lost.
    fn kbit(&self) -> [f64; 2] {
        let segments = self.size.div_ceil(SEGMENT);
        let message = self.size as f64 + HEADERS * segments as f64;
        let bytes = if self.is_pushed {
            let request = REQUEST_BESIDE_PUSHES as f64 + HEADERS;
            let acks = BARE_ACK * segments.div_ceil(2) as f64;
            [request + self.hz * acks, request + self.hz * message]
        } else {
            // The ack of a reply rides on the next request, if that comes soon enough.
            let acks = BARE_ACK * ((segments / 2) as f64 + f64::from(self.hz < 10.0));
            [self.hz * (message + acks); 2]
        };
        bytes.map(|bytes| f64::from(self.players) * bytes * 8.0 / 1e3)
    }
}

/// A number between `low` and `high`, with every doubling equally likely.
fn spread(dice: &mut SmallRng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(dice.random())
}

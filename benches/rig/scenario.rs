//! One network, and what is played across it. The defaults are a clean link and twenty players.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::drawn::{self, Change, Drawn, Fades, Network};
use super::payload::Payload;
use super::trace::Trace;

/// Traffic flows for this long before anything is measured.
pub const WARM_UP: Duration = Duration::from_secs(5);
/// A blackout begins this long after the start of the warm-up.
pub const BLACKOUT_AT: Duration = Duration::from_secs(6);

#[derive(Clone, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    pub rtt_ms: f64,
    /// Each direction's delay wanders by up to this much, up and down.
    pub jitter_ms: f64,
    /// Jitter is drawn for each packet, so that packets overtake each other.
    pub reorder: bool,
    /// For each packet and each direction.
    pub loss_percent: f64,
    /// Loss sets in only when the measuring does.
    pub clean_warm_up: bool,
    pub fades: Option<Fades>,
    /// For each direction, shared by all players.
    pub rate_kbit: Option<f64>,
    /// These replace `loss_percent` and `rate_kbit` on the way from the players.
    pub uplink_loss_percent: Option<f64>,
    pub uplink_kbit: Option<f64>,
    /// A packet that would wait longer for its turn at `rate_kbit` is dropped.
    pub queue_ms: f64,
    pub change: Option<Change>,
    /// Added to `seconds`.
    pub blackout_s: f64,
    /// The players' address changes in the middle of the blackout.
    pub new_address: bool,
    pub block_udp: bool,
    /// Replaces `rtt_ms`.
    #[serde(skip)]
    pub trace: Option<Trace>,

    pub play: Play,
    pub players: u32,
    /// Requests, or connections, a second from each player.
    pub hz: f64,
    /// Bytes in a request, and in its reply.
    pub size: usize,
    /// What the requests hold, in place of random text.
    pub payload: Option<Payload>,
    /// Turns on the compression of tideover's link, and of kcptun.
    pub compress: bool,
    /// How long to measure.
    pub seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Play {
    Requests,
    /// The server pushes, and each push is timed one way. Each player sends one request a second.
    Pushes,
    /// Requests, for as long as a download lasts in another session of the first player.
    Download,
    /// The same, beside a Cubic flow that crosses the wire directly.
    DownloadBesideCubic,
    /// A new session for each request, through a tunnel that is already up.
    ConnectWarm,
    /// A new session for each request, through a tunnel client that has only just started.
    ConnectCold,
    /// Open sessions that say nothing.
    Idle,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            rtt_ms: 60.0,
            jitter_ms: 2.0,
            reorder: false,
            loss_percent: 0.0,
            clean_warm_up: false,
            fades: None,
            rate_kbit: None,
            uplink_loss_percent: None,
            uplink_kbit: None,
            queue_ms: 200.0,
            change: None,
            blackout_s: 0.0,
            new_address: false,
            block_udp: false,
            trace: None,
            play: Play::Requests,
            players: 20,
            hz: 10.0,
            size: 130,
            payload: None,
            compress: false,
            seconds: 20.0,
        }
    }
}

impl Scenario {
    pub fn drawn(seed: u64) -> Self {
        let Drawn { network, change, load } = Drawn::from_seed(seed);
        Self {
            rtt_ms: network.rtt_ms,
            jitter_ms: network.jitter_ms,
            uplink_loss_percent: Some(network.loss_percent[0]),
            loss_percent: network.loss_percent[1],
            fades: network.fades,
            uplink_kbit: network.rate_kbit[0],
            rate_kbit: network.rate_kbit[1],
            queue_ms: network.queue_ms,
            change,
            play: if load.is_pushed { Play::Pushes } else { Play::Requests },
            players: load.players,
            hz: load.hz,
            size: load.size,
            seconds: drawn::SECONDS,
            ..Self::default()
        }
    }

    /// The network at `clock` seconds from the start of the warm-up.
    pub fn network(&self, clock: f64) -> Network {
        let measured = clock - WARM_UP.as_secs_f64();
        match self.change {
            Some(change) if (change.from_s..change.until_s).contains(&measured) => change.network,
            _ => Network {
                rtt_ms: self.rtt_ms,
                jitter_ms: self.jitter_ms,
                loss_percent: [
                    self.uplink_loss_percent.unwrap_or(self.loss_percent),
                    self.loss_percent,
                ],
                fades: self.fades,
                rate_kbit: [self.uplink_kbit.or(self.rate_kbit), self.rate_kbit],
                queue_ms: self.queue_ms,
            },
        }
    }

    pub fn check(&self) -> Result<()> {
        let fade_gap = self.fades.map(|fades| fades.every_ms);
        let positive = [self.hz, self.seconds, self.players.into()].into_iter();
        ensure!(
            positive
                .chain(self.rate_kbit)
                .chain(self.uplink_kbit)
                .chain(fade_gap)
                .all(|value| value > 0.0),
            "hz, seconds, players, the rates and fades.every_ms must be above zero"
        );
        let fade = self.fades.map(|fades| fades.for_ms);
        let times = [self.rtt_ms, self.jitter_ms, self.queue_ms, self.blackout_s].into_iter();
        ensure!(times.chain(fade).all(|time| time >= 0.0), "a time cannot be negative");
        ensure!((0.0..100.0).contains(&self.loss_percent), "loss_percent must be from 0 to 99");
        Ok(())
    }

    pub fn blackout(&self) -> Duration {
        Duration::from_secs_f64(self.blackout_s)
    }

    pub fn measured(&self) -> Duration {
        Duration::from_secs_f64(self.seconds) + self.blackout()
    }
}

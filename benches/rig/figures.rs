//! Samples, and the figures that are made of them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::table::number;

/// Times in milliseconds. Something that never happened takes infinitely long.
#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn push(&mut self, time: Duration) {
        self.0.push(time.as_secs_f64() * 1e3);
    }

    /// The least value that `share` of the samples do not exceed.
    pub fn quantile(&mut self, share: f64) -> Option<f64> {
        let last = self.0.len().checked_sub(1)?;
        let rank = (share * self.0.len() as f64).ceil() as usize;
        Some(*self.0.select_nth_unstable_by(rank.saturating_sub(1).min(last), f64::total_cmp).1)
    }

    pub fn mean(&self) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.iter().sum::<f64>() / self.0.len() as f64)
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Samples(values.into_iter().collect()).quantile(0.5)
}

pub type Figures = BTreeMap<Figure, f64>;

/// The figures that are `notable`, on one line.
pub fn describe(figures: &Figures, notable: impl Fn(Figure, f64) -> bool) -> String {
    let shown = figures.iter().filter(|&(&figure, &value)| notable(figure, value));
    let parts = shown.map(|(figure, &value)| format!("{} {}", number(value), figure.label()));
    parts.collect::<Vec<_>>().join(", ")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    MeanMs,
    P50Ms,
    P99Ms,
    P999Ms,
    MaxMs,
    /// The longest wait for a reply, less the length of the blackout.
    PastBlackoutMs,
    /// IP bytes in both directions, for each request.
    Bytes,
    /// IP packets in both directions, for each request.
    Packets,
    GoodputMbit,
    /// IP bytes in both directions, for each byte downloaded.
    BytesPerByte,
    /// The competing flow's goodput, as a part of the link's rate.
    CubicPercent,
    /// Both directions, for each player.
    PacketsPerMinute,
    /// Requests that the server never ran.
    Lost,
    /// Extra runs of a request, and extra replies to one.
    Doubled,
    /// Requests whose player never saw the server's reply.
    Unanswered,
    /// Requests run, and replies heard, after a later one.
    Disordered,
    /// Sessions that ended early.
    Dropped,
    /// The harness's own delay at the 99th percentile, in delivering packets and in sending.
    WireLateMs,
    SenderLateMs,
    /// How long the contender's programs waited for a processor, on average.
    ProgramsLateMs,
    /// The proxy's processor time, user and kernel, for each request.
    CpuUs,
    PerSecond,
    /// What each player adds to the proxy's memory under load, and after a rest.
    MemoryKib,
    RestedKib,
    /// The proxy's memory with no players.
    EmptyMib,
    StartUpMs,
    ReloadMs,
    /// From the end of a freeze until every player has been answered.
    RecoveryMs,
}

impl Figure {
    pub const FAULTS: [Self; 5] =
        [Self::Lost, Self::Doubled, Self::Unanswered, Self::Disordered, Self::Dropped];
    pub const LATENESS: [Self; 3] = [Self::WireLateMs, Self::SenderLateMs, Self::ProgramsLateMs];

    pub fn label(self) -> &'static str {
        match self {
            Self::MeanMs => "mean ms",
            Self::P50Ms => "p50 ms",
            Self::P99Ms => "p99 ms",
            Self::P999Ms => "p99.9 ms",
            Self::MaxMs => "max ms",
            Self::PastBlackoutMs => "ms past the blackout",
            Self::Bytes => "bytes",
            Self::Packets => "packets",
            Self::GoodputMbit => "Mbit/s",
            Self::BytesPerByte => "bytes a byte",
            Self::CubicPercent => "Cubic's %",
            Self::PacketsPerMinute => "packets a minute",
            Self::Lost => "lost",
            Self::Doubled => "doubled",
            Self::Unanswered => "unanswered",
            Self::Disordered => "disordered",
            Self::Dropped => "dropped",
            Self::WireLateMs => "wire late ms",
            Self::SenderLateMs => "sender late ms",
            Self::ProgramsLateMs => "programs late ms",
            Self::CpuUs => "µs a request",
            Self::PerSecond => "requests a second",
            Self::MemoryKib => "KiB a player",
            Self::RestedKib => "KiB after a rest",
            Self::EmptyMib => "MiB empty",
            Self::StartUpMs => "ms to start",
            Self::ReloadMs => "ms to reload",
            Self::RecoveryMs => "ms to recover",
        }
    }
}

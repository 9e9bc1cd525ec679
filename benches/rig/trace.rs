//! Recorded round trips: a header line, then send time, receive time and RTT, in milliseconds.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

/// Pairs of a time since the first sample and the RTT at that time, both in seconds.
#[derive(Clone)]
pub struct Trace(Arc<[(f64, f64)]>);

impl Trace {
    pub fn load(path: &Path) -> Result<Self> {
        let parse = || Self::parse(&std::fs::read_to_string(path)?);
        parse().with_context(|| format!("reading the trace {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut samples = Vec::new();
        for (line, number) in text.lines().zip(1..).skip(1) {
            let columns: Vec<_> = line.split_whitespace().take(3).map(str::parse::<f64>).collect();
            match columns[..] {
                [] => {}
                [Ok(sent), _, Ok(rtt)] if rtt >= 0.0 => samples.push((sent / 1e3, rtt / 1e3)),
                _ => anyhow::bail!("line {number} is not a send time, a receive time and an RTT"),
            }
        }
        ensure!(samples.len() > 1, "it has fewer than two samples");
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        let first = samples[0].0;
        Ok(Self(samples.into_iter().map(|(sent, rtt)| (sent - first, rtt)).collect()))
    }

    pub fn seconds(&self) -> f64 {
        self.0[self.0.len() - 1].0
    }

    /// The RTT of the latest sample at `time`. The first and last hold beyond the ends.
    pub fn rtt(&self, time: f64) -> f64 {
        self.0[self.0.partition_point(|&(sent, _)| sent <= time).saturating_sub(1)].1
    }
}

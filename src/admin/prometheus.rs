//! Collects what the other modules count, and renders it for Prometheus.

use std::time::Duration;

use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};

use crate::telemetry::metrics;

/// The buckets reach from a store's commit to a minute.
const BUCKET_SECONDS: &[f64] =
    &[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

/// Histogram samples pile up until they are folded into their buckets.
const UPKEEP: Duration = Duration::from_secs(1);

pub struct Exporter(PrometheusHandle);

impl Exporter {
    /// Call this before the proxies start: a handle made earlier counts nothing.
    pub fn install() -> Result<Self, BuildError> {
        let handle = PrometheusBuilder::new().set_buckets(BUCKET_SECONDS)?.install_recorder()?;
        metrics::describe();
        let upkeep = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP).await;
                upkeep.run_upkeep();
            }
        });
        Ok(Self(handle))
    }

    pub fn render(&self) -> String {
        self.0.render()
    }
}

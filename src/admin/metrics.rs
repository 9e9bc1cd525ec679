//! Collects what the other modules count, and renders it for Prometheus.

use std::time::Duration;

use metrics::{describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};

/// From a store's commit to the default timeout.
const BUCKET_SECONDS: &[f64] =
    &[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

/// Histogram samples pile up until they are folded into their buckets.
const UPKEEP: Duration = Duration::from_secs(1);

/// A name's ending gives its type: `_total` is a counter, `_seconds` a histogram, all else a gauge.
const DESCRIPTIONS: &[(&str, &str)] = &[
    ("tideover_requests_total", "Requests answered, by route and outcome"),
    ("tideover_request_seconds", "Time from a request to its answer, by route"),
    ("tideover_unprotected_total", "Traffic that a rule could not protect, by reason"),
    ("tideover_retries_total", "Retries towards the server, by kind"),
    ("tideover_dropped_messages_total", "Messages dropped by a rate limit, by route"),
    ("tideover_refused_connections_total", "New connections turned away, by reason"),
    ("tideover_sessions", "Sessions, held ones included"),
    ("tideover_sessions_held", "Sessions kept through a drop"),
    ("tideover_sessions_ended_total", "Sessions ended, by reason"),
    ("tideover_resumes_total", "Sessions that came back from a drop"),
    ("tideover_buffered_bytes", "Bytes queued in sessions"),
    ("tideover_link_connections", "Link connections, by carrier"),
    ("tideover_link_rtt_seconds", "Round trips on links"),
    ("tideover_link_packets_total", "Packets sent on links"),
    ("tideover_link_lost_packets_total", "Packets sent on links and lost"),
    ("tideover_link_copies_total", "Copies sent to hide loss"),
    ("tideover_link_resends_total", "Fragments sent again after a loss"),
    ("tideover_store_seconds", "Time of one store operation"),
    ("tideover_store_errors_total", "Store operations that failed, by cause"),
    ("tideover_dead_letters_total", "Requests that ended unknown, and messages given up on"),
    ("tideover_dead_letters_lost_total", "Dead letters that never reached the file or the webhook"),
    ("tideover_passed_connections_total", "Connections passed to the replica with their session"),
    ("tideover_log_dropped_total", "Log lines that were dropped, by cause"),
    ("tideover_memory_bytes", "Bytes counted against `memory`"),
    ("tideover_store_up", "1 while the store can be reached"),
    ("tideover_observed_total", "What the rules would have done, in observe mode"),
    ("tideover_config_valid", "0 while the changed file is rejected and the old one runs"),
];

pub struct Metrics(PrometheusHandle);

impl Metrics {
    /// Call this before the proxies start: a handle made earlier counts nothing.
    pub fn install() -> Result<Self, BuildError> {
        let handle = PrometheusBuilder::new().set_buckets(BUCKET_SECONDS)?.install_recorder()?;
        for &(name, help) in DESCRIPTIONS {
            match name.rsplit('_').next() {
                Some("total") => describe_counter!(name, help),
                Some("seconds") => describe_histogram!(name, help),
                _ => describe_gauge!(name, help),
            }
        }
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

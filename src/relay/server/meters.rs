//! The metrics of sessions. Those of the common path keep their handles, to spare the lookup.

use std::sync::{Arc, OnceLock};

use ::metrics::{Counter, Gauge, Histogram};

use crate::{
    session::{Matched, Report, Rules, Session, Verdict},
    telemetry::metrics,
};

/// A session reports its buffers in steps of this size, so that small traffic costs no update.
const BUFFER_STEP: usize = 4096;

pub(super) struct Meters {
    rules: Arc<Rules>,
    /// The fallback, then each route.
    routes: Box<[OnceLock<RouteMeters>]>,
    buffered: Gauge,
}

struct RouteMeters {
    replied: Counter,
    seconds: Histogram,
}

impl RouteMeters {
    fn new(route: &Matched) -> Self {
        let seconds = metrics::request_seconds(route.label().to_owned());
        Self { replied: requests(route, "replied"), seconds }
    }
}

fn requests(route: &Matched, outcome: &'static str) -> Counter {
    metrics::requests(route.label().to_owned(), outcome)
}

impl Meters {
    pub fn new(rules: &Arc<Rules>) -> Self {
        let routes = (0..=rules.routes.iter().count()).map(|_| OnceLock::new()).collect();
        Self { rules: rules.clone(), routes, buffered: metrics::buffered_bytes() }
    }

    pub fn are_for(&self, rules: &Arc<Rules>) -> bool {
        Arc::ptr_eq(&self.rules, rules)
    }

    pub fn count(&self, report: &Report) {
        let Report { route, verdict, .. } = report;
        if report.address.is_none() {
            let route = route.label().to_owned();
            return metrics::dropped_messages(route).increment(1);
        }
        let from_older_rules;
        let meters = if self.are_for(route.rules()) {
            let slot = route.position().map_or(0, |position| position + 1);
            self.routes[slot].get_or_init(|| RouteMeters::new(route))
        } else {
            from_older_rules = RouteMeters::new(route);
            &from_older_rules
        };
        meters.seconds.record(report.elapsed);
        match verdict {
            Verdict::Answered => meters.replied.increment(1),
            Verdict::Replayed | Verdict::Failed(_) => requests(route, verdict.label()).increment(1),
        }
    }
}

/// One session's part in the gauges, which it takes back when it is dropped.
pub(super) struct GaugeShare {
    buffered: usize,
    held: bool,
}

impl GaugeShare {
    pub fn new() -> Self {
        metrics::sessions().increment(1);
        Self { buffered: 0, held: false }
    }

    /// `memory` is all that the session holds. It is mostly too little for its buffers to count.
    pub fn update(&mut self, session: &Session, memory: usize, meters: &Meters) {
        let bytes = if memory < BUFFER_STEP { 0 } else { session.buffered_bytes() };
        let buffered = bytes / BUFFER_STEP * BUFFER_STEP;
        if buffered != self.buffered {
            meters.buffered.increment(buffered as f64 - self.buffered as f64);
            self.buffered = buffered;
        }
        let held = session.away_since().is_some();
        if held != self.held {
            metrics::sessions_held().increment(if held { 1.0 } else { -1.0 });
            self.held = held;
        }
    }
}

impl Drop for GaugeShare {
    fn drop(&mut self) {
        metrics::sessions().decrement(1);
        metrics::sessions_held().decrement(u8::from(self.held));
        metrics::buffered_bytes().decrement(self.buffered as f64);
    }
}

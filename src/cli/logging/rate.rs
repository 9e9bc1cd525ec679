//! Keeps clients from flooding the log.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber, callsite::Identifier, field::Field};
use tracing_subscriber::{Layer, layer::Context};

use crate::telemetry::{log::UNLIMITED, metrics};

const WINDOW: Duration = Duration::from_secs(60);
/// How many lines each place in the code may write in a window.
const PER_CALL_SITE: u32 = 600;
/// How many of those may have the same `address` field, so that others' lines still get through.
const PER_ADDRESS: u32 = 100;

pub struct RateLimit(Mutex<Window>);

struct Window {
    began: Instant,
    lines: HashMap<(Identifier, Option<String>), u32>,
}

impl RateLimit {
    pub fn new() -> Self {
        Self(Mutex::new(Window { began: Instant::now(), lines: HashMap::new() }))
    }
}

impl Window {
    /// Counts a line, and returns whether it may be written.
    fn admit(&mut self, site: Identifier, address: Option<String>) -> bool {
        if self.began.elapsed() >= WINDOW {
            self.began = Instant::now();
            self.lines.clear();
        }
        let all = (site.clone(), None);
        if self.lines.get(&all) == Some(&PER_CALL_SITE) {
            return false;
        }
        if address.is_some() {
            let lines = self.lines.entry((site, address)).or_default();
            if *lines == PER_ADDRESS {
                return false;
            }
            *lines += 1;
        }
        *self.lines.entry(all).or_default() += 1;
        true
    }
}

impl<S: Subscriber> Layer<S> for RateLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        // An operator who turns on debug lines wants all of them.
        if *metadata.level() > Level::INFO || metadata.target() == UNLIMITED {
            return true;
        }
        let mut address = None;
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "address" {
                address = Some(format!("{value:?}"));
            }
        });
        let is_admitted = self.0.lock().admit(metadata.callsite(), address);
        if !is_admitted {
            metrics::log_dropped("rate").increment(1);
        }
        is_admitted
    }
}

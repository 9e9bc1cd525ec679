//! Keeps the last lines of the log for the game to fetch. A callback would run managed code on the
//! edge's thread, and would dangle once an editor has reloaded its scripts.

use std::{
    collections::VecDeque,
    fmt::{Debug, Write},
    sync::Once,
};

use parking_lot::Mutex;
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
};

const LINES_KEPT: usize = 100;

static LINES: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());

pub fn install() {
    static ONCE: Once = Once::new();
    // A Rust program that calls the C functions may have a subscriber, which then gets the lines.
    ONCE.call_once(|| drop(tracing::subscriber::set_global_default(LastLines)));
}

pub fn take_line() -> Option<String> {
    LINES.lock().pop_front()
}

struct LastLines;

impl Subscriber for LastLines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let mut lines = LINES.lock();
        if lines.len() == LINES_KEPT {
            lines.pop_front();
        }
        lines.push_back(line);
    }

    // No span is enabled, so the rest is never called.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

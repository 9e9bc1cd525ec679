//! The log, as text or JSON lines on standard error.

mod queue;
mod rate;

use std::{
    io::{self, IsTerminal},
    sync::Arc,
    time::Duration,
};

use tracing::Level;
use tracing_subscriber::{layer::SubscriberExt, util::SubscriberInitExt};

use self::{queue::LineQueue, rate::RateLimit};

/// How long the exit waits for the last lines to be read.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Logging {
    /// The least that is logged: error, warn, info, debug or trace
    #[arg(long = "log", value_name = "LEVEL", env = "TIDEOVER_LOG", default_value = "info")]
    level: Level,
    /// The form of each line
    #[arg(long = "log-format", env = "TIDEOVER_LOG_FORMAT", ignore_case = true)]
    #[arg(default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Dropping it writes the lines that still wait.
pub struct Log(Arc<LineQueue>);

impl Logging {
    pub fn start(&self) -> io::Result<Log> {
        let queue = LineQueue::start(io::stderr())?;
        let log = tracing_subscriber::fmt()
            .with_max_level(self.level)
            .with_target(false)
            .with_writer(queue.clone());
        let limit = RateLimit::new();
        match self.format {
            Format::Text => log.with_ansi(io::stderr().is_terminal()).finish().with(limit).init(),
            Format::Json => log.json().flatten_event(true).finish().with(limit).init(),
        }
        // The default hook writes to standard error itself, and so could block.
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        Ok(Log(queue))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.0.flush_within(FLUSH_TIMEOUT);
    }
}

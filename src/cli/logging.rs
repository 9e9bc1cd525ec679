//! The log, as text or JSON lines on standard error.

use std::io::{self, IsTerminal};

use tracing::Level;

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

impl Logging {
    pub fn start(&self) {
        let log = tracing_subscriber::fmt()
            .with_max_level(self.level)
            .with_target(false)
            .with_writer(io::stderr);
        match self.format {
            Format::Text if io::stderr().is_terminal() => log.init(),
            Format::Text => log.with_ansi(false).init(),
            Format::Json => log.json().flatten_event(true).init(),
        }
    }
}

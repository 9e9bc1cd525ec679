//! The link benchmark: the same game across the same bad network, by TCP, kcptun and tideover.

mod plot;
mod pool;
mod profile;
mod report;
mod results;
#[path = "../rig/mod.rs"]
mod rig;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::{Parser, value_parser};
use serde_json::json;

use rig::contender::{Contender, Launcher};

/// Plays one game across a simulated network by TCP, kcptun and tideover, and compares them.
///
/// Needs Linux with BBR, root, and `apt-get install iproute2 kcptun`.
#[derive(Parser)]
struct Options {
    /// The profiles of benches/link/profiles.toml to run [default: all]
    #[arg(short, long, value_delimiter = ',')]
    profiles: Vec<String>,
    /// Play the profiles of benches/link/browser.toml instead, in headless Chromium
    #[arg(long)]
    browser: bool,
    /// Who to run on each [default: as the profile says]
    #[arg(short, long, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// A recorded network to play as the profile `trace`; may be repeated
    #[arg(long = "trace", value_name = "FILE")]
    traces: Vec<PathBuf>,
    /// How many networks and loads to draw for the profile `drawn`
    #[arg(long, default_value_t = 60)]
    draws: u64,
    /// The seed of the first of those; the others count up from it [default: a fresh one]
    #[arg(long)]
    first_draw: Option<u64>,
    /// Run only the profiles and contenders that some target needs
    #[arg(long)]
    targets_only: bool,
    /// Alters the chosen profiles, such as 'rtt_ms = 150, loss_percent = 5, hz = 30'
    #[arg(long, value_name = "KEYS")]
    set: Option<String>,
    /// How long to measure after the warm-up [default: as the profile says]
    #[arg(short, long, value_parser = value_parser!(u16).range(2..))]
    seconds: Option<u16>,
    /// How many trials each median is taken over
    #[arg(short, long, default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    repeats: u8,
    /// Picks the first repeat's fades, jitter and losses
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The part of the machine to fill with trials, in percent
    #[arg(long, default_value_t = 45, value_parser = value_parser!(u8).range(1..))]
    load: u8,
    /// The binary to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_tideover"))]
    tideover: PathBuf,
    /// The folder for the report, the JSON and the plots
    #[arg(short, long, default_value = "target/bench/link")]
    out: PathBuf,
    /// Print what the contenders logged
    #[arg(long)]
    logs: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    /// The contender that the targets bind.
    fn judged(&self) -> Contender {
        if self.browser { Contender::BrowserEdge } else { Contender::Paired }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let profiles = profile::select(&options)?;
    let mut contenders = profiles.iter().flat_map(|profile| &profile.contenders);
    if contenders.any(|contender| contender.kcptun_flags(false).is_some()) {
        rig::process::require("kcptun-client", "kcptun")?;
    }
    if options.browser {
        rig::process::require("chromium", "chromium")?;
    }
    let launcher = Arc::new(Launcher::new(&options.tideover)?);
    launcher.clean_up_when_interrupted()?;

    let results = pool::run(&profiles, &launcher, &options);
    let verdicts = results.judge(&profiles, options.judged());
    let scenarios: BTreeMap<_, _> =
        profiles.iter().map(|profile| (&profile.name, &profile.scenario)).collect();
    let json = json!({ "profiles": scenarios, "results": results.rows, "targets": verdicts });
    rig::publish(&options.out, &report::write(&results, &verdicts), &json)?;
    plot::draw(&results, &options.out)
}

//! The cost benchmark: processor time for each request and memory for each player, on loopback.

mod http;
mod load;
mod measure;
mod proxy;
#[path = "../rig/mod.rs"]
mod rig;
mod shape;
mod speech;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, value_parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;

use proxy::Proxy;
use rig::contender::Launcher;
use rig::figures::{Figures, median};
use rig::table::{markdown, number};
use rig::target::Verdict;
use shape::Shape;

/// Measures what tideover, nginx, HAProxy and kcptun spend on the same load.
///
/// Needs Linux, root, an idle machine, and `apt-get install iproute2 nginx-light haproxy kcptun`.
#[derive(Parser)]
struct Options {
    /// The shapes of benches/cost/shapes.toml to run [default: all]
    #[arg(short = 'p', long, value_delimiter = ',')]
    shapes: Vec<String>,
    /// Run only these of each shape's contenders
    #[arg(short, long, value_delimiter = ',')]
    contenders: Vec<Proxy>,
    /// How long to measure each; the figure is the median of its three thirds
    #[arg(short, long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    seconds: u16,
    /// How often contenders that are compared take turns; the figure is the median
    #[arg(short, long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// The binary to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_tideover"))]
    tideover: PathBuf,
    /// The folder for the report and the JSON
    #[arg(short, long, default_value = "target/bench/cost")]
    out: PathBuf,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    shape: &'a str,
    contender: Proxy,
    figures: Figures,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let shapes = rig::pick(shape::all()?, &options.shapes, |shape| &shape.name)?;
    let wanted =
        |proxy: &Proxy| options.contenders.is_empty() || options.contenders.contains(proxy);
    let runs: Vec<_> = shapes
        .iter()
        .flat_map(|shape| shape.contenders.iter().map(move |&proxy| (shape, proxy)))
        .filter(|(_, proxy)| wanted(proxy))
        .collect();
    anyhow::ensure!(!runs.is_empty(), "there is nothing to run");
    runs.iter().try_for_each(|(_, proxy)| proxy.require())?;
    let launcher = Launcher::new(&options.tideover)?;
    launcher.clean_up_when_interrupted()?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    let mut rows = Vec::new();
    for runs in runs.chunk_by(|a, b| a.0.name == b.0.name) {
        rows.extend(take_turns(&launcher, runs, &options));
    }

    let verdicts: Vec<_> = shapes.iter().flat_map(|shape| judge(shape, &rows)).collect();
    let report = format!("## Cost\n\n{}\n{}", table(&rows), rig::target::table(&verdicts));
    let json = serde_json::json!({ "results": rows, "targets": verdicts });
    rig::publish(&options.out, &report, &json)?;
    anyhow::ensure!(rows.len() == runs.len(), "{} runs failed", runs.len() - rows.len());
    Ok(())
}

/// Runs one shape's contenders in turn, so that a slow spell of the machine falls on all of them.
/// One that fails has no row.
fn take_turns<'a>(
    launcher: &Launcher,
    runs: &[(&'a Shape, Proxy)],
    options: &Options,
) -> Vec<Row<'a>> {
    let time = Duration::from_secs(options.seconds.into());
    let rounds = if runs.len() > 1 { options.rounds } else { 1 };
    let mut results = vec![Some(Vec::new()); runs.len()];
    for _ in 0..rounds {
        for (&(shape, contender), result) in runs.iter().zip(&mut results) {
            eprint!("{} {contender}: ", shape.name);
            match measure::run(launcher, shape, contender, time) {
                Ok(figures) => {
                    eprintln!("{}", rig::figures::describe(&figures, |_, _| true));
                    result.iter_mut().for_each(|rounds| rounds.push(figures.clone()));
                }
                Err(error) => {
                    eprintln!("FAILED: {error:#}");
                    *result = None;
                }
            }
        }
    }
    let row = |(&(shape, contender), rounds): (&(&'a Shape, _), Option<Vec<Figures>>)| {
        let rounds = rounds?;
        let middle = |&figure| Some((figure, median(rounds.iter().map(|round| round[&figure]))?));
        let figures = rounds[0].keys().filter_map(middle).collect();
        Some(Row { shape: &shape.name, contender, figures })
    };
    runs.iter().zip(results).filter_map(row).collect()
}

fn judge(shape: &Shape, rows: &[Row]) -> Vec<Verdict> {
    let look_up = |shape: &str, contender, figure| {
        let row = rows.iter().find(|row| row.shape == shape && row.contender == contender)?;
        row.figures.get(&figure).copied()
    };
    let ours = shape.contenders[shape.contenders.len() - 1];
    shape.targets.iter().filter_map(|target| target.judge(&shape.name, ours, look_up)).collect()
}

fn table(rows: &[Row]) -> String {
    let columns: BTreeSet<_> = rows.iter().flat_map(|row| row.figures.keys()).collect();
    let heading = ["shape", "contender"].into_iter().chain(columns.iter().map(|each| each.label()));
    let mut table = vec![heading.map(String::from).collect()];
    for row in rows {
        let cell = |&figure| row.figures.get(figure).copied().map(number).unwrap_or_default();
        let names = [row.shape.into(), row.contender.to_string()];
        table.push(names.into_iter().chain(columns.iter().map(cell)).collect());
    }
    markdown(&table)
}

//! Runs trials side by side, each on its own thread, as many at once as the machine can bear.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{Semaphore, mpsc};

use crate::Options;
use crate::profile::Profile;
use crate::results::Results;
use crate::rig::contender::{Contender, Launcher};
use crate::rig::figures::{Figure, describe};
use crate::rig::scenario::{Play, Scenario};
use crate::rig::trial::{self, Outcome};

/// Trials start at least this far apart, since setting one up is a burst of work.
const STAGGER: Duration = Duration::from_millis(250);

struct Job {
    profile: Profile,
    contender: Contender,
    seed: u64,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(profiles: &[Profile], launcher: &Arc<Launcher>, options: &Options) -> Results {
    let mut jobs = Vec::new();
    for seed in (options.seed..).take(options.repeats.into()) {
        for profile in profiles {
            let job = |&contender| Job { profile: profile.clone(), contender, seed };
            jobs.extend(profile.contenders.iter().map(job));
        }
    }
    // The longest go first, so that none is left running alone at the end.
    jobs.sort_by_key(|job| Reverse(job.profile.scenario.measured()));
    let (total, began) = (jobs.len(), Instant::now());
    eprintln!("Running {total} trials side by side. Each warms up for 5 s before it measures.");
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u32;
    let (done, mut finished) = mpsc::unbounded_channel();
    tokio::spawn(start_all(jobs, launcher.clone(), cores * u32::from(options.load) * 10, done));

    let mut results = Results::new(profiles);
    let mut count = 0;
    while let Some((Job { profile, contender, .. }, outcome)) = finished.recv().await {
        count += 1;
        let (seconds, summary) = (began.elapsed().as_secs(), summary(&outcome));
        eprintln!("[{count}/{total}, {seconds} s] {} {contender}: {summary}", profile.name);
        if let Some(outcome) = outcome.as_ref().ok().filter(|_| options.logs) {
            eprint!("{}", outcome.logs);
        }
        results.record(&profile.name, contender, outcome);
    }
    results
}

async fn start_all(
    jobs: Vec<Job>,
    launcher: Arc<Launcher>,
    budget: u32,
    done: mpsc::UnboundedSender<(Job, Result<Outcome>)>,
) {
    let room = Arc::new(Semaphore::new(budget as usize));
    for job in jobs {
        let weight = weight(&job.profile.scenario, job.contender).min(budget);
        let permit = room.clone().acquire_many_owned(weight).await;
        let (launcher, done) = (launcher.clone(), done.clone());
        std::thread::spawn(move || {
            let outcome = trial::run(&launcher, &job.profile.scenario, job.contender, job.seed);
            drop((permit, launcher));
            done.send((job, outcome)).ok();
        });
        tokio::time::sleep(STAGGER).await;
    }
}

/// Roughly what a trial costs, in thousandths of a core.
fn weight(scenario: &Scenario, contender: Contender) -> u32 {
    let (each_player, each_packet) = match contender {
        Contender::Tcp => (0.0, 0.15),
        Contender::Solo => (0.0, 0.25),
        Contender::Paired => (0.0, 0.6),
        Contender::Browser => (0.0, 0.6),
        Contender::BrowserEdge => (0.0, 2.0),
        _ => (3.5, 0.35),
    };
    let players = f64::from(scenario.players);
    let packets = match scenario.play {
        Play::Idle => 0.0,
        Play::Download | Play::DownloadBesideCubic => 300.0,
        Play::ConnectCold | Play::ConnectWarm => 100.0,
        Play::Pushes => players * scenario.hz * (1.0 + scenario.size as f64 / 2400.0) / 2.0,
        Play::Requests => players * scenario.hz * (1.0 + scenario.size as f64 / 2400.0),
    };
    // Starting Chromium is a burst of work, so few may start beside each other.
    let to_start = if contender.is_in_browser() { 180.0 } else { 0.0 };
    (to_start + players * each_player + packets * each_packet).ceil() as u32
}

fn summary(outcome: &Result<Outcome>) -> String {
    let figures = match outcome {
        Ok(outcome) => &outcome.figures,
        Err(error) => return format!("FAILED: {error:#}"),
    };
    let shown = [Figure::P99Ms, Figure::Bytes, Figure::GoodputMbit, Figure::PacketsPerMinute];
    describe(figures, |figure, value| {
        shown.contains(&figure) || (Figure::FAULTS.contains(&figure) && value > 0.0)
    })
}

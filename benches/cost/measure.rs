//! One proxy under one shape, on a host of its own.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::load::Crowd;
use crate::proxy::{self, DOOR, GAME, Proxy};
use crate::rig::contender::{Contender, Launcher};
use crate::rig::figures::{Figure, Figures, median};
use crate::rig::game;
use crate::rig::host::Host;
use crate::rig::process::Process;
use crate::rig::scenario::Scenario;
use crate::rig::trial;
use crate::shape::{Event, Front, Shape};

const SETTLE: Duration = Duration::from_millis(200);
const WARM_UP: Duration = Duration::from_secs(1);
const WINDOWS: u32 = 3;
const REST: Duration = Duration::from_secs(3);
const FREEZE: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(60);
const JOINING_AT_ONCE: usize = 25;
/// They all dial as their process starts.
const EDGES_IN_A_PROCESS: usize = 100;

/// Takes over the calling thread, on which both the players and the server run.
pub fn run(launcher: &Launcher, shape: &Shape, proxy: Proxy, time: Duration) -> Result<Figures> {
    if let Some(network) = &shape.network {
        let scenario = Scenario { seconds: time.as_secs_f64(), ..network.clone() };
        return across_a_network(launcher, &scenario, proxy.across_a_network()?);
    }
    Host::new()?.enter()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let listener = game::listen(GAME)?;
        let speech = shape.load.speech;
        match shape.front {
            Front::Http => tokio::spawn(crate::http::serve(listener)),
            _ => tokio::spawn(game::serve(listener, move |request| speech.reply(request))),
        };
        let processes = proxy.start(launcher, shape)?;
        let mut run = Run { launcher, shape, proxy, processes };
        let figures = run.measure(time).await;
        run.processes.iter_mut().try_for_each(Process::check)?;
        figures
    })
}

fn across_a_network(
    launcher: &Launcher,
    scenario: &Scenario,
    contender: Contender,
) -> Result<Figures> {
    // A trial raises the priority of its thread, which the other shapes must not inherit.
    let trial = || trial::run(launcher, scenario, contender, 1);
    let joined = std::thread::scope(|scope| scope.spawn(trial).join());
    let mut figures = joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?.figures;
    ensure!(figures[&Figure::Unanswered] == 0.0, "some requests were never answered");
    figures.retain(|figure, _| [Figure::CpuUs, Figure::P99Ms].contains(figure));
    Ok(figures)
}

struct Run<'a> {
    launcher: &'a Launcher,
    shape: &'a Shape,
    proxy: Proxy,
    processes: Vec<Process>,
}

impl Run<'_> {
    async fn measure(&self, time: Duration) -> Result<Figures> {
        let started = Instant::now();
        game::dial(self.proxy.listener()).await?;
        let start_up = started.elapsed();
        sleep(SETTLE).await;
        let (empty, players) = (self.memory()?, f64::from(self.shape.load.players));

        let certificate = self.launcher.scratch().join("cert.pem");
        let mut crowd = Crowd::new(self.shape.load, self.shape.front, &certificate)?;
        let joined = timeout(PATIENCE, self.gather(&mut crowd)).await;
        let _edges = joined.context("the players could not join")??;
        crowd.start();
        crowd.watch(WARM_UP).await?;
        let mut windows = Vec::new();
        for _ in 0..WINDOWS {
            windows.push(self.window(&mut crowd, time / WINDOWS).await?);
        }

        let mut figures = Figures::from([
            (Figure::StartUpMs, start_up.as_secs_f64() * 1e3),
            (Figure::EmptyMib, empty / 1024.0),
            (Figure::MemoryKib, (self.memory()? - empty) / players),
        ]);
        figures.extend(median(windows.iter().map(|each| each.0)).map(|us| (Figure::CpuUs, us)));
        figures.extend(median(windows.iter().map(|each| each.1)).map(|hz| (Figure::PerSecond, hz)));
        if let Some(event) = self.shape.then {
            let figure = timeout(PATIENCE, self.stage(event, &mut crowd, empty)).await;
            figures.extend([figure.context("some players were never answered again")??]);
        }
        Ok(figures)
    }

    async fn stage(&self, event: Event, crowd: &mut Crowd, empty: f64) -> Result<(Figure, f64)> {
        let process = &self.processes[0];
        match event {
            Event::Rest => {
                crowd.fall_silent();
                crowd.watch(REST).await?;
                let players = f64::from(self.shape.load.players);
                Ok((Figure::RestedKib, (self.memory()? - empty) / players))
            }
            Event::Reload => {
                let began = Instant::now();
                process.signal(Signal::HUP)?;
                while !process.log().contains("configuration reloaded") {
                    sleep(Duration::from_millis(1)).await;
                }
                let took = began.elapsed();
                crowd.all_answered().await?;
                Ok((Figure::ReloadMs, took.as_secs_f64() * 1e3))
            }
            Event::Freeze => {
                process.signal(Signal::STOP)?;
                crowd.watch(FREEZE).await?;
                process.signal(Signal::CONT)?;
                let began = Instant::now();
                crowd.all_answered().await?;
                Ok((Figure::RecoveryMs, began.elapsed().as_secs_f64() * 1e3))
            }
        }
    }

    /// Connects every player. Returns the edges that were started for them, if any.
    async fn gather(&self, crowd: &mut Crowd) -> Result<Vec<Process>> {
        let players: Vec<_> = (0..self.shape.load.players).collect();
        let mut edges = Vec::new();
        for group in players.chunks(EDGES_IN_A_PROCESS) {
            let own_edges = self.proxy == Proxy::Origin;
            if own_edges {
                edges.push(proxy::edges(self.launcher, group)?);
            }
            let door = |player| if own_edges { proxy::edge_door(player) } else { DOOR };
            for party in group.chunks(JOINING_AT_ONCE) {
                let connecting = party.iter().map(|&player| crowd.connect(player, door(player)));
                try_join_all(connecting).await?.into_iter().for_each(|each| crowd.admit(each));
            }
        }
        Ok(edges)
    }

    /// Microseconds of processor time for each request, and requests a second.
    async fn window(&self, crowd: &mut Crowd, time: Duration) -> Result<(f64, f64)> {
        let (began, cpu) = (Instant::now(), self.cpu()?);
        let requests = crowd.watch(time).await?;
        ensure!(requests > 0.0, "nothing was answered");
        Ok(((self.cpu()? - cpu) * 1e6 / requests, requests / began.elapsed().as_secs_f64()))
    }

    fn cpu(&self) -> Result<f64> {
        self.processes.iter().map(|process| Ok(process.usage()?.running.as_secs_f64())).sum()
    }

    fn memory(&self) -> Result<f64> {
        self.processes.iter().map(Process::memory).sum()
    }
}

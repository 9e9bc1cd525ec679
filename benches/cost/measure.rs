//! One proxy under one shape, on a host of its own.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::time::{sleep, timeout};

use crate::load::Crowd;
use crate::proxy::{self, DOOR, GAME, Proxy};
use crate::rig::contender::Launcher;
use crate::rig::figures::{Figure, Figures, median};
use crate::rig::game;
use crate::rig::host::Host;
use crate::rig::process::Process;
use crate::shape::{Front, Shape};

const SETTLE: Duration = Duration::from_millis(200);
const WARM_UP: Duration = Duration::from_secs(1);
const WINDOWS: u32 = 3;
const REST: Duration = Duration::from_secs(3);
const JOINING: Duration = Duration::from_secs(60);
/// Each edge takes three descriptors.
const EDGES_IN_A_PROCESS: usize = 250;

/// Takes over the calling thread, on which both the players and the server run.
pub fn run(launcher: &Launcher, shape: &Shape, proxy: Proxy, time: Duration) -> Result<Figures> {
    Host::new()?.enter()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let listener = game::listen(GAME)?;
        match shape.front {
            Front::Http => tokio::spawn(crate::http::serve(listener)),
            _ => tokio::spawn(game::serve(listener, |_| ())),
        };
        let processes = proxy.start(launcher, shape)?;
        let mut run = Run { launcher, shape, proxy, processes };
        let figures = run.measure(time).await;
        run.processes.iter_mut().try_for_each(Process::check)?;
        figures
    })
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
        let joined = timeout(JOINING, self.gather(&mut crowd)).await;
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
        if self.shape.rests {
            crowd.fall_silent();
            crowd.watch(REST).await?;
            figures.insert(Figure::RestedKib, (self.memory()? - empty) / players);
        }
        Ok(figures)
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
            for &player in group {
                crowd.join(player, if own_edges { proxy::edge_door(player) } else { DOOR }).await?;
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

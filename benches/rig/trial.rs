//! One contender in one scenario, on hosts and a wire of its own.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::{SinkExt, StreamExt};
use tokio::time::{sleep, sleep_until, timeout};

use super::browser::Page;
use super::contender::{Contender, Door, Launcher};
use super::download;
use super::figures::{Figure, Figures, Samples};
use super::game::{self, Call, Padding, Socket};
use super::host::run_ahead;
use super::players::{self, PATIENCE, Schedule, Tally};
use super::process::Process;
use super::pushes;
use super::scenario::{BLACKOUT_AT, Play, Scenario, WARM_UP};
use super::wire::{SERVER, Wire};

const GAME_PORT: u16 = 9000;
const FRONT_PORT: u16 = 7000;
const FIRST_PLAYER_PORT: u16 = 10_000;
/// Players arrive this far apart, so that starting their programs does not disturb other trials.
const ARRIVALS: Duration = Duration::from_millis(50);

pub struct Outcome {
    pub figures: Figures,
    pub latency: Samples,
    /// What the contender's programs printed.
    pub logs: String,
}

/// Takes over the calling thread, which is left on the players' host.
pub fn run(
    launcher: &Launcher,
    scenario: &Scenario,
    contender: Contender,
    seed: u64,
) -> Result<Outcome> {
    let wire = Wire::new(scenario, seed)?;
    wire.players.enter()?;
    run_ahead(10);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut outcome = runtime.block_on(async {
        let mut trial = Trial::new(launcher, scenario, contender, &wire)?;
        let played = trial.play().await;
        trial.processes.iter_mut().try_for_each(Process::check)?;
        trial.note_starvation()?;
        let logs = trial.processes.iter().map(Process::log).collect();
        played.map(|tally| trial.outcome(tally, logs))
    })?;
    outcome.figures.extend(wire.finish()?.quantile(0.99).map(|late| (Figure::WireLateMs, late)));
    Ok(outcome)
}

struct Trial<'a> {
    launcher: &'a Launcher,
    scenario: &'a Scenario,
    contender: Contender,
    wire: &'a Wire,
    /// Where the contender listens on the server's host.
    front: SocketAddr,
    processes: Vec<Process>,
    ran: Arc<Mutex<Vec<Call>>>,
    /// Set when play begins, for a server that pushes.
    schedule: Arc<OnceLock<Arc<Schedule>>>,
    figures: Figures,
}

impl<'a> Trial<'a> {
    fn new(
        launcher: &'a Launcher,
        scenario: &'a Scenario,
        contender: Contender,
        wire: &'a Wire,
    ) -> Result<Self> {
        let game = SocketAddr::from((SERVER, GAME_PORT));
        let ran = Arc::new(Mutex::new(Vec::new()));
        let ledger = ran.clone();
        let listener = wire.server.within(|| game::listen(game))?;
        let schedule = Arc::new(OnceLock::new());
        if scenario.play == Play::Pushes {
            tokio::spawn(pushes::serve(listener, schedule.clone(), ledger));
        } else {
            tokio::spawn(game::serve(listener, move |request| {
                ledger.lock().unwrap().push(Call::read(&request)?);
                Some(game::reply(request))
            }));
        }
        let Door { address: front, process } = wire
            .server
            .within(|| launcher.server_side(contender, scenario.compress, game, FRONT_PORT))?;
        let processes = Vec::from_iter(process);
        let figures = Figures::new();
        Ok(Self { launcher, scenario, contender, wire, front, processes, ran, schedule, figures })
    }

    async fn play(&mut self) -> Result<Tally> {
        // Time for the server's side to start listening.
        sleep(Duration::from_millis(500)).await;
        if self.contender.is_in_browser() {
            return self.play_in_browser().await;
        }
        if self.scenario.play == Play::ConnectCold {
            return self.connect_again_and_again(None).await;
        }
        let (mut doors, mut joining) = (Vec::new(), Vec::new());
        for player in 0..self.scenario.players {
            let Door { address, process } = self.open_door(player)?;
            self.processes.extend(process);
            doors.push(address);
            joining.push(tokio::spawn(game::join(address, "/")));
            sleep(ARRIVALS).await;
        }
        let joined = timeout(2 * PATIENCE, try_join_all(joining)).await;
        let sockets =
            joined.context("a player could not join")??.into_iter().collect::<Result<_>>()?;
        match self.scenario.play {
            Play::ConnectWarm => self.connect_again_and_again(Some(&doors)).await,
            Play::Idle => self.idle(sockets).await,
            _ => self.send_requests(sockets, doors[0]).await,
        }
    }

    async fn play_in_browser(&mut self) -> Result<Tally> {
        let (mut page, chromium) = Page::open(self.launcher, self.contender, self.front).await?;
        let mut tally = Tally::default();
        if self.scenario.play == Play::ConnectCold {
            let Scenario { size, hz, seconds, .. } = *self.scenario;
            let request = Call { player: 0, id: 0 }.request(size, &Padding::new(size));
            sleep(WARM_UP).await;
            for _ in 0..(hz * seconds) as u32 {
                tally.time(Some(page.connect(request.to_text()?).await?));
            }
        } else {
            page.join(self.scenario, self.wire.seed).await?;
            let schedule = Schedule::new(self.scenario, self.wire.start(), self.wire.seed);
            let schedule = self.schedule.get_or_init(|| Arc::new(schedule)).clone();
            let (start, from) = (schedule.start, schedule.start + WARM_UP);
            let end = *schedule.end.get_or_init(|| from + self.scenario.measured());
            let (diaries, ()) =
                tokio::try_join!(page.play(start, end), self.watch_requests(start, end))?;
            for diary in diaries {
                tally.add(diary, &self.ran.lock().unwrap(), &schedule, &(from..end));
            }
        }
        // It comes last, since the first process is taken for the server's side.
        self.processes.push(chromium);
        Ok(tally)
    }

    fn open_door(&self, number: u32) -> Result<Door> {
        let port = FIRST_PLAYER_PORT + u16::try_from(number)?;
        self.launcher.player_side(self.contender, self.scenario.compress, self.front, port)
    }

    async fn send_requests(&mut self, sockets: Vec<Socket>, door: SocketAddr) -> Result<Tally> {
        let schedule = Arc::new(Schedule::new(self.scenario, self.wire.start(), self.wire.seed));
        let from = schedule.start + WARM_UP;
        self.schedule.get_or_init(|| schedule.clone());
        let play = |(socket, player)| match self.scenario.play {
            Play::Pushes => tokio::spawn(pushes::play(socket, player, schedule.clone())),
            _ => tokio::spawn(players::play(socket, player, schedule.clone())),
        };
        let playing = try_join_all(sockets.into_iter().zip(0..).map(play));
        let end = if matches!(self.scenario.play, Play::Requests | Play::Pushes) {
            let end = *schedule.end.get_or_init(|| from + self.scenario.measured());
            self.watch_requests(schedule.start, end).await?;
            end
        } else {
            self.download(door, from).await?;
            // One more turn, since each player is already waiting to send.
            let turn = Duration::from_secs_f64(1.0 / self.scenario.hz);
            *schedule.end.get_or_init(|| Instant::now() + turn)
        };
        let mut tally = Tally::default();
        for played in playing.await? {
            tally.add(played?.0, &self.ran.lock().unwrap(), &schedule, &(from..end));
        }
        Ok(tally)
    }

    async fn watch_requests(&mut self, start: Instant, end: Instant) -> Result<()> {
        let Scenario { players, hz, new_address, .. } = *self.scenario;
        sleep_until((start + WARM_UP).into()).await;
        let cpu_before = self.server_side_cpu()?;
        let (traffic, moved) = self
            .wire
            .meter(async {
                if new_address {
                    sleep_until((start + BLACKOUT_AT + self.scenario.blackout() / 2).into()).await;
                    self.wire.move_players()?;
                }
                sleep_until(end.into()).await;
                anyhow::Ok(())
            })
            .await;
        let requests = f64::from(players) * hz * self.scenario.measured().as_secs_f64();
        self.figures.insert(Figure::Bytes, traffic.bytes / requests);
        self.figures.insert(Figure::Packets, traffic.packets / requests);
        if let Some((after, before)) = self.server_side_cpu()?.zip(cpu_before) {
            self.figures.insert(Figure::CpuUs, (after - before).as_secs_f64() * 1e6 / requests);
        }
        moved
    }

    /// The processor time of the program in front of the server, which is started first.
    fn server_side_cpu(&self) -> Result<Option<Duration>> {
        self.processes.first().map(|process| Ok(process.usage()?.running)).transpose()
    }

    async fn download(&mut self, door: SocketAddr, from: Instant) -> Result<()> {
        let mut socket = timeout(PATIENCE, game::join(door, game::DOWNLOAD_PATH)).await??;
        let cubic = match self.scenario.play {
            Play::DownloadBesideCubic => Some(download::start_cubic(self.wire).await?),
            _ => None,
        };
        sleep_until(from.into()).await;
        cubic.iter().for_each(|received| received.store(0, Relaxed));
        let (traffic, fetched) = self.wire.meter(download::fetch(&mut socket)).await;
        let (bytes, time) = fetched?;
        let kbit = |bytes: f64| bytes * 8.0 / 1e3 / time.as_secs_f64();
        self.figures.insert(Figure::GoodputMbit, kbit(bytes) / 1e3);
        let (figure, value) = match cubic.zip(self.scenario.rate_kbit) {
            Some((cubic, rate)) => {
                (Figure::CubicPercent, 100.0 * kbit(cubic.load(Relaxed) as f64) / rate)
            }
            None => (Figure::BytesPerByte, traffic.bytes / bytes),
        };
        self.figures.insert(figure, value);
        Ok(())
    }

    async fn idle(&mut self, mut sockets: Vec<Socket>) -> Result<Tally> {
        let schedule = Schedule::new(self.scenario, self.wire.start(), self.wire.seed);
        sleep(WARM_UP).await;
        let (traffic, ()) = self.wire.meter(sleep(self.scenario.measured())).await;
        let minutes = f64::from(self.scenario.players) * self.scenario.seconds / 60.0;
        self.figures.insert(Figure::PacketsPerMinute, traffic.packets / minutes);
        // Silence only counts if the sessions still work afterwards.
        let mut tally = Tally::default();
        for socket in &mut sockets {
            let answer = timeout(PATIENCE, self.ask(socket, &schedule)).await;
            tally.count(Figure::Unanswered, !matches!(answer, Ok(Ok(()))));
        }
        Ok(tally)
    }

    /// Times connect, upgrade and first reply. With no `doors`, each session opens a new one.
    async fn connect_again_and_again(&self, doors: Option<&[SocketAddr]>) -> Result<Tally> {
        let schedule = Schedule::new(self.scenario, self.wire.start() + WARM_UP, self.wire.seed);
        schedule.end.get_or_init(|| schedule.start + self.scenario.measured());
        let connect = async |call: Call| {
            sleep_until(schedule.due(call).into()).await;
            let door = match doors {
                Some(doors) => Door { address: doors[call.player as usize], process: None },
                None => self.open_door(call.id * self.scenario.players + call.player)?,
            };
            let first_reply = async {
                let (stream, began) = game::dial(door.address).await?;
                self.ask(&mut game::upgrade(stream, "/").await?, &schedule).await?;
                anyhow::Ok(began.elapsed())
            };
            anyhow::Ok(timeout(PATIENCE, first_reply).await.ok().and_then(Result::ok))
        };
        let calls = (0..self.scenario.players).flat_map(|player| schedule.calls(player));
        let mut tally = Tally::default();
        for time in try_join_all(calls.map(connect)).await? {
            tally.time(time);
            tally.count(Figure::Unanswered, time.is_none());
        }
        Ok(tally)
    }

    async fn ask(&self, socket: &mut Socket, schedule: &Schedule) -> Result<()> {
        socket
            .send(Call { player: 0, id: 0 }.request(self.scenario.size, &schedule.padding))
            .await?;
        while Call::read(&socket.next().await.context("the session ended")??).is_none() {}
        Ok(())
    }

    fn note_starvation(&mut self) -> Result<()> {
        let (mut waiting, mut turns) = (0.0, 0);
        for usage in self.processes.iter().map(Process::usage) {
            let usage = usage?;
            (waiting, turns) = (waiting + usage.waiting.as_secs_f64(), turns + usage.turns);
        }
        self.figures.insert(Figure::ProgramsLateMs, 1e3 * waiting / turns.max(1) as f64);
        Ok(())
    }

    fn outcome(self, tally: Tally, logs: String) -> Outcome {
        let Tally { mut latency, mut lateness, faults } = tally;
        let blackout_ms = self.scenario.blackout_s * 1e3;
        let worst = latency.quantile(1.0);
        let times = [
            (Figure::MeanMs, latency.mean()),
            (Figure::P50Ms, latency.quantile(0.5)),
            (Figure::P99Ms, latency.quantile(0.99)),
            (Figure::P999Ms, latency.quantile(0.999)),
            (Figure::MaxMs, worst),
            (
                Figure::PastBlackoutMs,
                worst.filter(|_| blackout_ms > 0.0).map(|ms| ms - blackout_ms),
            ),
            (Figure::SenderLateMs, lateness.quantile(0.99)),
        ];
        let times = times.into_iter().filter_map(|(figure, value)| Some((figure, value?)));
        Outcome { figures: times.chain(faults).chain(self.figures).collect(), latency, logs }
    }
}

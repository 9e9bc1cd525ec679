//! Two hosts, and a thread that carries IP packets between their TUN devices.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::figures::Samples;
use super::host::{Host, run_ahead};
use super::path::Path;
use super::scenario::Scenario;

// From the range that is set aside for benchmarks. Neither host has any other way out.
pub const SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const PLAYERS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const PLAYERS_MOVED: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 3);
const MTU: usize = 1500;

pub struct Wire {
    pub players: Host,
    pub server: Host,
    pub seed: u64,
    shared: Arc<Shared>,
    /// Closing it stops the thread.
    stop: io::PipeWriter,
    thread: JoinHandle<io::Result<Samples>>,
}

#[derive(Default)]
struct Shared {
    start: OnceLock<Instant>,
    packets: AtomicU64,
    bytes: AtomicU64,
}

/// What was put on the wire in both directions, whether or not it arrived.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub packets: f64,
    pub bytes: f64,
}

impl Wire {
    pub fn new(scenario: &Scenario, seed: u64) -> Result<Self> {
        let (players, server) = (Host::new()?, Host::new()?);
        let devices = [plug(&players, PLAYERS)?, plug(&server, SERVER)?];
        let shared = Arc::new(Shared::default());
        let (stopped, stop) = io::pipe()?;
        let carrier = Carrier {
            devices,
            paths: Path::pair(scenario, seed),
            shared: shared.clone(),
            in_flight: BTreeMap::new(),
        };
        let thread = std::thread::spawn(move || carrier.run(&stopped));
        Ok(Self { players, server, seed, shared, stop, thread })
    }

    /// Starts the schedule of fades, blackouts and traces, and returns its zero.
    pub fn start(&self) -> Instant {
        *self.shared.start.get_or_init(Instant::now)
    }

    /// Counts what is sent while `work` runs.
    pub async fn meter<T>(&self, work: impl Future<Output = T>) -> (Traffic, T) {
        let Shared { packets, bytes, .. } = &*self.shared;
        let before = (packets.load(Relaxed), bytes.load(Relaxed));
        let result = work.await;
        let (packets, bytes) = (packets.load(Relaxed) - before.0, bytes.load(Relaxed) - before.1);
        (Traffic { packets: packets as f64, bytes: bytes as f64 }, result)
    }

    /// Takes the players' address away and gives them another, as a change of network does.
    pub fn move_players(&self) -> Result<()> {
        self.players.ip("address flush dev wire")?;
        assign(&self.players, PLAYERS_MOVED)
    }

    /// Stops the wire, and returns how late it delivered each packet.
    pub fn finish(self) -> Result<Samples> {
        drop(self.stop);
        Ok(self.thread.join().expect("the wire does not panic")?)
    }
}

fn plug(host: &Host, address: Ipv4Addr) -> Result<File> {
    let device = host.tun("wire")?;
    // With no IPv6 address, the kernel sends nothing of its own.
    host.ip(&format!("link set wire addrgenmode none mtu {MTU}"))?;
    host.ip("link set wire up")?;
    assign(host, address)?;
    Ok(device)
}

fn assign(host: &Host, address: Ipv4Addr) -> Result<()> {
    host.ip(&format!("address add {address}/32 dev wire"))?;
    host.ip("route replace default dev wire congctl bbr")
}

struct Carrier {
    devices: [File; 2],
    paths: [Path; 2],
    shared: Arc<Shared>,
    /// By arrival time and serial number: the device to deliver to, and the packet.
    in_flight: BTreeMap<(Instant, u64), (usize, Vec<u8>)>,
}

impl Carrier {
    fn run(mut self, stopped: &io::PipeReader) -> io::Result<Samples> {
        run_ahead(20);
        let mut lateness = Samples::default();
        loop {
            while let Some(next) = self.in_flight.first_entry()
                && let Some(late) = Instant::now().checked_duration_since(next.key().0)
            {
                let (to, packet) = next.remove();
                self.devices[to].write_all(&packet)?;
                lateness.push(late);
            }
            let next = self.in_flight.first_key_value().map(|((due, _), _)| *due);
            let wait = next.map(|due| due.saturating_duration_since(Instant::now()));
            let wait = wait.and_then(|wait| Timespec::try_from(wait).ok());
            let mut sources = [
                PollFd::new(&self.devices[0], PollFlags::IN),
                PollFd::new(&self.devices[1], PollFlags::IN),
                PollFd::new(stopped, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| poll(&mut sources, wait.as_ref()))?;
            let ready = sources.map(|source| !source.revents().is_empty());
            if ready[2] {
                return Ok(lateness);
            }
            (0..2).filter(|&from| ready[from]).try_for_each(|from| self.take(from))?;
        }
    }

    fn take(&mut self, from: usize) -> io::Result<()> {
        let mut buffer = [0; MTU];
        let length = self.devices[from].read(&mut buffer)?;
        let packet = &buffer[..length];
        let serial = self.shared.packets.fetch_add(1, Relaxed);
        self.shared.bytes.fetch_add(length as u64, Relaxed);
        let now = Instant::now();
        let clock = self.shared.start.get().map_or(0.0, |&start| (now - start).as_secs_f64());
        if let Some(due) = self.paths[from].arrival(now, clock, packet) {
            self.in_flight.insert((due, serial), (1 - from, packet.to_vec()));
        }
        Ok(())
    }
}

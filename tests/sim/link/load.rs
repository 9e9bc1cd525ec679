//! The benchmark's workloads, played in the simulator.

use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tideover::message::Side;

use super::table::{Table, numbered, secs};
use crate::{network::Conditions, world::Transit};

const WARM_UP: Duration = Duration::from_secs(5);

/// Players, each on an edge of its own, who send requests on a fixed beat to a server that echoes.
#[derive(Clone, Copy, Debug)]
pub struct Play {
    pub players: usize,
    pub hz: u32,
    pub size: usize,
    pub time: Duration,
}

pub const PLAY: Play = Play { players: 20, hz: 10, size: 130, time: Duration::from_secs(15) };

#[derive(Debug)]
pub struct Figures {
    pub p99: Duration,
    pub worst: Duration,
    /// For each request, both ways together.
    pub bytes: usize,
}

impl Play {
    pub fn on(self, seed: u64, conditions: Conditions) -> Figures {
        self.with(&mut Table::new(seed, conditions), seed, |_, _| {})
    }

    /// `weather` is called before each request after the warm-up, with the time since.
    pub fn with(
        self,
        table: &mut Table,
        seed: u64,
        mut weather: impl FnMut(&mut Table, Duration),
    ) -> Figures {
        let mut rng = SmallRng::seed_from_u64(seed);
        let beat = secs(1) / self.hz;
        let mut players: Vec<_> = (0..self.players)
            .map(|player| {
                let edge = if player == 0 { 0 } else { table.world.add_edge() };
                let session = table.open(edge);
                table.sessions[session].server.echoes = true;
                (beat.mul_f64(rng.random()), session)
            })
            .collect();
        players.sort();
        table.run_until(secs(10), |table| table.sessions.iter().all(|s| s.client.is_open));

        let start = table.world.now;
        let beats = |time: Duration| time.div_duration_f64(beat).round() as usize;
        let (first, count) = (beats(WARM_UP), beats(WARM_UP + self.time));
        let due = |number: usize, phase| start + beat * number as u32 + phase;
        let mut bytes_before = 0;
        for number in 0..count {
            if number == first {
                bytes_before = wire_bytes(table);
            }
            for &(phase, session) in &players {
                table.run_to(due(number, phase));
                if number >= first {
                    weather(table, table.world.now - due(first, Duration::ZERO));
                }
                table.send(session, Side::Client, numbered(number, self.size));
            }
        }
        let bytes = (wire_bytes(table) - bytes_before) / ((count - first) * self.players);

        let mut waits = Vec::new();
        for &(phase, session) in &players {
            let replies = |table: &Table| table.sessions[session].client.frames().count();
            table.run_until(secs(60), |table| replies(table) == count);
            let replies = table.sessions[session].client.frames().enumerate().skip(first);
            waits.extend(replies.map(|(number, (at, _))| at - due(number, phase)));
        }
        waits.sort();
        Figures { p99: waits[waits.len() * 99 / 100], worst: waits[waits.len() - 1], bytes }
    }
}

pub fn wire_bytes(table: &Table) -> usize {
    table.world.networks.iter().map(|network| network.bytes).sum()
}

#[derive(Debug)]
pub struct Download {
    /// As a share of the bottleneck's rate.
    pub goodput: f64,
    pub bytes_per_byte: f64,
    /// Of small requests in another session.
    pub p99: Duration,
    pub rival_share: f64,
}

/// Downloads `size` bytes on one session while another sends ten small requests a second.
pub fn download(seed: u64, conditions: Conditions, size: usize, has_rival: bool) -> Download {
    const CHUNK: usize = 16 * 1024;
    let mut table = Table::new(seed, conditions);
    // This measures the link's own congestion control, so the edge must not leave for TCP.
    table.world.blocks_tcp = true;
    let (bulk, small) = (table.connect(0), table.connect(0));
    table.sessions[small].server.echoes = true;
    let (start, bytes_before) = (table.world.now, wire_bytes(&table));
    let mut rival = has_rival.then(|| Cubic::new(start, conditions.delay));
    let chunk = numbered(0, CHUNK);
    table.change(bulk, Side::Server, |server| server.unsent.resize(size / CHUNK, chunk));

    let mut asked = Vec::new();
    while table.sessions[bulk].client.heard.len() < size / CHUNK {
        assert!(table.world.now < start + secs(600), "the download has stalled");
        let next = start + secs(1) / 10 * asked.len() as u32;
        if table.world.now >= next {
            table.send(small, Side::Client, numbered(asked.len(), 130));
            asked.push(next);
        }
        table.step(next.min(table.world.now + secs(1) / 1000));
        rival.iter_mut().for_each(|rival| rival.act(&mut table));
    }

    let replies = table.sessions[small].client.frames();
    let mut waits: Vec<_> = replies.zip(&asked).map(|((at, _), &asked)| at - asked).collect();
    waits.sort();
    let rate = conditions.bottleneck.unwrap().bits_per_second;
    let capacity = (table.world.now - start).as_secs_f64() * rate / 8.0;
    Download {
        goodput: size as f64 / capacity,
        bytes_per_byte: (wire_bytes(&table) - bytes_before) as f64 / size as f64,
        p99: waits[waits.len() * 99 / 100],
        rival_share: rival.map_or(0.0, |rival| (rival.delivered * 1500) as f64 / capacity),
    }
}

/// A sender that goes by loss alone, as in RFC 9438. Its acks are never lost.
struct Cubic {
    ack_delay: Duration,
    acks: std::collections::VecDeque<(Instant, u64)>,
    window: f64,
    reno_window: f64,
    /// The window at the last loss, when that was, and the first packet sent after it.
    last_loss: Option<(f64, Instant, u64)>,
    sent: u64,
    acked: u64,
    delivered: u64,
    heard_at: Instant,
}

impl Cubic {
    fn new(now: Instant, ack_delay: Duration) -> Self {
        let (acks, window) = (Default::default(), 10.0);
        let (sent, acked, delivered) = (0, 0, 0);
        Self {
            ack_delay,
            acks,
            window,
            reno_window: 0.0,
            last_loss: None,
            sent,
            acked,
            delivered,
            heard_at: now,
        }
    }

    fn act(&mut self, table: &mut Table) {
        let now = table.world.now;
        self.acks
            .extend(table.world.foreign.drain(..).map(|number| (now + self.ack_delay, number)));
        while let Some((_, number)) = self.acks.pop_front_if(|(at, _)| *at <= now) {
            let is_recovering = self.last_loss.is_some_and(|(_, _, first)| self.acked < first);
            if number > self.acked && !is_recovering {
                self.last_loss = Some((self.window, now, self.sent));
                self.window = (self.window * 0.7).max(2.0);
                self.reno_window = self.window;
            } else if !is_recovering {
                self.grow(now);
            }
            (self.acked, self.delivered, self.heard_at) = (number + 1, self.delivered + 1, now);
        }
        let is_timed_out = now > self.heard_at + secs(1);
        while ((self.sent - self.acked) as f64) < self.window || is_timed_out && self.heard_at < now
        {
            table.world.networks[1].send(now, 1500, Transit::Foreign(self.sent));
            self.sent += 1;
            self.heard_at = if is_timed_out { now } else { self.heard_at };
        }
    }

    fn grow(&mut self, now: Instant) {
        let Some((peak, at, _)) = self.last_loss else { return self.window += 1.0 };
        let from_peak = (now - at).as_secs_f64() - (peak * 0.3 / 0.4).cbrt();
        self.reno_window += 0.53 / self.window;
        let target = (peak + 0.4 * from_peak.powi(3)).max(self.reno_window);
        self.window = target.clamp(self.window, self.window + 0.5);
    }
}

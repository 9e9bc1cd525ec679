//! Networks and loads drawn from seeds: redundancy must never make the tail much worse.

#[path = "../../../benches/rig/drawn.rs"]
mod generator;

use std::time::{Duration, Instant};

pub use generator::Drawn;
use generator::{Network, REQUEST_BESIDE_PUSHES, SECONDS};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tideover::{link::Features, message::Side};

use super::table::{Table, ms, numbered, secs};
use crate::network::{Bottleneck, Conditions, Fades, Jitter};

const WARM_UP: f64 = 5.0;

fn millis(ms: f64) -> Duration {
    Duration::from_secs_f64(ms / 1e3)
}

fn apply(table: &mut Table, network: &Network) {
    for (direction, wire) in table.world.networks.iter_mut().enumerate() {
        wire.conditions = Conditions {
            delay: millis(network.rtt_ms / 2.0),
            jitter: millis(network.jitter_ms),
            jitter_kind: Jitter::Drifting,
            loss: network.loss_percent[direction] / 100.0,
            fades: network
                .fades
                .map(|it| Fades { every: millis(it.every_ms), lasting: millis(it.for_ms) }),
            bottleneck: network.rate_kbit[direction].map(|kbit| Bottleneck {
                bits_per_second: kbit * 1e3,
                queue: millis(network.queue_ms),
                is_policer: false,
            }),
            ..Conditions::default()
        };
    }
}

/// A message that one side of a session sends at a set time.
struct Planned {
    at_s: f64,
    session: usize,
    side: Side,
    size: usize,
}

/// Plays the drawn load, and gives each measured message's time and delay: the round trip of a
/// request, or the way of a push.
pub fn play(table: &mut Table, drawn: &Drawn, seed: u64) -> Vec<(f64, Duration)> {
    let Drawn { network, change, load } = drawn;
    apply(table, network);
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut plan = Vec::new();
    for player in 0..load.players {
        let edge = if player == 0 { 0 } else { table.world.add_edge() };
        let session = table.open(edge);
        table.sessions[session].server.echoes = !load.is_pushed;
        table.run(ms(50));
        let mut add = |side, hz: f64, size| {
            let phase: f64 = rng.random();
            let times = (0..((WARM_UP + SECONDS) * hz) as u32).map(|n| (f64::from(n) + phase) / hz);
            plan.extend(times.map(|at_s| Planned { at_s, session, side, size }));
        };
        if load.is_pushed {
            add(Side::Server, load.hz, load.size);
            add(Side::Client, 1.0, REQUEST_BESIDE_PUSHES);
        } else {
            add(Side::Client, load.hz, load.size);
        }
    }
    plan.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
    table.run_until(secs(30), |table| table.sessions.iter().all(|sides| sides.client.is_open));

    let start = table.world.now;
    let due = |at_s| -> Instant { start + Duration::from_secs_f64(at_s) };
    let mut timed = vec![Vec::new(); table.sessions.len()];
    for Planned { at_s, session, side, size } in plan {
        table.run_to(due(at_s));
        if let Some(change) = change {
            let is_changed = (change.from_s..change.until_s).contains(&(at_s - WARM_UP));
            apply(table, if is_changed { &change.network } else { network });
        }
        table.send(session, side, numbered(0, size));
        if !load.is_pushed || side == Side::Server {
            timed[session].push(at_s);
        }
    }

    let mut delays = Vec::new();
    for (session, times) in timed.iter().enumerate() {
        let heard = |table: &Table| table.sessions[session].client.frames().count();
        table.run_until(secs(120), |table| heard(table) == times.len());
        let arrivals = table.sessions[session].client.frames().zip(times);
        delays.extend(arrivals.map(|((at, _), &at_s)| (at_s, at - due(at_s))));
    }
    delays.retain(|&(at_s, _)| at_s >= WARM_UP);
    delays
}

fn delays(drawn: &Drawn, seed: u64, features: Features) -> impl Iterator<Item = Duration> {
    let mut table = Table::new(seed, Conditions::default());
    table.world.features = features;
    play(&mut table, drawn, seed).into_iter().map(|(_, delay)| delay)
}

fn p99(delays: &mut [Duration]) -> Duration {
    *delays.select_nth_unstable(delays.len() * 99 / 100).1
}

/// One run's 99th percentile rests on a few messages, and often falls on either side of a resend by
/// chance. So a network that misses is played more often, both ways, and judged on all the runs.
fn check(seed: u64) {
    let drawn = Drawn::from_seed(seed);
    let bound = |plain: Duration| plain.mul_f64(1.2) + ms(20);
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for run in 1..=16 {
        with.extend(delays(&drawn, seed << 8 | run, Features::ALL));
        // No link is quicker than this one's quickest message, which often settles the matter.
        if run == 1 && Some(p99(&mut with)) <= with.iter().min().map(|&least| bound(least)) {
            return;
        }
        without.extend(delays(&drawn, seed << 8 | run, Features::NONE));
        if run.is_power_of_two() && p99(&mut with) <= bound(p99(&mut without)) {
            return;
        }
    }
    panic!("{:?} against {:?} on {drawn:?}", p99(&mut with), p99(&mut without));
}

#[test]
fn redundancy_never_makes_the_tail_much_worse() {
    crate::for_each_seed(60, check);
}

/// Few draws are this hard: a dozen players who seldom send, on a short path that is nearly full,
/// in all but the last after its rate has fallen.
#[test]
fn players_who_seldom_hear_from_the_path_do_not_overfill_it() {
    [876, 1945, 3003, 3916, 10280].into_iter().for_each(check);
}

/// Seven players send three packets at a time into a queue that holds four.
#[test]
fn bursts_slow_down_for_a_shallow_queue() {
    let drawn = Drawn::from_seed(168_145_806);
    let runs = (1..=4).flat_map(|run| delays(&drawn, run, Features::ALL));
    let p99 = p99(&mut runs.collect::<Vec<_>>());
    assert!(p99 <= ms(500), "{p99:?}");
}

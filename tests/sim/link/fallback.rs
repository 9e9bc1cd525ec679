//! UDP that gets through, but badly.

use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tideover::{link::Carrier, message::Side};

use super::table::{Table, clean, ms, numbered, secs};
use crate::{
    network::{Bottleneck, Conditions, Jitter},
    world::Host,
};

const PIECE: usize = 50_000;

/// One session on a line of this rate, whose link has settled on UDP.
fn on_line(kbit: f64) -> Table {
    let bottleneck = Bottleneck { bits_per_second: kbit * 1e3, queue: ms(100), is_policer: false };
    let (bottleneck, jitter_kind) = (Some(bottleneck), Jitter::Drifting);
    let mut table = Table::new(1, Conditions { bottleneck, jitter_kind, delay: ms(10), ..clean() });
    table.connect(0);
    table.run(secs(2));
    assert_eq!(carrier(&mut table), Some(Carrier::Udp));
    table
}

fn carrier(table: &mut Table) -> Option<Carrier> {
    table.world.end(Host::Edge(0)).report().map(|report| report.carrier)
}

fn transfer(table: &mut Table, from: Side, bytes: usize) -> Duration {
    let expected = table.sessions[0][from.other()].frames().count() + bytes / PIECE;
    table.change(0, from, |sender| sender.unsent.resize(bytes / PIECE, numbered(0, PIECE)));
    table.run_until(secs(300), |table| table.sessions[0][from.other()].frames().count() == expected)
}

fn assert_stays_on(table: &mut Table, expected: Carrier, seconds: u64) {
    for _ in 0..seconds {
        table.run(secs(1));
        assert_eq!(carrier(table), Some(expected));
    }
}

/// A token bucket for each direction.
fn policer(bytes_per_second: f64) -> impl FnMut(Instant, usize, usize) -> bool {
    let mut full_at = [None; 2];
    move |now, direction, size| {
        let from = now.max(full_at[direction].unwrap_or(now));
        let passes = from < now + ms(200);
        if passes {
            full_at[direction] =
                Some(from + Duration::from_secs_f64(size as f64 / bytes_per_second));
        }
        passes
    }
}

/// A direct transfer of 2 MB takes 0.9 s on this line.
#[test]
fn a_transfer_leaves_udp_that_is_throttled_or_filtered_and_stays_away() {
    for (from, fault) in Side::BOTH.into_iter().flat_map(|side| (0..5).map(move |it| (side, it))) {
        let mut table = on_line(20_000.0);
        let mut rng = SmallRng::seed_from_u64(1);
        table.world.udp_filter = match fault {
            0 => Box::new(policer(64_000.0)),
            1 => Box::new(policer(8_000.0)),
            2 => Box::new(policer(250_000.0)),
            3 => Box::new(|_, _, size| size < 500),
            _ => Box::new(move |_, _, _| rng.random_bool(0.5)),
        };
        let took = transfer(&mut table, from, 2_000_000);
        assert!(took < ms(4000), "fault {fault} from the {from:?} took {took:?}");
        assert_stays_on(&mut table, Carrier::Tcp, 300);
        assert!(transfer(&mut table, from, 2_000_000) < ms(1500));
    }
}

#[test]
fn one_large_message_gets_past_a_filter_for_small_packets() {
    for from in Side::BOTH {
        let mut table = on_line(20_000.0);
        table.world.udp_filter = Box::new(|_, _, size| size < 500);
        table.send(0, from, numbered(0, 900));
        table.run_until(secs(3), |table| table.sessions[0][from.other()].frames().count() == 1);
        assert_stays_on(&mut table, Carrier::Tcp, 50);
    }
}

#[test]
fn a_line_that_is_just_narrow_stays_on_udp_but_for_one_late_trial() {
    let mut table = on_line(500.0);
    table.change(0, Side::Server, |server| server.unsent.resize(400, numbered(0, PIECE)));
    assert_stays_on(&mut table, Carrier::Udp, 55);
    table.run(secs(15));
    assert_stays_on(&mut table, Carrier::Udp, 100);
}

#[test]
fn a_transfer_soon_fills_a_line_that_has_become_faster() {
    let mut table = on_line(1000.0);
    table.change(0, Side::Server, |server| server.unsent.resize(400, numbered(0, PIECE)));
    table.run(secs(5));
    table.world.change(|line| line.bottleneck.as_mut().unwrap().bits_per_second *= 20.0);
    let before = table.sessions[0].client.frames().count();
    table.run(secs(2));
    let bytes = (table.sessions[0].client.frames().count() - before) * PIECE;
    assert!(bytes > 2_000_000, "{bytes} of 5 MB");
}

#[test]
fn udp_is_tried_again_in_the_end_and_on_a_new_network() {
    for has_new_network in [false, true] {
        let mut table = on_line(20_000.0);
        table.world.udp_filter = Box::new(policer(64_000.0));
        transfer(&mut table, Side::Server, 2_000_000);
        table.world.udp_filter = Box::new(|_, _, _| true);
        if has_new_network {
            let now = table.world.now;
            table.world.edge(0).handle_network_change(now);
        }
        table.run(secs(if has_new_network { 3 } else { 630 }));
        assert_eq!(carrier(&mut table), Some(Carrier::Udp));
    }
}

//! Holds the link's tuning: its tail, its bytes and its share of a bottleneck, in virtual time.

use std::time::Duration;

use super::{
    load::{PLAY, Play, download},
    table::{Table, clean, ms, secs},
};
use crate::network::{Bottleneck, Conditions, Fades};

fn lossy(loss: f64) -> Conditions {
    Conditions { loss, ..clean() }
}

fn narrow(kbit: f64, queue: Duration, loss: f64) -> Conditions {
    let bottleneck = Bottleneck { bits_per_second: kbit * 1e3, queue, is_policer: false };
    Conditions { bottleneck: Some(bottleneck), ..lossy(loss) }
}

#[track_caller]
fn check(conditions: Conditions, p99: u64, bytes: usize) {
    let figures = PLAY.on(2, conditions);
    assert!(figures.p99 <= ms(p99) && figures.bytes <= bytes, "{figures:?}");
}

#[test]
fn a_clean_link_gets_no_copies() {
    check(clean(), 64, 420);
}

#[test]
fn copies_hide_loss() {
    check(lossy(0.02), 72, 900);
    check(lossy(0.1), 76, 1350);
}

#[test]
fn copies_cost_the_origin_few_timers_and_acks() {
    let mut table = Table::new(1, lossy(0.1));
    let figures = Play { players: 5, hz: 20, ..PLAY }.with(&mut table, 1, |_, _| {});
    let requests = table.sessions.iter().map(|sides| sides.server.frames().count()).sum::<usize>();
    let [received, sent] = table.world.networks.each_ref().map(|network| network.packets);
    let counts = [table.world.origin_timers, received, sent];
    let [timers, received, sent] = counts.map(|count| count as f64 / requests as f64);
    assert!(timers < 0.6 && received < 3.8 && sent < 3.5, "{timers}, {received} and {sent}");
    assert!(figures.p99 <= ms(85), "{figures:?}");
}

#[test]
fn a_busy_host_with_coarse_timers_still_hides_loss() {
    let mut table = Table::new(1, lossy(0.2));
    table.world.timer_lateness = ms(4);
    table.world.stalls = Some(Fades { every: ms(100), lasting: ms(5) });
    let figures = PLAY.with(&mut table, 1, |_, _| {});
    assert!(figures.p99 <= ms(90), "{figures:?}");
}

#[test]
fn parity_hides_loss_from_large_messages_on_half_the_bytes_of_copies() {
    let figures = Play { players: 4, size: 8000, ..PLAY }.on(1, lossy(0.1));
    assert!(figures.p99 <= ms(85) && figures.bytes <= 31_000, "{figures:?}");
}

/// The last figure of each case is the 99th percentile that real TCP had on it, in ms.
#[test]
fn a_narrow_path_does_not_collapse() {
    // One player takes longer to give the percentile a dozen messages to rest on.
    let alone = Play { players: 1, time: secs(60), ..PLAY };
    let cases = [
        (90, narrow(520.0, ms(400), 0.0), PLAY, 111),
        (60, narrow(480.0, ms(200), 0.02), PLAY, 280),
        (200, narrow(56.0, ms(1000), 0.03), Play { hz: 20, ..alone }, 736),
        (120, narrow(384.0, ms(800), 0.03), Play { hz: 30, size: 1000, ..alone }, 674),
    ];
    for (rtt, conditions, play, tcp) in cases {
        let figures = play.on(1, Conditions { delay: ms(rtt / 2), ..conditions });
        assert!(figures.p99 <= ms(tcp * 6 / 5 + 20), "{figures:?} against {tcp}");
    }
}

#[test]
fn fades_cost_one_resend() {
    let fades = Some(Fades { every: ms(800), lasting: ms(40) });
    check(Conditions { fades, ..lossy(0.02) }, 200, 1080);
}

#[test]
fn copies_give_way_to_a_queue_or_a_policer() {
    check(narrow(640.0, ms(200), 0.02), 220, 600);
    check(narrow(640.0, ms(5), 0.02), 300, 600);
}

#[test]
fn a_spike_of_delay_is_not_a_queue() {
    let figures = PLAY.with(&mut Table::new(1, lossy(0.1)), 1, |table, at| {
        let delay = ms(if at.as_millis() % 3000 < 250 { 45 } else { 30 });
        table.world.change(|conditions| conditions.delay = delay);
    });
    assert!(figures.p99 < ms(110), "{figures:?}");
}

#[test]
fn the_end_of_a_blackout_is_noticed_at_once() {
    let (play, blackout) = (Play { players: 2, time: secs(45), ..PLAY }, secs(40));
    let figures = play.with(&mut Table::new(1, clean()), 1, |table, at| {
        table.world.change(|conditions| conditions.is_blacked_out = at < blackout);
    });
    assert!(figures.worst < blackout + ms(300), "{figures:?}");
}

#[test]
fn a_download_fills_the_link_and_not_its_queue() {
    for (loss, goodput) in [(0.0, 0.9), (0.02, 0.85)] {
        let figures = download(1, narrow(10_000.0, ms(200), loss), 20_000_000, false);
        assert!(figures.goodput > goodput && figures.bytes_per_byte < 1.12, "{figures:?}");
        assert!(loss > 0.0 || figures.p99 < ms(150), "{figures:?}");
    }
}

#[test]
fn a_download_shares_with_cubic() {
    for queue in [60, 200] {
        let figures = download(1, narrow(10_000.0, ms(queue), 0.0), 5_000_000, true);
        assert!(figures.rival_share > 0.3 && figures.goodput > 0.2, "{figures:?}");
    }
}

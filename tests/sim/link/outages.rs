//! What sessions see of outages, restarts and changes of carrier.

use tideover::{
    link::Carrier,
    message::{
        PeerEvent::{Away, Back, Failed},
        *,
    },
};

use super::table::{Table, clean, ms, numbered, secs};
use crate::{network::Conditions, world::Host};

fn black_out(table: &mut Table, is_out: bool) {
    table.world.change(|conditions| conditions.is_blacked_out = is_out);
}

fn carrier(table: &mut Table) -> Option<Carrier> {
    table.world.end(Host::Edge(0)).report().map(|report| report.carrier)
}

/// A table with one session, number 0, that has settled down.
fn seated(conditions: Conditions) -> Table {
    let mut table = Table::new(1, conditions);
    table.connect(0);
    table.run(secs(2));
    table
}

#[test]
fn a_silent_origin_hears_of_the_outage_before_the_backlog() {
    let mut table = seated(clean());
    black_out(&mut table, true);
    table.send(0, Side::Client, Frame::Nudge);
    let noticed = table.run_until(secs(5), |table| table.sessions[0].client.events() == [Away]);
    assert!(noticed < secs(1), "{noticed:?}");

    table.send(0, Side::Client, numbered(1, 100));
    assert_eq!(table.sessions[0].client.unsent.len(), 1, "the session keeps its backlog");
    table.run(secs(5));
    black_out(&mut table, false);
    table.run(secs(1));
    assert_eq!(table.sessions[0].client.events(), [Away, Back]);
    let heard = table.sessions[0].server.events();
    assert!(heard.ends_with(&[Away, Back, PeerEvent::Frame(numbered(1, 100))]), "{heard:?}");
}

#[test]
fn a_slow_or_lossy_path_is_not_an_outage() {
    let slow = Conditions { delay: ms(900), jitter: ms(200), ..clean() };
    for conditions in [slow, Conditions { loss: 0.2, ..clean() }] {
        let mut table = seated(conditions);
        for number in 0..300 {
            table.send(0, Side::Client, numbered(number, 100));
            table.run(ms(700));
        }
        assert_eq!(table.sessions[0].client.events(), []);
        assert!(!table.sessions[0].server.events().contains(&Away));
    }
}

#[test]
fn both_ends_give_up_after_the_origins_hold_and_no_sooner() {
    let mut table = Table::new(1, clean());
    table.world.hold = secs(20);
    table.connect(0);
    table.run(secs(1));
    black_out(&mut table, true);
    table.run(secs(20));
    assert!(Side::BOTH.iter().all(|&side| table.sessions[0][side].events() == [Away]));
    table.run(secs(7));
    for side in Side::BOTH {
        assert_eq!(table.sessions[0][side].events(), [Away, Failed(Reason::HoldExpired)]);
    }
    black_out(&mut table, false);
    table.connect(0);
}

#[test]
fn an_opening_waits_for_a_link_that_is_down() {
    let mut table = Table::new(1, Conditions { is_blacked_out: true, ..clean() });
    let early = table.open(0);
    let waited = table.run_until(secs(90), |table| table.sessions[early].client.refusal.is_some());
    assert_eq!(table.sessions[early].client.refusal.as_ref().unwrap().status, 503);
    assert_eq!(waited.as_secs(), 60);

    let late = table.open(0);
    table.run(secs(30));
    black_out(&mut table, false);
    table.run(secs(3));
    assert!(table.sessions[late].client.is_open && !table.sessions[early].server.is_open);
}

#[test]
fn an_opening_waits_only_briefly_for_an_origin_that_refuses() {
    let mut table = Table::new(1, clean());
    table.world.refuses_dials = true;
    let opening = table.open(0);
    let waited = table.run_until(secs(90), |it| it.sessions[opening].client.refusal.is_some());
    assert_eq!(waited.as_secs(), 5);
}

/// The edge's clock stood still, so it trusts a carrier whose link the origin has long ended.
#[test]
fn the_first_opening_after_a_sleep_is_not_sent_on_the_old_carrier() {
    let mut table = seated(clean());
    table.world.restart_origin();
    table.world.slept += secs(300);
    let first = table.open(0);
    table.run(ms(500));
    assert!(table.sessions[first].client.is_open);
}

#[test]
fn a_restarted_origin_takes_nothing_old_for_new() {
    let mut table = seated(clean());
    table.world.networks[1].conditions.is_blacked_out = true;
    let half_open = table.open(0);
    table.send(0, Side::Client, numbered(0, 100));
    table.run(ms(100));
    assert!(table.sessions[half_open].server.is_open);

    table.world.restart_origin();
    black_out(&mut table, false);
    table.run(ms(100));
    // The edge does not know of the restart yet, and sends this opening to the old origin.
    let fresh = table.open(0);
    table.run(secs(3));
    assert_eq!(table.sessions[0].client.events().last(), Some(&Failed(Reason::SessionLost)));
    assert!(table.sessions[half_open].client.refusal.is_some());
    assert!(table.sessions[fresh].client.is_open);
}

#[test]
fn a_restarted_edge_closes_its_own_sessions_and_no_others() {
    let mut table = seated(clean());
    let neighbour = table.world.add_edge();
    let other = table.connect(neighbour);
    table.forget(0, Side::Client);
    table.world.restart_edge(0);
    table.connect(0);
    assert_eq!(table.sessions[0].server.events(), [Failed(Reason::SessionLost)]);
    assert_eq!(table.sessions[other].server.events(), []);
}

#[test]
fn a_session_moves_to_tcp_and_back() {
    let mut table = seated(clean());
    table.sessions[0].server.echoes = true;
    for (round, expected) in [Carrier::Tcp, Carrier::Udp].repeat(2).into_iter().enumerate() {
        table.world.blocks_udp = expected == Carrier::Tcp;
        for number in 0..150 {
            table.send(0, Side::Client, numbered(round * 150 + number, 100));
            table.run(ms(100));
        }
        assert_eq!(carrier(&mut table), Some(expected));
    }
    let echoes = table.sessions[0].client.frames().map(|(_, frame)| frame.clone());
    assert!(echoes.eq((0..600).map(|number| numbered(number, 100))));
}

#[test]
fn an_edge_that_only_listens_notices_that_its_stream_has_stopped() {
    let mut table = seated(clean());
    for number in 0..50 {
        if number == 20 {
            table.world.sever_carriers();
        }
        table.send(0, Side::Server, numbered(number, 100));
        table.run(ms(100));
    }
    assert_eq!(table.sessions[0].client.frames().count(), 50);
}

#[test]
fn an_idle_link_sends_a_ping_and_its_ack_four_times_a_minute() {
    let mut table = seated(clean());
    let packets = |table: &Table| table.world.networks.iter().map(|n| n.packets).sum::<usize>();
    let before = packets(&table);
    table.run(secs(600));
    assert!((76..=80).contains(&(packets(&table) - before)), "{}", packets(&table) - before);
}

#[test]
fn a_stalled_origin_is_probed_less_often() {
    let mut table = seated(clean());
    table.sessions[0].server.echoes = true;
    black_out(&mut table, true);
    table.send(0, Side::Client, numbered(0, 100));
    table.run(secs(1));

    // Its kernel still takes a TCP connection.
    let now = table.world.now;
    table.world.edge(0).handle_tcp_answered(now);
    let probes_before = table.world.networks[0].packets;
    table.run(secs(3));
    let probes = table.world.networks[0].packets - probes_before;
    assert!(probes < 10, "{probes} probes");
    black_out(&mut table, false);
    table.run_until(secs(1), |table| table.sessions[0].client.frames().count() == 1);
}

#[test]
fn one_late_ack_does_not_put_off_the_next_resend() {
    let mut table = seated(clean());
    table.run(secs(60));
    table.world.networks[1].conditions.delay = secs(5);
    table.send(0, Side::Client, numbered(0, 100));
    table.run(ms(50));
    table.world.networks[1].conditions = Conditions { is_blacked_out: true, ..clean() };
    table.world.networks[0].conditions.is_blacked_out = true;
    table.run(secs(5));

    table.send(0, Side::Client, numbered(1, 100));
    table.run(ms(50));
    black_out(&mut table, false);
    table.run_until(secs(2), |table| table.sessions[0].server.frames().count() == 2);
}

#[test]
fn one_outage_on_tcp_does_not_hide_the_next() {
    let mut table = Table::new(1, clean());
    table.world.blocks_udp = true;
    table.connect(0);
    for _ in 0..5 {
        black_out(&mut table, true);
        table.send(0, Side::Server, Frame::Nudge);
        table.run(secs(5));
        assert_eq!(table.sessions[0].server.events().last(), Some(&Away));
        black_out(&mut table, false);
        table.run(secs(1));
        assert_eq!(table.sessions[0].server.events().last(), Some(&Back));
    }
}

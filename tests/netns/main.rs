//! The real binary between two network namespaces, on the benchmark's wire. Without root these
//! tests fail and say so; `cargo test -- --skip as_root` leaves them out.
#![cfg(target_os = "linux")]

#[path = "../../benches/rig/mod.rs"]
mod rig;

use std::path::Path;

use rig::contender::{Contender, Launcher};
use rig::figures::Figure;
use rig::scenario::Scenario;
use rig::trial::{self, Outcome};

/// Eight players at ten requests a second, who come out of a blackout at another address.
fn roaming() -> Scenario {
    Scenario {
        players: 8,
        loss_percent: 2.0,
        blackout_s: 6.0,
        new_address: true,
        seconds: 4.0,
        ..Scenario::default()
    }
}

fn play(scenario: &Scenario, contender: Contender) -> Outcome {
    let tideover = Path::new(env!("CARGO_BIN_EXE_tideover"));
    let launcher = Launcher::new(tideover).unwrap();
    trial::run(&launcher, scenario, contender, 1).unwrap()
}

fn assert_every_request_ran_once_and_in_order(scenario: &Scenario) {
    let Outcome { figures, latency, logs } = play(scenario, Contender::Paired);
    for fault in Figure::FAULTS {
        assert_eq!(figures[&fault], 0.0, "{fault:?} in {figures:#?}\n{logs}");
    }
    assert_eq!(latency.0.len(), 8 * 10 * 10, "every request was counted");
    assert!(figures[&Figure::MaxMs] > 5_000.0, "the blackout held requests up: {figures:#?}");
}

#[test]
fn as_root_paired_players_come_through_a_blackout_and_a_new_address() {
    assert_every_request_ran_once_and_in_order(&roaming());
}

#[test]
fn as_root_paired_players_come_through_with_udp_blocked() {
    assert_every_request_ran_once_and_in_order(&Scenario { block_udp: true, ..roaming() });
}

#[test]
fn as_root_plain_tcp_does_not_come_through() {
    let Outcome { figures, .. } = play(&roaming(), Contender::Tcp);
    assert!(figures[&Figure::Lost] > 0.0 && figures[&Figure::Unanswered] > 0.0, "{figures:#?}");
}

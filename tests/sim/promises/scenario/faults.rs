//! What goes wrong.

use std::time::Duration;

use rand::{RngExt, seq::IndexedRandom};
use tideover::{
    host::Event,
    message::{Close, Reason},
};

use self::Fault::*;
use super::{PLAYERS, Scenario};
use crate::{
    network::{Bottleneck, Conditions, Jitter},
    promises::{runtime::Surroundings, store::Health, words::KICKED},
    seeds::tell,
};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Blackout,
    CarriersSevered,
    UdpBlocked,
    Congestion,
    Reload,
    ServerCrashes,
    ServerRestarts,
    ServerKicks,
    ServerFreezes,
    StoreDown,
    StoreSlow,
    StoreMute,
    OriginKilled,
    OriginDrains,
    OriginStops,
    OriginSheds,
    OperatorEnds,
    EdgeKilled,
    PlayerLeaves,
}

/// Those that a paired player must not notice.
const HIDDEN: [Fault; 6] = [Blackout, Blackout, CarriersSevered, UdpBlocked, Congestion, Reload];
const VISIBLE: [Fault; 16] = [
    ServerCrashes,
    ServerRestarts,
    ServerKicks,
    ServerFreezes,
    StoreDown,
    StoreSlow,
    StoreMute,
    OriginKilled,
    OriginKilled,
    OriginStops,
    OriginSheds,
    OriginDrains,
    OperatorEnds,
    EdgeKilled,
    PlayerLeaves,
    PlayerLeaves,
];

impl Scenario {
    /// Packet loss, and one or two faults on top.
    pub(super) fn strike(&mut self) {
        let (loss, duplication) =
            (self.rng.random_range(0.0..0.25), self.rng.random_range(0.0..0.1));
        self.around.world.change(|it| {
            (it.loss, it.duplication, it.jitter_kind) = (loss, duplication, Jitter::Reordering)
        });
        for _ in 0..self.rng.random_range(1..=2) {
            let is_hidden = self.spares_processes || self.rng.random_bool(0.35);
            let fault =
                *if is_hidden { &HIDDEN[..] } else { &VISIBLE }.choose(&mut self.rng).unwrap();
            tell!("fault: {fault:?}, with a loss of {loss:.2}");
            self.inflict(fault);
        }
    }

    fn inflict(&mut self, fault: Fault) {
        let Surroundings { world, server, store, judge } = &mut self.around;
        let (player, now) = (&mut self.players[self.rng.random_range(0..PLAYERS)], world.now);
        let coded = |code| Close::Coded { code, reason: String::new() };
        match (fault, player.edge) {
            (Blackout, _) => world.change(|it| it.is_blacked_out = true),
            (CarriersSevered, _) => world.sever_carriers(),
            (UdpBlocked, _) => world.blocks_udp = true,
            (Congestion, _) => {
                let queue = Duration::from_millis(self.rng.random_range(5..300));
                let bottleneck =
                    Bottleneck { bits_per_second: 400e3, queue, is_policer: self.rng.random() };
                world.change(|it| it.bottleneck = Some(bottleneck));
            }
            (Reload, _) => self.sidecars.reload(now),
            (ServerCrashes, _) => server.close_all(Close::Abrupt, now),
            (ServerRestarts, _) => server.close_all(coded(1012), now),
            (ServerKicks, _) => server.close_all(coded(KICKED), now),
            (ServerFreezes, _) => server.is_frozen = true,
            (StoreDown, _) => store.health = Health::Down,
            (StoreSlow, _) => store.health = Health::Slow,
            (StoreMute, _) => store.health = Health::Mute,
            (OriginKilled, _) => {
                world.restart_origin();
                self.sidecars.kill(None);
                store.lose_sidecar();
                judge.forget_rates();
            }
            (OriginDrains, _) => self.sidecars.tell_all(now, || Event::Drain),
            (OriginStops, _) => self.sidecars.tell_all(now, || Event::Stop),
            (OriginSheds, _) => self.sidecars.tell_all(now, || Event::Shed),
            (OperatorEnds, _) => self.sidecars.tell_all(now, || Event::End(Reason::Operator)),
            (EdgeKilled, Some(edge)) => {
                world.restart_edge(edge);
                self.sidecars.kill(Some(edge));
            }
            (EdgeKilled | PlayerLeaves, _) => player.leave(now),
        }
        server.is_down |= matches!(fault, ServerCrashes | ServerRestarts);
    }

    pub(super) fn heal(&mut self) {
        tell!("healed");
        let Surroundings { world, server, store, .. } = &mut self.around;
        let delay = Duration::from_millis(self.rng.random_range(10..100));
        world.change(|it| *it = Conditions { delay, jitter: delay / 4, ..Conditions::default() });
        (world.blocks_udp, server.is_down, server.is_frozen) = (false, false, false);
        store.health = Health::Well;
    }
}

//! One seed's deployment, and the faults that it suffers.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tideover::{config::Config, session::Rules};

use super::{
    judge::Judge,
    player::Player,
    server::Server,
    sidecar::{Sidecars, Surroundings},
    store::Store,
};
use crate::{
    network::{Bottleneck, Conditions, Jitter},
    world::World,
};

const HOLD: Duration = Duration::from_secs(20);
const PLAYERS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub token_in_login: bool,
    pub solo_hold: bool,
    pub reconnect: bool,
    pub client_envelopes: bool,
    pub server_envelopes: bool,
}

/// A fault that no promise could survive, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    StoreForgets,
    OutboxLeaks,
    TimerStops,
}

impl Features {
    /// Notifications die with the server that a client is not told about.
    pub fn may_lose_moves(self) -> bool {
        self.reconnect
    }

    /// A silent drop swallows pushes, unless the client acks them.
    pub fn may_lose_pushes(self) -> bool {
        self.solo_hold && !self.client_envelopes
    }

    fn rules(self) -> Arc<Rules> {
        let only_if = |on: bool, text: &'static str| if on { text } else { "" };
        let Self { solo_hold, reconnect, .. } = self;
        let player =
            if self.token_in_login { "field = '/params/token'" } else { "query = 'token'" };
        let client_envelopes =
            only_if(self.client_envelopes, "client_envelopes = { wrap_pushes = true }");
        let server_envelopes = only_if(self.server_envelopes, "server_envelopes = {}");
        let by_key = only_if(
            !self.client_envelopes,
            ", dedup = { by = 'field', field = '/params/wish', window = '1h' }, release = { '/error/code' = -32001 }",
        );
        let by_content =
            only_if(!self.client_envelopes, ", dedup = { by = 'content', window = '1h' }");
        let text = format!(
            "[[proxy]]
            listen = 'ws://127.0.0.1:1'
            upstream = 'ws://127.0.0.1:2'
            protocol = 'json-rpc'
            timeout = '2s'
            hold = '{}s'
            limits = {{ message = '64KiB', buffer = '256KiB', cache = '256KiB' }}
            player = {{ {player} }}
            sequence = {{ field = '/params/seq', reply = '/seq' }}
            resources = {{ diamonds = '/result/diamonds' }}
            solo_hold = {solo_hold}
            reconnect = {reconnect}
            {client_envelopes}
            {server_envelopes}
            route = [
                {{ match = 'login', timeout = '4s', login = true, accepted = {{ '/result' = {{ present = true }} }} }},
                {{ match = 'buy' {by_key} }},
                {{ match = 'draw', rate = '1/2s' {by_content} }},
                {{ match = 'look', timeout = '3s', idempotent = true }},
                {{ match = 'chat', rate = '1/5s' }},
                {{ match = 'battle', sequenced = true }},
                {{ match = 'spend', spends = {{ diamonds = '/params/seen' }} }},
            ]",
            HOLD.as_secs()
        );
        Config::parse(&text, "sim.toml").unwrap().proxies[0].rules.clone()
    }
}

pub struct Scenario {
    around: Surroundings,
    sidecars: Sidecars,
    players: Vec<Player>,
    /// Only the network fails, so no paired player may notice anything.
    spares_processes: bool,
    rng: SmallRng,
}

impl Scenario {
    pub fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let [token_in_login, solo_hold, reconnect, client_envelopes, server_envelopes] =
            [0.5, 0.5, 0.3, 0.25, 0.25].map(|chance| rng.random_bool(chance));
        let features =
            Features { token_in_login, solo_hold, reconnect, client_envelopes, server_envelopes };
        println!("seed {seed}: {features:?}");
        let mut world = World::new(seed, Conditions::default());
        world.hold = HOLD;
        (0..PLAYERS).for_each(|_| _ = world.add_edge());
        // An edge cannot see requests inside envelopes, so it could not answer them in time.
        let is_paired = |number| number % 2 == 0 && !client_envelopes;
        let player =
            |number| Player::new(number, is_paired(number), features, rng.fork(), world.now);
        let players = (0..PLAYERS).map(player).collect();
        let mut store = Store::default();
        store.forgets = sabotage == Some(Sabotage::StoreForgets);
        let server = Server::new(features, rng.fork());
        Self {
            around: Surroundings { world, server, store, judge: Judge::default() },
            sidecars: Sidecars::new(features.rules(), sabotage, rng.fork()),
            players,
            spares_processes: rng.random_bool(0.4),
            rng,
        }
    }

    /// Gives the events that it saw.
    pub fn play(mut self) -> BTreeSet<&'static str> {
        self.heal();
        self.run(Duration::from_secs(1));
        for _ in 0..4 {
            self.strike();
            let length = Duration::from_millis(self.rng.random_range(100..7000));
            self.run(length);
            self.heal();
            self.run(Duration::from_secs(2));
        }
        self.around.server.is_calm = true;
        self.players.iter_mut().for_each(|player| player.is_calm = true);
        self.run(Duration::from_secs(10));
        for player in &self.players {
            player.check_settled(&self.around.judge);
            let is_shielded = self.spares_processes && player.is_paired;
            assert!(!is_shielded || player.disconnects == 0, "player {} saw a drop", player.number);
        }
        self.around.judge.check_refusals();

        self.players.iter_mut().for_each(|player| player.leave(self.around.world.now));
        let end = self.around.world.now + 4 * HOLD;
        while self.sidecars.sessions() > 0 && self.around.world.now < end {
            self.run(Duration::from_secs(1));
        }
        self.run(Duration::from_secs(1));
        assert_eq!(
            (self.sidecars.sessions(), self.around.server.connections()),
            (0, 0),
            "left over"
        );
        assert_eq!(self.around.store.orphan_claims(), 0, "claims were never settled");
        self.sidecars.events
    }

    fn strike(&mut self) {
        let (rng, Surroundings { world, server, store, .. }) = (&mut self.rng, &mut self.around);
        let (loss, duplication) = (rng.random_range(0.0..0.25), rng.random_range(0.0..0.1));
        world.change(|it| {
            (it.loss, it.duplication, it.jitter_kind) = (loss, duplication, Jitter::Reordering)
        });
        let player = &mut self.players[rng.random_range(0..PLAYERS)];
        let fault = rng.random_range(0..if self.spares_processes { 5 } else { 12 });
        println!("fault {fault}, player {}, loss {loss:.2}", player.number);
        match fault {
            0 | 1 => world.change(|it| it.is_blacked_out = true),
            2 => world.sever_carriers(),
            3 => world.blocks_udp = true,
            4 => {
                let queue = Duration::from_millis(rng.random_range(5..300));
                let bottleneck =
                    Bottleneck { bits_per_second: 400e3, queue, is_policer: rng.random() };
                world.change(|it| it.bottleneck = Some(bottleneck));
            }
            5 => server.crash(),
            6 => store.is_down = true,
            7 => {
                world.restart_origin();
                self.sidecars.kill(None);
                store.orphan_claims();
            }
            8 if player.is_paired => {
                world.restart_edge(player.number);
                self.sidecars.kill(Some(player.number));
            }
            _ => player.leave(world.now),
        }
    }

    fn heal(&mut self) {
        let Surroundings { world, server, store, .. } = &mut self.around;
        let delay = Duration::from_millis(self.rng.random_range(10..100));
        world.change(|it| *it = Conditions { delay, jitter: delay / 4, ..Conditions::default() });
        (world.blocks_udp, server.is_down, store.is_down) = (false, false, false);
    }

    fn run(&mut self, time: Duration) {
        let (end, around) = (self.around.world.now + time, &mut self.around);
        while around.world.now < end {
            let now = around.world.now;
            for player in &mut self.players {
                if let Some(client) = player.dial(&mut around.judge, now) {
                    let edge = player.is_paired.then_some(player.number);
                    self.sidecars.connect(client, player.number, edge, around);
                }
                player.act(&mut around.judge, now);
            }
            around.server.act(&mut around.judge, now);
            self.sidecars.act(around);
            let players = self.players.iter().map(|player| player.next_wake(now));
            let wakes =
                players.chain(around.server.next_wake(now)).chain(self.sidecars.next_wake());
            around.world.step(wakes.fold(end, Instant::min));
        }
    }
}

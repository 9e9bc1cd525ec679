//! One seed's deployment: it suffers its faults, heals, and then everything must settle.

mod faults;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{
    features::{Features, HOLD},
    judge::Judge,
    player::{Mood, Player},
    runtime::{Sidecars, Surroundings},
    server::Server,
    store::Store,
};
use crate::{
    network::Conditions,
    seeds::{IS_REPLAY, tell},
    world::World,
};

const PLAYERS: usize = 4;
const ROUNDS: usize = 4;
const SECOND: Duration = Duration::from_secs(1);

/// A fault that no promise could survive, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    StoreForgets,
    LinkLeaks,
    TimerStops,
}

pub struct Scenario {
    around: Surroundings,
    sidecars: Sidecars,
    players: Vec<Player>,
    /// Only the network fails, so no paired player may notice anything.
    spares_processes: bool,
    began: Instant,
    rng: SmallRng,
}

impl Scenario {
    pub fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let features = Features::draw(&mut rng);
        tell!("{features:?}");
        let mut world = World::new(seed, Conditions::default());
        world.hold = HOLD;
        let player = |number: usize| {
            let account =
                if features.two_devices && number == 3 { rng.random_range(0..2) } else { number };
            let edge = number.is_multiple_of(2).then(|| world.add_edge());
            Player::new(account, edge, features, rng.fork(), world.now)
        };
        let players = (0..PLAYERS).map(player).collect();
        let mut store = Store::new(world.now);
        store.forgets = sabotage == Some(Sabotage::StoreForgets);
        let server = Server::new(features, rng.fork());
        Self {
            began: world.now,
            around: Surroundings { world, server, store, judge: Judge::new(features) },
            sidecars: Sidecars::new(features, sabotage, rng.fork()),
            players,
            spares_processes: !features.is_cramped && rng.random_bool(0.3),
            rng,
        }
    }

    /// Gives the events that it saw.
    pub fn play(mut self) -> BTreeSet<&'static str> {
        self.heal();
        self.run(SECOND);
        for _ in 0..ROUNDS {
            self.strike();
            let length = Duration::from_millis(self.rng.random_range(100..7000));
            self.run(length);
            self.heal();
            self.run(2 * SECOND);
            // A new carrier may take longer than that, and outages that merge could outlast `hold`.
            if self.spares_processes && self.sidecars.is_a_link_down() {
                self.run_while(10 * SECOND, |it| it.sidecars.is_a_link_down());
                assert!(!self.sidecars.is_a_link_down(), "a link stayed down on a sound network");
            }
        }
        self.settle();
        self.depart(Player::leave);
        if self.around.store.kept(self.around.world.now) > 0 {
            self.around.judge.events.insert("outbox outlived its session");
            self.set_mood(Mood::Visiting);
            self.run(8 * SECOND);
            self.set_mood(Mood::Waiting);
            self.depart(Player::quit);
        }
        assert_eq!(self.around.store.kept(self.around.world.now), 0, "an outbox was never emptied");
        self.around.judge.check_wishes();
        self.around.judge.events
    }

    fn settle(&mut self) {
        self.around.server.is_calm = true;
        self.set_mood(Mood::Waiting);
        self.run(10 * SECOND);
        self.run_while(2 * HOLD, |it| it.players.iter().any(Player::is_awaiting));
        for player in &self.players {
            player.check_settled(&mut self.around.judge);
            let is_shielded = self.spares_processes && player.edge.is_some();
            assert!(!is_shielded || player.disconnects == 0, "{} saw a drop", player.account);
        }
    }

    fn depart(&mut self, leave: fn(&mut Player, Instant)) {
        self.players.iter_mut().for_each(|player| leave(player, self.around.world.now));
        self.run_while(4 * HOLD, |it| it.sidecars.sessions() > 0);
        let Surroundings { world, server, store, judge } = &mut self.around;
        assert_eq!((self.sidecars.sessions(), server.connections()), (0, 0), "left over");
        store.catch_up(judge, world.now);
        assert_eq!(store.lose_sidecar(), 0, "claims were never settled");
    }

    fn set_mood(&mut self, mood: Mood) {
        for player in &mut self.players {
            player.mood = mood;
            player.alarm.set(self.around.world.now);
        }
    }

    fn run_while(&mut self, limit: Duration, goes_on: impl Fn(&Self) -> bool) {
        let end = self.around.world.now + limit;
        while goes_on(self) && self.around.world.now < end {
            self.run(SECOND);
        }
        self.run(SECOND);
    }

    fn run(&mut self, time: Duration) {
        let (end, around) = (self.around.world.now + time, &mut self.around);
        while around.world.now < end {
            let now = around.world.now;
            if *IS_REPLAY {
                println!("@ {:.4?}", now - self.began);
            }
            around.store.catch_up(&mut around.judge, now);
            for player in self.players.iter_mut().filter(|player| player.alarm.silence(now)) {
                if let Some(client) = player.act(&mut around.judge, now) {
                    self.sidecars.connect(client, player.account, player.edge, around);
                }
            }
            around.server.act(&mut around.judge, now);
            self.sidecars.act(around);
            let players = self.players.iter().filter_map(|player| player.alarm.time());
            let wakes = players.chain(around.server.next_wake()).chain(self.sidecars.next_wake());
            around.world.step(wakes.fold(end, Instant::min));
        }
    }
}

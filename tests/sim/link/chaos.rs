//! Random traffic through random faults. Then the network heals, and every session must have had
//! all its frames once and in order, or have ended visibly for a fault that allows it.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tideover::{link::MIN_PACKET, message::*};

use super::table::{Table, clean, ms, numbered, secs};
use crate::{
    network::{Bottleneck, Conditions, Fades, Jitter},
    world::Host,
};

struct Run {
    table: Table,
    /// What each session's sides were given to send.
    scripts: Vec<PerSide<Vec<Frame>>>,
    /// Whether faults come that may end sessions.
    is_deadly: bool,
    rng: SmallRng,
}

#[test]
fn frames_arrive_once_and_in_order_or_the_session_ends_visibly() {
    crate::for_each_seed(150, |seed| {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut table = Table::new(seed, weather(&mut rng));
        let is_deadly = rng.random_bool(0.4);
        table.world.hold = secs(if is_deadly { rng.random_range(0..10) } else { 600 });
        let mut run = Run { table, scripts: Vec::new(), is_deadly, rng };
        for _ in 0..150 {
            run.play();
            if run.rng.random_bool(0.12) {
                run.disturb();
            }
            let pause = if run.rng.random_bool(0.05) { 4000 } else { 100 };
            run.table.run(ms(run.rng.random_range(0..pause)));
        }
        run.heal();
        run.check();
    });
}

fn weather(rng: &mut SmallRng) -> Conditions {
    let delay = ms(rng.random_range(0..200));
    Conditions {
        delay,
        jitter: delay.mul_f64(rng.random()),
        jitter_kind: [Jitter::InOrder, Jitter::Drifting, Jitter::Reordering]
            [rng.random_range(0..3)],
        loss: if rng.random() { rng.random_range(0.0..0.4) } else { 0.0 },
        duplication: if rng.random() { 0.2 } else { 0.0 },
        fades: rng.random_bool(0.3).then_some(Fades { every: ms(800), lasting: ms(200) }),
        bottleneck: rng.random_bool(0.4).then(|| Bottleneck {
            bits_per_second: rng.random_range(1e5..1e7),
            queue: ms(rng.random_range(0..500)),
            is_policer: rng.random(),
        }),
        is_blacked_out: false,
    }
}

impl Run {
    fn play(&mut self) {
        if self.scripts.is_empty() || self.rng.random_bool(0.05) {
            self.table.open(0);
            self.scripts.push(PerSide::default());
        }
        let session = self.rng.random_range(0..self.scripts.len());
        let side = Side::BOTH[self.rng.random_range(0..2)];
        let (count, size) = match self.rng.random_range(0..100) {
            0 => (1500, 8),
            1 => (1, 300_000),
            2..10 => (3, self.rng.random_range(1100..5000)),
            10..14 => return self.table.change(session, side, |talker| talker.is_deaf ^= true),
            _ => (1, self.rng.random_range(8..300)),
        };
        for _ in 0..count {
            self.say(session, side, numbered(self.scripts[session][side].len(), size));
        }
    }

    fn say(&mut self, session: usize, side: Side, frame: Frame) {
        self.scripts[session][side].push(frame.clone());
        self.table.send(session, side, frame);
    }

    fn disturb(&mut self) {
        let world = &mut self.table.world;
        match self.rng.random_range(0..10) {
            0 | 1 => world.change(|conditions| conditions.is_blacked_out = true),
            2 => world.networks[self.rng.random_range(0..2)].conditions.is_blacked_out = true,
            3 => world.blocks_udp ^= true,
            4 => world.sever_carriers(),
            5 if self.is_deadly => world.restart_origin(),
            6 => world.datagram_size = self.rng.random_range(MIN_PACKET..1400),
            _ => {
                let new = weather(&mut self.rng);
                world.change(|conditions| *conditions = new);
            }
        }
    }

    fn heal(&mut self) {
        self.table.world.change(|conditions| *conditions = clean());
        for session in 0..self.scripts.len() {
            for side in Side::BOTH {
                self.table.change(session, side, |talker| talker.is_deaf = false);
                self.say(session, side, Frame::Close(Close::Plain));
            }
        }
        self.table.run_until(secs(120), |table| {
            table.sessions.iter().all(|PerSide { client, server }| {
                (client.refusal.is_some() || client.is_over())
                    && (!server.is_open || server.is_over())
            })
        });
    }

    fn check(&mut self) {
        for (sides, script) in self.table.sessions.iter().zip(&self.scripts) {
            for side in Side::BOTH.into_iter().filter(|_| sides.client.refusal.is_none()) {
                let heard: Vec<_> = sides[side].frames().map(|(_, frame)| frame.clone()).collect();
                let said = &script[side.other()];
                let has_failed =
                    matches!(sides[side].heard.last(), Some((_, PeerEvent::Failed(_))));
                assert!(heard == *said || self.is_deadly && has_failed && said.starts_with(&heard));
            }
        }
        for session in 0..self.scripts.len() {
            Side::BOTH.into_iter().for_each(|side| self.table.release(session, side));
        }
        self.table.run(secs(30));
        assert!(self.table.world.end(Host::Edge(0)).channels().is_empty(), "a channel has leaked");
        self.table.connect(0);
    }
}

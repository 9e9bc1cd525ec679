//! Plays the part of the proxies, the origin and the edges: starts sessions and gives them turns.

mod seats;
mod task;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use http::{HeaderMap, StatusCode};
use rand::{RngExt, rngs::SmallRng};
use tideover::{
    message::{Acceptance, Digest, Opening, Refusal, Side, Terms, Upgrade},
    session::{Action, Dialled, Rules, Session, Setup, Shared},
};

use self::{
    seats::Challenger,
    task::{Peer, Task},
};
use super::{
    features::Features, judge::Judge, plug::Plug, scenario::Sabotage, server::Server, store::Store,
};
use crate::{
    seeds::tell,
    world::{Host, Port, World},
};

/// All that a session's task touches.
pub struct Surroundings {
    pub world: World,
    pub server: Server,
    pub store: Store,
    pub judge: Judge,
}

pub struct Sidecars {
    features: Features,
    origin_rules: Arc<Rules>,
    edge_rules: Arc<Rules>,
    shared: Arc<Shared>,
    tasks: Vec<Task>,
    last_task: usize,
    /// Clients whose edge awaits the origin's verdict.
    opening: Vec<(Plug, Port, Opening)>,
    /// Each waits for the answer of the task that it challenged.
    challengers: BTreeMap<usize, Challenger>,
    sabotage: Option<Sabotage>,
    rng: SmallRng,
}

impl Sidecars {
    pub fn new(features: Features, sabotage: Option<Sabotage>, rng: SmallRng) -> Self {
        let origin_rules = features.rules(0);
        let edge_rules =
            Rules { limits: origin_rules.limits, ..Rules::new(origin_rules.protocol.clone()) };
        Self {
            features,
            origin_rules,
            edge_rules: Arc::new(edge_rules),
            shared: fresh_process(),
            tasks: Vec::new(),
            last_task: 0,
            opening: Vec::new(),
            challengers: BTreeMap::new(),
            sabotage,
            rng,
        }
    }

    pub fn connect(
        &mut self,
        client: Plug,
        account: usize,
        edge: Option<usize>,
        around: &mut Surroundings,
    ) {
        let target = format!("/play?token=secret-{account}").parse().unwrap();
        let opening = match self.features.is_stream {
            true => Opening::Stream,
            false => Opening::WebSocket(Upgrade { target, headers: HeaderMap::new() }),
        };
        let now = around.world.now;
        match (edge, self.origin_rules.seat(&opening)) {
            (Some(edge), _) => {
                let id = around.world.edge(edge).open(now, opening.clone());
                self.opening.push((client, (Host::Edge(edge), id), opening));
            }
            (None, Some(seat)) => {
                self.challenge(seat, Challenger::Upgrade(client, opening), around)
            }
            (None, None) => self.turn_away(Challenger::Upgrade(client, opening), around),
        }
    }

    /// Kills an edge's sessions, or else the origin's.
    pub fn kill(&mut self, edge: Option<usize>) {
        self.tasks.retain(|task| task.edge != edge);
        self.opening.retain(|(_, (host, _), _)| Some(*host) != edge.map(Host::Edge));
        if edge.is_none() {
            (self.shared, self.challengers) = (fresh_process(), BTreeMap::new());
        }
    }

    pub fn reload(&mut self, now: Instant) {
        let rules = self.features.rules(self.rng.random_range(0..10));
        self.command(now, |session| session.set_rules(rules.clone()));
        self.origin_rules = rules;
    }

    /// Does something to each of the origin's sessions.
    pub fn command(&mut self, now: Instant, command: impl Fn(&mut Session)) {
        for task in self.tasks.iter_mut().filter(|task| task.edge.is_none()) {
            command(&mut task.session);
            task.alarm.set(now);
        }
    }

    pub fn sessions(&self) -> usize {
        self.tasks.len()
    }

    pub fn is_a_link_down(&self) -> bool {
        self.tasks.iter().any(|task| task.edge.is_some() && task.session.away_since().is_some())
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.tasks.iter().filter_map(|task| task.alarm.time()).min()
    }

    pub fn act(&mut self, around: &mut Surroundings) {
        let now = around.world.now;
        while let Some(port) = around.world.poll_woken() {
            self.tasks.iter().filter(|task| task.has(port)).for_each(|task| task.alarm.set(now));
            self.hear_verdict(port, around);
        }
        while let Some((port, opening)) = around.world.poll_opening() {
            self.admit_linked(port, &opening, around);
        }
        while let Some(position) = self.tasks.iter().position(|task| task.alarm.silence(now)) {
            self.run(position, around);
        }
    }

    fn admit_linked(&mut self, port: Port, opening: &Opening, around: &mut Surroundings) {
        let headers = HeaderMap::new();
        let Some(server) = around.server.accept(around.world.now) else {
            let refusal = Refusal { status: StatusCode::BAD_GATEWAY, headers, body: [][..].into() };
            around.world.answer(port, Err(refusal));
            return Peer::Link(port).release(&mut around.world);
        };
        around
            .world
            .answer(port, Ok(Acceptance { headers, terms: Some(self.origin_rules.terms()) }));
        self.start(Peer::Link(port), Some(Peer::Socket(server)), opening, None, around.world.now);
    }

    fn hear_verdict(&mut self, port: Port, Surroundings { world, .. }: &mut Surroundings) {
        let position = self.opening.iter().position(|(_, awaited, _)| *awaited == port);
        let (Some(position), (Host::Edge(edge), id)) = (position, port) else { return };
        let Some(verdict) = world.edge(edge).poll_verdict(id) else { return };
        let (client, _, opening) = self.opening.remove(position);
        match verdict {
            Ok(yes) => self.start(
                Peer::Socket(client),
                Some(Peer::Link(port)),
                &opening,
                yes.terms,
                world.now,
            ),
            Err(_) => Peer::Link(port).release(world),
        }
    }

    fn start(
        &mut self,
        client: Peer,
        server: Option<Peer>,
        opening: &Opening,
        terms: Option<Terms>,
        now: Instant,
    ) {
        let edge =
            if let Some(Peer::Link((Host::Edge(edge), _))) = server { Some(edge) } else { None };
        let rules = if edge.is_some() { &self.edge_rules } else { &self.origin_rules }.clone();
        let (shared, linked) = (self.shared.clone(), matches!(client, Peer::Link(_)));
        let setup = Setup {
            rules,
            shared,
            opening,
            address: [127, 0, 0, 1].into(),
            linked,
            terms,
            seed: self.rng.random(),
        };
        self.last_task += 1;
        let mut session = Session::new(setup, now);
        if server.is_none() {
            session.put_off_dial(now);
        }
        let mut task = Task::new(self.last_task, session, edge, self.sabotage);
        task.attach(Side::Client, client, now);
        server.into_iter().for_each(|server| task.attach(Side::Server, server, now));
        self.tasks.push(task);
    }

    /// Gives a task its turn.
    fn run(&mut self, position: usize, around: &mut Surroundings) {
        loop {
            let mut was_busy = self.tasks[position].exchange(around);
            while let Some(action) = self.tasks[position].session.poll_action() {
                self.carry_out(position, action, around);
                was_busy = true;
            }
            if !was_busy {
                break;
            }
        }
        if self.tasks[position].finish(&mut around.world) {
            let number = self.tasks.remove(position).number;
            self.challengers.remove(&number).into_iter().for_each(|it| self.turn_away(it, around));
        }
    }

    fn carry_out(&mut self, position: usize, action: Action, around: &mut Surroundings) {
        let (task, now) = (&mut self.tasks[position], around.world.now);
        let (number, events) = (task.number, &mut around.judge.events);
        if !matches!(action, Action::Report(_)) {
            tell!("    task {number}: {:.200}", format!("{action:?}"));
        }
        match action {
            Action::Report(report) => around.judge.take_report(&report),
            Action::Resent => _ = events.insert("resent"),
            Action::Undelivered(_) => _ = events.insert("undelivered"),
            Action::Unprotected(_) => {}
            Action::Drop(side) => task.peers[side] = None,
            Action::Seated(seat) => task.seat = seat,
            Action::Seek(seat) => self.challenge(seat, Challenger::Task(number), around),
            Action::Challenged { vacant } => match self.challengers.remove(&number) {
                Some(challenger) if vacant => self.hand_over(challenger, position, around),
                challenger => challenger.into_iter().for_each(|it| self.turn_away(it, around)),
            },
            Action::Dial => match around.server.accept(now) {
                Some(server) if task.session.handle_dial(Dialled::Connected, now) => {
                    task.attach(Side::Server, Peer::Socket(server), now);
                    events.insert("server dialled again");
                }
                Some(_) => {}
                None => _ = task.session.handle_dial(Dialled::Unreachable, now),
            },
            question => around.store.ask(&mut task.questions, question, now),
        }
    }
}

fn fresh_process() -> Arc<Shared> {
    Arc::new(Shared::new(Digest::of(["game"])))
}

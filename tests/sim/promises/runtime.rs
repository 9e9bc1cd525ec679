//! Stands in for tokio and the listeners: connects sessions to their peers, and gives them turns.

mod task;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use http::{HeaderMap, StatusCode};
use rand::{RngExt, rngs::SmallRng};
use tideover::{
    host::{Effect, Event, FirstDial, Next, SessionHost},
    message::{Acceptance, Digest, Message, Opening, Refusal, Side, Terms, Upgrade},
    session::{Action, Rules, Session, Setup, Shared},
};

use self::task::{Io, Peer, Task};
use super::{
    features::Features, judge::Judge, plug::Plug, scenario::Sabotage, server::Server, store::Store,
};
use crate::world::{Host, Port, World};

/// All that a session's task touches.
pub struct Surroundings {
    pub world: World,
    pub server: Server,
    pub store: Store,
    pub judge: Judge,
}

const SOLO: FirstDial =
    FirstDial { is_linked: false, has_several_servers: false, can_predict_acceptance: true };

enum Newcomer {
    Upgrade(Plug, Opening),
    /// A task whose login has named its player.
    Task(usize),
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
    /// Each waits for the answer of the task that it probed.
    newcomers: BTreeMap<usize, Newcomer>,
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
            newcomers: BTreeMap::new(),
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
        match (edge, self.origin_rules.resume_key(&opening)) {
            (Some(edge), _) => {
                let id = around.world.edge(edge).open(now, opening.clone());
                self.opening.push((client, (Host::Edge(edge), id), opening));
            }
            (None, Some(key)) => self.probe(key, Newcomer::Upgrade(client, opening), around),
            (None, None) => self.turn_away(Newcomer::Upgrade(client, opening), around),
        }
    }

    /// Kills an edge's sessions, or else the origin's.
    pub fn kill(&mut self, edge: Option<usize>) {
        self.tasks.retain(|task| task.io.edge != edge);
        self.opening.retain(|(_, (host, _), _)| Some(*host) != edge.map(Host::Edge));
        if edge.is_none() {
            (self.shared, self.newcomers) = (fresh_process(), BTreeMap::new());
        }
    }

    pub fn reload(&mut self, now: Instant) {
        let rules = self.features.rules(self.rng.random_range(0..10));
        self.tell_all(now, || Event::Reload(rules.clone()));
        self.origin_rules = rules;
    }

    /// Tells each of the origin's sessions.
    pub fn tell_all(&mut self, now: Instant, event: impl Fn() -> Event) {
        for task in self.tasks.iter_mut().filter(|task| task.io.edge.is_none()) {
            task.tell(event(), now);
        }
    }

    pub fn sessions(&self) -> usize {
        self.tasks.len()
    }

    pub fn is_a_link_down(&self) -> bool {
        self.tasks
            .iter()
            .any(|task| task.io.edge.is_some() && task.host.session().away_since().is_some())
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.tasks.iter().filter_map(|task| task.io.alarm.time()).min()
    }

    pub fn act(&mut self, around: &mut Surroundings) {
        let now = around.world.now;
        while let Some(port) = around.world.poll_woken() {
            for task in self.tasks.iter().filter(|task| task.io.has(port)) {
                task.io.alarm.set(now);
            }
            self.hear_verdict(port, around);
        }
        while let Some((port, opening)) = around.world.poll_opening() {
            self.admit_linked(port, &opening, around);
        }
        while let Some(position) = self.tasks.iter().position(|task| task.io.alarm.silence(now)) {
            self.run(position, around);
        }
    }

    fn admit_linked(&mut self, port: Port, opening: &Opening, around: &mut Surroundings) {
        let headers = HeaderMap::new();
        let Some(server) = around.server.accept(around.world.now) else {
            let refusal = Refusal { status: StatusCode::BAD_GATEWAY, headers, body: [][..].into() };
            around.world.answer(port, Err(refusal));
            return drop(Peer::Link(port).close(&mut around.world));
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
            Err(_) => drop(Peer::Link(port).close(world)),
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
        let prepare = |session: &mut Session| {
            if server.is_none() {
                session.defer_dial(now);
            }
        };
        let host = SessionHost::new(setup, prepare, now);
        let mut io = Io { number: self.last_task, edge, sabotage: self.sabotage, ..Io::default() };
        io.alarm.set(now);
        io.attach(Side::Client, client);
        if let Some(server) = server {
            io.attach(Side::Server, server);
        }
        self.tasks.push(Task::new(host, io, now));
    }

    fn run(&mut self, position: usize, around: &mut Surroundings) {
        let (next, now) = (self.tasks[position].turn(around), around.world.now);
        let io = &mut self.tasks[position].io;
        let (number, found, mut leaving) = (io.number, io.found, io.leaving.take());
        for effect in std::mem::take(&mut io.for_others) {
            match effect {
                Effect::Action(Action::FindSession(key)) => {
                    self.probe(key, Newcomer::Task(number), around);
                }
                Effect::Action(Action::Probed { vacant }) => match self.newcomers.remove(&number) {
                    Some(newcomer) if vacant => self.let_in(newcomer, number, now),
                    Some(newcomer) => self.turn_away(newcomer, around),
                    None => {}
                },
                Effect::HandOverClient { sent, .. } => {
                    self.return_client(found, leaving.take().unwrap(), Some(sent), now);
                }
                other => unreachable!("{other:?}"),
            }
        }
        if next == Next::Never {
            self.tasks.remove(position);
            if let Some(newcomer) = self.newcomers.remove(&number) {
                self.turn_away(newcomer, around);
            }
        }
    }

    fn probe(&mut self, key: Digest, newcomer: Newcomer, around: &mut Surroundings) {
        let Some(holder) = self.tasks.iter_mut().rfind(|it| it.io.resume_key == Some(key)) else {
            return self.turn_away(newcomer, around);
        };
        holder.tell(Event::ProbeClient, around.world.now);
        if let Some(earlier) = self.newcomers.insert(holder.io.number, newcomer) {
            self.turn_away(earlier, around);
        }
    }

    /// The newcomer goes on with a session of its own.
    fn turn_away(&mut self, newcomer: Newcomer, around: &mut Surroundings) {
        let now = around.world.now;
        match newcomer {
            Newcomer::Upgrade(client, opening)
                if SOLO.is_deferred(&self.origin_rules, &opening) =>
            {
                self.start(Peer::Socket(client), None, &opening, None, now);
            }
            Newcomer::Upgrade(client, opening) => {
                let Some(server) = around.server.accept(now) else { return };
                self.start(Peer::Socket(client), Some(Peer::Socket(server)), &opening, None, now);
            }
            Newcomer::Task(number) => {
                if let Some(task) = self.task(number) {
                    task.tell(Event::SessionNotFound, now);
                }
            }
        }
    }

    fn let_in(&mut self, newcomer: Newcomer, holder: usize, now: Instant) {
        match newcomer {
            Newcomer::Upgrade(client, _) => self.return_client(holder, client, None, now),
            Newcomer::Task(number) => {
                if let Some(task) = self.task(number) {
                    task.io.found = holder;
                    task.tell(Event::SessionFound, now);
                }
            }
        }
    }

    fn return_client(&mut self, holder: usize, client: Plug, sent: Option<Message>, now: Instant) {
        if let Some(holder) = self.task(holder).filter(|it| it.io.returning.is_none()) {
            holder.io.returning = Some(client);
            holder.tell(Event::ClientReturned(sent), now);
        }
    }

    fn task(&mut self, number: usize) -> Option<&mut Task> {
        self.tasks.iter_mut().find(|task| task.io.number == number)
    }
}

fn fresh_process() -> Arc<Shared> {
    Arc::new(Shared::new(Digest::of(["game"])))
}

//! Plays the part of the sessions' tasks, on the origin and on the edges.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use http::HeaderMap;
use rand::{RngExt, rngs::SmallRng};
use tideover::{
    message::*,
    session::{Action, Dialled, Rules, Session, Setup, Shared},
};

use super::{
    judge::Judge,
    plug::Plug,
    scenario::Sabotage,
    server::Server,
    store::{Questions, Store},
};
use crate::world::{Host, Port, World};

/// All that a session's task touches.
pub struct Surroundings {
    pub world: World,
    pub server: Server,
    pub store: Store,
    pub judge: Judge,
}

pub struct Sidecars {
    /// What has happened at least once.
    pub events: BTreeSet<&'static str>,
    origin_rules: Arc<Rules>,
    edge_rules: Arc<Rules>,
    shared: Arc<Shared>,
    tasks: BTreeMap<usize, Task>,
    last_task: usize,
    /// Clients whose edge awaits the origin's verdict.
    opening: Vec<(Plug, Port, Opening)>,
    /// Each waits for the answer of the task that it challenged.
    challengers: BTreeMap<usize, Challenger>,
    sabotage: Option<Sabotage>,
    rng: SmallRng,
}

struct Task {
    session: Session,
    peers: PerSide<Option<Peer>>,
    /// The edge that runs it, unless the origin does.
    edge: Option<usize>,
    seat: Option<Digest>,
    questions: Questions,
    /// The earliest of its timer and the store's answers. Another task's doing makes it now.
    wake: Option<Instant>,
}

enum Peer {
    Socket(Plug),
    Link(Port),
}

enum Challenger {
    Upgrade(Plug, Opening),
    Task(usize),
}

impl Sidecars {
    pub fn new(origin_rules: Arc<Rules>, sabotage: Option<Sabotage>, rng: SmallRng) -> Self {
        let edge_rules = Arc::new(Rules {
            limits: origin_rules.limits,
            ..Rules::new(origin_rules.protocol.clone())
        });
        let (events, tasks, opening, challengers) = Default::default();
        Self {
            events,
            origin_rules,
            edge_rules,
            shared: fresh_process(),
            tasks,
            last_task: 0,
            opening,
            challengers,
            sabotage,
            rng,
        }
    }

    pub fn connect(
        &mut self,
        client: Plug,
        player: usize,
        edge: Option<usize>,
        around: &mut Surroundings,
    ) {
        let target = format!("/play?token=secret-{player}").parse().unwrap();
        let opening = Opening::WebSocket(Upgrade { target, headers: HeaderMap::new() });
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
        self.tasks.retain(|_, task| task.edge != edge);
        self.opening.retain(|(_, (host, _), _)| Some(*host) != edge.map(Host::Edge));
        if edge.is_none() {
            (self.shared, self.challengers) = (fresh_process(), BTreeMap::new());
        }
    }

    pub fn sessions(&self) -> usize {
        self.tasks.len()
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.tasks.values().filter_map(|task| task.wake).min()
    }

    pub fn act(&mut self, around: &mut Surroundings) {
        let woken = BTreeSet::from_iter(std::iter::from_fn(|| around.world.poll_woken()));
        while let Some((port, opening)) = around.world.poll_opening() {
            let server = around.server.accept(&mut around.judge, around.world.now);
            let acceptance =
                Acceptance { headers: HeaderMap::new(), terms: Some(self.origin_rules.terms()) };
            let refusal = Refusal {
                status: http::StatusCode::BAD_GATEWAY,
                headers: HeaderMap::new(),
                body: [][..].into(),
            };
            around.world.answer(port, server.as_ref().map(|_| acceptance).ok_or(refusal));
            match server {
                Some(server) => {
                    self.start(Peer::Link(port), Some(Peer::Socket(server)), &opening, None, around)
                }
                None => Peer::Link(port).release(&mut around.world),
            }
        }
        for (client, port, opening) in std::mem::take(&mut self.opening) {
            let (Host::Edge(edge), id) = port else { unreachable!() };
            match around.world.edge(edge).poll_verdict(id) {
                None => self.opening.push((client, port, opening)),
                Some(Ok(yes)) => self.start(
                    Peer::Socket(client),
                    Some(Peer::Link(port)),
                    &opening,
                    yes.terms,
                    around,
                ),
                Some(Err(_)) => Peer::Link(port).release(&mut around.world),
            }
        }
        for number in Vec::from_iter(self.tasks.keys().copied()) {
            if self.tasks.get(&number).is_some_and(|task| task.is_woken(&woken, around.world.now)) {
                while self.run(number, around) {}
            }
        }
    }

    fn start(
        &mut self,
        client: Peer,
        server: Option<Peer>,
        opening: &Opening,
        terms: Option<Terms>,
        around: &Surroundings,
    ) {
        let edge =
            if let Some(Peer::Link((Host::Edge(edge), _))) = server { Some(edge) } else { None };
        let rules = if edge.is_some() { &self.edge_rules } else { &self.origin_rules }.clone();
        let (shared, linked) = (self.shared.clone(), matches!(client, Peer::Link(_)));
        let setup = Setup { rules, shared, opening, linked, terms, seed: self.rng.random() };
        if let Peer::Socket(client) = &client {
            client.accept();
        }
        let (session, peers) =
            (Session::new(setup, around.world.now), PerSide { client: Some(client), server });
        self.last_task += 1;
        self.tasks.insert(
            self.last_task,
            Task {
                session,
                peers,
                edge,
                seat: None,
                questions: Questions::default(),
                wake: Some(around.world.now),
            },
        );
    }

    /// Gives a task a turn, and says whether it did anything.
    fn run(&mut self, number: usize, around: &mut Surroundings) -> bool {
        let Some(task) = self.tasks.get_mut(&number) else { return false };
        let now = around.world.now;
        let timer = |task: &Task| {
            task.session.poll_timeout().filter(|_| self.sabotage != Some(Sabotage::TimerStops))
        };
        let mut was_busy = timer(task).is_some_and(|due| due <= now);
        if was_busy {
            task.session.handle_timeout(now);
            assert!(timer(task).is_none_or(|due| due > now), "a session would spin");
        }
        around.store.answer(&mut task.questions, &mut task.session, now);
        for side in Side::BOTH {
            let leaks = self.sabotage == Some(Sabotage::OutboxLeaks) && self.rng.random_bool(0.02);
            was_busy |= task.read(side, &mut around.world, &mut self.events)
                | task.write(side.other(), &mut around.world, leaks);
        }
        task.wake = timer(task).into_iter().chain(task.questions.next_answer()).min();
        let limits = task.session.rules().limits;
        let bound = 5 * (limits.buffer + limits.message) + 2 * limits.cache;
        assert!(
            task.session.buffered_bytes() <= bound,
            "promise 6: {}",
            task.session.buffered_bytes()
        );

        while let Some(action) =
            self.tasks.get_mut(&number).and_then(|task| task.session.poll_action())
        {
            self.carry_out(number, action, around);
            was_busy = true;
        }
        if self.tasks.get_mut(&number).is_some_and(|task| task.finish(&mut around.world)) {
            self.tasks.remove(&number);
            self.challengers.remove(&number).into_iter().for_each(|it| self.turn_away(it, around));
        }
        was_busy
    }

    fn carry_out(&mut self, number: usize, action: Action, around: &mut Surroundings) {
        let (task, now) = (self.tasks.get_mut(&number).unwrap(), around.world.now);
        match action {
            Action::Report(report) => _ = self.events.insert(report.verdict.label()),
            Action::Resent => _ = self.events.insert("resent"),
            Action::Undelivered(_) => _ = self.events.insert("undelivered"),
            Action::Settle(claim, settlement) => around.store.settle(claim, settlement),
            Action::Drop(side) => task.peers[side] = None,
            Action::Seated(seat) => task.seat = seat,
            Action::Seek(seat) => self.challenge(seat, Challenger::Task(number), around),
            Action::Challenged { vacant } => match self.challengers.remove(&number) {
                Some(challenger) if vacant => self.hand_over(challenger, number, now),
                challenger => challenger.into_iter().for_each(|it| self.turn_away(it, around)),
            },
            Action::Dial => {
                let server = around.server.accept(&mut around.judge, now);
                let result =
                    if server.is_some() { Dialled::Connected } else { Dialled::Unreachable };
                if task.session.handle_dial(result, now) {
                    task.peers.server = server.map(Peer::Socket);
                    self.events.insert("server dialled again");
                }
            }
            question => task.questions.ask(now, question),
        }
    }

    fn challenge(&mut self, seat: Digest, challenger: Challenger, around: &mut Surroundings) {
        let Some((&holder, task)) =
            self.tasks.iter_mut().rfind(|(_, task)| task.seat == Some(seat))
        else {
            return self.turn_away(challenger, around);
        };
        task.session.handle_challenge(around.world.now);
        task.wake = Some(around.world.now);
        self.challengers
            .insert(holder, challenger)
            .into_iter()
            .for_each(|it| self.turn_away(it, around));
    }

    /// The challenger goes on with a session of its own.
    fn turn_away(&mut self, challenger: Challenger, around: &mut Surroundings) {
        let now = around.world.now;
        match challenger {
            Challenger::Upgrade(client, opening) if self.origin_rules.dials_late(&opening) => {
                self.start(Peer::Socket(client), None, &opening, None, around);
            }
            Challenger::Task(number) => {
                let Some(task) = self.tasks.get_mut(&number) else { return };
                task.session.handle_no_seat(now);
                task.wake = Some(now);
            }
            Challenger::Upgrade(client, opening) => {
                if let Some(server) = around.server.accept(&mut around.judge, now) {
                    self.start(
                        Peer::Socket(client),
                        Some(Peer::Socket(server)),
                        &opening,
                        None,
                        around,
                    );
                }
            }
        }
    }

    fn hand_over(&mut self, challenger: Challenger, holder: usize, now: Instant) {
        let (client, sent) = match challenger {
            Challenger::Upgrade(client, _) => (Some(Peer::Socket(client)), None),
            Challenger::Task(number) => {
                let Some(task) = self.tasks.get_mut(&number) else { return };
                let sent = task.session.surrender_client(now);
                task.wake = Some(now);
                (task.peers.client.take_if(|_| sent.is_some()), sent)
            }
        };
        let task = self.tasks.get_mut(&holder).unwrap();
        if let Some(Peer::Socket(client)) = client
            && task.session.handle_return(sent, now)
        {
            client.accept();
            task.peers.client = Some(Peer::Socket(client));
            self.events.insert("client returned");
        }
    }
}

fn fresh_process() -> Arc<Shared> {
    Arc::new(Shared::new(Digest::of(["game"])))
}

impl Task {
    /// A task acts only when a real one would be woken, so a missed wake-up shows as a stall.
    fn is_woken(&self, ports: &BTreeSet<Port>, now: Instant) -> bool {
        let stirs = |side| match &self.peers[side] {
            Some(Peer::Link(port)) => ports.contains(port),
            Some(Peer::Socket(plug)) => {
                plug.has_news(now) || (self.session.has_output(side) && plug.is_ready())
            }
            None => false,
        };
        self.wake.is_some_and(|wake| wake <= now) || Side::BOTH.into_iter().any(stirs)
    }

    fn read(&mut self, from: Side, world: &mut World, events: &mut BTreeSet<&str>) -> bool {
        let (now, reading) = (world.now, self.session.wants_input(from));
        let event = match self.peers[from].as_ref().filter(|_| self.session.is_listening(from)) {
            Some(Peer::Socket(plug)) if reading => plug.receive(now).map(PeerEvent::Frame),
            Some(&Peer::Link((host, id))) => world.end(host).channels().poll_event(id, reading),
            _ => None,
        };
        events.extend((event == Some(PeerEvent::Back)).then_some("link resumed"));
        event.map(|event| self.session.handle_event(from, event, now)).is_some()
    }

    fn write(&mut self, to: Side, world: &mut World, leaks: bool) -> bool {
        let now = world.now;
        match self.peers[to].as_ref().filter(|_| self.session.has_output(to)) {
            Some(Peer::Socket(plug)) if plug.is_ready() => {
                self.session.poll_transmit(to, now).map(|frame| plug.send(now, frame)).is_some()
            }
            Some(&Peer::Link((host, id))) if world.end(host).channels().is_ready(id) => {
                let frame = self.session.poll_transmit(to, now).filter(|_| !leaks);
                frame.map(|frame| world.end(host).channels().send(now, id, frame)).is_some()
            }
            _ => false,
        }
    }

    /// Lets go of the sides that are done, and says whether both are.
    fn finish(&mut self, world: &mut World) -> bool {
        for side in Side::BOTH {
            if let Some(peer) = self.peers[side].take_if(|_| self.session.is_done(side)) {
                peer.release(world);
            }
        }
        Side::BOTH.into_iter().all(|side| self.session.is_done(side))
    }
}

impl Peer {
    fn release(self, world: &mut World) {
        if let Peer::Link((host, id)) = self {
            world.end(host).channels().release(id);
        }
    }
}

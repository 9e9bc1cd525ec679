//! Edges and one origin on a shared network, in virtual time. It runs their hosts, carries their
//! packets and keeps their timers. A test plays the sessions.

mod hosts;
mod timers;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tideover::{
    host::{self, Dial, EdgeHost, EdgeInfo, Next, OriginHost},
    link::*,
    message::{Acceptance, Opening, Reason, Refusal},
    policy::earliest,
};

use self::{hosts::Io, timers::Timers};
use crate::network::{Conditions, Fades, Network};

/// IP, UDP and QUIC around an envelope, with the QUIC ack that usually rides along.
const UDP_OVERHEAD: usize = 58;
const TCP_OVERHEAD: usize = 76;
const TCP_RESEND: Duration = Duration::from_millis(250);
const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1);
const UP: usize = 0;
const DOWN: usize = 1;

/// An edge, or one of the links that the origin has ever had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Edge(usize),
    Origin(usize),
}

/// One end of one session.
pub type Port = (Host, ChannelId);

#[derive(Clone)]
pub enum Transit {
    /// A packet on a connection, or its end.
    Link(usize, Option<Bytes>),
    /// Someone else's packet, which only fills the network.
    Foreign(u64),
}

struct Connection {
    carrier: Carrier,
    /// Who reads each direction. An origin's end has no host until its hello.
    readers: [Option<Host>; 2],
    is_listening: bool,
    /// Nothing passes any more, and neither end is told.
    is_severed: bool,
    /// What TCP has yet to deliver in each direction.
    streams: [VecDeque<(Instant, Option<Bytes>)>; 2],
    /// What has arrived in each direction, for its reader's next turn.
    arrived: [VecDeque<Option<Bytes>>; 2],
}

pub struct World {
    pub now: Instant,
    /// Towards the origin, and towards the edges.
    pub networks: [Network<Transit>; 2],
    pub blocks_udp: bool,
    pub blocks_tcp: bool,
    /// Says whether a datagram gets as far as the network, from the time, its direction and its size.
    pub udp_filter: Box<dyn FnMut(Instant, usize, usize) -> bool>,
    /// The largest packet that a datagram carrier takes.
    pub datagram_size: usize,
    /// What the origin is told that each edge offers.
    pub features: Features,
    pub hold: Duration,
    pub limits: Limits,
    /// The foreign packets that have reached the edges' side.
    pub foreign: Vec<u64>,
    /// The origin's host answers every dial with a refusal.
    pub refuses_dials: bool,
    /// How far the edges' wall clocks are ahead of `now`, which stands still while a device sleeps.
    pub slept: Duration,
    /// The most by which a timer fires late.
    pub timer_lateness: Duration,
    /// Times in which no host runs, as on a busy machine.
    pub stalls: Option<Fades>,
    /// How often a timer has woken one of the origin's links.
    pub origin_timers: usize,
    /// The present or next stall.
    stall: (Instant, Instant),
    began: Instant,
    /// Each is taken out for its turn.
    edges: Vec<Option<Box<(EdgeLink, EdgeHost)>>>,
    links: Vec<Option<Box<(OriginLink, OriginHost)>>>,
    /// What each edge has kept for its next run.
    secrets: BTreeMap<Host, Secret>,
    directory: Directory<usize>,
    connections: Vec<Connection>,
    carriers: BTreeMap<Host, usize>,
    dials: Vec<(Instant, Host, Dial)>,
    timers: Timers,
    touched: BTreeSet<Host>,
    woken: BTreeSet<Port>,
    openings: VecDeque<(Port, Opening)>,
    has_used_tcp: bool,
    rng: SmallRng,
}

impl World {
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        let now = Instant::now();
        Self {
            now,
            networks: Network::both_ways(now, conditions, seed),
            blocks_udp: false,
            blocks_tcp: false,
            udp_filter: Box::new(|_, _, _| true),
            datagram_size: 1160,
            features: Features::ALL,
            hold: Duration::from_secs(60),
            limits: Limits { message: 4 << 20, sessions: 64 },
            foreign: Vec::new(),
            refuses_dials: false,
            slept: Duration::ZERO,
            timer_lateness: Duration::from_millis(1),
            stalls: None,
            origin_timers: 0,
            stall: (now, now),
            began: now,
            secrets: BTreeMap::new(),
            edges: Vec::new(),
            links: Vec::new(),
            directory: Directory::new(now),
            connections: Vec::new(),
            carriers: BTreeMap::new(),
            dials: Vec::new(),
            timers: Timers::default(),
            touched: BTreeSet::new(),
            woken: BTreeSet::new(),
            openings: VecDeque::new(),
            has_used_tcp: false,
            rng: SmallRng::seed_from_u64(seed),
        }
    }

    pub fn add_edge(&mut self) -> usize {
        self.edges.push(None);
        self.restart_edge(self.edges.len() - 1);
        self.edges.len() - 1
    }

    pub fn edge(&mut self, edge: usize) -> &mut EdgeLink {
        self.touched.insert(Host::Edge(edge));
        &mut self.edges[edge].as_mut().unwrap().0
    }

    pub fn end(&mut self, host: Host) -> &mut dyn End {
        self.touched.insert(host);
        self.untouched(host)
    }

    fn untouched(&mut self, host: Host) -> &mut dyn End {
        match host {
            Host::Edge(edge) => &mut self.edges[edge].as_mut().unwrap().0,
            Host::Origin(link) => &mut self.links[link].as_mut().unwrap().0,
        }
    }

    pub fn poll_opening(&mut self) -> Option<(Port, Opening)> {
        self.openings.pop_front()
    }

    pub fn answer(&mut self, (host, id): Port, verdict: Result<Acceptance, Refusal>) {
        let Host::Origin(link) = host else { panic!("only an origin answers") };
        self.touched.insert(host);
        self.links[link].as_mut().unwrap().0.answer(id, verdict);
    }

    pub fn poll_woken(&mut self) -> Option<Port> {
        self.woken.pop_first()
    }

    /// Changes both directions.
    pub fn change(&mut self, change: impl Fn(&mut Conditions)) {
        self.networks.iter_mut().for_each(|network| change(&mut network.conditions));
    }

    /// Every carrier goes dead with no word to either end, as when a NAT forgets them.
    pub fn sever_carriers(&mut self) {
        self.connections.iter_mut().for_each(|connection| connection.is_severed = true);
    }

    /// The origin is killed and comes straight back. Its old sessions hear `ShuttingDown`.
    pub fn restart_origin(&mut self) {
        self.sever_carriers();
        for link in 0..self.links.len() {
            self.end_link(link, Reason::ShuttingDown);
        }
        self.directory = Directory::new(self.now);
    }

    /// The edge is killed and comes straight back. Its old ports must not be used again.
    pub fn restart_edge(&mut self, edge: usize) {
        if let Some(connection) = self.carriers.remove(&Host::Edge(edge)) {
            self.connections[connection].is_severed = true;
        }
        self.dials.retain(|&(_, dialler, _)| dialler != Host::Edge(edge));
        self.woken.retain(|&(host, _)| host != Host::Edge(edge));
        let last_run = self.secrets.get(&Host::Edge(edge)).copied();
        let link = EdgeLink::new(self.now, self.limits, last_run, self.rng.random());
        self.edges[edge] = Some(Box::new((link, EdgeHost::new(1))));
        self.touched.insert(Host::Edge(edge));
    }

    /// Runs to the next thing that happens, or to `until`. Sessions then have their turn.
    pub fn step(&mut self, until: Instant) {
        self.settle();
        if !self.woken.is_empty() || !self.openings.is_empty() {
            return;
        }
        let on_tcp = self.carriers.values().take(if self.has_used_tcp { usize::MAX } else { 0 });
        let streams = on_tcp.flat_map(|&id| &self.connections[id].streams);
        let on_streams = streams.filter_map(|stream| Some(stream.front()?.0)).min();
        let next = earliest([
            on_streams,
            self.networks[UP].next_arrival(),
            self.networks[DOWN].next_arrival(),
            self.dials.iter().map(|dial| dial.0).min(),
            self.timers.poll_next(),
        ]);
        let next = next.map(|next| self.after_stall(next));
        self.now = next.map_or(until, |next| next.min(until)).max(self.now);
        if next.is_none_or(|next| next > self.now) {
            return;
        }

        while let Some(host) = self.timers.pop_due(self.now) {
            self.origin_timers += usize::from(matches!(host, Host::Origin(_)));
            self.touched.insert(host);
        }
        self.touched.extend(self.dials.iter().filter(|dial| dial.0 <= self.now).map(|dial| dial.1));
        for direction in [UP, DOWN] {
            self.deliver_datagrams(direction);
            if on_streams.is_some() {
                self.deliver_streams(direction);
            }
        }
        self.settle();
    }

    /// The first moment from `time` on at which the hosts run.
    fn after_stall(&mut self, time: Instant) -> Instant {
        match self.stalls {
            Some(stalls) if stalls.covers(time, &mut self.stall, &mut self.rng) => self.stall.1,
            _ => time,
        }
    }

    fn settle(&mut self) {
        while let Some(host) = self.touched.pop_first() {
            let (now, next) = (self.now, self.turn(host));
            while let Some(id) = self.untouched(host).channels().poll_woken() {
                self.woken.insert((host, id));
            }
            let deadline = if let Next::At(deadline) = next { Some(deadline) } else { None };
            assert!(deadline.is_none_or(|deadline| deadline > now), "{host:?} would spin");
            self.timers.set(host, deadline, |deadline| {
                // A real timer is up to a tick late, and a nearer deadline is met by yielding.
                let is_imminent = deadline < now + Duration::from_micros(50);
                let most = if is_imminent { 0 } else { self.timer_lateness.as_micros() as u64 };
                Duration::from_micros(self.rng.random_range(0..=most))
            });
            if next == Next::Now {
                self.touched.insert(host);
            }
        }
    }

    fn turn(&mut self, host: Host) -> Next {
        match host {
            Host::Edge(edge) => {
                let mut taken = self.edges[edge].take().unwrap();
                let next = taken.1.turn(&mut taken.0, &mut Io { world: self, host, name: None });
                self.edges[edge] = Some(taken);
                next
            }
            Host::Origin(link) => self.with_link(link, |end, host, io| host.turn(end, io)),
        }
    }

    fn with_link<T>(
        &mut self,
        link: usize,
        act: impl FnOnce(&mut OriginLink, &mut OriginHost, &mut Io) -> T,
    ) -> T {
        let mut taken = self.links[link].take().unwrap();
        let mut io = Io { name: Some(taken.0.name()), world: self, host: Host::Origin(link) };
        let result = act(&mut taken.0, &mut taken.1, &mut io);
        self.links[link] = Some(taken);
        result
    }

    fn end_link(&mut self, link: usize, reason: Reason) {
        self.touched.insert(Host::Origin(link));
        self.with_link(link, |end, host, io| host.end(end, reason, io));
    }

    fn greet(&mut self, connection: usize, hello: &Hello) {
        if let Some(&link) = self.directory.abandoned(hello) {
            self.end_link(link, Reason::SessionLost);
        }
        let (now, limits, hold) = (self.now, self.limits, self.hold);
        let new_link = |_| {
            let (secret, seed) = (Secret(self.rng.random()), self.rng.random());
            Some(LinkParams { secret, seed, limits, hold })
        };
        let keep = |link| {
            self.links.push(Some(Box::new((link, OriginHost::default()))));
            self.links.len() - 1
        };
        let link =
            host::find_link(&mut self.directory, (hello, now), false, new_link, keep).unwrap();
        self.touched.insert(Host::Origin(link));
        self.connections[connection].is_listening = false;
        let greeting = (hello, self.connections[connection].carrier);
        let edge =
            EdgeInfo { address: ADDRESS, is_certified: false, max_sessions: limits.sessions };
        if self.with_link(link, |end, host, _| host.greet(end, greeting, edge, now)) {
            self.attach(Host::Origin(link), connection);
        }
    }

    fn attach(&mut self, host: Host, connection: usize) {
        self.hang_up(host);
        self.carriers.insert(host, connection);
        self.connections[connection].readers[inbound(host)] = Some(host);
    }

    fn hang_up(&mut self, host: Host) {
        self.transmit(host, None);
        if let Some(connection) = self.carriers.remove(&host) {
            self.connections[connection].readers[inbound(host)] = None;
        }
    }

    fn can_pass(&self, carrier: Carrier) -> bool {
        let is_out = self.networks.iter().any(|network| network.conditions.is_blacked_out);
        !(is_out || if carrier == Carrier::Udp { self.blocks_udp } else { self.blocks_tcp })
    }

    fn transmit(&mut self, from: Host, packet: Option<Bytes>) {
        let Some(&id) = self.carriers.get(&from) else { return };
        let (connection, direction) = (&mut self.connections[id], 1 - inbound(from));
        let network = &mut self.networks[direction];
        let size = packet.as_ref().map_or(0, Bytes::len);
        if connection.carrier == Carrier::Tcp {
            self.has_used_tcp = true;
            let resends = u32::from(self.rng.random_bool(network.conditions.loss));
            let arrival = network.pass_stream(self.now, size + TCP_OVERHEAD)
                + network.conditions.delay
                + TCP_RESEND * resends;
            connection.streams[direction].push_back((arrival, packet));
        } else if !self.blocks_udp {
            assert!(size <= self.datagram_size, "a datagram of {size} bytes does not fit");
            if (self.udp_filter)(self.now, direction, size) {
                network.send(self.now, size + UDP_OVERHEAD, Transit::Link(id, packet));
            }
        }
    }

    fn deliver_datagrams(&mut self, direction: usize) {
        while let Some(transit) = self.networks[direction].receive(self.now) {
            match transit {
                Transit::Link(id, packet) => self.deliver(id, direction, packet),
                Transit::Foreign(number) => self.foreign.push(number),
            }
        }
    }

    fn deliver_streams(&mut self, direction: usize) {
        let (now, is_out) = (self.now, !self.can_pass(Carrier::Tcp));
        for id in Vec::from_iter(self.carriers.values().copied()) {
            while let stream = &mut self.connections[id].streams[direction]
                && let Some((_, packet)) = stream.pop_front_if(|(arrival, _)| *arrival <= now)
            {
                if is_out {
                    stream.push_front((now + TCP_RESEND, packet));
                } else {
                    self.deliver(id, direction, packet);
                }
            }
        }
    }

    fn deliver(&mut self, id: usize, direction: usize, packet: Option<Bytes>) {
        let connection = &mut self.connections[id];
        match (connection.readers[direction], packet) {
            _ if connection.is_severed => {}
            (Some(host), packet) => {
                connection.arrived[direction].push_back(packet);
                self.touched.insert(host);
            }
            (None, Some(packet)) if direction == UP && connection.is_listening => {
                self.greet(
                    id,
                    &Hello { features: self.features, ..Hello::decode(&packet).unwrap() },
                );
            }
            (None, _) => {}
        }
    }
}

fn inbound(host: Host) -> usize {
    if matches!(host, Host::Origin(_)) { UP } else { DOWN }
}

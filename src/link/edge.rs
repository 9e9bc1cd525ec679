//! The edge's end of a link: it dials, greets, opens sessions, and gives up after `hold`.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use bytes::Bytes;
use web_time::Instant;

use super::{
    Announcement, Carrier, ChannelId, Channels, Command, End, Features, Hello, Limits, LinkStatus,
    Pairing, Rejection, Report, Secret,
    channel::Channel,
    channels::unavailable,
    core::{LinkCore, Role},
    dialer::{Dialer, Need},
    fallback::Fallback,
    greeting::Welcome,
    item::Item,
    path::Spacing,
};
use crate::{
    message::{Acceptance, Opening, Reason, Refusal},
    policy::{Backoff, earliest},
};

/// A turn that comes this much later than it was due shows that the device has slept.
const MIN_SLEEP: Duration = Duration::from_secs(1);
/// Over UDP a hello is repeated until it is answered, at first well within a round trip.
const HELLOS: Backoff =
    Backoff { first: Duration::from_millis(10), cap: Duration::from_millis(400) };
/// After this long without an answer, other carriers are dialled too.
const GREETING_WAIT: Duration = Duration::from_secs(2);
/// A link on demand stays up for this long after its last session, for a client that is about to
/// make its next HTTP request.
const IDLE_LINGER: Duration = Duration::from_secs(1);
/// For how long sessions connect directly after a server that is no origin has answered at the
/// game's URL, and after a failure there that may pass.
const NO_ORIGIN_TIME: Duration = Duration::from_secs(30);
const REFUSED_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct EdgeOptions {
    pub pairing: Pairing,
    /// The link is made for a session and dropped after the last, so that a phone's radio can sleep.
    pub is_on_demand: bool,
    /// The secret that [`Command::Remember`] gave before a restart.
    pub last_run: Option<Secret>,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Offline,
    Greeting { carrier: Carrier, wait_until: Option<Instant>, next: Option<Instant>, sent: u32 },
    Attached(Carrier),
}

/// How long a new session waits for a link that is down.
#[derive(Clone, Copy, Debug)]
pub struct ConnectTimeouts {
    /// While the origin's host turns dials away.
    pub refused: Duration,
    /// While nothing answers, which TCP would wait out too.
    pub silent: Duration,
}

impl Default for ConnectTimeouts {
    fn default() -> Self {
        Self { refused: Duration::from_secs(5), silent: Duration::from_secs(60) }
    }
}

/// A session that has no verdict yet.
#[derive(Debug)]
struct PendingOpen {
    item: Item,
    /// When it was made. `None` if it was sent before a sleep, which the clock may have missed.
    made_at: Option<Instant>,
    waiting_since: Instant,
}

#[derive(Debug)]
pub struct EdgeLink {
    pub connect_timeouts: ConnectTimeouts,
    options: EdgeOptions,
    core: LinkCore,
    dialer: Dialer,
    fallback: Fallback,
    stage: Stage,
    hello: Hello,
    openings: BTreeMap<ChannelId, PendingOpen>,
    /// The last dial was turned away, and not merely left unanswered.
    is_refused: bool,
    /// Until when the game's URL is taken to have no origin.
    no_origin_until: Option<Instant>,
    announcement: Option<Announcement>,
    /// Since when a link on demand has had a carrier and no session.
    idle_since: Option<Instant>,
    /// Both clocks at the last [`EdgeLink::handle_clocks`].
    last_turn: Option<(Instant, Duration)>,
    next_id: u64,
    commands: VecDeque<Command>,
}

impl EdgeLink {
    /// Makes the end of a `link://` address, which dials at once and stays up.
    pub fn new(now: Instant, limits: Limits, last_run: Option<Secret>, seed: u64) -> Self {
        Self::with_options(now, limits, EdgeOptions { last_run, ..EdgeOptions::default() }, seed)
    }

    pub fn with_options(now: Instant, limits: Limits, options: EdgeOptions, seed: u64) -> Self {
        let (channels, last_run) = (Channels::on_edge(limits), options.last_run);
        let mut edge = Self {
            options,
            core: LinkCore::new(now, Role::Edge, channels, Duration::ZERO, seed),
            dialer: Dialer::new(options.pairing, !seed),
            fallback: Fallback::new(now),
            stage: Stage::Offline,
            hello: Hello { attempt: 0, resume: None, abandon: last_run, features: Features::ALL },
            connect_timeouts: ConnectTimeouts::default(),
            openings: BTreeMap::new(),
            is_refused: false,
            no_origin_until: None,
            announcement: None,
            idle_since: None,
            last_turn: None,
            next_id: 0,
            commands: VecDeque::new(),
        };
        edge.steer(now);
        edge
    }

    /// Makes a browser's end, whose first carrier has connected. That carrier's request has opened
    /// the link's one session, which is returned too.
    pub fn in_browser(now: Instant, limits: Limits, seed: u64) -> (Self, ChannelId) {
        let options = EdgeOptions { pairing: Pairing::Browser, is_on_demand: true, last_run: None };
        let (mut edge, id) = (Self::with_options(now, limits, options, seed), ChannelId(0));
        edge.core.channels.add_opened(now, id);
        edge.core.spacing = Spacing::Paced;
        // If the carrier dies before the welcome, this is sent on a new link, and is refused there.
        let item = Item::Open(Opening::Stream, None);
        edge.openings.insert(id, PendingOpen { item, made_at: Some(now), waiting_since: now });
        edge.steer(now);
        edge.handle_connected(now, Carrier::Tcp);
        edge.commands.clear();
        (edge, id)
    }

    /// Moves the link to a last carrier that brings nothing back, and returns its hello. What the
    /// sessions have left to send follows from [`End::poll_transmit`], with no wait for a welcome.
    pub fn attach_beacon(&mut self, now: Instant) -> Option<Bytes> {
        self.hello.resume?;
        self.hello.attempt += 1;
        self.core.attach(now, Carrier::Tcp, Features::NONE);
        self.stage = Stage::Attached(Carrier::Tcp);
        Some(self.hello.encode())
    }

    /// Starts a session. It is woken for its verdict, and must be released whatever that is.
    pub fn open(&mut self, now: Instant, opening: Opening) -> ChannelId {
        self.open_for(now, opening, None)
    }

    /// As [`EdgeLink::open`], and tells the origin where the client is.
    pub fn open_for(
        &mut self,
        now: Instant,
        opening: Opening,
        client: Option<SocketAddr>,
    ) -> ChannelId {
        let opening = Item::Open(opening, client);
        let id = ChannelId(self.next_id);
        self.next_id += 1;
        self.core.channels.open(now, id, opening.clone());
        self.openings
            .insert(id, PendingOpen { item: opening, made_at: Some(now), waiting_since: now });
        self.steer(now);
        id
    }

    /// Not to be called again once it has given one.
    pub fn poll_verdict(&mut self, id: ChannelId) -> Option<Result<Acceptance, Refusal>> {
        if !self.openings.contains_key(&id) {
            return Some(Err(unavailable("the link to the origin is down")));
        }
        self.core.channels.poll_verdict(id).inspect(|_| drop(self.openings.remove(&id)))
    }

    /// A dial has its TCP connection, and goes on to the handshakes.
    pub fn handle_tcp_answered(&mut self, now: Instant) {
        self.dialer.handle_tcp_answered(now);
        self.core.handle_host_answered(now);
    }

    pub fn handle_dial_failed(&mut self, carrier: Carrier) {
        self.is_refused &= carrier != Carrier::Tcp;
        self.dialer.handle_dial_failed(carrier);
    }

    /// A TCP dial failed because something answered it, but not as an origin would.
    pub fn handle_dial_refused(&mut self, now: Instant) {
        self.handle_dial_failed(Carrier::Tcp);
        self.note_refusal(now, REFUSED_TIME);
    }

    /// A TCP dial reached a web server that knows nothing of links.
    pub fn handle_no_origin(&mut self, now: Instant) {
        self.handle_dial_failed(Carrier::Tcp);
        self.note_refusal(now, NO_ORIGIN_TIME);
    }

    /// Whether a new session should connect directly to the game's URL.
    pub fn has_no_origin(&self, now: Instant) -> bool {
        !self.is_up() && self.no_origin_until.is_some_and(|until| now < until)
    }

    /// Whether a session that waits for its verdict should connect directly instead. One whose
    /// opening has left must not, or the server could get it twice.
    pub fn should_go_direct(&self, now: Instant, id: ChannelId) -> bool {
        self.has_no_origin(now)
            && self.core.channels.get(id).is_some_and(Channel::is_unknown_to_peer)
    }

    /// What the origin last said of its UDP socket.
    pub fn announcement(&self) -> Option<&Announcement> {
        self.announcement.as_ref()
    }

    fn note_refusal(&mut self, now: Instant, lasts: Duration) {
        self.is_refused = true;
        if self.options.pairing == Pairing::Url {
            self.no_origin_until = Some(now + lasts);
            self.openings.keys().for_each(|&id| self.core.channels.wake(id));
        }
    }

    /// Finds out whether the device has slept. Call it at the start of each turn. On some systems
    /// `now` stands still in a sleep, but the `wall` clock never does.
    pub fn handle_clocks(&mut self, now: Instant, wall: Duration) {
        let Some((last, last_wall)) = self.last_turn.replace((now, wall)) else { return };
        let gap = now.saturating_duration_since(last).max(wall.saturating_sub(last_wall));
        if gap < MIN_SLEEP {
            return;
        }
        let due = self.poll_timeout().map_or(now, |due| due.min(now));
        if gap < due.saturating_duration_since(last) + MIN_SLEEP {
            return;
        }
        for (&id, opening) in &mut self.openings {
            opening.waiting_since = now;
            if !self.core.channels.get(id).is_some_and(Channel::is_unknown_to_peer) {
                opening.made_at = None;
            }
        }
        // The origin may have ended the link. An opening that went out on the old carrier would be
        // lost with it, so openings wait for a new one.
        if gap >= self.core.hold && matches!(self.stage, Stage::Attached(_)) {
            self.hang_up(now, None);
        }
        self.handle_network_change(now);
    }

    /// A dial succeeded. If this says so, its carrier replaces the present one; else drop it.
    pub fn handle_connected(&mut self, now: Instant, carrier: Carrier) -> bool {
        if !self.dialer.wants(carrier) {
            return false;
        }
        if matches!(self.need(), Need::Spare | Need::Any) {
            self.dialer.handle_failed(self.core.stalled_since().unwrap_or(now));
        }
        self.dialer.handle_adopted(now, carrier);
        self.core.detach(now);
        self.hello.attempt += 1;
        let wait_until = Some(now + GREETING_WAIT);
        self.stage = Stage::Greeting { carrier, wait_until, next: Some(now), sent: 0 };
        self.steer(now);
        true
    }

    /// The device has a new network, or has slept: checks the carrier and dials without delay.
    pub fn handle_network_change(&mut self, now: Instant) {
        self.core.ping(now);
        self.dialer.forget_failures(now);
        self.fallback = Fallback::new(now);
        self.steer(now);
    }

    /// Fails the sessions and starts over with a new link.
    pub fn give_up(&mut self, now: Instant, reason: Reason) {
        self.lose_sessions(now, reason, Duration::ZERO);
        self.hello.abandon = self.hello.resume.take().or(self.hello.abandon);
        self.hang_up(now, None);
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub fn is_up(&self) -> bool {
        self.core.stalled_since().is_none()
    }

    pub fn status(&self, now: Instant) -> LinkStatus {
        match self.core.report() {
            Some(Report { carrier, rtt, .. }) if self.is_up() => {
                LinkStatus::Up { carrier, round_trip: rtt }
            }
            _ if !self.core.channels.is_empty() && !self.has_no_origin(now) => {
                LinkStatus::Connecting
            }
            // Direct sessions may well outlive the time for which new ones are not tried on a link.
            _ if self.no_origin_until.is_some() => LinkStatus::Direct,
            _ => LinkStatus::Idle,
        }
    }

    /// Whether an origin holds sessions for this edge, so that dialling another would lose them.
    pub fn is_bound(&self) -> bool {
        self.hello.resume.is_some() && self.core.channels.len() > self.openings.len()
    }

    /// That carrier has opened a session on a link which only its own welcome will name.
    fn is_on_pages_first_carrier(&self) -> bool {
        self.options.pairing == Pairing::Browser && self.hello.attempt == 1
    }

    fn handle_welcome(&mut self, now: Instant, carrier: Carrier, welcome: Welcome) {
        if self.hello.resume != Some(welcome.secret) && !self.is_on_pages_first_carrier() {
            self.lose_sessions(now, Reason::SessionLost, welcome.memory);
            if self.options.pairing == Pairing::Url && carrier == Carrier::Udp {
                // UDP goes round any balancer, so the origin takes no session on a link that began there.
                return self.retire(now);
            }
            self.commands.push_back(Command::Remember(welcome.secret));
        }
        (self.hello.resume, self.hello.abandon) = (Some(welcome.secret), None);
        self.core.hold = welcome.hold;
        (self.is_refused, self.no_origin_until) = (false, None);
        self.core.attach(now, carrier, welcome.features.intersection(self.hello.features));
        self.stage = Stage::Attached(carrier);
    }

    /// An opening survives only if no origin can have seen it: it was never sent, or it is so
    /// recent that this origin would remember it.
    fn lose_sessions(&mut self, now: Instant, reason: Reason, memory: Duration) {
        let channels = &mut self.core.channels;
        let is_unseen = |id, opening: &PendingOpen| {
            channels.get(id).is_some_and(|channel| {
                let is_recent = channel.inbox.is_untouched()
                    && opening.made_at.is_some_and(|made| now < made + memory);
                channel.is_live() && (is_recent || channel.is_unknown_to_peer())
            })
        };
        let unseen = self.openings.iter().filter(|&(&id, opening)| is_unseen(id, opening));
        let unseen: Vec<_> = unseen.collect();
        channels.cut_all(reason);
        for (&id, opening) in unseen {
            channels.open(now, id, opening.item.clone());
        }
    }

    fn hang_up(&mut self, now: Instant, rejection: Option<Rejection>) {
        match rejection {
            Some(Rejection::Version) => self.note_refusal(now, NO_ORIGIN_TIME),
            Some(Rejection::Full) => self.note_refusal(now, REFUSED_TIME),
            None => {}
        }
        self.commands.push_back(Command::HangUp(rejection));
        self.handle_hangup(now);
    }

    /// When the oldest opening is refused. Later ones are never due sooner. While the link is up,
    /// the origin's own limits bound the wait.
    fn opening_deadline(&self) -> Option<Instant> {
        let (_, oldest) = self.openings.first_key_value()?;
        let ConnectTimeouts { refused, silent } = self.connect_timeouts;
        let since = self.core.stalled_since()?.max(oldest.waiting_since);
        since.checked_add(if self.is_refused { refused } else { silent })
    }

    fn expires_at(&self) -> Option<Instant> {
        self.hello.resume.and(self.core.expires_at())
    }

    /// Drops a link that is of no more use. The origin forgets one that has neither a session nor a carrier.
    fn retire(&mut self, now: Instant) {
        self.hello.resume = None;
        self.dialer.handle_retired();
        self.hang_up(now, None);
    }

    fn need(&self) -> Need {
        match self.stage {
            _ if self.options.is_on_demand && self.core.channels.is_empty() => Need::Nothing,
            Stage::Offline if self.no_origin_until.is_some() && !self.is_bound() => Need::Nothing,
            Stage::Greeting { .. } if self.is_on_pages_first_carrier() => Need::Nothing,
            Stage::Offline | Stage::Greeting { wait_until: None, .. } => Need::Any,
            Stage::Attached(Carrier::Udp) if self.core.channels.is_away() => Need::Spare,
            Stage::Attached(Carrier::Tcp) if self.core.channels.is_away() => Need::Any,
            Stage::Attached(carrier) | Stage::Greeting { carrier, .. } => {
                match (carrier, self.fallback.preferred()) {
                    (Carrier::Udp, Carrier::Tcp) => Need::Tcp,
                    (Carrier::Tcp, Carrier::Udp) => Need::Udp,
                    _ => Need::Nothing,
                }
            }
        }
    }

    fn steer(&mut self, now: Instant) {
        while let Some(oldest) = self.openings.first_entry()
            && self.core.channels.get(*oldest.key()).is_none_or(Channel::is_released)
        {
            oldest.remove();
        }
        let carrier = match self.stage {
            Stage::Attached(carrier) if !self.core.channels.is_away() => Some(carrier),
            _ => None,
        };
        let has_carrier = !matches!(self.stage, Stage::Offline);
        let is_idle = self.options.is_on_demand && has_carrier && self.core.channels.is_empty();
        self.idle_since = is_idle.then(|| self.idle_since.unwrap_or(now));
        self.fallback.observe(now, carrier.zip(self.core.progress()));
        self.dialer.steer(now, self.need(), !self.core.channels.is_empty(), &mut self.commands);
    }
}

impl End for EdgeLink {
    fn channels(&mut self) -> &mut Channels {
        &mut self.core.channels
    }

    fn handle_packet(&mut self, now: Instant, packet: &[u8]) {
        match self.stage {
            Stage::Offline => {}
            Stage::Attached(_) => self.core.handle_envelope(now, packet),
            Stage::Greeting { carrier, .. } => match Welcome::decode(packet) {
                Some(Ok(welcome)) => self.handle_welcome(now, carrier, welcome),
                Some(Err(rejection)) => self.hang_up(now, Some(rejection)),
                None => {
                    if let Some(announcement) = Announcement::decode(packet) {
                        self.announcement = Some(announcement);
                        self.dialer.handle_announcement(now);
                    }
                }
            },
        }
        self.steer(now);
    }

    fn handle_hangup(&mut self, now: Instant) {
        self.stage = Stage::Offline;
        self.dialer.handle_failed(now);
        self.core.detach(now);
        self.steer(now);
    }

    fn handle_timeout(&mut self, now: Instant) {
        self.core.handle_timeout(now);
        if let Stage::Greeting { wait_until, .. } = &mut self.stage {
            wait_until.take_if(|until| *until <= now);
        }
        self.no_origin_until.take_if(|until| *until <= now);
        if self.expires_at().is_some_and(|at| at <= now) {
            self.give_up(now, Reason::HoldExpired);
        }
        if self.core.channels.is_empty()
            && self.idle_since.is_some_and(|at| at + IDLE_LINGER <= now)
        {
            self.retire(now);
        }
        while self.opening_deadline().is_some_and(|at| at <= now)
            && let Some((id, _)) = self.openings.pop_first()
        {
            self.core.channels.release(id);
            self.core.channels.wake(id);
        }
        self.steer(now);
    }

    fn set_packet_size(&mut self, size: usize) {
        self.core.set_packet_size(size);
    }

    fn poll_transmit(&mut self, now: Instant) -> Option<Bytes> {
        let Stage::Greeting { carrier, next, sent, .. } = &mut self.stage else {
            return self.core.poll_transmit(now);
        };
        next.take_if(|next| *next <= now)?;
        *next = (*carrier == Carrier::Udp).then(|| now + HELLOS.ceiling(*sent));
        *sent = sent.saturating_add(1);
        Some(self.hello.encode())
    }

    fn poll_timeout(&self) -> Option<Instant> {
        let greeting = match self.stage {
            Stage::Greeting { wait_until, next, .. } => earliest([wait_until, next]),
            Stage::Offline | Stage::Attached(_) => None,
        };
        earliest([
            greeting,
            self.core.poll_timeout(),
            self.dialer.poll_timeout(),
            self.opening_deadline(),
            self.no_origin_until,
            self.idle_since.map(|since| since + IDLE_LINGER),
            self.expires_at(),
        ])
    }

    fn report(&self) -> Option<Report> {
        self.core.report()
    }
}

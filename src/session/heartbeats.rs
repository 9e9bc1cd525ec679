//! Stands in for a side that is away, so that the other's heartbeat never gives up on it.
//!
//! Heartbeats pass end to end while they can. WebSocket pings and the game's own heartbeats are
//! tracked alike, one pulse for each kind and each side that sends them.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::Session;
use crate::{
    message::{Frame, PerSide, Side},
    protocol::{Kind, Packet},
};

/// More unanswered heartbeats than any protocol lets pass before it hangs up.
const MOST_OUTSTANDING: usize = 16;
/// Two heartbeats closer than this came in a burst, and say nothing about the interval.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// A handshake may announce any interval, even one that overflows the clock.
const LONGEST_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// A client that is there answers a heartbeat sooner than this.
const ANSWER_TIME: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Heartbeats {
    pings: PerSide<Pulse>,
    game: PerSide<Pulse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Layer {
    Ping,
    Game,
}

const PULSES: [(Layer, Side); 4] = [
    (Layer::Ping, Side::Client),
    (Layer::Ping, Side::Server),
    (Layer::Game, Side::Client),
    (Layer::Game, Side::Server),
];

/// The heartbeats of one kind from one side.
#[derive(Clone, Debug)]
struct Pulse {
    /// Those on their way to the other side: what their answer will echo, and the answer to give
    /// in its place. Once that is given, or if the sidecar sent the heartbeat, the real answer is
    /// surplus.
    outstanding: VecDeque<(Bytes, Option<Vec<Frame>>)>,
    last: Instant,
    /// Whether `last` was a real one, so that the gap to the next is the sender's own.
    steady: bool,
    observed_interval: Option<Duration>,
    nudged: bool,
    /// When the oldest heartbeat that the other side has left unanswered was passed on.
    ignored_since: Option<Instant>,
}

impl Heartbeats {
    pub fn new(now: Instant) -> Self {
        let outstanding = VecDeque::new();
        let pulse = Pulse {
            outstanding,
            last: now,
            steady: true,
            observed_interval: None,
            nudged: false,
            ignored_since: None,
        };
        let both = PerSide { client: pulse.clone(), server: pulse };
        Self { pings: both.clone(), game: both }
    }

    fn pulse(&self, layer: Layer, of: Side) -> &Pulse {
        match layer {
            Layer::Ping => &self.pings[of],
            Layer::Game => &self.game[of],
        }
    }

    fn pulse_mut(&mut self, layer: Layer, of: Side) -> &mut Pulse {
        match layer {
            Layer::Ping => &mut self.pings[of],
            Layer::Game => &mut self.game[of],
        }
    }
}

impl Pulse {
    fn observe(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(self.last);
        if self.steady && gap >= SHORTEST_INTERVAL {
            self.observed_interval = Some(gap);
        }
        (self.last, self.steady, self.nudged) = (now, true, false);
    }

    fn expect(&mut self, echo: Bytes, stand_in: Option<Vec<Frame>>) {
        if self.outstanding.len() == MOST_OUTSTANDING {
            self.outstanding.pop_front();
        }
        self.outstanding.push_back((echo, stand_in));
    }

    /// Whether an answer should be passed on. It also stands for earlier heartbeats, which RFC 6455
    /// lets a peer skip.
    fn is_awaited(&mut self, echo: &[u8]) -> bool {
        let Some(at) = self.outstanding.iter().position(|(sent, _)| sent == echo) else {
            return true;
        };
        self.ignored_since = None;
        self.outstanding.drain(..=at).next_back().is_some_and(|(_, stand_in)| stand_in.is_some())
    }
}

impl Session {
    /// Hands back a ping or a pong if it should be passed on.
    pub(super) fn pass_ping(&mut self, from: Side, frame: Frame, now: Instant) -> Option<Frame> {
        let Some(heartbeats) = &mut self.heartbeats else { return Some(frame) };
        let passes = match &frame {
            Frame::Ping(payload) => {
                let payload = Bytes::copy_from_slice(payload);
                self.beat(Layer::Ping, from, payload.clone(), vec![Frame::Pong(payload)], now)
            }
            Frame::Pong(payload) => heartbeats.pings[from.other()].is_awaited(payload),
            _ => true,
        };
        passes.then_some(frame)
    }

    /// Hands back any packet that should be passed on.
    pub(super) fn pass_heartbeat(
        &mut self,
        from: Side,
        packet: Packet,
        now: Instant,
    ) -> Option<Packet> {
        let Some(heartbeats) = &mut self.heartbeats else { return Some(packet) };
        let passes = match packet.kind {
            Kind::Heartbeat => {
                let answer = self.codec.answer_heartbeat(&packet).map(|a| Frame::Data(a.message));
                self.beat(Layer::Game, from, echo_of(&packet), answer.into_iter().collect(), now)
            }
            Kind::HeartbeatAnswer => heartbeats.game[from.other()].is_awaited(&echo_of(&packet)),
            // Some protocols answer a heartbeat with an ordinary reply.
            Kind::Reply if !heartbeats.game[from.other()].outstanding.is_empty() => {
                packet.id.is_none() || heartbeats.game[from.other()].is_awaited(&echo_of(&packet))
            }
            _ => true,
        };
        passes.then_some(packet)
    }

    /// Notes a heartbeat, and says whether to pass it on. If not, it has been answered.
    fn beat(
        &mut self,
        layer: Layer,
        from: Side,
        echo: Bytes,
        answer: Vec<Frame>,
        now: Instant,
    ) -> bool {
        // A client's own answer would not be read until the verdict on its login.
        let is_unheard = from == Side::Server && self.unread && self.is_logging_in();
        let Some(heartbeats) = &mut self.heartbeats else { return true };
        let pulse = heartbeats.pulse_mut(layer, from);
        pulse.observe(now);
        if self.lanes[from.other()].away.is_some() {
            answer.into_iter().for_each(|frame| self.lanes[from].push(frame));
            return false;
        }
        if is_unheard && !answer.is_empty() {
            answer.into_iter().for_each(|frame| self.lanes[from].push(frame));
            pulse.expect(echo, None);
        } else if !answer.is_empty() {
            pulse.expect(echo, Some(answer));
            pulse.ignored_since.get_or_insert(now);
        }
        true
    }

    /// Answers the heartbeats that were on their way to a side when it went away.
    pub(super) fn answer_for(&mut self, absent: Side) {
        let Some(heartbeats) = &mut self.heartbeats else { return };
        for layer in [Layer::Ping, Layer::Game] {
            heartbeats.pulse_mut(layer, absent).steady = false;
            heartbeats.pulse_mut(layer, absent.other()).ignored_since = None;
            for (_, stand_in) in &mut heartbeats.pulse_mut(layer, absent.other()).outstanding {
                stand_in
                    .take()
                    .into_iter()
                    .flatten()
                    .for_each(|f| self.lanes[absent.other()].push(f));
            }
        }
    }

    /// A connection that takes a lost one's place owes no answers, and is owed none.
    pub(super) fn replace_heartbeats_of(&mut self, lost: Side) {
        self.answer_for(lost);
        let Some(heartbeats) = &mut self.heartbeats else { return };
        for layer in [Layer::Ping, Layer::Game] {
            heartbeats.pulse_mut(layer, lost.other()).outstanding.clear();
            let own = heartbeats.pulse_mut(layer, lost);
            own.ignored_since = None;
            own.outstanding.iter_mut().for_each(|(_, stand_in)| *stand_in = None);
        }
    }

    /// Whether the server has reason to think that the client is gone.
    pub(super) fn is_client_unresponsive(&self, now: Instant) -> bool {
        let pulses = self.heartbeats.iter().flat_map(|all| [&all.pings.server, &all.game.server]);
        pulses.filter_map(|pulse| pulse.ignored_since).any(|since| now >= since + ANSWER_TIME)
    }

    /// Sends a ping of the sidecar's own, whose pong goes no further.
    pub(super) fn ping(&mut self, to: Side, payload: Bytes) {
        let Some(heartbeats) = &mut self.heartbeats else { return };
        heartbeats.pings[to.other()].expect(payload.clone(), None);
        self.lanes[to].push(Frame::Ping(payload));
    }

    /// How often a side sends the game's heartbeat.
    pub(super) fn heartbeat_interval(&self, of: Side) -> Option<Duration> {
        // A preset declares its protocol's default, which a game may have shortened.
        let observed = self.heartbeats.as_ref()?.game[of].observed_interval;
        let interval = self.codec.heartbeat(of)?.interval.into_iter().chain(observed).min()?;
        Some(interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL))
    }

    pub(super) fn next_heartbeat(&self) -> Option<Instant> {
        self.heartbeats.as_ref()?;
        PULSES.into_iter().filter_map(|(layer, of)| self.heartbeat_due(layer, of)).min()
    }

    fn heartbeat_due(&self, layer: Layer, of: Side) -> Option<Instant> {
        let pulse = self.heartbeats.as_ref()?.pulse(layer, of);
        let away = self.lanes[of].away.is_some();
        if self.closing.is_some() || !(away || (self.linked[of] && !pulse.nudged)) {
            return None;
        }
        let interval = match layer {
            Layer::Ping => pulse.observed_interval?,
            Layer::Game => self.heartbeat_interval(of)?,
        };
        Some(pulse.last + if away { interval } else { interval + interval / 8 })
    }

    /// Sends the overdue heartbeats of a side that is away. An idle link may be down without
    /// knowing it, so an overdue heartbeat first makes it find out.
    pub(super) fn originate_heartbeats(&mut self, now: Instant) {
        for (layer, of) in PULSES {
            if self.heartbeat_due(layer, of).is_none_or(|due| due > now) {
                continue;
            }
            let Some(heartbeats) = &mut self.heartbeats else { return };
            let pulse = heartbeats.pulse_mut(layer, of);
            if self.lanes[of].away.is_none() {
                pulse.nudged = true;
                self.lanes[of].push(Frame::Nudge);
                continue;
            }
            (pulse.last, pulse.steady, pulse.nudged) = (now, false, false);
            if layer == Layer::Ping {
                self.ping(of.other(), Bytes::from_static(b"tideover"));
            } else if let Some(heartbeat) = self.codec.make_heartbeat(of) {
                if self.codec.heartbeat(of).is_some_and(|heartbeat| heartbeat.answered) {
                    pulse.expect(echo_of(&heartbeat), None);
                }
                self.lanes[of.other()].push_packet(heartbeat);
            }
        }
    }
}

fn echo_of(packet: &Packet) -> Bytes {
    packet.id.as_ref().map(|id| id.to_bytes()).unwrap_or_default()
}

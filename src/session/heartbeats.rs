//! Stands in for a side that is away, so that the other side's heartbeat never gives up on it.
//!
//! Heartbeats pass end to end while they can. WebSocket pings and the game's own heartbeats are
//! tracked alike, with one `Sender` for each of the two layers and each side.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use web_time::Instant;

use super::context::Context;
use crate::{
    message::{Frame, PerSide, Side},
    protocol::{Kind, Packet},
};

/// No protocol lets this many heartbeats go unanswered before it hangs up.
const MAX_OUTSTANDING: usize = 16;
/// Two heartbeats closer than this came in a burst, and say nothing about the interval.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// A handshake may announce any interval, even one that overflows the clock.
const MAX_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// A client that is there answers a heartbeat sooner than this.
const ANSWER_TIME: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Heartbeats {
    pings: PerSide<Sender>,
    game: PerSide<Sender>,
    /// The client's messages wait behind a login, so its answers would not be read in time.
    is_client_paused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Layer {
    Ping,
    Game,
}

const LAYERS: [Layer; 2] = [Layer::Ping, Layer::Game];

/// What becomes of a message that may be a heartbeat or the answer to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Disposition {
    Forward,
    /// The sidecar has answered it, or it answers a heartbeat that needs no answer any more.
    Absorb,
}

/// The heartbeats that one side sends in one layer.
#[derive(Clone, Debug)]
struct Sender {
    outstanding: VecDeque<Outstanding>,
    last_sent: Instant,
    /// Whether the side sent the last heartbeat itself, so that the gap to the next is its own.
    is_steady: bool,
    observed_interval: Option<Duration>,
    is_nudged: bool,
    /// When the oldest heartbeat that the other side has left unanswered was forwarded.
    ignored_since: Option<Instant>,
}

/// A heartbeat on its way to the other side.
#[derive(Clone, Debug)]
struct Outstanding {
    /// What its answer will echo.
    echo: Bytes,
    /// The answer to give in the other side's place. If that has been given, or the sidecar sent
    /// the heartbeat, there is none, and the real answer is absorbed.
    stand_in: Option<Box<Frame>>,
}

impl Heartbeats {
    pub fn new(now: Instant) -> Self {
        let sender = Sender {
            outstanding: VecDeque::new(),
            last_sent: now,
            is_steady: true,
            observed_interval: None,
            is_nudged: false,
            ignored_since: None,
        };
        let both = PerSide { client: sender.clone(), server: sender };
        Self { pings: both.clone(), game: both, is_client_paused: false }
    }

    pub fn set_client_paused(&mut self, is_paused: bool) {
        self.is_client_paused = is_paused;
    }

    pub fn handle_frame(&mut self, from: Side, frame: &Frame, cx: &mut Context) -> Disposition {
        match frame {
            Frame::Ping(payload) => {
                // The copy does not keep the whole read buffer alive.
                let payload = Bytes::copy_from_slice(payload);
                self.handle_heartbeat(
                    Layer::Ping,
                    from,
                    payload.clone(),
                    Some(Frame::Pong(payload)),
                    cx,
                )
            }
            Frame::Pong(payload) => self.pings[from.other()].handle_answer(payload),
            _ => Disposition::Forward,
        }
    }

    pub fn handle_packet(&mut self, from: Side, packet: &Packet, cx: &mut Context) -> Disposition {
        let other = &mut self.game[from.other()];
        match packet.kind {
            Kind::Heartbeat => {
                let answer = cx.codec.answer_heartbeat(packet).map(|it| Frame::Data(it.message));
                self.handle_heartbeat(Layer::Game, from, echo_of(packet), answer, cx)
            }
            Kind::HeartbeatAnswer => other.handle_answer(&echo_of(packet)),
            // Some protocols answer a heartbeat with an ordinary reply.
            Kind::Reply if packet.id.is_some() && !other.outstanding.is_empty() => {
                other.handle_answer(&echo_of(packet))
            }
            _ => Disposition::Forward,
        }
    }

    fn handle_heartbeat(
        &mut self,
        layer: Layer,
        from: Side,
        echo: Bytes,
        answer: Option<Frame>,
        cx: &mut Context,
    ) -> Disposition {
        let is_unheard = from == Side::Server && self.is_client_paused;
        let is_away = cx.sides[from.other()].is_away();
        let sender = self.sender_mut(layer, from);
        sender.observe(cx.now);
        match answer {
            Some(answer) if is_away => cx.sides[from].push(answer),
            Some(answer) if is_unheard => {
                cx.sides[from].push(answer);
                sender.expect(echo, None);
            }
            Some(answer) => {
                sender.expect(echo, Some(answer));
                sender.ignored_since.get_or_insert(cx.now);
            }
            None => {}
        }
        if is_away { Disposition::Absorb } else { Disposition::Forward }
    }

    /// Answers the heartbeats that were on their way to a side when it went away.
    pub fn handle_away(&mut self, absent: Side, cx: &mut Context) {
        for layer in LAYERS {
            self.sender_mut(layer, absent).is_steady = false;
            let present = self.sender_mut(layer, absent.other());
            present.ignored_since = None;
            for stand_in in present.outstanding.iter_mut().filter_map(|it| it.stand_in.take()) {
                cx.sides[absent.other()].push(*stand_in);
            }
        }
    }

    /// A connection that takes a lost one's place owes no answers, and is owed none.
    pub fn handle_lost(&mut self, lost: Side, cx: &mut Context) {
        self.handle_away(lost, cx);
        for layer in LAYERS {
            self.sender_mut(layer, lost.other()).outstanding.clear();
            let sender = self.sender_mut(layer, lost);
            sender.ignored_since = None;
            for heartbeat in &mut sender.outstanding {
                heartbeat.stand_in = None;
            }
        }
    }

    /// Whether the server has reason to think that the client is gone.
    pub fn is_client_unresponsive(&self, now: Instant) -> bool {
        let is_ignored = |it: &Sender| it.ignored_since.is_some_and(|at| now >= at + ANSWER_TIME);
        is_ignored(&self.pings.server) || is_ignored(&self.game.server)
    }

    /// Sends a ping of the sidecar's own, whose pong goes no further.
    pub fn ping(&mut self, to: Side, payload: &'static [u8], cx: &mut Context) {
        self.pings[to.other()].expect(Bytes::from_static(payload), None);
        cx.sides[to].push(Frame::Ping(Bytes::from_static(payload)));
    }

    /// How often a side sends the game's heartbeat.
    pub fn interval(&self, of: Side, cx: &Context) -> Option<Duration> {
        // A preset declares its protocol's default, which a game may have shortened.
        let declared = cx.codec.heartbeat(of)?.interval;
        let interval = declared.into_iter().chain(self.game[of].observed_interval).min()?;
        Some(interval.clamp(MIN_INTERVAL, MAX_INTERVAL))
    }

    pub fn deadline(&self, cx: &Context) -> Option<Instant> {
        senders().filter_map(|(layer, of)| self.due(layer, of, cx)).min()
    }

    /// Sends the overdue heartbeats of a side that is away. An idle link may be down without
    /// knowing it, so an overdue heartbeat first makes it find out.
    pub fn handle_timeout(&mut self, cx: &mut Context) {
        for (layer, of) in senders() {
            if self.due(layer, of, cx).is_none_or(|due| due > cx.now) {
                continue;
            }
            let sender = self.sender_mut(layer, of);
            sender.is_nudged = !cx.sides[of].is_away();
            if sender.is_nudged {
                cx.sides[of].push(Frame::Nudge);
                continue;
            }
            sender.last_sent = cx.now;
            sender.is_steady = false;
            if layer == Layer::Ping {
                self.ping(of.other(), b"tideover", cx);
            } else if let Some(heartbeat) = cx.codec.make_heartbeat(of) {
                if cx.codec.heartbeat(of).is_some_and(|heartbeat| heartbeat.answered) {
                    sender.expect(echo_of(&heartbeat), None);
                }
                cx.sides[of.other()].push_packet(heartbeat);
            }
        }
    }

    fn due(&self, layer: Layer, of: Side, cx: &Context) -> Option<Instant> {
        let sender = if layer == Layer::Ping { &self.pings[of] } else { &self.game[of] };
        let is_away = cx.sides[of].is_away();
        if cx.closing.has_begun() || !(is_away || (cx.linked[of] && !sender.is_nudged)) {
            return None;
        }
        let interval = match layer {
            Layer::Ping => sender.observed_interval?,
            Layer::Game => self.interval(of, cx)?,
        };
        Some(sender.last_sent + if is_away { interval } else { interval + interval / 8 })
    }

    fn sender_mut(&mut self, layer: Layer, of: Side) -> &mut Sender {
        match layer {
            Layer::Ping => &mut self.pings[of],
            Layer::Game => &mut self.game[of],
        }
    }
}

impl Sender {
    fn observe(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(self.last_sent);
        if self.is_steady && gap >= MIN_INTERVAL {
            self.observed_interval = Some(gap);
        }
        self.last_sent = now;
        self.is_steady = true;
        self.is_nudged = false;
    }

    fn expect(&mut self, echo: Bytes, stand_in: Option<Frame>) {
        if self.outstanding.len() == MAX_OUTSTANDING {
            self.outstanding.pop_front();
        }
        self.outstanding.push_back(Outstanding { echo, stand_in: stand_in.map(Box::new) });
    }

    /// An answer also stands for earlier heartbeats, which RFC 6455 lets a peer skip.
    fn handle_answer(&mut self, echo: &[u8]) -> Disposition {
        let Some(position) = self.outstanding.iter().position(|it| it.echo == echo) else {
            return Disposition::Forward;
        };
        self.ignored_since = None;
        match self.outstanding.drain(..=position).next_back().and_then(|it| it.stand_in) {
            Some(_) => Disposition::Forward,
            None => Disposition::Absorb,
        }
    }
}

fn senders() -> impl Iterator<Item = (Layer, Side)> {
    LAYERS.into_iter().flat_map(|layer| Side::BOTH.map(|side| (layer, side)))
}

fn echo_of(packet: &Packet) -> Bytes {
    packet.id.as_ref().map(|id| id.to_bytes()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::testing::context;

    #[test]
    fn a_ping_that_an_outage_catches_gets_one_pong() {
        let cx = &mut context("opaque", |_| {});
        let mut heartbeats = Heartbeats::new(cx.now);
        let (ping, pong) = (Frame::Ping("1".into()), Frame::Pong("1".into()));
        assert_eq!(heartbeats.handle_frame(Side::Server, &ping, cx), Disposition::Forward);
        assert!(heartbeats.is_client_unresponsive(cx.now + ANSWER_TIME));
        heartbeats.handle_away(Side::Client, cx);
        assert_eq!(cx.sides.server.pop(), Some(pong.clone()));
        assert_eq!(heartbeats.handle_frame(Side::Client, &pong, cx), Disposition::Absorb);
    }
}

//! The frames on their way to one side, and how far that side has got with closing.

use std::time::Duration;

use web_time::Instant;

use super::{
    packets::frames_of,
    queue::{Class, FrameQueue, Retention},
};
use crate::{
    message::{Close, Frame},
    protocol::Packet,
};

/// This is more than a transport takes in one write.
const BACKED_UP: usize = 64 * 1024;
/// A path that keeps up takes a burst within this time. One that does not is slower than the pushes.
const BEHIND_AFTER: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(super) struct SideState {
    queue: FrameQueue,
    output: Output,
    input: Input,
    /// Since when this side has been out of reach.
    away: Option<Instant>,
    /// Since when pushes have been queued without a break.
    pushes_since: Option<Instant>,
    /// The side is back, and the backlog of its outage is still leaving.
    is_catching_up: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Output {
    #[default]
    Open,
    HalfClosed,
    /// The `Close` is queued.
    Sealed,
    Closed,
    Detached,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Input {
    #[default]
    Open,
    HalfClosed,
    Ended,
    /// The connection is lost, and another may take its place.
    Detached,
}

impl SideState {
    /// Queues a frame, unless this side can take no more.
    pub fn push(&mut self, frame: Frame) {
        let class = match frame {
            Frame::Ping(_) | Frame::Pong(_) => self.heartbeat_class(),
            Frame::Terms(_) => Class::Urgent,
            _ => Class::Ordinary,
        };
        self.output = match (self.output, &frame) {
            (Output::Open | Output::HalfClosed, Frame::Close(_)) => Output::Sealed,
            (Output::Open, Frame::HalfClose) => Output::HalfClosed,
            (Output::Open, _) => Output::Open,
            _ => return,
        };
        self.queue.push(class, [frame]);
    }

    pub fn push_packet(&mut self, packet: Packet) {
        if !self.is_open() {
            return;
        }
        if packet.attachments.is_empty() {
            self.queue.push(Class::Ordinary, [Frame::Data(packet.message)]);
        } else {
            self.queue.push(Class::Ordinary, frames_of(packet));
        }
    }

    /// Queues one of the game's heartbeats, or the answer to one.
    pub fn push_heartbeat(&mut self, packet: Packet) {
        if self.is_open() {
            self.queue.push(self.heartbeat_class(), frames_of(packet));
        }
    }

    /// Queues a push with its attachments.
    pub fn push_lasting(
        &mut self,
        frames: impl IntoIterator<Item = Frame>,
        retention: Retention,
        now: Instant,
    ) {
        if !self.is_open() {
            return;
        }
        // Thinning can empty the queue too.
        if self.queue.is_empty() {
            self.pushes_since = None;
            self.queue.stop_thinning();
        }
        if self.is_behind(now) {
            self.queue.start_thinning();
        }
        self.pushes_since.get_or_insert(now);
        self.queue.push(Class::Push(retention), frames);
    }

    /// Behind an outage's backlog, a heartbeat would arrive after its sender had given up.
    fn heartbeat_class(&self) -> Class {
        if self.is_catching_up { Class::Urgent } else { Class::Ordinary }
    }

    pub fn pop(&mut self) -> Option<Frame> {
        let frame = self.queue.pop()?;
        if matches!(frame, Frame::Close(_)) {
            self.output = Output::Closed;
        }
        if self.queue.is_empty() {
            self.pushes_since = None;
        }
        self.is_catching_up &= self.is_backed_up();
        Some(frame)
    }

    pub fn frames(&self) -> impl Iterator<Item = &Frame> {
        self.queue.frames()
    }

    pub fn input(&self) -> Input {
        self.input
    }

    pub fn half_close_input(&mut self) {
        self.input = Input::HalfClosed;
    }

    pub fn end_input(&mut self) {
        self.input = Input::Ended;
    }

    /// Whether anything more is expected from this side.
    pub fn is_listening(&self) -> bool {
        matches!(self.input, Input::Open | Input::HalfClosed)
    }

    pub fn away_since(&self) -> Option<Instant> {
        self.away
    }

    pub fn is_away(&self) -> bool {
        self.away.is_some()
    }

    pub fn go_away(&mut self, now: Instant) {
        self.away.get_or_insert(now);
        self.queue.start_thinning();
    }

    /// Ends an outage. What is queued now is its backlog.
    pub fn come_back(&mut self) {
        self.away = None;
        self.is_catching_up = self.is_backed_up();
    }

    /// Whether the side is away, or has yet to take the backlog of its outage.
    pub fn has_outage_backlog(&self) -> bool {
        self.away.is_some() || self.is_catching_up
    }

    /// Whether the side is away, or takes pushes more slowly than they come.
    pub fn is_behind(&self, now: Instant) -> bool {
        self.away.is_some() || self.pushes_since.is_some_and(|since| now >= since + BEHIND_AFTER)
    }

    /// Whether a message that is queued now can still reach this side.
    pub fn is_open(&self) -> bool {
        self.output == Output::Open
    }

    /// Drops what is queued for a side that is dead. Only the `Close` is left for its transport.
    pub fn abort(&mut self, close: Close) {
        if self.output == Output::Detached {
            self.output = Output::Closed;
        } else if self.output != Output::Closed {
            *self = SideState { input: self.input, ..SideState::default() };
            self.push(Frame::Close(close));
        }
    }

    /// Empties the queue of a lost connection, and hands back what was queued.
    pub fn detach(&mut self, now: Instant) -> FrameQueue {
        let detached = SideState {
            output: Output::Detached,
            input: Input::Detached,
            away: Some(now),
            ..SideState::default()
        };
        std::mem::replace(self, detached).queue
    }

    pub fn reattach(&mut self) {
        *self = SideState::default();
    }

    /// Whether its transport is taking frames more slowly than they come.
    pub fn is_backed_up(&self) -> bool {
        self.queue.bytes() >= BACKED_UP
    }

    pub fn bytes(&self) -> usize {
        self.queue.bytes()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn is_sealed(&self) -> bool {
        matches!(self.output, Output::Sealed | Output::Closed)
    }

    pub fn is_closed(&self) -> bool {
        self.output == Output::Closed
    }

    /// Whether a `Close` has passed in both directions.
    pub fn is_done(&self) -> bool {
        self.is_closed() && self.input == Input::Ended
    }
}

//! The frames on their way to one side, and how far that side has got with closing.

use std::{collections::VecDeque, iter, time::Instant};

use crate::{
    message::{Close, Frame},
    protocol::Packet,
};

/// What a queued item costs besides its payload, so that empty ones count against a limit too.
pub(super) const ITEM_OVERHEAD: usize = 64;
/// More than a transport takes in one write.
const BACKED_UP: usize = 64 * 1024;
/// A drained queue with more room than this gives its memory back.
pub(super) const IDLE_CAPACITY: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Lane {
    frames: VecDeque<(Frame, Lifetime)>,
    bytes: usize,
    output: Output,
    pub input: Input,
    /// Since when this side has been out of reach.
    pub away: Option<Instant>,
}

/// Whether a frame is still good for another connection of the same player.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lifetime {
    Connection,
    Session,
    /// Only together with the frame before it.
    Attachment,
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

impl Lane {
    /// Queues a frame, unless this side can take no more.
    pub fn push(&mut self, frame: Frame) {
        self.push_for(Lifetime::Connection, frame);
    }

    /// Queues a push, with its attachments, that [`Lane::detach`] gives back if it has not left.
    pub fn push_lasting(&mut self, frames: impl IntoIterator<Item = Frame>) {
        let lifetimes = iter::once(Lifetime::Session).chain(iter::repeat(Lifetime::Attachment));
        lifetimes.zip(frames).for_each(|(lifetime, frame)| self.push_for(lifetime, frame));
    }

    fn push_for(&mut self, lifetime: Lifetime, frame: Frame) {
        self.output = match (self.output, &frame) {
            (Output::Open | Output::HalfClosed, Frame::Close(_)) => Output::Sealed,
            (Output::Open, Frame::HalfClose) => Output::HalfClosed,
            (Output::Open, _) => Output::Open,
            _ => return,
        };
        self.bytes += frame.payload_len() + ITEM_OVERHEAD;
        self.frames.push_back((frame, lifetime));
    }

    pub fn push_packet(&mut self, packet: Packet) {
        frames_of(packet).for_each(|frame| self.push(frame));
    }

    pub fn pop(&mut self) -> Option<Frame> {
        let (frame, _) = self.frames.pop_front()?;
        self.bytes -= frame.payload_len() + ITEM_OVERHEAD;
        if matches!(frame, Frame::Close(_)) {
            self.output = Output::Closed;
        }
        release_if_drained(&mut self.frames);
        Some(frame)
    }

    pub fn frames(&self) -> impl Iterator<Item = &Frame> {
        self.frames.iter().map(|(frame, _)| frame)
    }

    /// For a side that is dead: only the `Close` is left to hand to its transport.
    pub fn abort(&mut self, close: Close) {
        if self.output == Output::Detached {
            self.output = Output::Closed;
        } else if self.output != Output::Closed {
            *self = Lane { input: self.input, ..Lane::default() };
            self.push(Frame::Close(close));
        }
    }

    /// Empties the lane of a lost connection, and hands back the pushes that were wholly unsent.
    pub fn detach(&mut self, now: Instant) -> Vec<Vec<Frame>> {
        let detached = Lane {
            output: Output::Detached,
            input: Input::Detached,
            away: Some(now),
            ..Lane::default()
        };
        let mut pushes = Vec::<Vec<Frame>>::new();
        for (frame, lifetime) in std::mem::replace(self, detached).frames {
            match (lifetime, pushes.last_mut()) {
                (Lifetime::Session, _) => pushes.push(vec![frame]),
                (Lifetime::Attachment, Some(push)) => push.push(frame),
                (Lifetime::Attachment | Lifetime::Connection, _) => {}
            }
        }
        pushes
    }

    pub fn reattach(&mut self) {
        *self = Lane::default();
    }

    /// Whether its transport is taking frames more slowly than they come.
    pub fn is_backed_up(&self) -> bool {
        self.bytes >= BACKED_UP
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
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

pub(super) fn release_if_drained<T>(queue: &mut VecDeque<T>) {
    if queue.is_empty() && queue.capacity() > IDLE_CAPACITY {
        *queue = VecDeque::new();
    }
}

pub(super) fn frames_of(packet: Packet) -> impl Iterator<Item = Frame> {
    iter::once(packet.message).chain(packet.attachments).map(Frame::Data)
}

pub(super) fn frames_len(frames: &[Frame]) -> usize {
    frames.iter().map(|frame| frame.payload_len() + ITEM_OVERHEAD).sum()
}

pub(super) fn packet_len(packet: &Packet) -> usize {
    let messages = iter::once(&packet.message).chain(&packet.attachments);
    messages.map(|message| message.bytes.len() + ITEM_OVERHEAD).sum()
}

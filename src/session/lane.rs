//! The frames on their way to one side, and how far that side has got with closing.

use std::{collections::VecDeque, time::Instant};

use crate::{
    message::{Close, Frame},
    protocol::Packet,
};

/// What a queued item costs besides its payload, so that empty ones count against a limit too.
pub(super) const ITEM_OVERHEAD: usize = 64;
/// A drained queue with more room than this gives its memory back.
const IDLE_CAPACITY: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Lane {
    frames: VecDeque<Frame>,
    bytes: usize,
    output: Output,
    pub input: Input,
    /// Since when this side has been out of reach.
    pub away: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Output {
    #[default]
    Open,
    HalfClosed,
    /// The `Close` is queued.
    Sealed,
    Closed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Input {
    #[default]
    Open,
    HalfClosed,
    Ended,
}

impl Lane {
    /// Queues a frame, unless this side can take no more.
    pub fn push(&mut self, frame: Frame) {
        self.output = match (self.output, &frame) {
            (Output::Open | Output::HalfClosed, Frame::Close(_)) => Output::Sealed,
            (Output::Open, Frame::HalfClose) => Output::HalfClosed,
            (Output::Open, _) => Output::Open,
            _ => return,
        };
        self.bytes += frame.payload_len() + ITEM_OVERHEAD;
        self.frames.push_back(frame);
    }

    pub fn push_packet(&mut self, packet: Packet) {
        self.push(Frame::Data(packet.message));
        packet.attachments.into_iter().for_each(|message| self.push(Frame::Data(message)));
    }

    pub fn pop(&mut self) -> Option<Frame> {
        let frame = self.frames.pop_front()?;
        self.bytes -= frame.payload_len() + ITEM_OVERHEAD;
        if matches!(frame, Frame::Close(_)) {
            self.output = Output::Closed;
        }
        release_if_drained(&mut self.frames);
        Some(frame)
    }

    /// For a side that is dead: only the `Close` is left to hand to its transport.
    pub fn abort(&mut self, close: Close) {
        if self.output != Output::Closed {
            *self = Lane { input: self.input, ..Lane::default() };
            self.push(Frame::Close(close));
        }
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

    /// Whether a `Close` has passed in both directions.
    pub fn is_done(&self) -> bool {
        self.output == Output::Closed && self.input == Input::Ended
    }
}

pub(super) fn release_if_drained<T>(queue: &mut VecDeque<T>) {
    if queue.is_empty() && queue.capacity() > IDLE_CAPACITY {
        *queue = VecDeque::new();
    }
}

pub(super) fn packet_len(packet: &Packet) -> usize {
    let messages = std::iter::once(&packet.message).chain(&packet.attachments);
    messages.map(|message| message.bytes.len() + ITEM_OVERHEAD).sum()
}

//! A WebSocket or a TCP connection: ordered and reliable until it is dropped or goes silent.

use std::{
    cell::RefCell,
    collections::VecDeque,
    rc::Rc,
    time::{Duration, Instant},
};

use tideover::message::{Close, Frame, Message, PerSide, Side};

use super::alarm::Alarm;

const DELAY: Duration = Duration::from_millis(5);
/// Then the kernel gives up on a silent connection.
const MAX_UNACKED_TIME: Duration = Duration::from_secs(30);
/// Frames that the kernel would take before a writer has to wait.
const CAPACITY: usize = 16;

struct Wire {
    ends: PerSide<End>,
    opened: Instant,
    is_stream: bool,
    is_silent: bool,
    is_accepted: bool,
}

#[derive(Default)]
struct End {
    arriving: VecDeque<(Instant, Frame)>,
    alarm: Alarm,
    is_dropped: bool,
    /// It has ended its stream, so the other end learns of a drop only by writing.
    is_shut: bool,
}

/// One end. Dropping it ends the connection with no close frame.
pub struct Plug(Rc<RefCell<Wire>>, Side);

impl Plug {
    /// The end that dialled, and the other.
    pub fn pair(is_stream: bool, opened: Instant) -> (Self, Self) {
        let ends = PerSide::default();
        let wire = Wire { ends, opened, is_stream, is_silent: false, is_accepted: false };
        let wire = Rc::new(RefCell::new(wire));
        (Self(wire.clone(), Side::Client), Self(wire, Side::Server))
    }

    /// From now on, news and room to write ring this alarm.
    pub fn wakes(&self, alarm: &Alarm) {
        let mut wire = self.0.borrow_mut();
        alarm.set(wire.opened);
        wire.ends[self.1].alarm = alarm.clone();
    }

    pub fn accept(&self) {
        self.0.borrow_mut().is_accepted = true;
    }

    pub fn is_accepted(&self) -> bool {
        self.0.borrow().is_accepted
    }

    /// Nothing passes any more, and neither end is told.
    pub fn go_silent(&self) {
        let mut wire = self.0.borrow_mut();
        wire.is_silent = true;
        Side::BOTH.into_iter().for_each(|side| wire.ends[side].arriving.clear());
    }

    pub fn is_ready(&self) -> bool {
        let far = &self.0.borrow().ends[self.1.other()];
        far.is_dropped || far.arriving.len() < CAPACITY
    }

    pub fn send(&self, now: Instant, frame: Frame) {
        let wire = &mut *self.0.borrow_mut();
        match frame {
            _ if wire.is_silent && wire.ends[self.1].arriving.is_empty() => {
                wire.carry(self.1, Frame::Close(Close::Abrupt), now + MAX_UNACKED_TIME);
            }
            _ if wire.is_silent => {}
            Frame::Nudge | Frame::Terms(_) | Frame::Close(Close::Abrupt) => {}
            frame if !wire.is_stream => wire.carry(self.1.other(), frame, now),
            Frame::Close(_) | Frame::HalfClose => {
                if !std::mem::replace(&mut wire.ends[self.1].is_shut, true) {
                    wire.carry(self.1.other(), Frame::HalfClose, now);
                }
            }
            Frame::Data(_) if wire.ends[self.1.other()].is_dropped => {
                wire.ends[self.1.other()].is_shut = false;
                wire.ends[self.1].alarm.set(now);
            }
            // A stream keeps no bounds between messages.
            Frame::Data(Message { mut bytes, .. }) => {
                let head = bytes.len().is_multiple_of(4).then(|| bytes.split_to(bytes.len() / 2));
                for chunk in head.into_iter().chain([bytes]) {
                    wire.carry(self.1.other(), Frame::Data(Message::binary(chunk)), now);
                }
            }
            Frame::Ping(_) | Frame::Pong(_) => panic!("a stream has no pings"),
        }
    }

    pub fn receive(&self, now: Instant) -> Option<Frame> {
        let wire = &mut *self.0.borrow_mut();
        let (far, queued) = (&wire.ends[self.1.other()], wire.ends[self.1].arriving.len());
        if queued == 0 {
            let is_reset = far.is_dropped && !far.is_shut && !wire.is_silent;
            return is_reset.then_some(Frame::Close(Close::Abrupt));
        }
        let (_, frame) = wire.ends[self.1].arriving.pop_front_if(|(arrival, _)| *arrival <= now)?;
        if queued == CAPACITY {
            wire.ends[self.1.other()].alarm.set(now);
        }
        Some(frame)
    }

    /// Sets the alarm for a frame that is still on its way.
    pub fn await_next(&self, now: Instant) {
        let End { arriving, alarm, .. } = &self.0.borrow().ends[self.1];
        alarm.set(arriving.iter().map(|(arrival, _)| *arrival).find(|arrival| *arrival > now));
    }
}

impl Wire {
    fn carry(&mut self, to: Side, frame: Frame, now: Instant) {
        self.ends[to].arriving.push_back((now + DELAY, frame));
        self.ends[to].alarm.set(now + DELAY);
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        let mut wire = self.0.borrow_mut();
        wire.ends[self.1] =
            End { is_dropped: true, is_shut: wire.ends[self.1].is_shut, ..End::default() };
        wire.ends[self.1.other()].alarm.set(wire.opened);
    }
}

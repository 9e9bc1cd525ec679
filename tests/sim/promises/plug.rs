//! A WebSocket: ordered and reliable until it is dropped or goes silent.

use std::{
    cell::RefCell,
    collections::VecDeque,
    rc::Rc,
    time::{Duration, Instant},
};

use tideover::message::{Close, Frame, PerSide, Side};

const DELAY: Duration = Duration::from_millis(5);
/// Frames that the kernel would take before a writer has to wait.
const CAPACITY: usize = 16;

#[derive(Default)]
struct Wire {
    /// By the side that reads them.
    frames: PerSide<VecDeque<(Instant, Frame)>>,
    dropped: PerSide<bool>,
    is_silent: bool,
    is_accepted: bool,
}

/// One end. Dropping it ends the connection with no close frame.
pub struct Plug(Rc<RefCell<Wire>>, Side);

impl Plug {
    /// The end that dialled, and the other.
    pub fn pair() -> (Self, Self) {
        let wire = Rc::<RefCell<Wire>>::default();
        (Self(wire.clone(), Side::Client), Self(wire, Side::Server))
    }

    pub fn accept(&self) {
        self.0.borrow_mut().is_accepted = true;
    }

    pub fn is_accepted(&self) -> bool {
        self.0.borrow().is_accepted
    }

    /// Nothing passes any more, and neither end is told.
    pub fn silence(&self) {
        let mut wire = self.0.borrow_mut();
        (wire.is_silent, wire.frames) = (true, PerSide::default());
    }

    pub fn is_ready(&self) -> bool {
        let wire = self.0.borrow();
        wire.dropped[self.1.other()] || wire.frames[self.1.other()].len() < CAPACITY
    }

    pub fn send(&self, now: Instant, frame: Frame) {
        let mut wire = self.0.borrow_mut();
        if !wire.is_silent && frame != Frame::Nudge {
            wire.frames[self.1.other()].push_back((now + DELAY, frame));
        }
    }

    pub fn receive(&self, now: Instant) -> Option<Frame> {
        let next = self.has_news(now).then(|| self.0.borrow_mut().frames[self.1].pop_front())?;
        Some(next.map_or(Frame::Close(Close::Abrupt), |(_, frame)| frame))
    }

    pub fn has_news(&self, now: Instant) -> bool {
        let wire = self.0.borrow();
        let is_over = wire.dropped[self.1.other()] && !wire.is_silent;
        wire.frames[self.1].front().map_or(is_over, |(arrival, _)| *arrival <= now)
    }

    /// When a frame that is still on its way arrives, at either end.
    pub fn next_arrival(&self, now: Instant) -> Option<Instant> {
        let wire = self.0.borrow();
        let arrivals = Side::BOTH.map(|side| wire.frames[side].iter().find(|it| it.0 > now));
        arrivals.into_iter().flatten().map(|it| it.0).min()
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.0.borrow_mut().dropped[self.1] = true;
    }
}

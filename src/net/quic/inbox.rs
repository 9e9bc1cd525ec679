//! The packets that an endpoint has read for one connection.

use std::{
    collections::VecDeque,
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use quinn_proto::ConnectionEvent;

/// The link's largest window, in full packets. Further packets are dropped.
const CAPACITY: usize = 4096;
/// An empty queue with more room than this gives its memory back.
const IDLE_CAPACITY: usize = 8;

#[derive(Default)]
pub struct Inbox(Mutex<State>);

#[derive(Default)]
struct State {
    packets: VecDeque<ConnectionEvent>,
    waker: Option<Waker>,
    is_closed: bool,
}

impl Inbox {
    pub fn push(&self, packet: ConnectionEvent) {
        let mut state = self.0.lock();
        if state.packets.len() < CAPACITY {
            state.packets.push_back(packet);
        }
        state.wake();
    }

    /// No more packets will come, since the socket has failed or been handed over.
    pub fn close(&self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        state.wake();
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().is_closed
    }

    /// `None` once it is closed and empty.
    pub fn poll_pop(&self, cx: &Context<'_>) -> Poll<Option<ConnectionEvent>> {
        let mut state = self.0.lock();
        let packet = state.packets.pop_front();
        if packet.is_some() || state.is_closed {
            return Poll::Ready(packet);
        }
        state.packets.shrink_to(IDLE_CAPACITY);
        state.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        Poll::Pending
    }
}

impl State {
    fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.wake_by_ref();
        }
    }
}

//! A link's end, shared between its task and its sessions.
//!
//! A session calls the machine under a short lock. So a frame stays with the session until the
//! machine itself has room, and no queue stands between them.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use parking_lot::Mutex;

use crate::{
    link::{ChannelId, End},
    message::{Frame, Message, PeerEvent},
    net::Peer,
};

pub struct Shared<E>(Mutex<State<E>>);

struct State<E> {
    end: E,
    task: Option<Waker>,
    sessions: BTreeMap<ChannelId, [Option<Waker>; 2]>,
}

/// A session may read and write from different tasks.
#[derive(Clone, Copy)]
pub enum Interest {
    Reading,
    Writing,
}

impl<E: End> Shared<E> {
    pub fn new(end: E) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { end, task: None, sessions: BTreeMap::new() })))
    }

    /// For the link's task: acts on the machine, and wakes the sessions that this concerns.
    pub fn update_in_task<T>(&self, act: impl FnOnce(&mut E) -> T) -> T {
        let state = &mut *self.0.lock();
        let result = act(&mut state.end);
        while let Some(id) = state.end.channels().poll_woken() {
            state.sessions.get(&id).into_iter().flatten().flatten().for_each(Waker::wake_by_ref);
        }
        result
    }

    /// For anyone else: acts on the machine, and wakes the link's task.
    pub fn update<T>(&self, act: impl FnOnce(&mut E) -> T) -> T {
        let state = &mut *self.0.lock();
        state.task.iter().for_each(Waker::wake_by_ref);
        act(&mut state.end)
    }

    /// Makes the calling task the one that [`Shared::update`] wakes.
    pub async fn adopt_task(&self) {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        self.0.lock().task = Some(waker);
    }
}

/// A session's hold on its channel. Dropping it releases the channel.
pub struct Channel<E: End> {
    pub link: Arc<Shared<E>>,
    pub id: ChannelId,
}

impl<E: End> Channel<E> {
    /// Asks the machine for something, and if it has none, waits to be woken.
    pub fn poll<T>(
        &self,
        cx: &Context<'_>,
        interest: Interest,
        ask: impl FnOnce(&mut E) -> Option<T>,
    ) -> Poll<T> {
        let state = &mut *self.link.0.lock();
        let traffic = state.end.channels().traffic();
        let answer = ask(&mut state.end);
        // Reading can earn the peer credit, or find a fault that it must be told of.
        if state.end.channels().traffic() > traffic {
            state.task.iter().for_each(Waker::wake_by_ref);
        }
        if answer.is_none() {
            let slot = &mut state.sessions.entry(self.id).or_default()[interest as usize];
            slot.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        }
        answer.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<E: End + Send> Peer for Channel<E> {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        self.poll(cx, Interest::Reading, |end| end.channels().poll_event(self.id, reading))
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, Interest::Writing, |end| end.channels().poll_room(self.id).then_some(()))
    }

    fn send(&mut self, frame: Frame) {
        self.link.update(|end| end.channels().send(Instant::now(), self.id, frame));
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, Interest::Writing, |end| end.channels().is_flushed(self.id).then_some(()))
    }

    /// All of a link's sessions belong to one proxy, and so share the limit.
    fn set_message_limit(&mut self, limit: usize) {
        self.link.0.lock().end.channels().limits.message = limit;
    }

    fn has_unconfirmed(&self) -> bool {
        self.link.0.lock().end.channels().has_unconfirmed(self.id)
    }

    fn take_unconfirmed(&mut self) -> Vec<Message> {
        self.link.0.lock().end.channels().take_unconfirmed(self.id)
    }

    fn is_channel(&self) -> bool {
        true
    }

    fn buffered_bytes(&self) -> usize {
        self.link.0.lock().end.channels().buffered_bytes(self.id)
    }
}

impl<E: End> Drop for Channel<E> {
    fn drop(&mut self) {
        self.link.0.lock().sessions.remove(&self.id);
        self.link.update(|end| end.channels().release(self.id));
    }
}

//! What one client connection has shown of whether its replies arrived.

use std::{collections::VecDeque, time::Instant};

use parking_lot::Mutex;

use super::history::{Delivery, Entry};
use crate::{message::CLIENT_TIMEOUT, rules::ConnectionEnd};

/// Past this many, the oldest reply counts as delivered whatever becomes of the connection.
const MAX_UNCONFIRMED: usize = 16;
/// What an entry takes, with the names in it.
const ENTRY_BYTES: usize = 512;

#[derive(Debug, Default)]
pub(super) struct Connection(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The client has shown that it has the replies which were sent up to this time.
    confirmed_until: Option<Instant>,
    end: Option<(ConnectionEnd, Instant)>,
    /// The client's link is down, so replies wait.
    is_away: bool,
    /// The entries in the history whose replies may yet turn out lost, oldest first.
    unconfirmed: VecDeque<(Instant, Box<Entry>)>,
}

impl Connection {
    pub fn confirm_until(&self, time: Instant) {
        let mut state = self.0.lock();
        state.confirmed_until = Some(time);
        while state.unconfirmed.pop_front_if(|(sent, _)| *sent <= time).is_some() {}
    }

    pub fn set_away(&self, is_away: bool) {
        self.0.lock().is_away = is_away;
    }

    /// Only the first end counts.
    pub fn end(&self, end: ConnectionEnd, now: Instant) {
        let mut state = self.0.lock();
        state.end.get_or_insert((end, now));
        let unconfirmed = std::mem::take(&mut state.unconfirmed);
        drop(state);
        if end == ConnectionEnd::Failed {
            for (_, mut entry) in unconfirmed {
                entry.row.delivery = Delivery::Unconfirmed;
                entry.save();
            }
        }
    }

    /// What becomes of a reply that is sent now, to a request that was received at `asked`.
    pub fn delivery(&self, asked: Instant, now: Instant) -> Delivery {
        let state = self.0.lock();
        if state.end.is_some() {
            Delivery::ClientGone
        } else if state.is_away || now >= asked + CLIENT_TIMEOUT {
            Delivery::Late
        } else {
            Delivery::Delivered
        }
    }

    /// Corrects the entry if the connection fails before the client has confirmed its reply.
    pub fn await_confirmation(&self, entry: Box<Entry>, now: Instant) {
        let mut state = self.0.lock();
        if state.unconfirmed.len() == MAX_UNCONFIRMED {
            state.unconfirmed.pop_front();
        }
        state.unconfirmed.push_back((now, entry));
    }

    /// Whether the client probably lacks a reply that was sent at `sent`, so that an equal request
    /// is its retry. `dedup` judges in the same way.
    pub fn may_have_lost(&self, sent: Instant, now: Instant) -> bool {
        let state = self.0.lock();
        match state.end {
            _ if state.confirmed_until.is_some_and(|time| sent <= time) => false,
            Some((ConnectionEnd::Failed, _)) => true,
            Some((ConnectionEnd::Orderly, ended)) => {
                ended < sent || (ended >= sent + CLIENT_TIMEOUT && now < ended + CLIENT_TIMEOUT)
            }
            None => now >= sent + CLIENT_TIMEOUT,
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.0.lock().unconfirmed.len() * ENTRY_BYTES
    }
}

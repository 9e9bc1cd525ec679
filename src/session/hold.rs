//! Solo hold: keeps the server's connection for a client that dropped, and gives it to the same
//! player's next connection.

mod rejoin;
mod seat;

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{
    Action, Rules, Session,
    lane::{Input, frames_of},
    queue::{Class, FrameQueue},
};
use crate::{
    message::{Digest, Opening, Outcome, Reason, Side},
    policy::earliest,
    protocol::Packet,
    rules::ConnectionEnd,
};

/// How long a client has to show that it is still there. It allows for a resend or two on a poor
/// network, and a returning player waits this long.
const CHALLENGE_WAIT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) struct Hold {
    /// What the client connected to.
    place: Digest,
    state: State,
    /// When a client that has not answered a challenge counts as gone.
    challenge_ends: Option<Instant>,
    /// The steps of the script that the present client has yet to repeat.
    unplayed: Vec<usize>,
    pushes: FrameQueue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The login that will name the player has not come yet.
    Anonymous,
    /// It has, and waits while the driver looks for that player's held session.
    Seeking,
    Attached,
    Detached {
        until: Instant,
    },
    Rejoining {
        until: Instant,
    },
}

impl Hold {
    pub fn new(rules: &Rules, opening: &Opening) -> Self {
        let anonymous = rules.names_player_in_login();
        Self {
            place: rules.place(opening),
            state: if anonymous { State::Anonymous } else { State::Attached },
            challenge_ends: None,
            unplayed: Vec::new(),
            pushes: FrameQueue::default(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let until = match self.state {
            State::Detached { until } | State::Rejoining { until } => Some(until),
            State::Anonymous | State::Seeking | State::Attached => None,
        };
        earliest([until, self.challenge_ends])
    }

    pub fn bytes(&self) -> usize {
        self.pushes.bytes()
    }

    pub fn is_seeking(&self) -> bool {
        self.state == State::Seeking
    }

    pub fn keeps_pushes(&self) -> bool {
        matches!(self.state, State::Detached { .. } | State::Rejoining { .. })
    }
}

impl Session {
    pub(super) fn announce_seat(&mut self) {
        let Some(hold) = &self.hold else { return };
        let seat = self.player_id.map(|player| Digest::of([player, hold.place]));
        self.actions.push_back(Action::Seated(seat));
    }

    fn may_hold(&self) -> bool {
        let whole = self.script.as_ref().is_some_and(|script| script.is_whole());
        self.hold.is_some()
            && self.player_id.is_some()
            && whole
            && !self.said_goodbye
            && self.closing.is_none()
            && self.lanes.server.input != Input::HalfClosed
    }

    /// Lets go of a client that dropped, and says whether the session stays for its return.
    pub(super) fn hold_for_client(&mut self, now: Instant) -> bool {
        let held = self.may_hold();
        let Some(hold) = self.hold.as_mut().filter(|_| held) else { return false };
        hold.state = State::Detached { until: now + self.rules.hold };
        hold.pushes.start_thinning();
        let mut lost = Vec::new();
        for (class, frames) in self.lanes.client.detach(now).into_messages() {
            match class {
                Class::Push(_) => hold.pushes.push(class, frames),
                Class::Ordinary | Class::Urgent => lost.extend(frames),
            }
        }
        let was_challenged = hold.challenge_ends.take().is_some();
        self.withhold_replies(lost);
        self.connection += 1;
        self.update_deliveries(now, |it| it.connection_ended(ConnectionEnd::Failed, now));
        self.batches = Default::default();
        self.order.iter_mut().for_each(|order| order.forget_client());
        self.discard_unread();
        self.replace_heartbeats_of(Side::Client);
        self.actions.push_back(Action::Drop(Side::Client));
        self.actions.extend(was_challenged.then_some(Action::Challenged { vacant: true }));
        true
    }

    /// Keeps a push for the client's return. With no room left the session ends: a gap would be
    /// worse than a new login.
    pub(super) fn hold_push(&mut self, push: Packet, now: Instant) {
        let class = Class::Push(self.retention_of(&push));
        let Some(hold) = &mut self.hold else { return };
        hold.pushes.push(class, frames_of(push));
        if hold.bytes() > self.rules.limits.outage_buffer() {
            self.end(Reason::Overloaded, now);
        }
    }

    /// Asks whether another connection of this player may take the session over. The answer is an
    /// [`Action::Challenged`]: yes if the client is gone, or stays silent when it should not.
    pub fn handle_challenge(&mut self, now: Instant) {
        let vacant = self.may_hold() && self.lanes.client.input == Input::Detached;
        let wait =
            if self.stream { self.heartbeat_interval(Side::Client) } else { Some(Duration::ZERO) };
        let testable = !vacant && self.may_hold();
        let Some((hold, wait)) = self.hold.as_mut().zip(wait).filter(|_| testable) else {
            return self.actions.push_back(Action::Challenged { vacant });
        };
        if hold.challenge_ends.is_none() {
            // A byte stream has no ping. Its client has until its next heartbeat is overdue.
            hold.challenge_ends = Some((self.client_heard_at + wait).max(now) + CHALLENGE_WAIT);
            if !self.stream {
                self.ping(Side::Client, Bytes::from_static(b"tideover?"));
            }
        }
    }

    pub(super) fn note_client_alive(&mut self) {
        if self.hold.as_mut().is_some_and(|hold| hold.challenge_ends.take().is_some()) {
            self.actions.push_back(Action::Challenged { vacant: false });
        }
    }

    /// A closing session has no use for another client.
    pub(super) fn stop_holding(&mut self) {
        self.note_client_alive();
        if let Some(hold) = self.hold.take().filter(|hold| hold.keeps_pushes()) {
            self.withhold_from_client(self.unacked_pushes(), Outcome::Unknown);
            self.withhold_from_client(hold.pushes.frames().cloned(), Outcome::NotExecuted);
        }
    }

    pub(super) fn expire_hold(&mut self, now: Instant) {
        let Some(hold) = &self.hold else { return };
        match hold.state {
            State::Detached { until } if until <= now => self.end(Reason::HoldExpired, now),
            State::Rejoining { until } if until <= now => self.release_pushes(now),
            _ => {}
        }
        let unanswered =
            self.hold.as_ref().and_then(|hold| hold.challenge_ends).is_some_and(|end| end <= now);
        // A client that is not being read cannot be blamed for its silence.
        if unanswered && !(self.wants_input(Side::Client) && self.hold_for_client(now)) {
            self.note_client_alive();
        }
    }
}

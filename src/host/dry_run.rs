//! `mode = "observe"`: a second session gets a copy of the traffic and applies the rules to it. What
//! it would send is thrown away, and its actions tell what it would have done.

use std::{collections::VecDeque, sync::Arc};

use web_time::Instant;

use super::claims::{ClaimOrder, StoreReply};
use crate::{
    message::{Digest, PeerEvent, Side},
    session::{Action, Rules, Session, SessionWatcher},
};

/// Real traffic is never paused for a dry run. One that falls this many events behind stops looking.
const MAX_BACKLOG: usize = 4096;

pub(super) struct DryRun {
    session: Session,
    claims: ClaimOrder,
    /// What the client sent while the session was waiting for something.
    backlog: VecDeque<PeerEvent>,
    backlog_bytes: usize,
    has_stopped: bool,
}

impl DryRun {
    pub fn new(session: Session) -> Self {
        let (claims, backlog) = Default::default();
        Self { session, claims, backlog, backlog_bytes: 0, has_stopped: false }
    }

    pub fn set_watcher(&mut self, watcher: Box<dyn SessionWatcher>) {
        self.session.set_watcher(watcher);
    }

    pub fn see(&mut self, from: Side, event: PeerEvent, now: Instant) {
        let is_full = self.backlog.len() >= MAX_BACKLOG
            || self.backlog_bytes > self.session.rules().limits.message;
        match from {
            _ if self.has_stopped => {}
            Side::Server => self.session.handle_event(from, event, now),
            Side::Client if is_full => {
                self.backlog = VecDeque::new();
                self.backlog_bytes = 0;
                self.has_stopped = true;
            }
            Side::Client => {
                self.backlog_bytes += size(&event);
                self.backlog.push_back(event);
            }
        }
    }

    pub fn handle_store(&mut self, reply: StoreReply, now: Instant) {
        self.claims.deliver(reply, &mut self.session, now);
    }

    /// Runs the session up to its next action.
    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        loop {
            if self.poll_timeout().is_some_and(|due| due <= now) {
                self.session.handle_timeout(now);
            }
            for side in Side::BOTH {
                while self.session.poll_transmit(side, now).is_some() {}
            }
            if let Some(action) = self.session.poll_action() {
                self.claims.note(&action);
                return Some(action);
            }
            let event = self.backlog.pop_front_if(|_| self.session.wants_input(Side::Client))?;
            self.backlog_bytes -= size(&event);
            self.session.handle_event(Side::Client, event, now);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.session.poll_timeout()
    }

    /// Gives the rules that it has afterwards.
    pub fn set_rules(&mut self, rules: Arc<Rules>) -> &Rules {
        self.session.set_rules(rules);
        self.session.rules()
    }

    pub fn player(&self) -> Option<Digest> {
        self.session.player_id()
    }

    pub fn memory_bytes(&self) -> usize {
        self.session.memory_bytes() + self.backlog_bytes
    }
}

fn size(event: &PeerEvent) -> usize {
    if let PeerEvent::Frame(frame) = event { frame.payload_len() } else { 0 }
}

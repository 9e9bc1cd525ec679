//! `mode = "observe"`: a second session gets a copy of the traffic and applies the rules to it. What
//! it would send is thrown away, and what it would have done is counted and logged.

use std::{collections::VecDeque, task::Context, time::Instant};

use metrics::counter;
use tracing::field::display;

use super::errands::{Errands, News};
use crate::{
    message::{PeerEvent, Side},
    session::{Action, Report, Session, Verdict},
    store::Store,
};

/// Real traffic is never paused for the shadow. If it falls this far behind, it stops looking.
const MOST_BEHIND: usize = 4096;

pub(super) struct Shadow {
    pub session: Session,
    errands: Errands,
    /// What the client sent while the shadow was waiting for something.
    behind: Option<(VecDeque<PeerEvent>, usize)>,
}

impl Shadow {
    pub fn new(session: Session, store: Store) -> Self {
        Self { session, errands: Errands::new(store), behind: Some(Default::default()) }
    }

    pub fn memory_bytes(&self) -> usize {
        self.session.memory_bytes() + self.behind.as_ref().map_or(0, |(_, bytes)| *bytes)
    }

    pub fn see(&mut self, cx: &mut Context<'_>, from: Side, event: PeerEvent, now: Instant) {
        let Some((behind, bytes)) = &mut self.behind else { return };
        match from {
            Side::Server => self.session.handle_event(from, event, now),
            Side::Client
                if behind.len() >= MOST_BEHIND || *bytes > self.session.rules().limits.message =>
            {
                self.behind = None;
            }
            Side::Client => {
                *bytes += size(&event);
                behind.push_back(event);
            }
        }
        self.catch_up(cx, now);
    }

    pub fn catch_up(&mut self, cx: &mut Context<'_>, now: Instant) {
        loop {
            if self.session.poll_timeout().is_some_and(|due| due <= now) {
                self.session.handle_timeout(now);
            }
            for side in Side::BOTH {
                while self.session.poll_transmit(side, now).is_some() {}
            }
            while let Some(action) = self.session.poll_action() {
                if let Some(Action::Report(report)) = self.errands.take_on(action) {
                    tell(&report, &self.session);
                }
            }
            if let Some(News::Claim(call, claim, result)) = self.errands.poll_news(cx) {
                self.session.handle_claim(call, claim, result, now);
                continue;
            }
            let behind = self.behind.as_mut().filter(|_| self.session.wants_input(Side::Client));
            let Some((event, bytes)) =
                behind.and_then(|(events, bytes)| Some((events.pop_front()?, bytes)))
            else {
                return;
            };
            *bytes -= size(&event);
            self.session.handle_event(Side::Client, event, now);
        }
    }
}

fn size(event: &PeerEvent) -> usize {
    if let PeerEvent::Frame(frame) = event { frame.payload_len() } else { 0 }
}

fn tell(report: &Report, session: &Session) {
    let (route, outcome) = (report.route.label(), report.verdict.label());
    counter!("tideover_observed_total", "route" => route.to_owned(), "outcome" => outcome)
        .increment(1);
    if report.verdict != Verdict::Answered {
        let id = report.address.as_ref().map(|address| display(address.id()));
        tracing::info!(route, id, player = session.player_id().map(display), "observed: {outcome}");
    }
}

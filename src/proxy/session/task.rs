//! Drives one [`Session`] with its two peers, its timer and the store.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use metrics::counter;
use tokio::time::{Sleep, sleep};

use super::{
    Command,
    inspection::Inspection,
    meters::{Meters, Share},
    records::Records,
    registry::Mailbox,
};
use crate::{
    message::{PeerEvent, PerSide, Side},
    proxy::{Client, Service},
    session::{Action, Session},
    transport::Peer,
};

/// Frames read from one side before the other gets its turn and the batch is written.
const FRAMES_PER_TURN: usize = 256;
/// How long past `hold` the last frames of a finished session may take to leave.
const FLUSH_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Task {
    service: Arc<Service>,
    inspection: Inspection,
    mailbox: Arc<Mailbox>,
    session: Session,
    /// Each is dropped once its side is done and flushed.
    peers: PerSide<Option<Box<dyn Peer>>>,
    records: Option<Box<Records>>,
    timer: Pin<Box<Sleep>>,
    /// When the timer fires. It is only ever moved closer: firing early costs less than a reset
    /// for each request.
    armed: Option<Instant>,
    flush_deadline: Option<Instant>,
    meters: Arc<Meters>,
    share: Share,
}

impl Task {
    pub fn new(
        service: Arc<Service>,
        session: Session,
        server: Box<dyn Peer>,
        client: &Client,
    ) -> Self {
        let (number, mailbox) = service.sessions.register();
        Self {
            meters: service.sessions.meters(session.rules()),
            service,
            inspection: Inspection::new(number, client),
            mailbox,
            session,
            peers: PerSide { client: None, server: Some(server) },
            records: None,
            timer: Box::pin(sleep(Duration::ZERO)),
            armed: None,
            flush_deadline: None,
            share: Share::new(),
        }
    }

    pub fn attach(&mut self, client: Box<dyn Peer>) {
        self.peers.client = Some(client);
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = Instant::now();
        for command in self.mailbox.collect(cx) {
            self.obey(command, now);
        }
        // Replies are read before the timer is looked at, so one that has arrived is not late.
        let server_left = self.read(cx, Side::Server, now);
        let client_left = self.read(cx, Side::Client, now);
        let unread = PerSide { client: client_left, server: server_left };
        if self.armed.take_if(|armed| *armed <= now).is_some() {
            self.session.handle_timeout(now);
        }
        while self.act(cx, now)
            | self.write(cx, Side::Server, now)
            | self.write(cx, Side::Client, now)
        {}
        Side::BOTH.into_iter().for_each(|side| self.flush(cx, side));
        self.share.update(&self.session, &self.meters);

        if self.is_over(now) {
            return Poll::Ready(());
        }
        let more =
            Side::BOTH.into_iter().any(|side| unread[side] && self.session.wants_input(side));
        if self.arm_timer(cx) || more {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn obey(&mut self, command: Command, now: Instant) {
        match command {
            Command::End(reason) => self.session.end(reason, now),
            Command::Describe { requests, reply } => {
                // The operator may have stopped waiting.
                let _ = reply.send(self.inspection.snapshot(&self.session, requests, now));
            }
            Command::Reload => {
                self.session.set_rules(self.service.settings().rules.clone());
                self.meters = self.service.sessions.meters(self.session.rules());
            }
        }
    }

    /// Says whether it may have left frames unread, with nothing set to wake the task for them.
    fn read(&mut self, cx: &mut Context<'_>, from: Side, now: Instant) -> bool {
        let Some(peer) = &mut self.peers[from] else { return false };
        for _ in 0..FRAMES_PER_TURN {
            if !self.session.is_listening(from) {
                return false;
            }
            let reading = self.session.wants_input(from);
            let Poll::Ready(event) = peer.poll_event(cx, reading) else { return !reading };
            if event == PeerEvent::Back {
                counter!("tideover_resumes_total").increment(1);
            }
            self.inspection.trace(&self.service.journal, self.session.player_id(), from, &event);
            self.session.handle_event(from, event, now);
        }
        true
    }

    /// Says whether anything was written.
    fn write(&mut self, cx: &mut Context<'_>, to: Side, now: Instant) -> bool {
        let Some(peer) = &mut self.peers[to] else { return false };
        let mut wrote = false;
        while self.session.has_output(to) && peer.poll_ready(cx).is_ready() {
            let Some(frame) = self.session.poll_transmit(to, now) else { break };
            peer.send(frame);
            wrote = true;
        }
        wrote
    }

    fn flush(&mut self, cx: &mut Context<'_>, side: Side) {
        let done = self.session.is_done(side);
        self.peers[side].take_if(|peer| peer.poll_flush(cx).is_ready() && done);
    }

    /// Carries out the session's actions, and says whether the store had news for it.
    fn act(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Claim(call, claim) => self.records().claim(call, claim),
                Action::Wait(call, claim) => self.records().wait(call, claim),
                Action::Settle(claim, settlement) => self.records().settle(claim, settlement),
                Action::Resent => {
                    counter!("tideover_retries_total", "kind" => "request").increment(1)
                }
                Action::Report(report) => {
                    self.meters.count(&report);
                    self.inspection.record(
                        &self.service.journal,
                        self.session.player_id(),
                        &report,
                    );
                }
            }
        }
        let result = self.records.as_mut().and_then(|records| records.poll_result(cx));
        result
            .map(|(call, claim, result)| self.session.handle_claim(call, claim, result, now))
            .is_some()
    }

    fn records(&mut self) -> &mut Records {
        self.records.get_or_insert_with(|| Box::new(Records::new(self.service.store.clone())))
    }

    fn is_over(&mut self, now: Instant) -> bool {
        if !Side::BOTH.into_iter().all(|side| self.session.is_done(side)) {
            return false;
        }
        let deadline =
            *self.flush_deadline.get_or_insert(now + self.session.rules().hold + FLUSH_PATIENCE);
        (self.peers.client.is_none() && self.peers.server.is_none()) || deadline <= now
    }

    /// Says whether the timer is due already.
    fn arm_timer(&mut self, cx: &mut Context<'_>) -> bool {
        let wanted = self.flush_deadline.or_else(|| self.session.poll_timeout());
        let Some(wanted) = wanted.filter(|&wanted| self.armed.is_none_or(|armed| wanted < armed))
        else {
            return false;
        };
        self.armed = Some(wanted);
        self.timer.as_mut().reset(wanted.into());
        // Outside the task's budget, so that this one poll is sure to leave the waker in place.
        std::pin::pin!(tokio::task::unconstrained(&mut self.timer)).poll(cx).is_ready()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.service.sessions.unregister(self.inspection.number);
        let reason = self.session.reason().map_or("closed", |reason| {
            let player = self.session.player_id().map(tracing::field::display);
            tracing::info!(session = self.inspection.number, player, %reason, "session ended");
            reason.label()
        });
        counter!("tideover_sessions_ended_total", "reason" => reason).increment(1);
    }
}

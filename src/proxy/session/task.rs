//! Drives one [`Session`] with its two peers, its timer and the store.

mod actions;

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
    errands::Errands,
    inspection::Inspection,
    meters::{Meters, Share},
    outbox,
    registry::{Mail, Mailbox},
    room::Room,
    seats::{Returning, Seat},
    shadow::Shadow,
};
use crate::{
    limits::Account,
    message::{Opening, PeerEvent, PerSide, Reason, Side},
    policy::earliest,
    proxy::{Client, Service},
    session::Session,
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
    errands: Option<Box<Errands>>,
    pub seat: Option<Box<Seat>>,
    outbox: Option<outbox::Changes>,
    pub follows_reloads: bool,
    /// For dialling the server later, or passing the client to another replica.
    pub opening: Option<Box<Opening>>,
    pub shadow: Option<Box<Shadow>>,
    timer: Pin<Box<Sleep>>,
    /// When the timer fires. It is only ever moved closer: firing early costs less than a reset
    /// for each request.
    armed: Option<Instant>,
    flush_deadline: Option<Instant>,
    meters: Arc<Meters>,
    share: Share,
    room: Room,
}

impl Task {
    pub fn new(
        service: Arc<Service>,
        mut session: Session,
        server: Option<Box<dyn Peer>>,
        client: &Client,
        room: Room,
    ) -> Self {
        let (number, mailbox) = service.sessions.register();
        if service.reports.has_payloads {
            session.report_payloads();
        }
        if service.draining.is_cancelled() {
            mailbox.post(Mail::Command(Command::Drain));
        }
        Self {
            meters: service.sessions.meters(session.rules()),
            service,
            inspection: Inspection::new(number, client),
            mailbox,
            session,
            peers: PerSide { client: None, server },
            errands: None,
            seat: None,
            outbox: None,
            follows_reloads: true,
            opening: None,
            shadow: None,
            timer: Box::pin(sleep(Duration::ZERO)),
            armed: None,
            flush_deadline: None,
            share: Share::new(),
            room,
        }
    }

    pub fn attach(&mut self, client: Box<dyn Peer>) {
        self.peers.client = Some(client);
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = Instant::now();
        for mail in self.mailbox.collect(cx) {
            self.open_mail(mail, now);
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
        self.shadow.iter_mut().for_each(|shadow| shadow.catch_up(cx, now));
        self.share.update(&self.session, &self.meters);
        if self.count_memory() {
            // Every other session might grow before this one had its next turn.
            return self.poll(cx);
        }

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

    fn open_mail(&mut self, mail: Mail, now: Instant) {
        match mail {
            Mail::Command(command) => self.obey(command, now),
            Mail::Outbox(key, kept) => self.session.handle_outbox(key, kept, now),
            Mail::Challenge(challenger) => {
                let Some(seat) = &mut self.seat else { return };
                seat.add_challenger(challenger);
                self.session.handle_challenge(now);
            }
            Mail::Return(returning) => {
                let Returning { peer, client, sent } = *returning;
                if self.session.handle_return(sent, now) {
                    counter!("tideover_resumes_total").increment(1);
                    (self.peers.client, self.inspection.client) = (Some(peer), client);
                }
            }
        }
    }

    fn obey(&mut self, command: Command, now: Instant) {
        match command {
            Command::End(reason) => self.session.end(reason, now),
            Command::Drain => self.session.drain(now),
            Command::Stop => self.fail(Side::Server, Reason::ShuttingDown, now),
            Command::Shed => {
                self.room.note_shed();
                // Waiting for a peer that takes nothing would keep the memory that is needed.
                self.flush_deadline = Some(now);
                Side::BOTH.into_iter().for_each(|side| self.fail(side, Reason::Overloaded, now));
            }
            Command::Describe { requests, reply } => {
                // The operator may have stopped waiting.
                let _ = reply.send(self.inspection.snapshot(&self.session, requests, now));
            }
            Command::Reload if !self.follows_reloads => {}
            Command::Reload => {
                let rules = self.service.settings().rules.clone();
                match &mut self.shadow {
                    Some(shadow) => shadow.session.set_rules(rules),
                    None => self.session.set_rules(rules),
                }
                self.meters = self.service.sessions.meters(self.session.rules());
            }
        }
    }

    fn fail(&mut self, side: Side, reason: Reason, now: Instant) {
        self.session.handle_event(side, PeerEvent::Failed(reason), now);
    }

    fn account(&self) -> Account {
        Account::new(self.room.address, self.session.player_id())
    }

    /// Returns true if the session has just been told to go.
    fn count_memory(&mut self) -> bool {
        let peers = [&self.peers.client, &self.peers.server].into_iter().flatten();
        let bytes = self.session.memory_bytes()
            + peers.map(|peer| peer.buffered_bytes()).sum::<usize>()
            + self.shadow.as_ref().map_or(0, |shadow| shadow.memory_bytes())
            + if self.opening.is_some() { self.room.opening_bytes } else { 0 };
        self.room.update(bytes, self.session.away_since(), &self.mailbox)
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
            self.shadow.iter_mut().for_each(|shadow| shadow.see(cx, from, event.clone(), now));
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
        if let Some(mut peer) = self.peers[side].take_if(|it| it.poll_flush(cx).is_ready() && done)
            && let Some(lost) = self.session.unconfirmed(side, peer.take_unconfirmed())
        {
            self.service.reports.undelivered(self.account(), &lost);
        }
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
        let observed = self.shadow.as_ref().and_then(|shadow| shadow.session.poll_timeout());
        let wanted =
            self.flush_deadline.or_else(|| earliest([self.session.poll_timeout(), observed]));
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
        self.take_seat(None);
        self.service.sessions.unregister(self.inspection.number);
        let reason = self.session.reason().map_or("closed", |reason| {
            let player = self.session.player_id().map(tracing::field::display);
            tracing::info!(session = self.inspection.number, player, %reason, address = %self.room.address.ip(), "session ended");
            reason.label()
        });
        counter!("tideover_sessions_ended_total", "reason" => reason).increment(1);
    }
}

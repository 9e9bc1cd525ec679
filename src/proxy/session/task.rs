//! Drives one [`Session`] with its two peers, its timer and the store.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use http::StatusCode;
use metrics::counter;
use tokio::time::{Sleep, sleep};

use super::{
    Command, Destination, Opened, elsewhere,
    errands::{Errands, News},
    inspection::Inspection,
    meters::{Meters, Share},
    outbox,
    registry::{Mail, Mailbox},
    room::Room,
    seats::{Returning, Seat},
    shadow::Shadow,
};
use crate::{
    message::{Digest, Frame, Opening, PeerEvent, PerSide, Reason, Side},
    proxy::{Client, Service},
    session::{Action, Dialled, OutboxChange, Session},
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
    /// For dialling the server again, or passing the client to another replica.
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
        server: Box<dyn Peer>,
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
            peers: PerSide { client: None, server: Some(server) },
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
        self.count_memory();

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

    fn count_memory(&mut self) {
        let peers = [&self.peers.client, &self.peers.server].into_iter().flatten();
        let in_peers: usize = peers.map(|peer| peer.buffered_bytes()).sum();
        let held = self.session.away_since().map(|since| (since, self.inspection.number));
        self.room.update(self.session.buffered_bytes() + in_peers, held, &self.mailbox);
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
        self.peers[side].take_if(|peer| peer.poll_flush(cx).is_ready() && done);
    }

    /// Carries out the session's actions, and says whether an errand brought news for it.
    fn act(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Report(report) => {
                    self.meters.count(&report);
                    self.service.reports.consider(self.session.player_id(), &report);
                    self.inspection.record(
                        &self.service.journal,
                        self.session.player_id(),
                        &report,
                    );
                }
                Action::Resent => {
                    counter!("tideover_retries_total", "kind" => "request").increment(1)
                }
                Action::Undelivered(packet) => {
                    self.service.reports.undelivered(self.session.player_id(), &packet)
                }
                Action::Outbox(change) => self.change_outbox(*change),
                Action::Drop(side) => self.peers[side] = None,
                Action::Dial => self.dial(),
                Action::Seated(seat) => self.take_seat(seat),
                Action::Seek(seat) => self.seek(seat),
                Action::Challenged { vacant } => {
                    self.seat
                        .iter_mut()
                        .for_each(|seat| seat.answer_challengers(vacant, &self.mailbox));
                }
                Action::Claim(..) | Action::Wait(..) | Action::Settle(..) | Action::Ledger(_) => {
                    self.errands().take_on(action);
                }
            }
        }
        let news = self.errands.as_mut().and_then(|errands| errands.poll_news(cx));
        news.map(|news| self.hear(news, cx, now)).is_some()
    }

    fn hear(&mut self, news: News, cx: &Context<'_>, now: Instant) {
        match news {
            News::Claim(call, claim, result) => self.session.handle_claim(call, claim, result, now),
            News::Ledger(tickets) => self.session.handle_ledger(tickets, now),
            News::Dialled(Ok(server)) => {
                if self.session.handle_dial(Dialled::Connected, now) {
                    self.peers.server = Some(server);
                    // It has not been read yet, so nothing else would wake the task for it.
                    cx.waker().wake_by_ref();
                }
            }
            News::Dialled(Err(status)) => {
                let passing = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
                self.session.handle_dial(
                    if passing { Dialled::Unreachable } else { Dialled::Refused },
                    now,
                );
            }
            News::SeatElsewhere(holder) => {
                if self.pass_client_to(holder, now).is_none() {
                    self.session.handle_no_seat(now);
                }
            }
            News::Seat(vacancy) => {
                let sent = vacancy.as_ref().and_then(|_| self.session.surrender_client(now));
                match (vacancy, self.peers.client.take_if(|_| sent.is_some())) {
                    (Some(vacancy), Some(peer)) => {
                        vacancy.fill(Returning { peer, client: self.inspection.client, sent })
                    }
                    _ => self.session.handle_no_seat(now),
                }
            }
        }
    }

    fn dial(&mut self) {
        let Some(opening) = self.opening.clone() else { return };
        let (service, client) = (self.service.clone(), self.inspection.client);
        self.errands().start(async move {
            let opened = service.upstream.open(&opening, &client).await;
            News::Dialled(opened.map(|(_, server)| server).map_err(|refusal| refusal.status))
        });
    }

    fn seek(&mut self, seat: Digest) {
        let (service, client) = (self.service.clone(), self.inspection.client);
        self.errands().start(async move {
            if let Some(vacancy) = service.sessions.seats.find_vacancy(seat).await {
                return News::Seat(Some(vacancy));
            }
            let found = elsewhere::find(&service, seat, client, true).await;
            found.map_or(News::Seat(None), |(_, holder)| News::SeatElsewhere(holder))
        });
    }

    fn pass_client_to(&mut self, holder: Box<dyn Peer>, now: Instant) -> Option<()> {
        let (opening, room) = (self.opening.as_ref()?, Room::take(&self.service).ok()?);
        let (login, client) = (self.session.surrender_client(now)?, self.peers.client.take()?);
        let mut task =
            elsewhere::go_between(&self.service, opening, holder, &self.inspection.client, room);
        task.session.handle_event(Side::Client, PeerEvent::Frame(Frame::Data(login)), now);
        self.service.tasks.spawn(Opened(Destination::New(task)).run(client));
        Some(())
    }

    fn change_outbox(&mut self, change: OutboxChange) {
        match (change, &self.outbox) {
            (OutboxChange::Open(key), _) => {
                let (player, mailbox) = (self.session.player_id(), self.mailbox.clone());
                self.outbox = Some(outbox::open(&self.service, key, player, mailbox));
            }
            (change, Some(outbox)) => drop(outbox.send(change)),
            (_, None) => {}
        }
    }

    fn take_seat(&mut self, seat: Option<Digest>) {
        if let Some(own) = &mut self.seat {
            own.move_to(seat, &self.service.sessions.seats, self.inspection.number, &self.mailbox);
            own.listing = seat.and_then(|seat| elsewhere::list(&self.service, seat));
        }
    }

    fn errands(&mut self) -> &mut Errands {
        self.errands.get_or_insert_with(|| Box::new(Errands::new(self.service.store.clone())))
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
        let wanted = self
            .flush_deadline
            .or_else(|| self.session.poll_timeout().into_iter().chain(observed).min());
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
            tracing::info!(session = self.inspection.number, player, %reason, "session ended");
            reason.label()
        });
        counter!("tideover_sessions_ended_total", "reason" => reason).increment(1);
    }
}

//! Does what a session asks for, and brings it the results.

use std::{task::Context, time::Instant};

use http::StatusCode;
use metrics::counter;

use super::Task;
use crate::{
    message::{Digest, Frame, PeerEvent, Reason, Side},
    proxy::session::{
        Destination, Opened,
        elsewhere::{self, Passage},
        errands::{Errands, News},
        outbox,
        room::Room,
        seats::Returning,
    },
    session::{Action, Dialled, OutboxChange},
    telemetry,
};

impl Task {
    /// Carries out the session's actions, and says whether an errand brought news for it.
    pub(super) fn act(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Report(report) => {
                    self.meters.count(&report);
                    self.service.reports.consider(self.account(), &report);
                    self.inspection.record(
                        &self.service.journal,
                        self.session.player_id(),
                        &report,
                    );
                }
                Action::Resent => {
                    counter!("tideover_retries_total", "kind" => "request").increment(1)
                }
                Action::Undelivered(lost) => {
                    self.service.reports.undelivered(self.account(), &lost)
                }
                Action::Unprotected(reason) => telemetry::unprotected(reason),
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
                Action::Claim(..)
                | Action::LookUp(..)
                | Action::Delivery(..)
                | Action::Wait(..)
                | Action::Settle(..)
                | Action::Ledger(_) => {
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
            News::HolderGone => self.fail(Side::Server, Reason::SessionLost, now),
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
        let player = self.session.claimed_player();
        self.errands().start(async move {
            let opened = service.upstream.open(&opening, &client, player).await;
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

    fn pass_client_to(&mut self, holder: Passage, now: Instant) -> Option<()> {
        let opening = self.opening.as_ref()?;
        let room = Room::take(&self.service, opening, &self.inspection.client).ok()?;
        let player = self.session.seeker();
        let (login, client) = (self.session.surrender_client(now)?, self.peers.client.take()?);
        let mut task =
            elsewhere::go_between(&self.service, opening, holder, &self.inspection.client, room);
        task.session.stand_for(player);
        task.session.handle_event(Side::Client, PeerEvent::Frame(Frame::Data(login)), now);
        self.service.tasks.spawn(Opened(Destination::New(task)).run(client));
        Some(())
    }

    fn change_outbox(&mut self, change: OutboxChange) {
        match (change, &self.outbox) {
            (OutboxChange::Open(key), _) => {
                let (player, mailbox) = (self.session.player_id(), self.mailbox.clone());
                self.outbox = player.map(|player| {
                    outbox::open(&self.service, key, player, self.room.address, mailbox)
                });
            }
            (change, Some(outbox)) => drop(outbox.send(change)),
            (_, None) => {}
        }
    }

    pub(super) fn take_seat(&mut self, seat: Option<Digest>) {
        if let Some(own) = &mut self.seat {
            own.move_to(seat, &self.service.sessions.seats, self.inspection.number, &self.mailbox);
            own.listing = seat.and_then(|seat| elsewhere::list(&self.service, seat));
        }
    }

    pub(in crate::proxy::session) fn errands(&mut self) -> &mut Errands {
        let account = self.account();
        let errands =
            self.errands.get_or_insert_with(|| Box::new(Errands::new(self.service.store.clone())));
        errands.charge_to(account);
        errands
    }
}

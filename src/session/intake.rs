//! Admits what the client sends: finds its route, applies the rules and queues it for the server.

use std::time::{Duration, Instant};

use super::{
    Action, Matched, Session,
    batch::BatchKey,
    credentials,
    gate::Entry,
    lane::packet_len,
    pending::{Call, Caller},
    sequence::Guarded,
};
use crate::{
    message::{Cause, Failure, Reason, Side, Unprotected},
    protocol::{Kind, Packet, Piece},
    rules::{Decision, Step},
};

impl Session {
    /// Admits the messages that the codec holds, as far as the limits allow.
    pub(super) fn admit_waiting(&mut self, now: Instant) {
        while self.unread && !self.over_rate && self.is_listening(Side::Client) {
            match self.next_piece() {
                Ok(Some(piece)) if self.lacks_room(now) || self.must_wait(&piece) => {
                    self.parked = Some(Box::new(piece));
                    return;
                }
                Ok(Some(piece)) => self.admit_piece(piece, now),
                Ok(None) => {
                    self.unread = false;
                    self.end_payload();
                }
                Err(reason) => self.end(reason, now),
            }
        }
    }

    pub(super) fn next_piece(&mut self) -> Result<Option<Piece>, Reason> {
        match self.parked.take() {
            Some(piece) => Ok(Some(*piece)),
            None => self.codec.next(Side::Client),
        }
    }

    /// Answers the requests that were read and will now never be admitted.
    pub(super) fn refuse_unread(&mut self, cause: Cause, now: Instant) {
        while let Ok(Some(piece)) = self.next_piece() {
            let requests = || piece.packets().iter().filter(|packet| is_request(packet));
            let batched = matches!(piece, Piece::Batch { .. });
            let batch = self.batches.open(if batched { requests().count() } else { 0 });
            for request in requests() {
                let route = self.route_of(request);
                let caller = self.caller(request, &route, batch, now);
                // Its record was never looked up, so an earlier copy may have run.
                let failure = match self.rules.dedups(&route) {
                    true => Failure::unknown(cause),
                    false => Failure::not_executed(cause),
                };
                self.fail_callers(&mut Call::new(route, caller), failure, now);
            }
            self.withhold_from_server(piece.packets().iter().cloned());
        }
        self.flush_batches();
    }

    /// Forgets what a lost connection sent that was not admitted yet. It would pass for the next's.
    pub(super) fn discard_unread(&mut self) {
        while let Ok(Some(piece)) = self.next_piece() {
            self.withhold_from_server(piece.packets().iter().cloned());
        }
        self.codec.discard(Side::Client);
        (self.parked, self.unread) = (None, false);
        self.discard_tickets();
        self.end_payload();
    }

    /// Whether a message needs something first: the verdict on a login, a held session to return
    /// to, or its sequence number checked.
    fn must_wait(&mut self, piece: &Piece) -> bool {
        if self.awaits_outbox(piece) {
            return true;
        }
        // It would be sent twice: once from the script, and once as itself.
        if self.is_awaiting_restart() && piece.packets().iter().any(|it| it.kind == Kind::Handshake)
        {
            return true;
        }
        if self.login.is_none() {
            return false;
        }
        let enveloped = self.receipts.as_ref().is_some_and(|r| r.is_reading_payload());
        let mut guarded = Vec::new();
        for packet in piece.packets() {
            let route = self.route_of(packet);
            let login = self.is_login(packet, &route);
            if self.is_logging_in() && (login || enveloped || route.follows_player()) {
                return true;
            }
            if login && (self.is_sequence_busy() || self.seeks_seat(packet)) {
                return true;
            }
            guarded.extend((route.sequenced && is_command(packet)).then_some(packet));
        }
        !guarded.is_empty() && self.awaits_tickets(&guarded)
    }

    fn admit_piece(&mut self, mut piece: Piece, now: Instant) {
        self.dial_if_put_off();
        if self.linked.server {
            credentials::protect_handshakes(&mut piece);
        }
        if let Some(filter) = &mut self.login_filter {
            filter.protect_logins(&mut piece);
        }
        match piece {
            Piece::One(packet) => {
                if let Some(entry) = self.admit(packet, None, now) {
                    self.gate.push_entry(entry);
                }
            }
            Piece::Batch { members, .. } if members.len() > self.rules.limits.pending => {
                self.end(Reason::Overloaded, now);
            }
            Piece::Batch { mut whole, mut members } => {
                if let Some(behind) = self.split_behind_login(&mut members) {
                    whole = self.codec.join(&members);
                    self.parked = Some(Box::new(behind));
                }
                let came = members.iter().map(|member| member.message.clone()).collect();
                let batch = self.batches.open(members.iter().filter(|m| is_request(m)).count());
                let admitted = members.into_iter().filter_map(|m| self.admit(m, batch, now));
                let mut entries: Vec<_> = admitted.collect();
                // A kept message needs an envelope of its own, by which the server knows its copies.
                let apart =
                    entries.extract_if(.., |entry| entry.kept.is_some() && self.courier.is_some());
                apart.for_each(|entry| self.gate.push_entry(entry));
                self.gate.push_batch(whole, came, entries);
            }
        }
    }

    fn admit(&mut self, packet: Packet, batch: Option<BatchKey>, now: Instant) -> Option<Entry> {
        let packet = self.pass_heartbeat(Side::Client, packet, now)?;
        let request = is_request(&packet);
        let watched = self.script.is_some() || self.login.is_some() || self.receipts.is_some();
        if packet.kind.is_pulse() || !(request || watched || !self.rules.routes.is_empty()) {
            self.script.iter_mut().for_each(|script| script.hear_client(&packet, None));
            return Some(Entry::new(packet, None, None));
        }
        if !packet.has_shape() && !self.rules.routes.is_empty() {
            let is_of_other_format = !self.codec.reads(packet.message.format);
            self.actions.push_back(Action::Unprotected(if is_of_other_format {
                Unprotected::UnreadFormat
            } else {
                Unprotected::UnreadMessage
            }));
        }
        let route = self.route_of(&packet);
        let caller = self.caller(&packet, &route, batch, now);
        let packet = self.absorb_repeat(packet, &route, &caller, now)?;
        self.watch_goodbye(&packet, &route);
        self.watch_namespaces(Side::Client, &packet, now);
        let login = self.is_login(&packet, &route).then(|| route.clone());
        let ruled = matches!(packet.kind, Kind::Request | Kind::Notification | Kind::Unknown);
        let route = if ruled { route } else { Matched::fallback(&self.rules) };
        let entry =
            self.apply_rules(packet, Box::new(Call::new(route, caller)), login.is_some(), now)?;

        self.script.iter_mut().for_each(|script| script.hear_client(&entry.packet, login.clone()));
        if let Some(route) = login {
            self.begin_login(&entry.packet, route, entry.call.filter(|_| request), now);
        }
        Some(entry)
    }

    fn apply_rules(
        &mut self,
        packet: Packet,
        mut call: Box<Call>,
        login: bool,
        now: Instant,
    ) -> Option<Entry> {
        let request = is_request(&packet);
        if is_command(&packet) {
            call.spend = self.spend_of(&packet, &call.route);
        }
        let (mut packet, record) = if call.route.sequenced && is_command(&packet) {
            let Guarded { request, record, stamp } = self.guard(packet);
            call.callers.iter_mut().for_each(|caller| caller.stamp = stamp);
            (request, record.map_err(|failure| self.fail_callers(&mut call, failure, now)).ok()?)
        } else if login || packet.kind == Kind::Handshake {
            // Each connection's login must reach the server.
            (packet, None)
        } else {
            let record =
                self.envelope_record(&packet).or_else(|| self.record_for(&packet, &call.route));
            (packet, record)
        };
        let needs_player =
            || record.is_some() || call.route.sequenced || (request && call.route.follows_player());
        if self.login.is_some() && !login && needs_player() && self.is_player_in_doubt(&packet) {
            self.fail_callers(&mut call, Failure::unknown(Cause::Busy), now);
            return None;
        }
        let claim = record.as_ref().map(|record| record.name.claim);
        call.record = record.map(Box::new);
        let mut call = self.absorb_duplicate(call, now)?;
        let question = match self.start_admission(&mut call, now) {
            Step::Done(Decision::Run) => None,
            Step::Done(decision) => {
                self.answer_instead(&mut call, decision, now);
                return None;
            }
            question => Some(question),
        };
        let kept = self.keep(&mut packet, &mut call, now);
        let kept = kept
            .map_err(|cause| self.fail_callers(&mut call, Failure::not_executed(cause), now))
            .ok()?;
        let throttle = self.throttle(&call.route);
        let owed = call.callers.iter().any(|caller| caller.receipt.is_some());
        let is_untracked = request && self.codec.is_open_ended(&packet) && self.may_untrack(&call);
        if is_untracked {
            // Its reply may never come, so nothing waits for one. If it comes, it passes as it is.
            packet.kind = Kind::Notification;
            self.has_untracked_requests = true;
        }
        if is_untracked || (!request && !owed && claim.is_none()) {
            return Some(self.track(Entry::new(packet, None, throttle), kept));
        }
        let key = self.pending.new_key();
        if let Some(claim) = claim {
            self.cache.start(&claim, key);
        }
        let room = self.pending.kept_bytes() + packet_len(&packet) <= self.rules.limits.buffer;
        if room && (question.is_some() || call.route.idempotent) {
            call.request = Some(Box::new(packet.clone()));
        }
        if let Some(question) = question {
            self.ask_store(key, &mut call, question);
        }
        self.pending.put(key, call);
        Some(self.track(Entry::new(packet, Some(key), throttle), kept))
    }

    fn caller(
        &mut self,
        packet: &Packet,
        route: &Matched,
        batch: Option<BatchKey>,
        now: Instant,
    ) -> Caller {
        let request = is_request(packet);
        let order = self.order.as_mut().filter(|_| request && batch.is_none());
        Caller {
            turn: order.zip(packet.id.as_ref()).map(|(order, route)| order.enrol(route)),
            address: request.then(|| self.codec.address(packet)),
            started: now,
            deadline: self.timeout(packet, route).filter(|_| request).map(|wait| now + wait),
            batch: batch.filter(|_| request),
            receipt: self.receipts.as_mut().and_then(|receipts| receipts.enrol()),
            stamp: None,
            payload: self.excerpt(&packet.message),
            connection: self.connection,
            duplicate: false,
        }
    }

    pub(super) fn route_of(&self, packet: &Packet) -> Matched {
        Matched::find(&self.rules, packet.route(), |condition| self.codec.holds(packet, condition))
    }

    fn timeout(&self, request: &Packet, route: &Matched) -> Option<Duration> {
        // With no error to give in its place, a late reply is better than none.
        if route.error.is_none() && !self.rules.protocol.has_error_reply() {
            return None;
        }
        let (is_named, timeout) = match &self.origin {
            Some(origin) => (origin.has_route(request.route()), origin.timeout(request.route())?),
            None => (route.position().is_some(), route.timeout?),
        };
        // An open-ended request times out only where a route names it.
        (is_named || !self.codec.is_open_ended(request)).then_some(timeout)
    }
}

/// Whether the server runs it. Guards must not ask for more, or leaving out the id would evade them.
fn is_command(packet: &Packet) -> bool {
    matches!(packet.kind, Kind::Request | Kind::Notification)
}

pub(super) fn is_request(packet: &Packet) -> bool {
    packet.kind == Kind::Request && packet.id.is_some()
}

//! Sorts what the server sends into answers, which go to their callers, and all the rest.

use std::time::Instant;

use super::{
    Action, Held, Session, credentials,
    lane::frames_of,
    pending::{CallKey, Stage},
    queue::Retention,
};
use crate::{
    message::{Digest, Frame, Message, Side, Unprotected},
    protocol::{Kind, Packet, Piece},
};

impl Session {
    pub(super) fn read_server(&mut self, now: Instant) {
        while self.is_listening(Side::Server) {
            let mut next = self.codec.next(Side::Server);
            if self.linked.client
                && let Ok(Some(piece)) = &mut next
            {
                credentials::protect_handshakes(piece);
                // The answer to a login often holds a token of its own.
                if self.login.as_ref().is_some_and(|login| login.awaits_answer()) {
                    credentials::protect(piece);
                }
            }
            match next {
                Ok(Some(Piece::One(packet))) => {
                    if let Some(packet) = self.sort(packet, now) {
                        self.pass_to_client(packet, now);
                    }
                }
                Ok(Some(Piece::Batch { whole, members })) => self.read_batch(whole, members, now),
                Ok(None) => return,
                Err(reason) => return self.handle_failure(Side::Server, reason, now),
            }
            self.flush_batches();
        }
    }

    fn read_batch(&mut self, whole: Message, members: Vec<Packet>, now: Instant) {
        let came: Vec<_> = members.iter().map(|member| member.message.clone()).collect();
        self.batches.begin_gathering();
        for member in members {
            match self.sort(member, now) {
                Some(push) if push.kind == Kind::Push && self.leaves_batch(&push, now) => {
                    self.pass_to_client(push, now);
                }
                Some(other) => self.batches.gather(other),
                None => {}
            }
        }
        let members = self.batches.end_gathering();
        if let Some(message) = self.rejoin(Some(whole), &came, &members) {
            if self.lanes.client.is_open() {
                self.lanes.client.push(Frame::Data(message));
            } else {
                self.miss_client(members);
            }
        }
    }

    /// A push that may outlast the connection or be thinned out cannot share a message with replies.
    fn leaves_batch(&self, push: &Packet, now: Instant) -> bool {
        self.hold.is_some()
            || self.receipts.is_some()
            || (self.lanes.client.is_behind(now) && self.retention_of(push) != Retention::Keep)
    }

    /// A push that lacks its route's `held_by` field replaces nothing.
    pub(super) fn retention_of(&self, push: &Packet) -> Retention {
        if self.rules.routes.is_empty() {
            return Retention::Keep;
        }
        let route = self.route_of(push);
        let value = match (route.held, &route.held_by) {
            (Held::Queue, _) => return Retention::Keep,
            (Held::Drop, _) => return Retention::Drop,
            (Held::Latest, None) => Default::default(),
            (Held::Latest, Some(path)) => match self.codec.field(push, path) {
                Some(value) => value.to_bytes(),
                None => return Retention::Keep,
            },
        };
        let topic = self.codec.topic(push).to_bytes();
        Retention::Latest(Digest::of([push.route(), &topic[..], &value[..]]).short())
    }

    /// Consumes a packet that answers something, and hands back any other.
    fn sort(&mut self, packet: Packet, now: Instant) -> Option<Packet> {
        let packet = self.pass_heartbeat(Side::Server, packet, now)?;
        let packet = self.hear_replay(packet, now)?;
        let answers = matches!(packet.kind, Kind::Reply | Kind::StreamItem);
        if let Some(id) = packet.id.as_ref().filter(|_| answers) {
            return match self.pending.holder_of(id) {
                Some(key) => {
                    self.take_answer(key, packet, now);
                    None
                }
                // A second answer does less harm than a lost one.
                None if self.has_untracked_requests || !self.forgot_a_call => Some(packet),
                None => None,
            };
        }
        if let Some(script) = &mut self.script {
            script.hear_server(&packet, &self.codec);
            if packet.kind == Kind::Handshake && !self.codec.is_replayable(&packet) {
                self.actions.push_back(Action::Unprotected(Unprotected::ServerRecovers));
            }
            self.watch_goodbye(&packet, &self.route_of(&packet));
        }
        self.watch_namespaces(Side::Server, &packet, now);
        let packet = self.watch_login(packet, None, now);
        self.watch_balances(&packet);
        Some(packet)
    }

    fn take_answer(&mut self, key: CallKey, packet: Packet, now: Instant) {
        let Some(mut call) = self.pending.take(key) else { return };
        self.courier.iter_mut().for_each(|courier| courier.hear_reply(key));
        if call.route.durable.is_some() {
            self.strike_answered(key);
        }
        call.stage = Stage::Written;
        (call.request, call.resend_at, call.expires_at) = (None, None, None);
        if packet.kind == Kind::StreamItem {
            call.streaming = true;
            call.callers.iter_mut().for_each(|caller| caller.deadline = None);
            let present = call.callers.iter().filter(|caller| caller.connection == self.connection);
            for address in present.filter_map(|caller| caller.address.as_ref()) {
                self.lanes.client.push_packet(self.codec.readdress(&packet, address));
            }
            return self.pending.put(key, call);
        }
        call.replies_due = call.replies_due.saturating_sub(1);
        if let Some(log) = &mut self.restart_log {
            log.record_reply(key, &packet, &self.codec);
        }
        let packet = self.watch_login(packet, Some(key), now);
        // A repeat of an old reply says nothing about the balance now.
        if !std::mem::replace(&mut call.replied, true) {
            call.spend = None;
            self.watch_balances(&packet);
        }
        match self.order {
            Some(_) => self.take_in_order(key, call, packet, now),
            None => self.conclude(key, call, packet, now),
        }
    }

    /// Whatever is tied to one connection is lost with it. The rest is a push.
    fn pass_to_client(&mut self, packet: Packet, now: Instant) {
        match packet.kind {
            Kind::Push | Kind::Request | Kind::Notification | Kind::Unknown => {
                if self.hold.as_ref().is_some_and(|hold| hold.keeps_pushes()) {
                    self.hold_push(packet, now);
                } else if self.lanes.client.is_open() {
                    let retention = self.retention_of(&packet);
                    self.send_push_frames(frames_of(packet), retention, now);
                } else {
                    self.miss_client([packet]);
                }
            }
            kind if kind.is_pulse() => self.lanes.client.push_heartbeat(packet),
            // Some protocols answer the client's heartbeat with a reply, for which there is no call.
            Kind::Reply if self.codec.heartbeat(Side::Client).is_some() => {
                self.lanes.client.push_heartbeat(packet);
            }
            _ => self.lanes.client.push_packet(packet),
        }
    }
}

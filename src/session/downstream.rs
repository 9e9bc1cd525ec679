//! Sorts what the server sends into answers, which go to their callers, and all the rest.

use std::time::Instant;

use super::{
    Session,
    lane::frames_of,
    pending::{CallKey, Stage},
};
use crate::{
    message::{Frame, Message, Side},
    protocol::{Kind, Packet, Piece},
};

impl Session {
    pub(super) fn read_server(&mut self, now: Instant) {
        while self.is_listening(Side::Server) {
            match self.codec.next(Side::Server) {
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
                // Pushes that may have to outlast the connection cannot share a message with replies.
                Some(push)
                    if push.kind == Kind::Push
                        && (self.hold.is_some() || self.receipts.is_some()) =>
                {
                    self.pass_to_client(push, now);
                }
                Some(other) => self.batches.gather(other),
                None => {}
            }
        }
        let members = self.batches.end_gathering();
        if let Some(message) = self.rejoin(Some(whole), &came, &members) {
            self.lanes.client.push(Frame::Data(message));
        }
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
                None => Some(packet).filter(|_| !self.forgot_a_call),
            };
        }
        if let Some(script) = &mut self.script {
            script.hear_server(&packet, &self.codec);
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
                } else {
                    self.send_push_frames(frames_of(packet), now);
                }
            }
            _ => self.lanes.client.push_packet(packet),
        }
    }
}

//! Admits what the client sends: finds its route, applies the rules and queues it for the server.

use std::time::{Duration, Instant};

use super::{
    Action, Matched, OverRate, Session,
    batch::BatchKey,
    dedup::Home,
    gate::Entry,
    lane::{Input, packet_len},
    pending::{Call, Caller, Stage},
};
use crate::{
    message::{Cause, Failure, Reason, Side},
    protocol::{Kind, Packet, Piece},
};

/// How much longer than its origin an edge waits, so that the origin's answer comes first whenever
/// the link works.
const EDGE_MARGIN: Duration = Duration::from_secs(1);
/// At the limit of pending requests the client is paused, which is all that a long pipeline needs.
/// If not one of them is answered for this long, the session ends.
const FULL_PATIENCE: Duration = Duration::from_secs(5);

impl Session {
    /// Admits the messages that the codec holds, as far as the limits allow.
    pub(super) fn admit_waiting(&mut self, now: Instant) {
        while self.unread && self.lanes.client.input != Input::Ended {
            if self.pending.callers() >= self.rules.limits.pending {
                let patience = self.overloaded_at.unwrap_or(now + FULL_PATIENCE);
                self.overloaded_at = Some(patience).filter(|_| self.lanes.server.away.is_none());
                return;
            }
            self.overloaded_at = None;
            if self.is_flooded(Side::Client) {
                return;
            }
            match self.codec.next(Side::Client) {
                Ok(Some(piece)) => self.admit_piece(piece, now),
                Ok(None) => self.unread = false,
                Err(reason) => self.end(reason, now),
            }
        }
    }

    fn admit_piece(&mut self, piece: Piece, now: Instant) {
        match piece {
            Piece::One(packet) => {
                if let Some(entry) = self.admit(packet, None, now) {
                    self.gate.push_entry(entry);
                }
            }
            Piece::Batch { members, .. } if members.len() > self.rules.limits.pending => {
                self.end(Reason::Overloaded, now);
            }
            Piece::Batch { whole, members } => {
                let count = members.len();
                let batch = self.batches.open(members.iter().filter(|m| is_request(m)).count());
                let admitted = members.into_iter().filter_map(|m| self.admit(m, batch, now));
                let entries: Vec<_> = admitted.collect();
                self.gate.push_batch((entries.len() == count).then_some(whole), entries);
            }
        }
        if std::mem::take(&mut self.over_rate) {
            self.end(Reason::RateLimited, now);
        }
    }

    fn admit(&mut self, packet: Packet, batch: Option<BatchKey>, now: Instant) -> Option<Entry> {
        let packet = self.pass_heartbeat(Side::Client, packet, now)?;
        let request = is_request(&packet);
        let ruled = matches!(packet.kind, Kind::Request | Kind::Notification | Kind::Unknown);
        if !ruled || (!request && self.rules.routes.is_empty()) {
            return Some(Entry::new(packet, None, None));
        }
        let route = Matched::find(&self.rules, packet.route(), |c| self.codec.holds(&packet, c));
        let caller = request.then(|| Caller {
            address: self.codec.address(&packet),
            started: now,
            deadline: self.timeout(&packet, &route).map(|timeout| now + timeout),
            batch,
            duplicate: false,
        });
        let record = self.record_for(&packet, &route).filter(|_| packet.kind != Kind::Unknown);
        let mut call = Box::new(Call::new(route, caller));
        call.record = record.map(Box::new);
        let mut call = self.absorb_duplicate(call, now)?;

        let stored = record.filter(|record| record.home == Home::Store);
        if stored.is_none() && !self.clear_to_run(&mut call, now) {
            return None;
        }
        let throttle = self.throttle(&call.route);
        if !request && record.is_none() {
            return Some(Entry::new(packet, None, throttle));
        }
        let key = self.pending.new_key();
        if let Some(record) = record {
            self.cache.start(&record.claim, key);
        }
        if let Some(record) = stored {
            call.stage = Stage::Claiming;
            self.actions.push_back(Action::Claim(key, record.claim));
        }
        let room = self.pending.kept_bytes() + packet_len(&packet) <= self.rules.limits.buffer;
        if room && (stored.is_some() || call.route.idempotent) {
            call.request = Some(Box::new(packet.clone()));
        }
        self.pending.put(key, call);
        Some(Entry::new(packet, Some(key), throttle))
    }

    fn timeout(&self, request: &Packet, route: &Matched) -> Option<Duration> {
        // With no error to give in its place, a late reply is better than none.
        if route.error.is_none() && !self.rules.protocol.has_error_reply() {
            return None;
        }
        match &self.origin_timeouts {
            Some(timeouts) => Some((*timeouts.find(request.route(), |_| true)?.1)? + EDGE_MARGIN),
            None => route.timeout,
        }
    }

    /// Applies the rules that come after dedup. A call that fails one has been answered.
    pub(super) fn clear_to_run(&mut self, call: &mut Call, now: Instant) -> bool {
        if self.throttle(&call.route).is_some() || self.take_token(&call.route, now).is_ok() {
            return true;
        }
        self.over_rate |= call.route.rate.is_some_and(|limit| limit.over == OverRate::Close);
        self.fail_callers(call, Failure::not_executed(Cause::RateLimited), now);
        false
    }

    /// The route, if its messages wait for their token at the head of the queue. Chunks of an
    /// unframed stream always do, since dropping one would corrupt the rest.
    pub(super) fn throttle(&self, route: &Matched) -> Option<Matched> {
        let unframed = self.stream && self.rules.protocol.is_opaque();
        let waits = match route.rate?.over {
            OverRate::Delay => true,
            OverRate::Refuse => unframed,
            OverRate::Close => false,
        };
        waits.then(|| route.clone())
    }

    pub(super) fn take_token(&mut self, route: &Matched, now: Instant) -> Result<(), Duration> {
        let Some((limit, position)) = route.rate.zip(route.position()) else { return Ok(()) };
        self.player.get_or_insert_default().take(position, limit.rate, now)
    }
}

fn is_request(packet: &Packet) -> bool {
    packet.kind == Kind::Request && packet.id.is_some()
}

//! The durable outbox: messages on a `durable` route stay with their player until the server has
//! acked them, and go out again when the player or the server is back.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;
use rand::RngExt;

use super::{
    Action, Matched, Rules, Session,
    gate::Entry,
    intake::is_request,
    lane::packet_len,
    pending::{Call, CallKey},
};
use crate::{
    message::{Cause, Digest, Format, Side},
    protocol::{Packet, Piece},
};

/// The store holds a player's outbox as one value, which each change rewrites.
const MOST_KEPT: usize = 1024;

/// A message as the store keeps it.
#[derive(Debug)]
pub struct Kept {
    /// Also names its ack envelope, so that the server knows a copy from any connection.
    pub id: u64,
    pub saved: Bytes,
    pub time_left: Duration,
}

#[derive(Debug)]
pub enum OutboxChange {
    /// Load this outbox for [`Session::handle_outbox`]. The changes that follow are to it.
    Open(Digest),
    /// With the route and the request id, for a dead letter.
    Add(Kept, String, Option<String>),
    Remove(u64),
}

#[derive(Debug)]
pub(super) struct Outbox {
    key: Digest,
    state: State,
    items: VecDeque<Item>,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Loading,
    Unreachable,
    Loaded,
}

#[derive(Debug)]
struct Item {
    id: u64,
    packet: Packet,
    expires: Instant,
    /// The call that carries it last, if it is a request.
    call: Option<CallKey>,
    written: bool,
}

impl Rules {
    pub fn has_durable_route(&self) -> bool {
        self.routes.iter().any(|(_, route)| route.durable.is_some())
    }
}

impl Session {
    /// Turns to the outbox of the player that this connection has become.
    pub(super) fn open_outbox(&mut self) {
        let wanted = !self.rules.observe && self.rules.has_durable_route();
        let name =
            |player| Digest::of([Digest::of(["outbox"]), self.shared.scope, self.path, player]);
        let key = self.player_id.filter(|_| wanted).map(name);
        if key != self.outbox.as_ref().map(|outbox| outbox.key) {
            self.outbox = key.map(|key| {
                Box::new(Outbox { key, state: State::Loading, items: VecDeque::new(), bytes: 0 })
            });
            key.into_iter().for_each(|key| self.change_outbox(OutboxChange::Open(key)));
        }
    }

    /// Takes what earlier connections left. `None` while the store cannot tell.
    pub fn handle_outbox(&mut self, key: Digest, kept: Option<Vec<Kept>>, now: Instant) {
        let awaited = self
            .outbox
            .as_mut()
            .filter(|outbox| outbox.key == key && outbox.state != State::Loaded);
        let Some(outbox) = awaited else { return };
        outbox.state = if kept.is_some() { State::Loaded } else { State::Unreachable };
        for Kept { id, saved, time_left } in kept.into_iter().flatten() {
            if let Some(packet) = self.codec.restore(Side::Client, saved) {
                outbox.bytes += packet_len(&packet);
                outbox.items.push_back(Item {
                    id,
                    packet,
                    expires: now + time_left,
                    call: None,
                    written: true,
                });
            }
        }
        self.resend_kept(now);
        self.advance(now);
    }

    /// Whether a message has to wait so as not to overtake the kept ones.
    pub(super) fn awaits_outbox(&self, piece: &Piece) -> bool {
        self.outbox.as_ref().is_some_and(|outbox| outbox.state == State::Loading)
            && piece.packets().iter().any(|packet| self.route_of(packet).durable.is_some())
    }

    /// Keeps a message if its route says so, and gives its id in the outbox.
    pub(super) fn keep(
        &mut self,
        packet: &mut Packet,
        call: &mut Call,
        now: Instant,
    ) -> Result<Option<u64>, Cause> {
        let lifetime = self.durability(packet, &call.route);
        let Some((outbox, lifetime)) = self.outbox.as_mut().zip(lifetime) else { return Ok(None) };
        while let Some(expired) = outbox.items.pop_front_if(|item| item.expires <= now) {
            outbox.bytes -= packet_len(&expired.packet);
        }
        if outbox.state != State::Loaded {
            return Err(Cause::StoreUnavailable);
        }
        if outbox.items.len() >= MOST_KEPT
            || outbox.bytes + packet_len(packet) > self.rules.limits.buffer
        {
            return Err(Cause::Overloaded);
        }
        let (id, expires) = (self.rng.random::<u64>(), now + lifetime);
        let names = (
            String::from_utf8_lossy(packet.route()).into_owned(),
            packet.id.as_ref().map(ToString::to_string),
        );
        // A server may answer a repeated envelope with its first reply, under that copy's request
        // id. By then the client's own id may mean another request.
        if self.courier.is_some()
            && is_request(packet)
            && let Some(renumbered) = self.codec.renumber(packet, id as u32)
        {
            *packet = renumbered;
        }
        for caller in call.callers.iter_mut().filter(|caller| caller.address.is_some()) {
            caller.deadline =
                Some(caller.deadline.map_or(expires, |deadline| deadline.min(expires)));
        }
        outbox.bytes += packet_len(packet);
        outbox.items.push_back(Item {
            id,
            packet: packet.clone(),
            expires,
            call: None,
            written: false,
        });
        let kept = Kept { id, saved: self.codec.save(packet), time_left: lifetime };
        self.change_outbox(OutboxChange::Add(kept, names.0, names.1));
        Ok(Some(id))
    }

    /// For how long a message is kept. One that is not safe to repeat is not.
    fn durability(&self, packet: &Packet, route: &Matched) -> Option<Duration> {
        let is_safe = || route.idempotent || self.is_enveloped(packet);
        route.durable.filter(|_| is_safe() && self.player_behind(packet).is_some())
    }

    fn is_enveloped(&self, packet: &Packet) -> bool {
        self.courier.is_some() && packet.message.format == Format::Text
    }

    /// Ties the entry that is about to be queued to the message that was kept last.
    pub(super) fn track(&mut self, mut entry: Entry, kept: Option<u64>) -> Entry {
        entry.kept = kept;
        if let Some(item) = self
            .outbox
            .as_mut()
            .filter(|_| kept.is_some())
            .and_then(|outbox| outbox.items.back_mut())
        {
            item.call = entry.call;
        }
        entry
    }

    /// Notes that a kept message is leaving the gate, and says whether it should still be written.
    pub(super) fn dispatch_kept(&mut self, id: u64, packet: &Packet, now: Instant) -> bool {
        let mut items = self.outbox.iter_mut().flat_map(|outbox| &mut outbox.items);
        let Some(item) = items.find(|item| item.id == id && now < item.expires) else {
            return false;
        };
        item.written = true;
        // Nothing acks a plain notification, so writing it has to do.
        if !is_request(packet) && !self.is_enveloped(packet) {
            self.strike(id);
        }
        true
    }

    pub(super) fn is_kept(&self, id: u64, now: Instant) -> bool {
        self.outbox
            .iter()
            .flat_map(|outbox| &outbox.items)
            .any(|item| item.id == id && now < item.expires)
    }

    /// The server has taken a kept message.
    pub(super) fn strike(&mut self, id: u64) {
        self.strike_where(|item| item.id == id);
    }

    pub(super) fn strike_answered(&mut self, call: CallKey) {
        self.strike_where(|item| item.call == Some(call));
    }

    fn strike_where(&mut self, is_acked: impl Fn(&Item) -> bool) {
        let Some(outbox) = &mut self.outbox else { return };
        let Some(item) =
            outbox.items.iter().position(is_acked).and_then(|at| outbox.items.remove(at))
        else {
            return;
        };
        outbox.bytes -= packet_len(&item.packet);
        self.change_outbox(OutboxChange::Remove(item.id));
    }

    /// Queues, ahead of all else, the kept messages that are no longer on their way. Their replies
    /// have no caller.
    pub(super) fn resend_kept(&mut self, now: Instant) {
        let Some(mut outbox) = self.outbox.take() else { return };
        let mut entries = Vec::new();
        for item in outbox.items.iter_mut().filter(|item| now < item.expires) {
            let queued = item.call.map_or(!item.written, |key| self.pending.get(key).is_some());
            let route = self.route_of(&item.packet);
            let carried = self.courier.as_ref().is_some_and(|courier| courier.carries(item.id));
            if queued || carried || self.durability(&item.packet, &route).is_none() {
                continue;
            }
            (item.call, item.written) =
                (is_request(&item.packet).then(|| self.pending.new_key()), false);
            if let Some(key) = item.call {
                self.pending.put(key, Box::new(Call::unattended(route)));
            }
            let mut entry = Entry::new(item.packet.clone(), item.call, None);
            entry.kept = Some(item.id);
            entries.push(entry);
        }
        self.outbox = Some(outbox);
        self.gate.put_first(entries);
    }

    fn change_outbox(&mut self, change: OutboxChange) {
        self.actions.push_back(Action::Outbox(Box::new(change)));
    }
}

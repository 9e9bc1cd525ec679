//! The durable outbox. A message on a `durable` route is stored until the server confirms it, and
//! is sent again when the player or the server is back.

use std::{collections::VecDeque, time::Duration};

use rand::RngExt;
use web_time::Instant;

use super::{
    action::{Action, CallKey, DurableMessage, OutboxChange},
    calls::{Calls, Persisted, Withdrawn},
    context::Context,
    packets::{is_request, packet_len},
    part::HAS_STORE,
    send_queue::Entry,
};
use crate::{
    message::{Cause, Digest, Format, Side},
    protocol::Packet,
    rules::Route,
};

/// The store holds a player's outbox as one value, which each change rewrites.
const MAX_MESSAGES: usize = 1024;

#[derive(Debug)]
pub(super) struct Outbox {
    /// The key of the player's outbox in the store. With none, nothing is persisted.
    key: Option<Digest>,
    state: State,
    items: VecDeque<Item>,
    bytes: usize,
    /// Whether the server acks envelopes, and drops their duplicates.
    has_envelopes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Loading,
    StoreUnreachable,
    Loaded,
}

#[derive(Debug)]
struct Item {
    id: u64,
    packet: Packet,
    expires: Instant,
    /// The call that last carried it, if it is a request.
    call: Option<CallKey>,
    is_written: bool,
}

impl Outbox {
    pub fn new(has_envelopes: bool) -> Self {
        Self { key: None, state: State::Loading, items: VecDeque::new(), bytes: 0, has_envelopes }
    }

    /// Turns to the outbox of the session's current player.
    pub fn open(&mut self, cx: &mut Context) {
        let key = match cx.player.id() {
            Some(player) if HAS_STORE && !cx.rules.observe && cx.rules.has_durable_route() => {
                Some(Digest::of([Digest::of(["outbox"]), cx.shared.scope, cx.path, player]))
            }
            _ => None,
        };
        if key != self.key {
            *self = Self { key, ..Self::new(self.has_envelopes) };
            if let Some(key) = key {
                emit(OutboxChange::Open(key), cx);
            }
        }
    }

    pub fn is_open(&self) -> bool {
        HAS_STORE && self.key.is_some()
    }

    /// Whether a new durable message has to wait, so as not to overtake the stored ones.
    pub fn is_loading(&self) -> bool {
        self.is_open() && self.state == State::Loading
    }

    /// Takes what earlier connections left, or `None` if the store cannot tell.
    pub fn load(&mut self, key: Digest, stored: Option<Vec<DurableMessage>>, cx: &Context) {
        if self.key != Some(key) || self.state == State::Loaded {
            return;
        }
        self.state = if stored.is_some() { State::Loaded } else { State::StoreUnreachable };
        for DurableMessage { id, saved, time_left } in stored.into_iter().flatten() {
            if let Some(packet) = cx.codec.restore(Side::Client, saved) {
                let expires = cx.now + time_left;
                self.push(Item { id, packet, expires, call: None, is_written: true });
            }
        }
    }

    /// For how long a message is stored. One that is not safe to repeat is not stored at all.
    pub fn lifetime(&self, packet: &Packet, route: &Route) -> Option<Duration> {
        let is_safe = route.idempotent || self.is_enveloped(packet);
        if self.is_open() && is_safe { route.durable } else { None }
    }

    #[cold]
    pub fn persist(
        &mut self,
        packet: &mut Packet,
        lifetime: Duration,
        cx: &mut Context,
    ) -> Result<Persisted, Cause> {
        while let Some(expired) = self.items.pop_front_if(|item| item.expires <= cx.now) {
            self.bytes -= packet_len(&expired.packet);
        }
        if self.state != State::Loaded {
            return Err(Cause::StoreUnavailable);
        }
        let is_too_large = self.bytes + packet_len(packet) > cx.rules.limits.buffer;
        if self.items.len() >= MAX_MESSAGES || is_too_large {
            return Err(Cause::Overloaded);
        }
        let (id, expires) = (cx.rng.random::<u64>(), cx.now + lifetime);
        let route = String::from_utf8_lossy(packet.route()).into_owned();
        let request_id = packet.id.as_ref().map(ToString::to_string);
        // A server may answer a repeated envelope with its first reply, under that copy's request
        // id. By then the client's own id may mean another request.
        if self.has_envelopes
            && is_request(packet)
            && let Some(renumbered) = cx.codec.renumber(packet, id as u32)
        {
            *packet = renumbered;
        }
        self.push(Item { id, packet: packet.clone(), expires, call: None, is_written: false });
        let message = DurableMessage { id, saved: cx.codec.save(packet), time_left: lifetime };
        emit(OutboxChange::Add(message, route, request_id), cx);
        Ok(Persisted { id, expires })
    }

    /// Notes which call carries a message, so that its reply confirms the message.
    pub fn note_queued(&mut self, entry: &Entry) {
        if let Some(item) = self.items.back_mut()
            && entry.durable == Some(item.id)
        {
            item.call = entry.call;
        }
    }

    /// Whether a message is neither confirmed nor expired.
    pub fn contains(&self, id: u64, now: Instant) -> bool {
        self.items.iter().any(|item| item.id == id && now < item.expires)
    }

    #[cold]
    pub fn note_written(
        &mut self,
        id: u64,
        packet: &Packet,
        cx: &mut Context,
    ) -> Result<(), Withdrawn> {
        if !self.contains(id, cx.now) {
            return Err(Withdrawn);
        }
        // Nothing confirms a plain notification, so writing it has to do.
        if !is_request(packet) && !self.is_enveloped(packet) {
            self.ack(id, cx);
        } else if let Some(item) = self.items.iter_mut().find(|item| item.id == id) {
            item.is_written = true;
        }
        Ok(())
    }

    /// Removes a message that the server has taken.
    pub fn ack(&mut self, id: u64, cx: &mut Context) {
        let position = self.items.iter().position(|item| item.id == id);
        if let Some(item) = position.and_then(|position| self.items.remove(position)) {
            self.bytes -= packet_len(&item.packet);
            emit(OutboxChange::Remove(id), cx);
        }
    }

    #[cold]
    pub fn handle_reply(&mut self, call: CallKey, cx: &mut Context) {
        if let Some(item) = self.items.iter().find(|item| item.call == Some(call)) {
            self.ack(item.id, cx);
        }
    }

    /// Queues, ahead of all else, the messages that are no longer on their way and that `may_send`
    /// allows. No client gets their replies.
    pub fn resend(
        &mut self,
        may_send: impl Fn(u64, &Packet, &Context) -> bool,
        calls: &mut Calls,
        cx: &mut Context,
    ) {
        let mut entries = Vec::new();
        for position in 0..self.items.len() {
            let item = &self.items[position];
            let is_on_its_way = item.call.map_or(!item.is_written, |key| calls.contains(key));
            let route = cx.route_of(&item.packet);
            let is_durable = cx.now < item.expires && self.lifetime(&item.packet, &route).is_some();
            if is_on_its_way || !is_durable || !may_send(item.id, &item.packet, cx) {
                continue;
            }
            let item = &mut self.items[position];
            item.call = is_request(&item.packet).then(|| calls.open_unattended(route));
            item.is_written = false;
            let entry = Entry::new(item.packet.clone(), item.call);
            entries.push(Entry { durable: Some(item.id), ..entry });
        }
        cx.send_queue.push_front(entries);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn is_enveloped(&self, packet: &Packet) -> bool {
        self.has_envelopes && packet.message.format == Format::Text
    }

    fn push(&mut self, item: Item) {
        self.bytes += packet_len(&item.packet);
        self.items.push_back(item);
    }
}

fn emit(change: OutboxChange, cx: &mut Context) {
    cx.emit(Action::Outbox(Box::new(change)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::testing::{context, packet, route};

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_stored_request_goes_out_once_and_its_reply_removes_it() {
        let durable = Route { durable: Some(MINUTE), idempotent: true, ..Route::default() };
        let cx = &mut context("json-rpc", route("save", durable));
        cx.player.set(Some(Digest::of(["ann"])), &cx.shared.players, cx.now);
        let (mut outbox, calls) = (Outbox::new(false), &mut Calls::new(false, cx));
        outbox.open(cx);
        let mut request = packet(Side::Client, r#"{"method":"save","id":1}"#, cx);
        assert_eq!(outbox.persist(&mut request, MINUTE, cx).err(), Some(Cause::StoreUnavailable));

        let stored = DurableMessage { id: 7, saved: cx.codec.save(&request), time_left: MINUTE };
        outbox.load(outbox.key.unwrap(), Some(vec![stored]), cx);
        outbox.resend(|_, _, _| true, calls, cx);
        outbox.resend(|_, _, _| true, calls, cx);
        let queued = cx.send_queue.pop(|_| true, Default::default, cx.now).unwrap();
        assert!(cx.send_queue.is_empty());
        outbox.handle_reply(queued.entries()[0].call.unwrap(), cx);
        assert!(!outbox.contains(7, cx.now));
    }
}

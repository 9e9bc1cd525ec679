//! The client's messages, in order, until the server's transport takes them. Whatever is still here
//! has not reached the server, so a request here can be withdrawn as `not_executed`.

use std::{collections::VecDeque, time::Instant};

use super::{
    Matched, Session,
    lane::{ITEM_OVERHEAD, packet_len, release_if_drained},
    pending::{Call, CallKey, Caller, Stage},
};
use crate::{
    message::{Cause, Failure, Frame, Message, Settlement},
    protocol::{Kind, Packet},
};

/// Fresh ids to try before sharing one. Only a client that aims for ours needs a second.
const RENUMBER_TRIES: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Gate {
    items: VecDeque<(Item, usize)>,
    bytes: usize,
    /// When the message at the head gets its token.
    pub throttled_until: Option<Instant>,
}

#[derive(Debug)]
enum Item {
    Frame(Frame),
    One(Box<Entry>),
    Batch {
        whole: Message,
        /// Its members as they came.
        came: Vec<Message>,
        entries: Vec<Entry>,
    },
}

#[derive(Debug)]
pub(super) struct Entry {
    pub packet: Packet,
    pub call: Option<CallKey>,
    /// Its id in the durable outbox.
    pub kept: Option<u64>,
    /// The route whose token it has yet to take.
    throttle: Option<Matched>,
}

impl Entry {
    pub fn new(packet: Packet, call: Option<CallKey>, throttle: Option<Matched>) -> Self {
        Self { packet, call, kept: None, throttle }
    }
}

impl Gate {
    pub fn push_frame(&mut self, frame: Frame) {
        let bytes = frame.payload_len() + ITEM_OVERHEAD;
        self.push(Item::Frame(frame), bytes);
    }

    pub fn push_entry(&mut self, entry: Entry) {
        let bytes = packet_len(&entry.packet) + size_of::<Entry>();
        self.push(Item::One(Box::new(entry)), bytes);
    }

    pub fn push_batch(&mut self, whole: Message, came: Vec<Message>, entries: Vec<Entry>) {
        let bytes = whole.bytes.len() + came.len() * size_of::<Entry>();
        self.push(Item::Batch { whole, came, entries }, bytes);
    }

    /// For requests that had left already, and so are older than all that wait.
    pub fn put_first(&mut self, entries: Vec<Entry>) {
        let count = entries.len();
        entries.into_iter().for_each(|entry| self.push_entry(entry));
        self.items.rotate_right(count);
    }

    fn push(&mut self, item: Item, bytes: usize) {
        self.bytes += bytes;
        self.items.push_back((item, bytes));
    }

    /// Empties the gate, and gives the messages that nothing else accounts for.
    pub fn abandon(&mut self) -> impl Iterator<Item = Packet> + use<> {
        let entries = std::mem::take(self).items.into_iter().flat_map(|(item, _)| match item {
            Item::Frame(Frame::Data(rest)) => vec![Entry::new(Packet::unknown(rest), None, None)],
            Item::Frame(_) => Vec::new(),
            Item::One(entry) => vec![*entry],
            Item::Batch { entries, .. } => entries,
        });
        let untracked = entries.filter(|entry| entry.call.is_none() && entry.kept.is_none());
        untracked.map(|entry| entry.packet)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }
}

impl Session {
    /// Moves the head of the gate to the server's lane, and says whether it could.
    pub(super) fn open_gate(&mut self, now: Instant) -> bool {
        let unacked = self.courier.as_ref().map_or(0, |courier| courier.bytes());
        if self.is_redialling() || unacked >= self.rules.limits.buffer {
            return false;
        }
        let Some((mut item, bytes)) = self.gate.items.pop_front() else { return false };
        let cleared = match &mut item {
            Item::Frame(Frame::Close(_)) => !self.is_lingering(unacked > 0, now),
            Item::Frame(_) => true,
            Item::One(entry) => self.is_cleared(entry, now),
            Item::Batch { entries, .. } => entries.iter_mut().all(|e| self.is_cleared(e, now)),
        };
        if !cleared {
            self.gate.items.push_front((item, bytes));
            return false;
        }
        self.gate.bytes -= bytes;
        release_if_drained(&mut self.gate.items);
        match item {
            Item::Frame(frame) => self.lanes.server.push(frame),
            Item::One(entry) => {
                let (call, kept) = (entry.call, entry.kept);
                if let Some(Packet { message, attachments, .. }) = self.write(*entry, now) {
                    self.send_to_server(message, call, kept, now);
                    attachments.into_iter().for_each(|it| self.lanes.server.push(Frame::Data(it)));
                }
            }
            Item::Batch { whole, came, entries } => {
                let calls: Vec<_> = entries.iter().filter_map(|entry| entry.call).collect();
                let members: Vec<_> =
                    entries.into_iter().filter_map(|e| self.write(e, now)).collect();
                if let Some(message) = self.rejoin(Some(whole), &came, &members) {
                    self.send_to_server(message, calls, None, now);
                }
            }
        }
        true
    }

    fn is_cleared(&mut self, entry: &mut Entry, now: Instant) -> bool {
        match entry.call.map(|key| self.pending.get(key).map(|call| call.stage)) {
            Some(Some(Stage::Claiming)) => return false,
            Some(Some(Stage::Queued)) if self.awaits_id(&entry.packet) => return false,
            None | Some(Some(Stage::Queued)) => {}
            // It will be skipped, and needs no token.
            Some(None | Some(Stage::Following | Stage::Written)) => return true,
        }
        let limit = entry.throttle.as_ref().and_then(|route| route.rate);
        let wait = limit.and_then(|it| self.player.get_or_insert_default().take(it, now).err());
        self.gate.throttled_until = wait.map(|wait| now + wait);
        entry.throttle.take_if(|_| wait.is_none());
        wait.is_none()
    }

    /// An edge that may not change an id waits for the origin's answer, which frees it.
    fn awaits_id(&self, request: &Packet) -> bool {
        self.keeps_ids() && self.rival_of(request).is_some_and(|rival| rival.callers.is_empty())
    }

    /// The packet that goes to the server now, unless the entry's call no longer wants that.
    fn write(&mut self, entry: Entry, now: Instant) -> Option<Packet> {
        let call = entry.call;
        let packet = self.mark_written(entry, now)?;
        self.log_for_restart(&packet, call);
        Some(packet)
    }

    fn mark_written(&mut self, entry: Entry, now: Instant) -> Option<Packet> {
        let Entry { mut packet, call, kept, .. } = entry;
        if kept.is_some_and(|id| !self.dispatch_kept(id, &packet, now)) {
            return None;
        }
        let Some(key) = call else { return Some(packet) };
        self.pending.get(key).filter(|call| call.stage == Stage::Queued)?;
        let mut call = self.pending.take(key)?;
        if self.is_out_of_step(&packet) {
            let failure = Failure { cause: Cause::Busy, outcome: call.outcome() };
            self.give_up_on_call(key, call, failure, now);
            self.flush_batches();
            return None;
        }
        call.stage = Stage::Written;
        call.tries += 1;
        if packet.kind != Kind::Request || packet.id.is_none() {
            self.settle(&mut call, Settlement::Executed, now);
            self.acknowledge_callers(&mut call, now);
            self.flush_batches();
            return Some(packet);
        }
        if call.tries == 1 {
            packet = self.reserve_id(key, &mut call, packet);
        }
        call.replies_due += 1;
        self.plan_resend(&mut call, &packet, now);
        self.pending.put(key, call);
        Some(packet)
    }

    /// Gives the request a fresh id if a reply under its own could be taken for another's.
    fn reserve_id(&mut self, key: CallKey, call: &mut Call, mut request: Packet) -> Packet {
        call.plain =
            call.record.is_none() && !call.route.idempotent && call.route.durable.is_none();
        for tries in 0..RENUMBER_TRIES {
            // Left as it is, a client's own repeat can still be caught by a server that checks ids.
            let is_harmless = |holder: &Call| {
                let is_present = |caller: &Caller| caller.connection == self.connection;
                call.plain && holder.plain && holder.callers.iter().any(is_present)
            };
            // Any id of the client's may be that of a call which has been forgotten.
            let is_unused = tries > 0 || !self.forgot_a_call;
            if self.rules.observe || self.rival_of(&request).map_or(is_unused, is_harmless) {
                break;
            }
            self.last_serial = self.last_serial.wrapping_add(1);
            let Some(fresh) = self.codec.renumber(&request, self.last_serial) else { break };
            request = fresh;
            call.plain = false;
        }
        call.wire_id.clone_from(&request.id);
        if let Some(id) = &request.id {
            self.pending.reserve_id(id.clone(), key);
        }
        request
    }
}

//! Ack envelopes towards a client that speaks them, for a server that does not.

use std::{collections::BTreeMap, time::Instant};

use super::{
    ClientEnvelopes, Session,
    dedup::Record,
    envelope::{Envelope, EnvelopeId, EnvelopeIds},
    lane::ITEM_OVERHEAD,
    queue::Retention,
};
use crate::{
    message::{Digest, Failure, Frame, Message, Reason},
    protocol::Packet,
    rules::{RecordName, Window},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ReceiptKey(u64);

#[derive(Debug)]
pub(super) struct Receipts {
    rule: ClientEnvelopes,
    owed: BTreeMap<ReceiptKey, Receipt>,
    /// That of the envelope whose payload is being admitted.
    current: Option<ReceiptKey>,
    last_key: ReceiptKey,
    push_ids: EnvelopeIds,
    unacked_pushes: BTreeMap<u64, Message>,
    unacked_bytes: usize,
}

/// One ACK or NACK, due when all the messages of its payload have been dealt with.
#[derive(Debug)]
struct Receipt {
    id: EnvelopeId,
    messages: u32,
    unfinished: usize,
    failure: Option<Failure>,
    connection: u32,
}

impl Receipts {
    pub fn new(rule: ClientEnvelopes, id_prefix: u64) -> Self {
        Self {
            rule,
            owed: BTreeMap::new(),
            current: None,
            last_key: ReceiptKey::default(),
            push_ids: EnvelopeIds::new(id_prefix),
            unacked_pushes: BTreeMap::new(),
            unacked_bytes: 0,
        }
    }

    pub fn is_reading_payload(&self) -> bool {
        self.current.is_some()
    }

    /// Adds a message to the current receipt.
    pub fn enrol(&mut self) -> Option<ReceiptKey> {
        let receipt = self.owed.get_mut(&self.current?)?;
        receipt.messages += 1;
        receipt.unfinished += 1;
        self.current
    }

    pub fn bytes(&self) -> usize {
        self.unacked_bytes
    }
}

impl Session {
    /// What the server should get of a client's message. One that is no envelope passes as it is.
    pub(super) fn unwrap_from_client(&mut self, message: Message) -> Option<Message> {
        let Some(receipts) = &mut self.receipts else { return Some(message) };
        match receipts.rule.format.read(&message) {
            Some(Envelope::Data(id, payload)) => {
                receipts.last_key.0 += 1;
                let receipt = Receipt {
                    id,
                    messages: 0,
                    unfinished: 1,
                    failure: None,
                    connection: self.connection,
                };
                receipts.owed.insert(receipts.last_key, receipt);
                receipts.current = Some(receipts.last_key);
                Some(payload)
            }
            // A push that the client turns down would fare no better a second time.
            Some(Envelope::Ack(id) | Envelope::Nack(id)) => {
                let push = receipts.unacked_pushes.remove(&receipts.push_ids.serial(&id)?)?;
                receipts.unacked_bytes -= push.bytes.len() + ITEM_OVERHEAD;
                None
            }
            None => Some(message),
        }
    }

    /// Puts a message that is being admitted back into its envelope.
    pub(super) fn rewrap_from_client(&self, message: Message) -> Message {
        let wrap = |r: &Receipts| r.rule.format.data(&r.owed.get(&r.current?)?.id, &message);
        self.receipts.as_deref().and_then(wrap).unwrap_or(message)
    }

    pub(super) fn end_payload(&mut self) {
        let current = self.receipts.as_mut().and_then(|receipts| receipts.current.take());
        self.finish_receipt(current, None);
    }

    /// An id is a duplicate only with the same content, so that a client whose counter starts over
    /// with the app loses nothing new.
    pub(super) fn envelope_record(&self, packet: &Packet) -> Option<Record> {
        let receipts = self.receipts.as_ref()?;
        let receipt = receipts.owed.get(&receipts.current?)?;
        let content = self.codec.content(packet);
        let parts =
            [b"envelope", receipt.id.as_bytes(), &receipt.messages.to_be_bytes(), content.as_ref()];
        let key = self.scoped(packet, Digest::of(parts));
        let name = RecordName::new(key, content, Window::Fixed(receipts.rule.window));
        Some(self.lasting_record(packet, name))
    }

    pub(super) fn finish_receipt(&mut self, key: Option<ReceiptKey>, failure: Option<Failure>) {
        let Some((receipts, key)) = self.receipts.as_mut().zip(key) else { return };
        let Some(receipt) = receipts.owed.get_mut(&key) else { return };
        receipt.unfinished -= 1;
        receipt.failure = receipt.failure.or(failure);
        if receipt.unfinished > 0 {
            return;
        }
        let Some(receipt) = receipts.owed.remove(&key).filter(|r| r.connection == self.connection)
        else {
            return;
        };
        // After the answers, so that a client that has the ACK has them too.
        self.batches.follow_with(receipts.rule.format.receipt(&receipt.id, receipt.failure));
    }

    /// Queues a push for a client that is there.
    pub(super) fn send_push_frames(
        &mut self,
        frames: impl IntoIterator<Item = Frame>,
        retention: Retention,
        now: Instant,
    ) {
        let Some(receipts) = self.receipts.as_mut().filter(|receipts| receipts.rule.wrap_pushes)
        else {
            return self.lanes.client.push_lasting(frames, retention, now);
        };
        let mut wrap = |frame: Frame| {
            let (serial, id) = receipts.push_ids.next();
            let Frame::Data(message) = &frame else { return (None, frame) };
            match receipts.rule.format.data(&id, message) {
                Some(wrapped) => (Some(serial), Frame::Data(wrapped)),
                None => (None, frame),
            }
        };
        // Only a held session has a later connection to send an unacked push on again.
        if self.hold.is_none() {
            let wrapped = frames.into_iter().map(|frame| wrap(frame).1);
            return self.lanes.client.push_lasting(wrapped, retention, now);
        }
        for frame in frames {
            match wrap(frame) {
                (Some(serial), Frame::Data(wrapped)) => {
                    receipts.unacked_bytes += wrapped.bytes.len() + ITEM_OVERHEAD;
                    receipts.unacked_pushes.insert(serial, wrapped.clone());
                    self.lanes.client.push(Frame::Data(wrapped));
                }
                (_, frame) => self.lanes.client.push_lasting([frame], Retention::Keep, now),
            }
        }
        if receipts.unacked_bytes > self.rules.limits.cache {
            self.end(Reason::Overloaded, now);
        }
    }

    /// Out of their envelopes.
    pub(super) fn unacked_pushes(&self) -> Vec<Frame> {
        let Some(receipts) = &self.receipts else { return Vec::new() };
        let unwrap = |push| match receipts.rule.format.read(push)? {
            Envelope::Data(_, payload) => Some(Frame::Data(payload)),
            Envelope::Ack(_) | Envelope::Nack(_) => None,
        };
        receipts.unacked_pushes.values().filter_map(unwrap).collect()
    }

    pub(super) fn resend_wrapped_pushes(&mut self) {
        let unacked = self.receipts.iter().flat_map(|receipts| receipts.unacked_pushes.values());
        unacked.for_each(|push| self.lanes.client.push(Frame::Data(push.clone())));
    }
}

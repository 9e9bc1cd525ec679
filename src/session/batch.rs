//! Answers a batch of requests with one batch, though rules may treat its members differently.
//!
//! The sidecar's own answers wait for the server's and go out with them. Nothing waits past that,
//! or past a timeout, so a batch whose members time out apart is answered in parts.

use std::collections::{BTreeMap, BTreeSet};

use super::{Session, answers::Source, lane::packet_len, pending::Caller};
use crate::{
    message::{Failure, Frame, Message},
    protocol::Packet,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BatchKey(u64);

#[derive(Debug, Default)]
pub(super) struct Batches {
    open: BTreeMap<BatchKey, Batch>,
    /// Those whose answers should go out once the current event has been handled.
    due: BTreeSet<BatchKey>,
    /// What will take the place of the server's batch that is being read.
    gathering: Option<Vec<Packet>>,
    /// Messages that go out after those.
    followers: Vec<Message>,
    bytes: usize,
    last_key: BatchKey,
}

#[derive(Debug)]
struct Batch {
    unanswered: usize,
    answers: Vec<Packet>,
}

impl Batches {
    pub fn open(&mut self, requests: usize) -> Option<BatchKey> {
        (requests > 0).then(|| {
            self.last_key.0 += 1;
            self.open.insert(self.last_key, Batch { unanswered: requests, answers: Vec::new() });
            self.last_key
        })
    }

    pub fn follow_with(&mut self, message: Message) {
        self.followers.push(message);
    }

    pub fn begin_gathering(&mut self) {
        self.gathering = Some(Vec::new());
    }

    pub fn gather(&mut self, packet: Packet) {
        self.gathering.get_or_insert_default().push(packet);
    }

    /// The server's members in their order, then the sidecar's answers to the same batches.
    pub fn end_gathering(&mut self) -> Vec<Packet> {
        let mut members = self.gathering.take().unwrap_or_default();
        while let Some(answers) = self.take_due() {
            members.extend(answers);
        }
        members
    }

    fn take_due(&mut self) -> Option<Vec<Packet>> {
        let key = self.due.pop_first()?;
        let batch = self.open.get_mut(&key)?;
        let answers = std::mem::take(&mut batch.answers);
        if batch.unanswered == 0 {
            self.open.remove(&key);
        }
        self.bytes -= answers.iter().map(packet_len).sum::<usize>();
        Some(answers)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Session {
    /// Sends a caller its answer, unless its connection is gone. A notification gets none, nor does
    /// a failed request in a protocol that has no error reply.
    pub(super) fn answer(
        &mut self,
        caller: &Caller,
        answer: Option<Packet>,
        failure: Option<Failure>,
        source: Source,
    ) {
        self.finish_receipt(caller.receipt, failure);
        let is_present = caller.connection == self.connection;
        // A failure has its own report, and a gathered reply is accounted for with its batch.
        let is_gathered = is_present && source == Source::Server && caller.batch.is_some();
        let is_gathered = is_gathered && self.batches.gathering.is_some();
        if failure.is_none() && !is_gathered && !(is_present && self.lanes.client.is_open()) {
            self.miss_client(answer.clone());
        }
        if !is_present {
            return;
        }
        let answer = answer.map(|answer| self.stamp(answer, caller.stamp));
        if let (Some(turn), Some(order), Some(to)) = (caller.turn, &mut self.order, &caller.address)
        {
            return order.answer(to.id(), turn, answer, |it| self.lanes.client.push_packet(it));
        }
        let batches = &mut self.batches;
        let Some((key, batch)) = caller.batch.and_then(|k| Some((k, batches.open.get_mut(&k)?)))
        else {
            return answer.into_iter().for_each(|answer| self.lanes.client.push_packet(answer));
        };
        batch.unanswered -= 1;
        if batch.unanswered == 0 || source != Source::Sidecar {
            batches.due.insert(key);
        }
        let Some(answer) = answer else { return };
        match (source, &mut batches.gathering) {
            (Source::Server, Some(members)) => members.push(answer),
            // A server that answers a batch piecemeal is heard as it spoke.
            (Source::Server, None) => self.lanes.client.push_packet(answer),
            (Source::Timeout | Source::Sidecar, _) => {
                batches.bytes += packet_len(&answer);
                batch.answers.push(answer);
            }
        }
    }

    pub(super) fn flush_batches(&mut self) {
        if self.batches.due.is_empty() && self.batches.followers.is_empty() {
            return;
        }
        while let Some(answers) = self.batches.take_due() {
            if let Some(message) = self.rejoin(None, &[], &answers) {
                self.lanes.client.push(Frame::Data(message));
            }
        }
        self.batches.followers.drain(..).for_each(|it| self.lanes.client.push(Frame::Data(it)));
    }

    /// The batch as it came if its members are unchanged, else a new one, unless none is left.
    pub(super) fn rejoin(
        &self,
        whole: Option<Message>,
        came: &[Message],
        members: &[Packet],
    ) -> Option<Message> {
        let unchanged = came.iter().eq(members.iter().map(|member| &member.message));
        whole
            .filter(|_| unchanged)
            .or_else(|| (!members.is_empty()).then(|| self.codec.join(members)))
    }
}

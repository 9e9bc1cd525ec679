//! Answers a batch of requests with one batch, though rules may treat its members differently.
//!
//! The sidecar's own answers wait for the server's and go out with them. Nothing waits past that,
//! or past a timeout, so a batch whose members time out apart is answered in parts.

use std::collections::{BTreeMap, BTreeSet};

use crate::{protocol::Packet, session::packets::packet_len};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchKey(u64);

/// Where an answer comes from, which decides how it joins the others of its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// It is the server's reply to this very request.
    Server,
    Timeout,
    /// It is a refusal, a recorded reply, or the reply to another copy.
    Sidecar,
}

#[derive(Debug, Default)]
pub(super) struct Batches {
    open: BTreeMap<BatchKey, Batch>,
    /// The batches whose answers go out once the current event has been handled.
    due: BTreeSet<BatchKey>,
    /// While a batch from the server is read, the members that will go to the client in its place.
    gathered: Option<Vec<Packet>>,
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
        if requests == 0 {
            return None;
        }
        self.last_key.0 += 1;
        self.open.insert(self.last_key, Batch { unanswered: requests, answers: Vec::new() });
        Some(self.last_key)
    }

    /// Counts a member as answered, and hands back an answer that has to go out by itself.
    #[cold]
    pub fn answer(
        &mut self,
        key: BatchKey,
        answer: Option<Packet>,
        source: Source,
    ) -> Option<Packet> {
        let Some(batch) = self.open.get_mut(&key) else { return answer };
        batch.unanswered -= 1;
        if batch.unanswered == 0 || source != Source::Sidecar {
            self.due.insert(key);
        }
        let answer = answer?;
        match (source, &mut self.gathered) {
            (Source::Server, Some(gathered)) => gathered.push(answer),
            // If the server answers a batch one member at a time, so does the sidecar.
            (Source::Server, None) => return Some(answer),
            (Source::Timeout | Source::Sidecar, _) => {
                self.bytes += packet_len(&answer);
                batch.answers.push(answer);
            }
        }
        None
    }

    pub fn is_gathering(&self) -> bool {
        self.gathered.is_some()
    }

    /// Starts to gather the members of a batch from the server, or adds one that answers nothing.
    pub fn gather(&mut self, packet: Option<Packet>) {
        self.gathered.get_or_insert_default().extend(packet);
    }

    /// The server's members in their order, and then the sidecar's answers to the same batches.
    pub fn end_gathering(&mut self) -> Vec<Packet> {
        let mut members = self.gathered.take().unwrap_or_default();
        while let Some(answers) = self.take_due() {
            members.extend(answers);
        }
        members
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn take_due(&mut self) -> Option<Vec<Packet>> {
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

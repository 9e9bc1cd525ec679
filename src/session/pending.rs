//! The requests that await an answer, found by key, by the id that the server sees, and by time.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque, btree_map::Entry},
    time::Instant,
};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{
    Matched, batch::BatchKey, dedup::Record, lane::packet_len, order::Turn, receipts::ReceiptKey,
};
use crate::{
    message::Outcome,
    policy::earliest,
    protocol::{Address, Id, Packet},
    rules::Spend,
};

/// What a call takes with its index entries, and what its claim takes while the store is asked.
const CALL_OVERHEAD: usize = 384;
const CLAIM_OVERHEAD: usize = 1536;

/// Names a call within its session. Keys rise with time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallKey(u64);

/// One run of a request on the server, which duplicates share.
#[derive(Debug)]
pub(super) struct Call {
    pub route: Matched,
    /// In order of arrival, and so of deadline. With none left, the call stays only to keep its id
    /// reserved and to cache a late reply.
    pub callers: VecDeque<Caller>,
    pub stage: Stage,
    /// Copies written to the server.
    pub tries: u32,
    pub replies_due: u32,
    /// The id that the server saw.
    pub wire_id: Option<Id>,
    /// Whether its id is the client's own, and a mix-up with an equal id would harm no rule.
    pub plain: bool,
    pub streaming: bool,
    pub replied: bool,
    pub spend: Option<Box<Spend>>,
    pub record: Option<Box<Record>>,
    /// Kept only while it may have to be queued again.
    pub request: Option<Box<Packet>>,
    pub resend_at: Option<Instant>,
    /// When to stop waiting for a late reply.
    pub expires_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// The store has been asked whether it ran before.
    Claiming,
    /// Another session is running it.
    Following,
    Queued,
    Written,
}

/// One request from the client, owed exactly one answer, or a notification that a rule follows.
#[derive(Debug)]
pub(super) struct Caller {
    /// `None` for a notification.
    pub address: Option<Address>,
    pub started: Instant,
    pub deadline: Option<Instant>,
    pub batch: Option<BatchKey>,
    pub turn: Option<Turn>,
    pub receipt: Option<ReceiptKey>,
    /// The sequence number for its answer.
    pub stamp: Option<u64>,
    /// For the report, should it fail.
    pub payload: Option<Box<[u8]>>,
    /// Which of a held session's client connections it came on.
    pub connection: u32,
    /// It joined a call that another request began.
    pub duplicate: bool,
}

impl Call {
    pub fn new(route: Matched, caller: Caller) -> Self {
        Self { callers: [caller].into(), ..Self::unattended(route) }
    }

    /// A call whose reply nobody waits for.
    pub fn unattended(route: Matched) -> Self {
        Self {
            route,
            callers: VecDeque::new(),
            stage: Stage::Queued,
            tries: 0,
            replies_due: 0,
            wire_id: None,
            plain: false,
            streaming: false,
            replied: false,
            spend: None,
            record: None,
            request: None,
            resend_at: None,
            expires_at: None,
        }
    }

    /// What a caller may assume if this call is withdrawn now. Until the store has said that the
    /// request is new, an earlier copy may have run. A durable one may run yet.
    pub fn outcome(&self) -> Outcome {
        match (self.stage, self.tries) {
            (Stage::Queued, 0) if self.route.durable.is_none() => Outcome::NotExecuted,
            _ => Outcome::Unknown,
        }
    }

    fn wake(&self) -> Option<Instant> {
        let deadline = self.callers.front().and_then(|caller| caller.deadline);
        earliest([deadline, self.resend_at, self.expires_at])
    }

    fn kept_bytes(&self) -> usize {
        self.request.as_deref().map_or(0, packet_len)
    }

    /// What it takes beside its request. The client chooses the lengths of ids and routes.
    fn overhead_bytes(&self) -> usize {
        let of_caller = |caller: &Caller| {
            size_of::<Caller>()
                + caller.address.as_ref().map_or(0, Address::heap_bytes)
                + caller.payload.as_ref().map_or(0, |payload| payload.len())
        };
        CALL_OVERHEAD
            + if self.record.is_some() { CLAIM_OVERHEAD } else { 0 }
            + self.wire_id.as_ref().map_or(0, Id::heap_bytes)
            + self.callers.iter().map(of_caller).sum::<usize>()
    }
}

/// A call is changed by taking it out and putting it back, which keeps the indexes true.
#[derive(Debug, Default)]
pub(super) struct Pending {
    calls: HashMap<CallKey, Box<Call>>,
    /// Equal ids are answered first in, first out. Ids mostly rise, so a tree keeps those in
    /// use side by side in memory.
    by_id: BTreeMap<Id, SmallVec<[CallKey; 1]>>,
    wakes: BTreeSet<(Instant, CallKey)>,
    /// The wake of the call taken last. It stays in `wakes`, since most calls come back with it.
    stale_wake: Option<(Instant, CallKey)>,
    /// Written calls that nobody waits for.
    abandoned: BTreeSet<CallKey>,
    callers: usize,
    kept_bytes: usize,
    overhead_bytes: usize,
    last_key: CallKey,
}

impl Pending {
    pub fn new_key(&mut self) -> CallKey {
        self.last_key.0 += 1;
        self.last_key
    }

    pub fn put(&mut self, key: CallKey, call: Box<Call>) {
        let wake = call.wake().map(|wake| (wake, key));
        if self.stale_wake.take_if(|stale| Some(*stale) == wake).is_none() {
            self.wakes.extend(wake);
        }
        if call.callers.is_empty() && call.tries > 0 {
            self.abandoned.insert(key);
        }
        self.callers += call.callers.len();
        self.kept_bytes += call.kept_bytes();
        self.overhead_bytes += call.overhead_bytes();
        self.calls.insert(key, call);
    }

    pub fn take(&mut self, key: CallKey) -> Option<Box<Call>> {
        let call = self.calls.remove(&key)?;
        let wake = call.wake().map(|wake| (wake, key));
        if let Some(stale) = std::mem::replace(&mut self.stale_wake, wake) {
            self.wakes.remove(&stale);
        }
        if call.callers.is_empty() {
            self.abandoned.remove(&key);
        }
        self.callers -= call.callers.len();
        self.kept_bytes -= call.kept_bytes();
        self.overhead_bytes -= call.overhead_bytes();
        Some(call)
    }

    pub fn get(&self, key: CallKey) -> Option<&Call> {
        self.calls.get(&key).map(Box::as_ref)
    }

    /// Whether a call still has a caller to answer.
    pub fn is_awaited(&self, key: CallKey) -> bool {
        self.get(key).is_some_and(|call| !call.callers.is_empty())
    }

    /// Oldest first.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.keys().into_iter().filter_map(|key| self.get(key))
    }

    pub fn keys(&self) -> Vec<CallKey> {
        let mut keys: Vec<_> = self.calls.keys().copied().collect();
        keys.sort_unstable();
        keys
    }

    pub fn reserve_id(&mut self, id: Id, key: CallKey) {
        self.by_id.entry(id).or_default().push(key);
    }

    pub fn release_id(&mut self, id: Id, key: CallKey) {
        let Entry::Occupied(mut holders) = self.by_id.entry(id) else { return };
        if let Some(place) = holders.get().iter().position(|holder| *holder == key) {
            holders.get_mut().remove(place);
        }
        if holders.get().is_empty() {
            holders.remove();
        }
        if self.calls.is_empty() && self.calls.capacity() > super::lane::IDLE_CAPACITY {
            self.calls.shrink_to_fit();
        }
    }

    /// The first call that was written under this id.
    pub fn holder_of(&self, id: &Id) -> Option<CallKey> {
        self.by_id.get(id)?.first().copied()
    }

    pub fn next_wake(&self) -> Option<(Instant, CallKey)> {
        self.wakes.iter().copied().find(|&wake| Some(wake) != self.stale_wake)
    }

    /// The oldest abandoned call, if there are more than `limit`.
    pub fn surplus_abandoned(&self, limit: usize) -> Option<CallKey> {
        self.abandoned.first().copied().filter(|_| self.abandoned.len() > limit)
    }

    pub fn callers(&self) -> usize {
        self.callers
    }

    pub fn overhead_bytes(&self) -> usize {
        self.overhead_bytes
    }

    pub fn kept_bytes(&self) -> usize {
        self.kept_bytes
    }
}

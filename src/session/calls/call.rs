//! A call, which is one run of a request on the server, and the callers that wait for it.

use std::{collections::VecDeque, hint::cold_path};

use web_time::Instant;

use super::{batches::BatchKey, order::Turn};
use crate::{
    message::{ClaimResult, Outcome},
    policy::earliest,
    protocol::{Address, Id, Packet},
    rules::{Admission, Decision, Guards, OverRate, RecordName, Spend, Step, Watched},
    session::{
        acks::AckKey,
        action::{Action, CallKey},
        context::Context,
        dedup::{Place, Record},
        packets::packet_len,
        part::{Part, part},
        rules::Matched,
    },
};

/// What a call takes with its index entries, and what its claim takes while the store is asked.
const CALL_OVERHEAD: usize = 384;
const CLAIM_OVERHEAD: usize = 1536;

#[derive(Debug)]
pub(super) struct Call {
    pub route: Matched,
    /// The first request and its duplicates, in order of arrival and so of deadline. With none
    /// left, the call stays only to keep its id reserved and to record a late reply.
    pub callers: VecDeque<Caller>,
    pub stage: Stage,
    /// How many copies were written to the server.
    pub tries: u32,
    pub replies_due: u32,
    /// The id that the server saw.
    pub wire_id: Option<Id>,
    /// True if the id was not rewritten and the route has no dedup, retry or `durable`.
    pub is_plain: bool,
    pub is_streaming: bool,
    pub has_reply: bool,
    /// An earlier copy may have run and left no record that this session can read.
    pub may_have_run_elsewhere: bool,
    pub spend: Option<Box<Spend>>,
    pub record: Option<Part<OpenRecord>>,
    /// The request is kept only while it may have to be queued again.
    pub request: Option<Box<Packet>>,
    pub resend_at: Option<Instant>,
    /// When to stop waiting for a late reply.
    pub expires_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// The store has been asked whether the request ran before.
    Claiming,
    /// Another session is running the request.
    Following,
    Queued,
    Written,
}

/// A record that its call has yet to settle.
#[derive(Debug)]
pub(super) struct OpenRecord {
    pub name: RecordName,
    /// A record in the store has the admission that claims it.
    pub admission: Option<Admission>,
}

/// One request from the client, which is owed exactly one answer, or a notification that a rule
/// follows. Only the `Responder` consumes a caller.
#[derive(Debug)]
pub(super) struct Caller {
    /// A notification has no address.
    pub address: Option<Address>,
    pub started: Instant,
    pub deadline: Option<Instant>,
    pub batch: Option<BatchKey>,
    pub turn: Option<Turn>,
    pub ack: Option<AckKey>,
    /// The sequence number that its answer carries.
    pub sequence_number: Option<u64>,
    /// The payload goes into the report if the request fails.
    pub payload: Option<Box<[u8]>>,
    /// Which of a held session's client connections it came on.
    pub connection: u32,
    /// It joined a call that another request began.
    pub is_duplicate: bool,
    pub watched: Option<Watched>,
}

impl Stage {
    pub fn label(self) -> &'static str {
        match self {
            Stage::Claiming => "claiming",
            Stage::Following => "following",
            Stage::Queued => "queued",
            Stage::Written => "written",
        }
    }
}

impl Caller {
    /// Whether this is an edge, whose origin looks for the request's duplicates.
    pub fn has_record_at_origin(&self, cx: &Context) -> bool {
        let request = cx.origin.as_ref().zip(self.address.as_ref());
        request.is_some_and(|(origin, address)| origin.dedups(address.route()))
    }
}

impl Call {
    pub fn new(route: Matched, caller: Option<Caller>) -> Box<Self> {
        Box::new(Self {
            route,
            callers: caller.map_or_else(VecDeque::new, |caller| [caller].into()),
            stage: Stage::Queued,
            tries: 0,
            replies_due: 0,
            wire_id: None,
            is_plain: false,
            is_streaming: false,
            has_reply: false,
            may_have_run_elsewhere: false,
            spend: None,
            record: None,
            request: None,
            resend_at: None,
            expires_at: None,
        })
    }

    /// What a caller may assume if this call is withdrawn now. Until the store has said that the
    /// request is new, an earlier copy may have run. A durable one may run yet.
    pub fn outcome(&self) -> Outcome {
        match (self.stage, self.tries) {
            (Stage::Queued, 0) if self.route.durable.is_none() => Outcome::NotExecuted,
            _ => Outcome::Unknown,
        }
    }

    /// Whether any caller expects an answer, which a notification does not.
    pub fn has_request(&self) -> bool {
        self.callers.iter().any(|caller| caller.address.is_some())
    }

    /// What the session's watcher knows the first caller by.
    pub fn watched(&self) -> Option<(Watched, Matched)> {
        Some((self.callers.front()?.watched.clone()?, self.route.clone()))
    }

    pub fn mark_as_duplicate(&mut self) {
        for caller in &mut self.callers {
            caller.is_duplicate = true;
        }
    }

    /// The route, if its messages wait for their rate token at the head of the send queue.
    pub fn throttle(&self, cx: &Context) -> Option<Matched> {
        (self.route.rate?.over == OverRate::Delay && !cx.rules.observe).then(|| self.route.clone())
    }

    /// Takes the first step for a call that this session does not know as a duplicate.
    pub fn start_admission(
        &mut self,
        message: &Packet,
        record: Option<Record>,
        cx: &mut Context,
    ) -> Step {
        let rate = if self.throttle(cx).is_some() { None } else { self.route.rate };
        let is_draining = cx.closing.is_draining() && self.has_request();
        let player = || cx.player.state().clone();
        let guards =
            Guards::for_message(message, &self.route, rate, &cx.codec, player, is_draining);
        if record.is_none() && guards.is_empty() {
            return Step::Done(Decision::Run);
        }
        cold_path();
        let stored = record.filter(|it| it.place == Place::Store).map(|it| it.name);
        let mut admission = Admission::new(Vec::from_iter(stored), guards);
        let step = admission.start(cx.now);
        if step == Step::Done(Decision::Run) {
            self.spend = admission.take_spend();
        }
        if let Some(Record { name, .. }) = record {
            let admission = stored.is_some().then_some(admission);
            self.record = part(|| Some(OpenRecord { name, admission }));
        }
        step
    }

    /// Passes on the store's answer, unless the call's record has been settled meanwhile.
    pub fn resume_admission(&mut self, result: ClaimResult, cx: &Context) -> Option<Step> {
        let admission = self.record.as_mut()?.admission.as_mut()?;
        let step = admission.resume(result, cx.now);
        if step == Step::Done(Decision::Run) {
            self.spend = admission.take_spend();
        }
        Some(step)
    }

    #[cold]
    pub fn ask_store(&mut self, key: CallKey, question: Step, cx: &mut Context) {
        let (action, stage) = match question {
            Step::LookUp(claim) => (Action::LookUp(key, claim), Stage::Claiming),
            Step::Claim(claim) => (Action::Claim(key, claim), Stage::Claiming),
            Step::Wait(claim) => (Action::Wait(key, claim), Stage::Following),
            Step::Done(_) => return,
        };
        cx.emit(action);
        if self.stage != Stage::Following {
            self.stage = stage;
        }
    }

    /// Plans the next try of a kept request that has just been written, if its route is
    /// `idempotent`. Each try gets an equal share of the one timeout, plus jitter.
    #[cold]
    pub fn plan_retry(&mut self, written: &Packet, cx: &mut Context) {
        // Beyond an edge lies a link that loses nothing, and an origin that retries for itself.
        // Where replies carry no id, one more of them would be taken for the next request's.
        self.request = None;
        let may_retry = self.route.idempotent
            && !(cx.linked.server || cx.rules.observe || cx.rules.protocol.matches_by_order());
        if !may_retry {
            return;
        }
        if self.tries == 1 {
            cx.shared.retry_budget.record_first_try();
        }
        let retry = self.route.rules().retry;
        if self.tries >= retry.tries {
            return;
        }
        self.request = Some(Box::new(written.clone()));
        self.resend_at = self.route.timeout.map(|timeout| {
            let share = timeout / retry.tries;
            let mut backoff = retry.backoff;
            backoff.cap = backoff.cap.min(share / retry.tries);
            cx.now + share + backoff.full_jitter(self.tries - 1, &mut cx.rng)
        });
    }

    /// Notes that the server has the request, so that it is never sent again.
    pub fn stop_retrying(&mut self) {
        self.stage = Stage::Written;
        self.request = None;
        self.resend_at = None;
    }

    pub fn deadline(&self) -> Option<Instant> {
        let first = self.callers.front().and_then(|caller| caller.deadline);
        earliest([first, self.resend_at, self.expires_at])
    }

    pub fn request_bytes(&self) -> usize {
        self.request.as_deref().map_or(0, packet_len)
    }

    /// What the call takes beside its request. The client chooses the lengths of ids and routes.
    pub fn overhead_bytes(&self) -> usize {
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

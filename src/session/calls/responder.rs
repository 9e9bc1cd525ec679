//! Creates the callers, and consumes each with its one answer and its report.

use std::time::Duration;

use super::{
    batches::{BatchKey, Batches, Source},
    call::{Call, Caller, Stage},
    order::AnswerOrder,
};
use crate::{
    message::{Cause, Failure, Frame, Outcome, Side},
    protocol::{Address, Packet, Value},
    rules::RequestEvent,
    session::{
        acks::ClientAcks,
        action::{Action, Report, Verdict},
        context::Context,
        packets::is_request,
        part::{HAS_RULES, OriginPart, part},
        pushes,
        rules::Matched,
        sequence,
    },
};

/// A message from the client, with what its answer needs.
#[derive(Debug)]
pub struct Incoming {
    pub packet: Packet,
    pub route: Matched,
    pub batch: Option<BatchKey>,
    /// The sequence number that its answer carries.
    pub sequence_number: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Responder {
    pub batches: Batches,
    pub acks: Option<OriginPart<ClientAcks>>,
    order: Option<Box<AnswerOrder>>,
    /// How many client connections a held session has lost.
    connection: u32,
}

impl Responder {
    pub fn new(cx: &Context) -> Self {
        Self {
            batches: Batches::default(),
            acks: part(|| cx.rules.client_envelopes.clone().map(ClientAcks::new)),
            order: cx.rules.protocol.matches_by_order().then(Box::default),
            connection: 0,
        }
    }

    pub fn new_caller(&mut self, incoming: &Incoming, cx: &mut Context) -> Caller {
        let Incoming { packet, route, batch, sequence_number } = incoming;
        let mut caller = Caller {
            address: None,
            started: cx.now,
            deadline: None,
            batch: None,
            turn: None,
            ack: self.acks.as_mut().and_then(|acks| acks.add_message()),
            sequence_number: *sequence_number,
            payload: cx.excerpt(&packet.message),
            connection: self.connection,
            is_duplicate: false,
            watched: cx.watch(packet, route),
        };
        if is_request(packet) {
            let address = caller.address.insert(cx.codec.address(packet));
            caller.deadline = timeout(packet, route, cx).map(|timeout| cx.now + timeout);
            caller.batch = *batch;
            if let (Some(order), None) = (&mut self.order, batch) {
                caller.turn = Some(order.next_turn(address.id()));
            }
        }
        caller
    }

    /// Gives every caller the reply, each under its own id.
    pub fn reply(&mut self, call: &mut Call, reply: Packet, cx: &mut Context) {
        while let Some(caller) = call.callers.pop_front() {
            // Many small duplicates must not turn one large reply into a flood.
            if caller.is_duplicate && self.is_client_flooded(cx) {
                self.fail(call, caller, Failure::unknown(Cause::AlreadyExecuted), &[], cx);
                continue;
            }
            let verdict = if caller.is_duplicate { Verdict::Replayed } else { Verdict::Answered };
            report(call, &caller, verdict, cx);
            let is_its_own = !caller.is_duplicate && call.tries == 1;
            let has_its_id = || call.wire_id.as_ref() == caller.address.as_ref().map(Address::id);
            if is_its_own && call.callers.is_empty() && (call.is_plain || has_its_id()) {
                return self.send(caller, Some(reply), None, Source::Server, cx);
            }
            let answer = caller.address.as_ref().map(|to| cx.codec.readdress(&reply, to));
            let source = if is_its_own { Source::Server } else { Source::Sidecar };
            self.send(caller, answer, None, source, cx);
        }
    }

    /// Passes an item of a stream to the callers, who go on waiting for its end.
    pub fn stream(&self, call: &Call, item: &Packet, cx: &mut Context) {
        let present = call.callers.iter().filter(|caller| self.is_present(caller));
        for address in present.filter_map(|caller| caller.address.as_ref()) {
            cx.sides.client.push_packet(cx.codec.readdress(item, address));
        }
    }

    /// Finishes the callers of a notification that has been written.
    pub fn acknowledge(&mut self, call: &mut Call, cx: &mut Context) {
        while let Some(caller) = call.callers.pop_front() {
            // A request that duplicates a notification has no reply to share.
            if caller.address.is_some() {
                self.fail(call, caller, Failure::unknown(Cause::AlreadyExecuted), &[], cx);
                continue;
            }
            if caller.is_duplicate {
                report(call, &caller, Verdict::Replayed, cx);
            }
            self.send(caller, None, None, Source::Sidecar, cx);
        }
    }

    pub fn fail_all(&mut self, call: &mut Call, failure: Failure, cx: &mut Context) {
        while let Some(caller) = call.callers.pop_front() {
            self.fail(call, caller, failure, &[], cx);
        }
    }

    /// `details` are further fields for the error's template.
    #[cold]
    pub fn fail(
        &mut self,
        call: &Call,
        caller: Caller,
        mut failure: Failure,
        details: &[(&str, Value)],
        cx: &mut Context,
    ) {
        // Only the origin has the records that show whether an earlier copy has run.
        if caller.has_record_at_origin(cx) {
            failure.outcome = Outcome::Unknown;
        }
        if call.may_have_run_elsewhere {
            failure.outcome = Outcome::Unknown;
        }
        report(call, &caller, Verdict::Failed(failure), cx);
        let number = caller.sequence_number.map(|number| ("sequence", Value::Int(number.into())));
        let details = [details, number.as_slice()].concat();
        let template = call.route.error.as_ref();
        let error =
            caller.address.as_ref().and_then(|to| cx.codec.error(to, failure, template, &details));
        let source =
            if failure.cause == Cause::Timeout { Source::Timeout } else { Source::Sidecar };
        self.send(caller, error, Some(failure), source, cx);
    }

    /// Consumes a caller, and sends its answer unless its connection is gone. A notification gets
    /// no answer, and neither does a failed request in a protocol that has no error reply.
    pub fn send(
        &mut self,
        caller: Caller,
        mut answer: Option<Packet>,
        failure: Option<Failure>,
        source: Source,
        cx: &mut Context,
    ) {
        if let (Some(acks), Some(key)) = (&mut self.acks, caller.ack) {
            acks.finish_message(key, failure);
        }
        let is_present = self.is_present(&caller);
        let is_gathered =
            source == Source::Server && caller.batch.is_some() && self.batches.is_gathering();
        // A failure has its own report, and a gathered reply is accounted for with its batch.
        if failure.is_none() && !(is_present && (is_gathered || cx.sides.client.is_open())) {
            pushes::report_missed(answer.clone(), cx);
        }
        if !is_present {
            return;
        }
        if HAS_RULES && let (Some(answer), Some(number)) = (&mut answer, caller.sequence_number) {
            sequence::write_number(answer, number, cx);
        }
        if let (Some(turn), Some(order), Some(to)) = (caller.turn, &mut self.order, &caller.address)
        {
            return order.answer(to.id(), turn, answer, |it| cx.sides.client.push_packet(it));
        }
        if let Some(batch) = caller.batch {
            answer = self.batches.answer(batch, answer, source);
        }
        if let Some(answer) = answer {
            cx.sides.client.push_packet(answer);
        }
    }

    /// Sends the batches that are due, and then the ACKs, so that a client with the ACK of an
    /// envelope has its answers too.
    #[inline]
    pub fn flush(&mut self, cx: &mut Context) {
        if self.batches.has_due() || self.acks.is_some() {
            self.send_due(cx);
        }
    }

    #[cold]
    fn send_due(&mut self, cx: &mut Context) {
        while let Some(answers) = self.batches.take_due() {
            if !answers.is_empty() {
                cx.sides.client.push(Frame::Data(cx.codec.join(&answers)));
            }
        }
        if let Some(acks) = &mut self.acks {
            for ack in acks.take_due() {
                cx.sides.client.push(Frame::Data(ack));
            }
        }
    }

    /// The connection that takes a lost one's place is owed none of its answers.
    pub fn forget_client(&mut self) {
        self.connection += 1;
        self.batches = Batches::default();
        if let Some(order) = &mut self.order {
            **order = AnswerOrder::default();
        }
        if let Some(acks) = &mut self.acks {
            acks.forget_client();
        }
    }

    /// Whether a caller came on the client's present connection.
    pub fn is_present(&self, caller: &Caller) -> bool {
        caller.connection == self.connection
    }

    /// The size of the answers that wait for earlier ones.
    pub fn ordered_bytes(&self) -> usize {
        self.order.as_ref().map_or(0, |order| order.bytes())
    }

    pub fn is_client_flooded(&self, cx: &Context) -> bool {
        let queued = cx.sides.client.bytes() + self.batches.bytes() + self.ordered_bytes();
        queued >= cx.flood_limit(Side::Client)
    }
}

fn timeout(request: &Packet, route: &Matched, cx: &Context) -> Option<Duration> {
    // With no error to give in its place, a late reply is better than none.
    if route.error.is_none() && !cx.rules.protocol.has_error_reply() {
        return None;
    }
    let (is_named, timeout) = match &cx.origin {
        Some(origin) => (origin.has_route(request.route()), origin.timeout(request.route())?),
        None => (route.position().is_some(), route.timeout?),
    };
    // An open-ended request times out only where a route names it.
    (is_named || !cx.codec.is_open_ended(request)).then_some(timeout)
}

fn report(call: &Call, caller: &Caller, verdict: Verdict, cx: &mut Context) {
    if let Some(watched) = &caller.watched {
        match verdict {
            // The watcher has seen the reply itself.
            Verdict::Answered => {}
            Verdict::Replayed => watched.note(RequestEvent::Replayed, cx.now),
            Verdict::Failed(Failure { cause, outcome }) => {
                let follows = caller.is_duplicate || call.stage == Stage::Following;
                if follows && outcome == Outcome::Unknown {
                    watched.note(RequestEvent::Duplicate, cx.now);
                }
                watched.note(RequestEvent::Failed(cause.label(), outcome), cx.now);
            }
        }
    }
    let has_failed = matches!(verdict, Verdict::Failed(_));
    cx.emit(Action::Report(Report {
        route: call.route.clone(),
        address: caller.address.clone(),
        verdict,
        elapsed: cx.now - caller.started,
        tries: call.tries,
        payload: if has_failed { caller.payload.clone() } else { None },
    }));
}

//! Where replies carry no id, only their order ties them to requests. So the client gets its answers
//! in the order of its requests, and no reply is cached until the server's order is proven.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use super::{
    Session,
    lane::{ITEM_OVERHEAD, packet_len},
    pending::{Call, CallKey},
};
use crate::{
    message::{Cause, Failure},
    protocol::{Id, Packet},
};

/// A request's place among those that have the same reply route.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn(u32);

/// An `Id` is a reply's route here, so the description bounds all three sets of them.
#[derive(Debug, Default)]
pub(super) struct Order {
    queues: BTreeMap<Id, Queue>,
    queued_bytes: usize,
    /// Replies that came while a later request was with the server too. If it ignored one, they are
    /// the wrong ones. That is ruled out once it has answered all.
    unproven: BTreeMap<Id, Vec<(CallKey, Packet)>>,
    unproven_bytes: usize,
    /// Where one of those went to a request that had timed out. The client has moved on from it, so
    /// it would not pair the rest as the sidecar does.
    doubted: BTreeSet<Id>,
}

#[derive(Debug, Default)]
struct Queue {
    first: u32,
    answers: VecDeque<Answer>,
}

#[derive(Debug)]
enum Answer {
    Awaited,
    /// `None` for a failure in a protocol that has no error reply.
    Ready(Option<Box<Packet>>),
}

impl Order {
    pub fn enrol(&mut self, route: &Id) -> Turn {
        let queue = self.queues.entry(route.clone()).or_default();
        let turn = Turn(queue.first.wrapping_add(queue.answers.len() as u32));
        queue.answers.push_back(Answer::Awaited);
        turn
    }

    /// Takes an answer, and passes on all whose turn has come.
    pub fn answer(
        &mut self,
        route: &Id,
        Turn(turn): Turn,
        answer: Option<Packet>,
        mut send: impl FnMut(Packet),
    ) {
        let Some(Queue { first, answers }) = self.queues.get_mut(route) else { return };
        let size = |answer: Option<&Packet>| answer.map_or(ITEM_OVERHEAD, packet_len);
        self.queued_bytes += size(answer.as_ref());
        answers[turn.wrapping_sub(*first) as usize] = Answer::Ready(answer.map(Box::new));
        while let Some(Answer::Ready(answer)) =
            answers.pop_front_if(|answer| matches!(answer, Answer::Ready(_)))
        {
            *first = first.wrapping_add(1);
            self.queued_bytes -= size(answer.as_deref());
            answer.into_iter().for_each(|answer| send(*answer));
        }
    }

    /// A connection that takes a lost one's place is owed none of its answers.
    pub fn forget_client(&mut self) {
        (self.queues, self.queued_bytes) = Default::default();
    }

    /// The order has been proven, or never will be.
    pub fn resolve(&mut self, route: &Id) -> Vec<(CallKey, Packet)> {
        self.doubted.remove(route);
        self.take_unproven(route)
    }

    fn take_unproven(&mut self, route: &Id) -> Vec<(CallKey, Packet)> {
        let replies = self.unproven.remove(route).unwrap_or_default();
        self.unproven_bytes -= replies.iter().map(|(_, reply)| packet_len(reply)).sum::<usize>();
        replies
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    pub fn bytes(&self) -> usize {
        self.queued_bytes + self.unproven_bytes
    }
}

impl Session {
    /// Whether a request has timed out whose reply may have gone to an earlier one. Either the server
    /// is slow or it ignored that one, and the next reply would not tell which.
    pub(super) fn is_out_of_step(&self, request: &Packet) -> bool {
        let order = self.order.as_ref().zip(request.id.as_ref());
        order.is_some_and(|(order, route)| order.doubted.contains(route))
            && self.rival_of(request).is_some_and(|rival| rival.expires_at.is_some())
    }

    /// Takes the reply to the oldest call of its route.
    pub(super) fn take_in_order(
        &mut self,
        key: CallKey,
        call: Box<Call>,
        reply: Packet,
        now: Instant,
    ) {
        let (Some(order), Some(route)) = (&mut self.order, call.wire_id.clone()) else { return };
        self.pending.release_id(route.clone(), key);
        if self.pending.holder_of(&route).is_none() {
            for (key, reply) in order.resolve(&route) {
                let Some(mut proven) = self.pending.take(key) else { continue };
                proven.replies_due = 0;
                self.conclude(key, proven, reply, now);
            }
            return self.conclude(key, call, reply, now);
        }
        // An origin answers every request, so an edge is never in doubt.
        let is_late = call.callers.front().is_none_or(|caller| caller.duplicate);
        if is_late && !(self.linked.server || self.rules.observe) {
            order.doubted.insert(route.clone());
        }
        if call.record.is_some() || order.doubted.contains(&route) {
            self.await_proof(&route, key, call, reply, now);
        } else {
            self.conclude(key, call, reply, now);
        }
        self.unblock_line(&route, now);
    }

    fn await_proof(
        &mut self,
        route: &Id,
        key: CallKey,
        mut call: Box<Call>,
        reply: Packet,
        now: Instant,
    ) {
        let Some(order) = &mut self.order else { return };
        // With no timeout behind it, its first caller would pair them just so with no sidecar.
        let own = usize::from(!order.doubted.contains(route)).min(call.callers.len());
        let has_room = order.unproven_bytes + packet_len(&reply) <= self.rules.limits.buffer;
        if has_room {
            order.unproven_bytes += packet_len(&reply);
            order.unproven.entry(route.clone()).or_default().push((key, reply.clone()));
        }
        let waiting = call.callers.split_off(own);
        self.answer_callers(&mut call, reply, now);
        call.callers = waiting;
        if !has_room {
            return self.forgo_proof(key, call, now);
        }
        call.replies_due = 1;
        self.await_late_reply(&mut call, now);
        self.retire(key, call, now);
    }

    /// Callers that await a proof keep the answers behind theirs waiting, which has its limit.
    fn unblock_line(&mut self, route: &Id, now: Instant) {
        let limit = self.rules.limits.buffer;
        let Some(order) = self.order.as_mut().filter(|it| it.queued_bytes >= limit) else { return };
        for (key, _) in order.take_unproven(route) {
            let Some(call) = self.pending.take(key) else { continue };
            self.forgo_proof(key, call, now);
        }
    }

    fn forgo_proof(&mut self, key: CallKey, mut call: Box<Call>, now: Instant) {
        self.fail_callers(&mut call, Failure::unknown(Cause::Overloaded), now);
        self.withdraw(key, call, now);
    }
}

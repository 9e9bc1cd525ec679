//! Where replies carry no id, only their order ties them to requests. So the client gets its answers
//! in the order of its requests, and no reply is cached until the server's order is proven.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use super::{
    Session,
    lane::{ITEM_OVERHEAD, packet_len},
    pending::{Call, CallKey},
};
use crate::{
    message::Settlement,
    protocol::{Id, Packet},
};

/// A request's place among those that have the same reply route.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn(u32);

/// An `Id` is a reply's route here, so the description bounds both maps.
#[derive(Debug, Default)]
pub(super) struct Order {
    queues: BTreeMap<Id, Queue>,
    queued_bytes: usize,
    /// Replies that came while a later request was with the server too. If it ignored one, they are
    /// the wrong ones. That is ruled out once it has answered all.
    unproven: BTreeMap<Id, Vec<(CallKey, Packet)>>,
    unproven_bytes: usize,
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

    pub fn take_unproven(&mut self, route: &Id) -> Vec<(CallKey, Packet)> {
        let replies = self.unproven.remove(route).unwrap_or_default();
        self.unproven_bytes -= replies.iter().map(|(_, reply)| packet_len(reply)).sum::<usize>();
        replies
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    pub fn unproven_bytes(&self) -> usize {
        self.unproven_bytes
    }
}

impl Session {
    /// Whether the server still owes a reply of this route to a request that has timed out. The next
    /// one could then be that reply or this request's, and nothing would tell which. An origin
    /// answers all, so an edge is never in doubt.
    pub(super) fn is_out_of_step(&self, request: &Packet) -> bool {
        self.order.is_some()
            && !(self.linked.server || self.rules.observe)
            && self.rival_of(request).is_some_and(|rival| rival.expires_at.is_some())
    }

    /// Takes the reply to the oldest call of its route.
    pub(super) fn take_in_order(
        &mut self,
        key: CallKey,
        mut call: Box<Call>,
        reply: Packet,
        now: Instant,
    ) {
        let (Some(order), Some(route)) = (&mut self.order, call.wire_id.clone()) else { return };
        self.pending.release_id(route.clone(), key);
        if self.pending.holder_of(&route).is_none() {
            for (key, reply) in order.take_unproven(&route) {
                let Some(mut proven) = self.pending.take(key) else { continue };
                proven.replies_due = 0;
                self.conclude(key, proven, reply, now);
            }
        } else if call.record.is_some() {
            if order.unproven_bytes + packet_len(&reply) <= self.rules.limits.buffer {
                order.unproven_bytes += packet_len(&reply);
                order.unproven.entry(route).or_default().push((key, reply.clone()));
                call.replies_due = 1;
            } else {
                self.settle(&mut call, Settlement::Unknown, now);
            }
            // Its first caller pairs them just so with no sidecar. Duplicates wait for the proof.
            let own = call.callers.iter().take_while(|caller| !caller.duplicate).count();
            let duplicates = call.callers.split_off(own);
            self.answer_callers(&mut call, reply, now);
            call.callers = duplicates;
            self.await_late_reply(&mut call, now);
            return self.retire(key, call, now);
        }
        self.conclude(key, call, reply, now);
    }
}

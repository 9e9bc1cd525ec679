//! Protocols without ids, in which only their order ties replies to requests.
//!
//! An `Id` here is the route of a reply, so the protocol's description bounds every map.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::{
    protocol::{Id, Packet},
    session::{action::CallKey, packets::packet_len, queue::ITEM_OVERHEAD},
};

/// A request's position among those that have the same reply route.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn(u32);

/// Gives the client its answers in the order of its requests.
#[derive(Debug, Default)]
pub(super) struct AnswerOrder {
    queues: BTreeMap<Id, Queue>,
    bytes: usize,
}

#[derive(Debug, Default)]
struct Queue {
    first: u32,
    answers: VecDeque<Answer>,
}

#[derive(Debug)]
enum Answer {
    Awaited,
    /// A failure has no packet in a protocol that has no error reply.
    Ready(Option<Box<Packet>>),
}

impl AnswerOrder {
    pub fn next_turn(&mut self, route: &Id) -> Turn {
        let queue = self.queues.entry(route.clone()).or_default();
        let turn = Turn(queue.first.wrapping_add(queue.answers.len() as u32));
        queue.answers.push_back(Answer::Awaited);
        turn
    }

    /// Takes an answer, and sends all whose turn has come.
    pub fn answer(
        &mut self,
        route: &Id,
        Turn(turn): Turn,
        answer: Option<Packet>,
        mut send: impl FnMut(Packet),
    ) {
        let Some(Queue { first, answers }) = self.queues.get_mut(route) else { return };
        let size = |answer: Option<&Packet>| answer.map_or(ITEM_OVERHEAD, packet_len);
        self.bytes += size(answer.as_ref());
        answers[turn.wrapping_sub(*first) as usize] = Answer::Ready(answer.map(Box::new));
        while let Some(Answer::Ready(answer)) =
            answers.pop_front_if(|answer| matches!(answer, Answer::Ready(_)))
        {
            *first = first.wrapping_add(1);
            self.bytes -= size(answer.as_deref());
            if let Some(answer) = answer {
                send(*answer);
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Replies that came while a later request was with the server too. If the server ignored a
/// request, they were matched wrongly. They are proven once it has answered every request.
#[derive(Debug, Default)]
pub(super) struct UnprovenReplies {
    replies: BTreeMap<Id, Vec<(CallKey, Packet)>>,
    bytes: usize,
    /// Reply routes on which a reply was matched to a timed-out request. Later matches may be off
    /// by one.
    doubted: BTreeSet<Id>,
}

impl UnprovenReplies {
    pub fn push(&mut self, route: &Id, call: CallKey, reply: Packet) {
        self.bytes += packet_len(&reply);
        self.replies.entry(route.clone()).or_default().push((call, reply));
    }

    pub fn doubt(&mut self, route: &Id) {
        self.doubted.insert(route.clone());
    }

    pub fn is_doubted(&self, route: &Id) -> bool {
        self.doubted.contains(route)
    }

    /// Starts a route afresh, since its order has been proven or never will be.
    pub fn resolve(&mut self, route: &Id) -> Vec<(CallKey, Packet)> {
        self.doubted.remove(route);
        self.take(route)
    }

    pub fn take(&mut self, route: &Id) -> Vec<(CallKey, Packet)> {
        let replies = self.replies.remove(route).unwrap_or_default();
        self.bytes -= replies.iter().map(|(_, reply)| packet_len(reply)).sum::<usize>();
        replies
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

//! Passes the server's pushes to the client, and keeps them while a held session has no client.

use super::{
    acks::PushEnvelopes,
    context::Context,
    packets::frames_of,
    part::{HAS_RULES, OriginPart, Part, part},
    queue::{Class, FrameQueue, Retention},
    undelivered,
};
use crate::{
    message::{Digest, Frame, Outcome, Reason, Side},
    protocol::{Kind, Packet},
    rules::Held,
};

#[derive(Debug)]
pub(super) struct Pushes {
    /// The pushes that wait for the client's return.
    held: Option<Part<FrameQueue>>,
    envelopes: Option<OriginPart<PushEnvelopes>>,
}

impl Pushes {
    pub fn new(envelopes: Option<OriginPart<PushEnvelopes>>) -> Self {
        Self { held: None, envelopes }
    }

    pub fn push(&mut self, push: Packet, cx: &mut Context) {
        let retention = retention_of(&push, cx);
        if let Some(held) = &mut self.held {
            held.push(Class::Push(retention), frames_of(push));
            // A gap would be worse than a new login.
            if held.bytes() > cx.rules.limits.outage_buffer() {
                cx.closing.request(Reason::Overloaded);
            }
        } else if cx.sides.client.is_open() {
            self.send(frames_of(push), retention, cx);
        } else {
            report_missed([push], cx);
        }
    }

    pub fn handle_ack(&mut self, id: &str) {
        if let Some(envelopes) = &mut self.envelopes {
            envelopes.handle_ack(id);
        }
    }

    /// Starts to keep pushes, beginning with those that were queued for the lost connection. The
    /// replies among them mean nothing on another, and are reported as lost.
    pub fn hold(&mut self, unsent: FrameQueue, cx: &mut Context) {
        self.held = self.held.take().or_else(|| part(|| Some(FrameQueue::default())));
        let Some(held) = &mut self.held else { return };
        held.start_thinning();
        let mut lost = Vec::new();
        for (class, frames) in unsent.into_messages() {
            match class {
                Class::Push(_) => held.push(class, frames),
                Class::Ordinary | Class::Urgent => lost.extend(frames),
            }
        }
        let lost = undelivered::packets_in(lost.iter(), cx).into_iter();
        let replies = lost.filter(|packet| packet.kind == Kind::Reply);
        undelivered::report(Side::Client, replies, Outcome::NotExecuted, cx);
    }

    /// Sends a returned client what it has missed.
    pub fn release(&mut self, cx: &mut Context) {
        let Some(mut held) = self.held.take() else { return };
        if let Some(envelopes) = &self.envelopes {
            envelopes.resend(cx);
        }
        for (class, frames) in std::mem::take(&mut *held).into_messages() {
            if let Class::Push(retention) = class {
                self.send(frames, retention, cx);
            }
        }
        cx.sides.client.come_back();
    }

    /// Reports what was kept for a client that has not returned.
    pub fn abandon(&mut self, cx: &mut Context) {
        let Some(held) = self.held.take() else { return };
        if let Some(envelopes) = &self.envelopes {
            let unacked = undelivered::packets_in(envelopes.unacked().iter(), cx);
            undelivered::report(Side::Client, unacked, Outcome::Unknown, cx);
        }
        let unsent = undelivered::packets_in(held.frames(), cx);
        undelivered::report(Side::Client, unsent, Outcome::NotExecuted, cx);
    }

    pub fn bytes(&self) -> usize {
        self.held.as_ref().map_or(0, |held| held.bytes())
            + self.envelopes.as_ref().map_or(0, |envelopes| envelopes.bytes())
    }

    fn send(
        &mut self,
        frames: impl IntoIterator<Item = Frame>,
        retention: Retention,
        cx: &mut Context,
    ) {
        match &mut self.envelopes {
            Some(envelopes) => envelopes.send(frames, retention, cx),
            None => cx.sides.client.push_lasting(frames, retention, cx.now),
        }
    }
}

/// What a push's route allows while the client is away or behind.
pub(super) fn retention_of(push: &Packet, cx: &Context) -> Retention {
    if !HAS_RULES || cx.rules.routes.is_empty() {
        return Retention::Keep;
    }
    let route = cx.route_of(push);
    let value = match (route.held, &route.held_by) {
        (Held::Queue, _) => return Retention::Keep,
        (Held::Drop, _) => return Retention::Drop,
        (Held::Latest, None) => Default::default(),
        (Held::Latest, Some(path)) => match cx.codec.field(push, path) {
            Some(value) => value.to_bytes(),
            // A push that lacks the field replaces nothing.
            None => return Retention::Keep,
        },
    };
    let topic = cx.codec.topic(push).to_bytes();
    Retention::Latest(Digest::of([push.route(), &topic[..], &value[..]]).short())
}

/// Reports what the server sent once the client could take nothing more. A client that quit wants
/// no more pushes, but it never learns what came of its requests.
#[cold]
pub(super) fn report_missed(packets: impl IntoIterator<Item = Packet>, cx: &mut Context) {
    let is_missed = |packet: &Packet| {
        packet.kind == Kind::Reply
            || (!cx.closing.has_client_quit() && retention_of(packet, cx) != Retention::Drop)
    };
    let missed: Vec<_> = packets.into_iter().filter(is_missed).collect();
    undelivered::report(Side::Client, missed, Outcome::NotExecuted, cx);
}

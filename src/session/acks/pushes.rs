//! Wraps pushes in envelopes for a client that acks them.

use std::collections::BTreeMap;

use super::envelope::{Envelope, EnvelopeFormat, EnvelopeIds};
use crate::{
    message::{Frame, Message, Reason},
    session::{
        context::Context,
        queue::{ITEM_OVERHEAD, Retention},
    },
};

#[derive(Debug)]
pub struct PushEnvelopes {
    format: EnvelopeFormat,
    ids: EnvelopeIds,
    /// Only a held session has a later connection on which to send a push again.
    keeps_unacked: bool,
    unacked: BTreeMap<u64, Message>,
    bytes: usize,
}

impl PushEnvelopes {
    pub fn new(format: EnvelopeFormat, id_prefix: u64, keeps_unacked: bool) -> Self {
        let ids = EnvelopeIds::new(id_prefix);
        Self { format, ids, keeps_unacked, unacked: BTreeMap::new(), bytes: 0 }
    }

    pub(in crate::session) fn send(
        &mut self,
        frames: impl IntoIterator<Item = Frame>,
        retention: Retention,
        cx: &mut Context,
    ) {
        // A closing session has no later connection either.
        if !self.keeps_unacked || cx.closing.has_begun() {
            let wrapped = frames.into_iter().map(|frame| match self.wrap(&frame) {
                Some((_, wrapped)) => Frame::Data(wrapped),
                None => frame,
            });
            return cx.sides.client.push_lasting(wrapped, retention, cx.now);
        }
        for frame in frames {
            match self.wrap(&frame) {
                Some((serial, wrapped)) => {
                    self.bytes += wrapped.bytes.len() + ITEM_OVERHEAD;
                    self.unacked.insert(serial, wrapped.clone());
                    cx.sides.client.push(Frame::Data(wrapped));
                }
                None => cx.sides.client.push_lasting([frame], Retention::Keep, cx.now),
            }
        }
        if self.bytes > cx.rules.limits.cache {
            cx.closing.request(Reason::Overloaded);
        }
    }

    pub fn handle_ack(&mut self, id: &str) {
        if let Some(push) = self.ids.serial(id).and_then(|serial| self.unacked.remove(&serial)) {
            self.bytes -= push.bytes.len() + ITEM_OVERHEAD;
        }
    }

    pub(in crate::session) fn resend(&self, cx: &mut Context) {
        for push in self.unacked.values() {
            cx.sides.client.push(Frame::Data(push.clone()));
        }
    }

    /// The unacked pushes, out of their envelopes.
    pub fn unacked(&self) -> Vec<Frame> {
        let unwrap = |push| match self.format.read(push)? {
            Envelope::Data(_, payload) => Some(Frame::Data(payload)),
            Envelope::Ack(_) | Envelope::Nack(_) => None,
        };
        self.unacked.values().filter_map(unwrap).collect()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Only text fits an envelope.
    fn wrap(&mut self, frame: &Frame) -> Option<(u64, Message)> {
        let Frame::Data(message) = frame else { return None };
        let (serial, id) = self.ids.next();
        Some((serial, self.format.data(&id, message)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        message::{Close, Side},
        session::testing::{context, sent_to},
    };

    #[test]
    fn a_closing_session_keeps_no_push_for_a_later_connection() {
        let cx = &mut context("json-rpc", |_| {});
        let mut envelopes = PushEnvelopes::new(EnvelopeFormat::default(), 0, true);
        let push = |text| [Frame::Data(Message::text(text))];
        envelopes.send(push("[1]"), Retention::Keep, cx);
        cx.closing.begin(Side::Client, &Close::Plain, None, cx.rules.hold, cx.now);
        envelopes.send(push("[2]"), Retention::Keep, cx);
        assert_eq!(envelopes.unacked(), push("[1]"));
        assert_eq!(sent_to(Side::Client, cx).len(), 2);
    }
}

//! Unwraps the envelopes of a client that speaks them, and acks each once its payload is answered.

use std::collections::BTreeMap;

use super::envelope::{Envelope, EnvelopeId};
use crate::{
    message::{Failure, Message},
    rules::Window,
    session::rules::ClientEnvelopes,
};

/// Names an envelope that is owed an ACK or a NACK.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AckKey(u64);

#[derive(Debug)]
pub struct ClientAcks {
    rule: ClientEnvelopes,
    owed: BTreeMap<AckKey, Owed>,
    /// The envelope whose payload is being admitted.
    current: Option<AckKey>,
    last_key: AckKey,
    due: Vec<Message>,
}

#[derive(Debug)]
struct Owed {
    id: EnvelopeId,
    messages: u32,
    /// This counts the unanswered messages, and one more until the whole payload is admitted.
    unfinished: usize,
    failure: Option<Failure>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum FromClient {
    /// The payload of an envelope, or a message that came in none.
    Message(Message),
    /// A NACK counts too, since a push that the client turns down would fare no better again.
    PushAck(EnvelopeId),
}

impl ClientAcks {
    pub fn new(rule: ClientEnvelopes) -> Self {
        Self {
            rule,
            owed: BTreeMap::new(),
            current: None,
            last_key: AckKey::default(),
            due: Vec::new(),
        }
    }

    pub fn unwrap(&mut self, message: Message) -> FromClient {
        match self.rule.format.read(&message) {
            Some(Envelope::Data(id, payload)) => {
                self.last_key.0 += 1;
                let owed = Owed { id, messages: 0, unfinished: 1, failure: None };
                self.owed.insert(self.last_key, owed);
                self.current = Some(self.last_key);
                FromClient::Message(payload)
            }
            Some(Envelope::Ack(id) | Envelope::Nack(id)) => FromClient::PushAck(id),
            None => FromClient::Message(message),
        }
    }

    /// Puts the payload that is being admitted back into its envelope.
    pub fn rewrap(&self, payload: Message) -> Message {
        let id = self.next_position().map(|(id, _)| id);
        id.and_then(|id| self.rule.format.data(id, &payload)).unwrap_or(payload)
    }

    /// The id of the current envelope, and the position in it of the next message, counted from 1.
    pub fn next_position(&self) -> Option<(&str, u32)> {
        let owed = self.owed.get(&self.current?)?;
        Some((&owed.id, owed.messages + 1))
    }

    /// How long an envelope's id is remembered.
    pub fn window(&self) -> Window {
        Window::Fixed(self.rule.window)
    }

    /// Makes the current envelope's ACK wait for one more message.
    pub fn add_message(&mut self) -> Option<AckKey> {
        let owed = self.owed.get_mut(&self.current?)?;
        owed.messages += 1;
        owed.unfinished += 1;
        self.current
    }

    pub fn finish_message(&mut self, key: AckKey, failure: Option<Failure>) {
        let Some(owed) = self.owed.get_mut(&key) else { return };
        owed.unfinished -= 1;
        owed.failure = owed.failure.or(failure);
        if owed.unfinished == 0 {
            self.due.push(self.rule.format.ack(&owed.id, owed.failure));
            self.owed.remove(&key);
        }
    }

    /// Notes that the current envelope has no more messages.
    pub fn end_payload(&mut self) {
        if let Some(key) = self.current.take() {
            self.finish_message(key, None);
        }
    }

    pub fn take_due(&mut self) -> impl Iterator<Item = Message> {
        self.due.drain(..)
    }

    /// The connection that takes a lost one's place is owed none of its ACKs.
    pub fn forget_client(&mut self) {
        self.owed.clear();
        self.due.clear();
        self.current = None;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::message::Cause;

    #[test]
    fn an_envelope_is_acked_once_all_of_it_is_answered() {
        let window = Duration::from_secs(1);
        let rule = ClientEnvelopes { format: Default::default(), window, wrap_pushes: false };
        let mut acks = ClientAcks::new(rule);
        let unwrapped = acks.unwrap(Message::text(r#"{"type":"DATA","id":7,"payload":[1,2]}"#));
        assert_eq!(unwrapped, FromClient::Message(Message::text("[1,2]")));
        let keys = [acks.add_message().unwrap(), acks.add_message().unwrap()];
        acks.end_payload();
        acks.finish_message(keys[0], Some(Failure::unknown(Cause::Timeout)));
        assert_eq!(acks.take_due().count(), 0);
        acks.finish_message(keys[1], None);
        let nack = r#"{"type":"NACK","id":7,"reason":"timeout","outcome":"unknown"}"#;
        assert_eq!(acks.take_due().collect::<Vec<_>>(), [Message::text(nack)]);
    }
}

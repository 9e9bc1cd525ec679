//! Watches one client connection for evidence that its replies arrived.
//!
//! A write proves nothing, since the connection may be dead already. The evidence is what the
//! connection does next: the client sends more on it, closes it in order, or it fails.

use std::{collections::VecDeque, time::Duration};

use web_time::Instant;

use crate::message::{CLIENT_TIMEOUT, Claim, DOUBLE_TAP, Delivery, DeliveryEvent};

/// A link reports an outage within this time, so older replies had crossed it before.
const OUTAGE_NOTICE: Duration = Duration::from_secs(2);
/// Requests that come this soon after an outage have waited in it.
const BACKLOG: Duration = Duration::from_millis(500);
/// Past this many, the oldest reply stays unconfirmed until its record expires.
const MAX_UNCONFIRMED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionEnd {
    /// It ended with a close frame, or with the end of the stream.
    Orderly,
    Failed,
}

#[derive(Debug)]
pub struct Deliveries {
    /// The oldest reply comes first.
    unconfirmed: VecDeque<Reply>,
    updates: VecDeque<(Claim, Delivery)>,
    last_id: u64,
}

#[derive(Clone, Copy, Debug)]
struct Reply {
    claim: Claim,
    id: u64,
    asked: Instant,
    sent: Instant,
}

/// The last time that a client's link was down.
#[derive(Clone, Copy, Debug)]
pub struct Outage {
    /// When the client was last heard before it.
    pub last_heard: Instant,
    pub noticed: Instant,
    pub ended: Instant,
}

impl Outage {
    /// The earliest time at which the client may have sent a request that arrived at `arrival`.
    pub fn earliest_send(&self, arrival: Instant) -> Instant {
        let is_backlog = (self.ended..=self.ended + BACKLOG).contains(&arrival);
        if is_backlog { self.last_heard } else { arrival }
    }
}

impl Deliveries {
    /// `seed` keeps this connection's delivery ids apart from those of others.
    pub fn new(seed: u64) -> Self {
        Self { unconfirmed: VecDeque::new(), updates: VecDeque::new(), last_id: seed }
    }

    /// Notes that the reply in `claim`'s record is being written to a client that asked for it at
    /// `asked`. A slow reply is not followed, since the client may have given up on it.
    pub fn reply_sent(&mut self, claim: Claim, asked: Instant, now: Instant) {
        let waited = now.saturating_duration_since(asked);
        if waited >= CLIENT_TIMEOUT {
            return;
        }
        if self.unconfirmed.len() == MAX_UNCONFIRMED {
            self.unconfirmed.pop_front();
        }
        self.last_id = self.last_id.wrapping_add(1);
        let reply = Reply { claim, id: self.last_id, asked, sent: now };
        self.unconfirmed.push_back(reply);
        self.tell(reply, DeliveryEvent::Sent { waited });
    }

    /// Notes that the client sent something. That confirms all but the newest replies, which it
    /// may have crossed on its way.
    pub fn client_heard(&mut self, now: Instant) {
        while let Some(reply) = self.unconfirmed.pop_front_if(|it| it.sent + DOUBLE_TAP <= now) {
            self.tell(reply, DeliveryEvent::Seen { grace: Duration::ZERO });
        }
    }

    /// Notes that the client has shown that it has every reply so far.
    pub fn confirm_all(&mut self) {
        while let Some(reply) = self.unconfirmed.pop_front() {
            self.tell(reply, DeliveryEvent::Seen { grace: Duration::ZERO });
        }
    }

    pub fn connection_ended(&mut self, end: ConnectionEnd, now: Instant) {
        for reply in std::mem::take(&mut self.unconfirmed) {
            let event = match end {
                ConnectionEnd::Failed => DeliveryEvent::Lost,
                ConnectionEnd::Orderly if now < reply.asked + CLIENT_TIMEOUT => {
                    DeliveryEvent::Seen { grace: Duration::ZERO }
                }
                // The client either closes an idle connection, or gives up and is about to retry.
                ConnectionEnd::Orderly => DeliveryEvent::Seen { grace: CLIENT_TIMEOUT },
            };
            self.tell(reply, event);
        }
    }

    /// Gives up on the replies that an outage has delayed for longer than a client waits.
    pub fn outage_ended(&mut self, outage: Outage) {
        for reply in std::mem::take(&mut self.unconfirmed) {
            let was_delayed = reply.sent + OUTAGE_NOTICE >= outage.noticed;
            if was_delayed && outage.ended >= reply.asked + CLIENT_TIMEOUT {
                self.tell(reply, DeliveryEvent::Lost);
            } else {
                self.unconfirmed.push_back(reply);
            }
        }
    }

    /// The next update for a record.
    pub fn poll_update(&mut self) -> Option<(Claim, Delivery)> {
        self.updates.pop_front()
    }

    pub fn bytes(&self) -> usize {
        self.unconfirmed.capacity() * size_of::<Reply>()
            + self.updates.capacity() * size_of::<(Claim, Delivery)>()
    }

    fn tell(&mut self, reply: Reply, event: DeliveryEvent) {
        self.updates.push_back((reply.claim, Delivery { id: reply.id, event }));
    }
}

#[cfg(test)]
mod tests {
    use super::{DeliveryEvent::*, *};
    use crate::message::Digest;

    const CLAIM: Claim =
        Claim { key: Digest([1; 32]), fingerprint: Digest([2; 32]), window: Duration::MAX };

    /// What becomes of a prompt reply when `then` happens this many milliseconds after it.
    fn fate(millis: u64, then: impl Fn(&mut Deliveries, Instant)) -> Option<DeliveryEvent> {
        let (mut deliveries, start) = (Deliveries::new(0), Instant::now());
        deliveries.reply_sent(CLAIM, start, start);
        assert_eq!(deliveries.poll_update().unwrap().1.event, Sent { waited: Duration::ZERO });
        then(&mut deliveries, start + Duration::from_millis(millis));
        deliveries.poll_update().map(|(_, delivery)| delivery.event)
    }

    #[test]
    fn what_the_connection_does_next_is_the_evidence() {
        let seen = Some(Seen { grace: Duration::ZERO });
        let ends = |end| move |it: &mut Deliveries, now| it.connection_ended(end, now);
        assert_eq!(fate(50, Deliveries::client_heard), None);
        assert_eq!(fate(700, Deliveries::client_heard), seen);
        assert_eq!(fate(50, ends(ConnectionEnd::Orderly)), seen);
        assert_eq!(fate(5000, ends(ConnectionEnd::Orderly)), Some(Seen { grace: CLIENT_TIMEOUT }));
        assert_eq!(fate(50, ends(ConnectionEnd::Failed)), Some(Lost));
    }

    #[test]
    fn only_an_outage_that_outlasts_a_client_loses_a_reply() {
        let outage = |length: u64| {
            move |deliveries: &mut Deliveries, ended: Instant| {
                let noticed = ended - Duration::from_millis(length);
                deliveries.outage_ended(Outage { last_heard: noticed, noticed, ended });
            }
        };
        assert_eq!(fate(1000, outage(500)), None);
        assert_eq!(fate(5000, outage(4000)), Some(Lost));
        assert_eq!(fate(60_000, outage(4000)), None);
    }

    #[test]
    fn a_slow_reply_is_not_followed() {
        let (mut deliveries, start) = (Deliveries::new(0), Instant::now());
        deliveries.reply_sent(CLAIM, start, start + CLIENT_TIMEOUT);
        deliveries.client_heard(start + 2 * CLIENT_TIMEOUT);
        assert_eq!(deliveries.poll_update(), None);
    }
}

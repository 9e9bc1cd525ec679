//! Collects the evidence that the replies on a client's HTTP connection have arrived.

use std::time::Instant;

use parking_lot::Mutex;

use crate::{
    message::Claim,
    rules::{ConnectionEnd, Deliveries},
    store::Store,
};

/// The replies on one connection whose records must know whether the client saw them.
#[derive(Default)]
pub struct Replies(Mutex<State>);

#[derive(Default)]
struct State {
    requests: u64,
    /// The connection comes from an HTTP proxy, and not from the client itself.
    is_proxied: bool,
    end: Option<ConnectionEnd>,
    followed: Option<Box<(Deliveries, Store)>>,
}

impl Replies {
    /// Notes a request, and gives it a number. An HTTP/1.1 client cannot give up on a reply and keep
    /// its connection, so the request confirms all earlier replies.
    pub fn request_came(&self, is_proxied: bool) -> u64 {
        let mut state = self.0.lock();
        state.is_proxied |= is_proxied;
        state.requests += 1;
        state.update(Deliveries::confirm_all);
        state.requests
    }

    /// Notes that the connection has taken the whole reply to the request with this number.
    pub fn sent(&self, store: &Store, claim: Claim, request: u64, asked: Instant) {
        let (mut state, now) = (self.0.lock(), Instant::now());
        let new = || Box::new((Deliveries::new(rand::random()), store.clone()));
        state.followed.get_or_insert_with(new);
        let (is_last, end) = (request == state.requests, state.end);
        state.update(|deliveries| {
            deliveries.reply_sent(claim, asked, now);
            // The client may have been quicker than the task that records its reply.
            match end {
                _ if !is_last => deliveries.confirm_all(),
                Some(end) => deliveries.connection_ended(end, now),
                None => {}
            }
        });
    }

    /// Returns what the end counts as.
    pub fn connection_ended(&self, end: ConnectionEnd) -> ConnectionEnd {
        let mut state = self.0.lock();
        // HAProxy, for one, resets its connections as a matter of course.
        let end = if state.is_proxied { ConnectionEnd::Orderly } else { end };
        state.end = Some(end);
        state.update(|deliveries| deliveries.connection_ended(end, Instant::now()));
        end
    }
}

impl State {
    fn update(&mut self, event: impl FnOnce(&mut Deliveries)) {
        let Some((deliveries, store)) = self.followed.as_deref_mut() else { return };
        event(deliveries);
        while let Some((claim, delivery)) = deliveries.poll_update() {
            store.note_delivery(claim, delivery);
        }
    }
}

//! Ends a session: pending requests are answered first, and each side's close reaches the other.

use std::time::{Duration, Instant};

use super::{Session, lane::Input};
use crate::message::{Cause, Close, Failure, Frame, Outcome, Reason, Side};

/// How long one side's close waits for the other's before the sidecar echoes it.
const ECHO_WAIT: Duration = Duration::from_secs(5);
/// How long the server's connection outlives the client's for the sake of a claimed request. Its
/// reply goes to the store, so that the client's retry hears the result and not `unknown`. Unacked
/// envelopes get as long.
const LINGER: Duration = Duration::from_secs(10);
/// How long past `hold` a closing session waits for a side that takes nothing more.
const STALL: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Closing {
    by: Side,
    close: Close,
    /// Set if the sidecar ended the session.
    reason: Option<Reason>,
    echo_at: Option<Instant>,
    linger_until: Option<Instant>,
    give_up_at: Instant,
}

impl Session {
    /// Ends the session for a reason of the sidecar's. What the client has sent still goes out, and
    /// its requests get a moment to be answered.
    pub fn end(&mut self, reason: Reason, now: Instant) {
        if self.lanes.client.input != Input::Ended {
            self.begin_closing(Side::Client, &reason.into(), Some(reason), now);
            self.refuse_unread(self.closing_cause(), now);
            self.handle_close(Side::Client, reason.into(), now);
            self.finish_closing(now);
        }
    }

    /// Refuses new requests, and ends the session once none is pending.
    pub fn drain(&mut self, now: Instant) {
        self.draining = true;
        self.advance(now);
    }

    /// Why the sidecar ended the session, if it did.
    pub fn reason(&self) -> Option<Reason> {
        self.closing.as_ref()?.reason
    }

    /// Whether the client chose to end the session.
    pub(super) fn has_client_quit(&self) -> bool {
        self.closing.as_ref().is_some_and(|closing| {
            let is_orderly = closing.close != Close::Abrupt || self.said_goodbye;
            closing.by == Side::Client && closing.reason.is_none() && is_orderly
        })
    }

    /// A side's connection has ended. The session may wait for another in its place.
    pub(super) fn handle_hangup(&mut self, side: Side, frame: Frame, now: Instant) {
        let close = if let Frame::Close(close) = &frame { close.clone() } else { Close::Plain };
        let waits = match side {
            // A WebSocket's close frame is a goodbye. A stream's end says nothing.
            Side::Client => (self.stream || close == Close::Abrupt) && self.hold_for_client(now),
            Side::Server => self.wait_for_server(&close, now),
        };
        match frame {
            _ if waits => {}
            Frame::HalfClose => self.handle_half_close(side, now),
            _ => self.handle_close(side, close, now),
        }
    }

    pub(super) fn handle_failure(&mut self, side: Side, reason: Reason, now: Instant) {
        self.begin_closing(side, &reason.into(), Some(reason), now);
        self.abort(side, reason.into());
        self.handle_close(side, reason.into(), now);
    }

    pub(super) fn handle_close(&mut self, side: Side, close: Close, now: Instant) {
        if self.lanes[side].input == Input::Ended {
            return;
        }
        self.begin_closing(side, &close, None, now);
        let close = self.reason().map_or(close, Close::from);
        let detached =
            std::mem::replace(&mut self.lanes[side].input, Input::Ended) == Input::Detached;
        if detached || close == Close::Abrupt {
            self.abort(side, Close::Abrupt);
        }
        if side == Side::Server {
            self.abandon_calls(now);
        }
        self.forward(side, Frame::Close(close.clone()));
        // Nobody waits any longer for a connection that was to take the other side's place.
        let redialling = self.redial.take().is_some_and(|redial| redial.deadline().is_some());
        if redialling {
            self.abort(Side::Server, close.clone());
        }
        if redialling || self.lanes[side.other()].input == Input::Detached {
            self.handle_close(side.other(), close, now);
        }
    }

    fn handle_half_close(&mut self, side: Side, now: Instant) {
        if self.lanes[side.other()].input == Input::Detached {
            return self.handle_close(side, Close::Plain, now);
        }
        if let Some(remainder) = self.codec.remainder(side) {
            self.forward(side, Frame::Data(remainder));
        }
        self.lanes[side].input = Input::HalfClosed;
        if side == Side::Server {
            self.abandon_calls(now);
        }
        self.forward(side, Frame::HalfClose);
        if self.lanes[side.other()].input == Input::HalfClosed {
            Side::BOTH.into_iter().for_each(|side| self.handle_close(side, Close::Plain, now));
        }
    }

    fn begin_closing(&mut self, by: Side, close: &Close, reason: Option<Reason>, now: Instant) {
        self.release_pushes(now);
        let closing = self.closing.get_or_insert_with(|| {
            Box::new(Closing {
                by,
                close: close.clone(),
                reason: None,
                echo_at: Some(now + ECHO_WAIT),
                linger_until: Some(now + LINGER),
                give_up_at: now + self.rules.hold + STALL,
            })
        });
        closing.reason = closing.reason.or(reason);
        self.stop_holding();
    }

    pub(super) fn abort(&mut self, side: Side, close: Close) {
        match side {
            Side::Client => {
                let unsent: Vec<_> = self.lanes.client.frames().cloned().collect();
                self.withhold_from_client(unsent, Outcome::NotExecuted);
            }
            Side::Server => {
                let unsent = self.gate.abandon();
                self.withhold_from_server(unsent);
            }
        }
        self.lanes[side].abort(close);
    }

    /// Answers every pending request, since no reply can come any more.
    fn abandon_calls(&mut self, now: Instant) {
        for key in self.pending.keys() {
            let Some(mut call) = self.pending.take(key) else { continue };
            let failure = Failure { cause: self.closing_cause(), outcome: call.outcome() };
            self.fail_callers(&mut call, failure, now);
            self.withdraw(key, call, now);
        }
        self.give_up_on_unacked(self.closing_cause(), now);
        self.refuse_unread(self.closing_cause(), now);
        self.flush_batches();
    }

    fn closing_cause(&self) -> Cause {
        match self.reason() {
            Some(Reason::Overloaded) => Cause::Overloaded,
            Some(Reason::RateLimited) => Cause::RateLimited,
            Some(Reason::ShuttingDown) => Cause::ShuttingDown,
            _ => Cause::UpstreamUnavailable,
        }
    }

    pub(super) fn is_lingering(&self, unacked: bool, now: Instant) -> bool {
        let until = self.closing.as_ref().and_then(|closing| closing.linger_until);
        (self.claims_held > 0 || unacked) && until.is_some_and(|until| now < until)
    }

    /// Notes that a side took a frame from a closing session.
    pub(super) fn note_closing_progress(&mut self, to: Side, frame: &Frame, now: Instant) {
        let Some(closing) = &mut self.closing else { return };
        closing.give_up_at = now + self.rules.hold + STALL;
        let Frame::Close(close) = frame else { return };
        // Only a WebSocket's close frame draws an echo. Behind a link it may still be on its way.
        if self.stream || *close == Close::Abrupt {
            self.handle_close(to, close.clone(), now);
        }
        let told = Side::BOTH.into_iter().all(|side| self.lanes[side].is_closed());
        if let Some(closing) = self.closing.as_mut().filter(|_| told) {
            closing.give_up_at = now + ECHO_WAIT;
        }
    }

    pub(super) fn next_closing_step(&self) -> Option<Instant> {
        let closing = self.closing.as_ref().filter(|_| !self.gave_up)?;
        [closing.echo_at, closing.linger_until, Some(closing.give_up_at)]
            .into_iter()
            .flatten()
            .min()
    }

    pub(super) fn finish_closing(&mut self, now: Instant) {
        let Some(closing) = &mut self.closing else { return };
        closing.linger_until.take_if(|until| *until <= now);
        let at_once = match closing.reason {
            Some(Reason::Overloaded) => true,
            reason => reason.is_some() && self.pending.callers() == 0,
        };
        let (by, give_up) = (closing.by, closing.give_up_at <= now);
        if closing.echo_at.take_if(|at| *at <= now || at_once || give_up).is_some() {
            let close = closing.close.clone();
            self.echo(by, close, now);
        }
        if give_up {
            self.abandon_calls(now);
            for side in Side::BOTH {
                self.lanes[side].input = Input::Ended;
                self.abort(side, Close::Abrupt);
            }
            self.gave_up = true;
        }
    }

    fn echo(&mut self, to: Side, close: Close, now: Instant) {
        if self.lanes[to].is_sealed() {
            return;
        }
        if to == Side::Server {
            return self.gate.push_frame(Frame::Close(close));
        }
        // The calls stay: those still queued go out, and late replies reach the store.
        for key in self.pending.keys() {
            let Some(mut call) = self.pending.take(key) else { continue };
            if call.callers.iter().any(|caller| caller.address.is_some()) {
                self.fail_callers(&mut call, Failure::unknown(self.closing_cause()), now);
            }
            self.pending.put(key, call);
        }
        self.flush_batches();
        self.lanes.client.push(Frame::Close(close));
    }
}

//! Why a session is ending, and the timers that make sure that it does.

use std::time::Duration;

use web_time::Instant;

use crate::{
    message::{Cause, Close, Reason, Side},
    policy::earliest,
};

/// How long one side's close waits for the other's before the sidecar echoes it.
const ECHO_WAIT: Duration = Duration::from_secs(5);
/// How long the server's connection outlives the client's for the sake of a claimed request or an
/// unacked envelope. The reply goes to the store, so the client's retry hears it and not `unknown`.
const LINGER: Duration = Duration::from_secs(10);
/// How long past `hold` a closing session waits for a side that takes nothing more.
const STALL: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Closing {
    begun: Option<Box<Begun>>,
    /// A part has asked for the session to end, which happens once the current event is handled.
    requested: Option<Reason>,
    /// After a logout or a kick, neither side is waited for.
    said_goodbye: bool,
    is_draining: bool,
    gave_up: bool,
}

#[derive(Debug)]
struct Begun {
    by: Side,
    close: Close,
    /// There is a reason if the sidecar ended the session.
    reason: Option<Reason>,
    echo_at: Option<Instant>,
    linger_until: Option<Instant>,
    give_up_at: Instant,
}

/// What a closing session has to do next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum ClosingStep {
    /// Confirm its own close to a side, in the place of the other.
    Echo(Side, Close),
    /// Drop both connections.
    GiveUp,
}

impl Closing {
    /// The first call counts, except that a later one may add the sidecar's reason.
    pub fn begin(
        &mut self,
        by: Side,
        close: &Close,
        reason: Option<Reason>,
        hold: Duration,
        now: Instant,
    ) {
        let begun = self.begun.get_or_insert_with(|| {
            Box::new(Begun {
                by,
                close: close.clone(),
                reason: None,
                echo_at: Some(now + ECHO_WAIT),
                linger_until: Some(now + LINGER),
                give_up_at: now + hold + STALL,
            })
        });
        begun.reason = begun.reason.or(reason);
    }

    pub fn has_begun(&self) -> bool {
        self.begun.is_some()
    }

    /// Whether the session is closing, or has been asked to.
    pub fn is_under_way(&self) -> bool {
        self.has_begun() || self.is_requested() || self.is_draining
    }

    pub fn has_given_up(&self) -> bool {
        self.gave_up
    }

    pub fn request(&mut self, reason: Reason) {
        self.requested.get_or_insert(reason);
    }

    pub fn is_requested(&self) -> bool {
        self.requested.is_some()
    }

    pub fn take_request(&mut self) -> Option<Reason> {
        self.requested.take()
    }

    pub fn drain(&mut self) {
        self.is_draining = true;
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn set_goodbye(&mut self, said: bool) {
        self.said_goodbye = said;
    }

    /// Whether a side that drops now is not expected back.
    pub fn is_expected(&self) -> bool {
        self.said_goodbye || self.has_begun()
    }

    pub fn reason(&self) -> Option<Reason> {
        self.begun.as_ref()?.reason
    }

    /// What the requests that are still pending are told.
    pub fn cause(&self) -> Cause {
        match self.reason() {
            Some(Reason::Overloaded) => Cause::Overloaded,
            Some(Reason::RateLimited) => Cause::RateLimited,
            Some(Reason::ShuttingDown) => Cause::ShuttingDown,
            _ => Cause::UpstreamUnavailable,
        }
    }

    /// Whether the client chose to end the session.
    pub fn has_client_quit(&self) -> bool {
        self.begun.as_ref().is_some_and(|begun| {
            let is_orderly = begun.close != Close::Abrupt || self.said_goodbye;
            begun.by == Side::Client && begun.reason.is_none() && is_orderly
        })
    }

    /// Whether the server's close may still wait for a reply that matters.
    pub fn may_linger(&self, now: Instant) -> bool {
        self.begun.as_ref().and_then(|begun| begun.linger_until).is_some_and(|until| now < until)
    }

    /// A side has taken a frame, so it gets more time for the rest.
    pub fn note_progress(&mut self, hold: Duration, now: Instant) {
        if let Some(begun) = &mut self.begun {
            begun.give_up_at = now + hold + STALL;
        }
    }

    /// Both sides have been sent a close, so only their echoes are missing.
    pub fn note_both_closed(&mut self, now: Instant) {
        if let Some(begun) = &mut self.begun {
            begun.give_up_at = now + ECHO_WAIT;
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.begun {
            Some(it) if !self.gave_up => {
                earliest([it.echo_at, it.linger_until, Some(it.give_up_at)])
            }
            _ => None,
        }
    }

    /// `pending` counts the requests that have no answer yet. The sidecar's own close waits for them.
    pub fn poll_step(&mut self, pending: usize, now: Instant) -> Option<ClosingStep> {
        let begun = self.begun.as_mut()?;
        begun.linger_until.take_if(|until| *until <= now);
        let is_urgent = begun.reason.is_some_and(|it| it == Reason::Overloaded || pending == 0);
        let is_stalled = begun.give_up_at <= now;
        if begun.echo_at.take_if(|at| *at <= now || is_urgent || is_stalled).is_some() {
            return Some(ClosingStep::Echo(begun.by, begun.close.clone()));
        }
        if is_stalled && !self.gave_up {
            self.gave_up = true;
            return Some(ClosingStep::GiveUp);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sidecars_close_waits_for_requests_and_then_for_a_stalled_side() {
        let (mut closing, now, hold) = (Closing::default(), Instant::now(), Duration::ZERO);
        let close = Close::from(Reason::Operator);
        closing.begin(Side::Client, &close, Some(Reason::Operator), hold, now);
        assert_eq!(closing.poll_step(1, now), None);
        assert_eq!(closing.poll_step(0, now), Some(ClosingStep::Echo(Side::Client, close)));
        assert_eq!(closing.poll_step(0, now + STALL), Some(ClosingStep::GiveUp));
        assert_eq!((closing.poll_step(0, now + STALL), closing.deadline()), (None, None));
    }
}

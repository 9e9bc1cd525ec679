//! Keeps the client connected while its server restarts: dials again, and repeats the handshake and
//! the login, and nothing else. A first dial that was put off is made here too.

use std::time::{Duration, Instant};

use super::{Action, Session, gate::Entry, lane::Input, pending::Stage};
use crate::{
    message::{Cause, Close, Failure, Reason, Side},
    protocol::{Kind, Packet},
};

/// A connection that ends sooner than this did not end the outage, so backoff and `hold` run on.
const STEADY: Duration = Duration::from_secs(5);
/// "Going away" and "service restart". Any other code is the server's verdict on this client.
const RESTART_CODES: [u16; 2] = [1001, 1012];
/// A client that says nothing for this long may be waiting for the server to speak.
const FIRST_WORD_WAIT: Duration = Duration::from_millis(500);
/// Past a challenge, and all the tries of a connect.
const FIRST_DIAL_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(super) struct Redial {
    /// What the client hears if the server does not come back.
    close: Close,
    until: Instant,
    /// 0 for a session that has had no server yet.
    tries: u32,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Waiting {
        until: Instant,
    },
    /// Not dialled yet, since the client may have a session to return to.
    PutOff {
        until: Option<Instant>,
    },
    Dialling,
    /// At this step of the script, with so many of its answers to come.
    Replaying {
        step: usize,
        answers_due: usize,
    },
    Connected {
        since: Instant,
    },
}

impl Redial {
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Waiting { until } => Some(until.min(self.until)),
            State::PutOff { until } => Some(until.unwrap_or(self.until)),
            State::Dialling | State::Replaying { .. } => Some(self.until),
            State::Connected { .. } => None,
        }
    }
}

impl Session {
    pub(super) fn is_redialling(&self) -> bool {
        self.redial.as_ref().is_some_and(|redial| redial.deadline().is_some())
    }

    pub(super) fn is_awaiting_restart(&self) -> bool {
        self.is_redialling() && self.redial.as_ref().is_some_and(|redial| redial.tries > 0)
    }

    /// The client is not read meanwhile, or its close would overtake what it sent first.
    pub(super) fn is_first_dial_under_way(&self) -> bool {
        self.redial.as_ref().is_some_and(|it| it.tries == 0 && it.state == State::Dialling)
    }

    /// For a session that starts with no server. It asks for one once its client has spoken.
    pub fn put_off_dial(&mut self, now: Instant) {
        let (close, until) = (Reason::UpstreamUnavailable.into(), now + FIRST_DIAL_PATIENCE);
        let state = State::PutOff { until: Some(now + FIRST_WORD_WAIT) };
        self.redial = Some(Box::new(Redial { close, until, tries: 0, state }));
        self.lanes.server.detach(now);
        self.lanes.server.away = None;
    }

    pub(super) fn dial_if_put_off(&mut self) {
        let Some(redial) =
            self.redial.as_mut().filter(|it| matches!(it.state, State::PutOff { .. }))
        else {
            return;
        };
        if self.hold.as_ref().is_some_and(|hold| hold.is_seeking()) {
            redial.state = State::PutOff { until: None };
        } else {
            redial.state = State::Dialling;
            self.actions.push_back(Action::Dial);
        }
    }

    /// Lets go of a server that is restarting, and says whether the session waits for it.
    pub(super) fn wait_for_server(&mut self, close: &Close, now: Instant) -> bool {
        let restarting = match close {
            Close::Abrupt => true,
            Close::Plain => self.stream,
            Close::Coded { code, .. } => RESTART_CODES.contains(code),
        };
        let whole = self.script.as_ref().is_some_and(|script| script.is_whole());
        // A server that hangs up on a silent client is not restarting.
        let dismissed = self.said_goodbye || self.is_client_unresponsive(now);
        let wanted = self.reconnects && !dismissed && self.closing.is_none();
        if !(restarting && whole && wanted) || self.lanes.client.input == Input::HalfClosed {
            return false;
        }
        let ongoing = self.redial.take().filter(|redial| match redial.state {
            State::Connected { since } => now < since + STEADY,
            _ => true,
        });
        let (until, tries) = ongoing.map_or((now + self.rules.hold, 0), |r| (r.until, r.tries));
        self.redial =
            Some(Box::new(Redial { close: close.clone(), until, tries, state: State::Dialling }));
        self.lanes.server.detach(now);
        self.codec.discard(Side::Server);
        self.replace_heartbeats_of(Side::Server);
        self.forget_balances();
        self.actions.push_back(Action::Drop(Side::Server));
        self.sort_out_written_calls(now);
        self.back_off(now);
        true
    }

    /// What the lost connection had taken goes out again where that is safe, and else fails.
    fn sort_out_written_calls(&mut self, now: Instant) {
        let mut again = Vec::new();
        for key in self.pending.keys() {
            let Some(mut call) = self.pending.take(key) else { continue };
            let resendable = call.request.as_deref().filter(|_| call.route.idempotent).cloned();
            match resendable {
                _ if call.tries == 0 => {}
                // Its envelope decides, once the server is back.
                _ if self.is_unacked(key) => {}
                Some(request) if self.shared.retry_budget.spend(now) => {
                    (call.stage, call.replies_due, call.resend_at) = (Stage::Queued, 0, None);
                    self.actions.push_back(Action::Resent);
                    again.push(Entry::new(request, Some(key), None));
                }
                _ => {
                    self.fail_callers(&mut call, Failure::unknown(Cause::UpstreamUnavailable), now);
                    self.withdraw(key, call, now);
                    continue;
                }
            }
            self.pending.put(key, call);
        }
        self.gate.put_first(again);
    }

    fn back_off(&mut self, now: Instant) {
        let Some(redial) = &mut self.redial else { return };
        let wait = self.rules.retry.backoff.full_jitter(redial.tries, &mut self.rng);
        redial.state = State::Waiting { until: now + wait };
        redial.tries += 1;
    }

    pub(super) fn expire_redial(&mut self, now: Instant) {
        let Some(redial) =
            self.redial.as_mut().filter(|r| r.deadline().is_some_and(|at| at <= now))
        else {
            return;
        };
        if redial.until <= now {
            let close = redial.close.clone();
            self.give_up_on_server(close, now);
        } else if redial.tries == 0 {
            self.dial_if_put_off();
        } else if redial.tries == 1 || self.shared.retry_budget.spend(now) {
            redial.state = State::Dialling;
            self.actions.push_back(Action::Dial);
        } else {
            self.back_off(now);
        }
    }

    /// Takes the result of an [`Action::Dial`], and says whether the new connection is wanted.
    pub fn handle_dial(&mut self, result: Dialled, now: Instant) -> bool {
        if self.redial.as_ref().is_none_or(|redial| redial.state != State::Dialling) {
            return false;
        }
        let is_first = self.redial.take_if(|redial| redial.tries == 0).is_some();
        match result {
            Dialled::Connected if is_first => self.lanes.server.reattach(),
            _ if is_first => self.handle_failure(Side::Server, Reason::UpstreamUnavailable, now),
            Dialled::Unreachable => self.back_off(now),
            Dialled::Refused => self.give_up_on_server(Reason::SessionLost.into(), now),
            Dialled::Connected => {
                self.lanes.server.reattach();
                self.lanes.server.away = Some(now);
                self.replay_from(0, now);
            }
        }
        self.advance(now);
        result == Dialled::Connected
    }

    fn replay_from(&mut self, first: usize, now: Instant) {
        let mut state = State::Connected { since: now };
        let mut prompts = Vec::new();
        for (position, step) in
            self.script.iter().flat_map(|s| s.steps.iter().enumerate()).skip(first)
        {
            prompts.extend(step.prompt.clone());
            let answers_due = step.answers.iter().filter(|a| !a.kind.is_pulse()).count();
            if answers_due > 0 {
                state = State::Replaying { step: position, answers_due };
                break;
            }
        }
        self.redial.iter_mut().for_each(|redial| redial.state = state);
        if matches!(state, State::Connected { .. }) {
            self.lanes.server.away = None;
            self.resend_unacked(now);
            self.resend_kept(now);
        }
        prompts.into_iter().for_each(|prompt| self.send_prompt(prompt));
    }

    /// Swallows the server's answers to the replayed script, and hands back any other packet.
    pub(super) fn hear_replay(&mut self, packet: Packet, now: Instant) -> Option<Packet> {
        let (Some(redial), Some(script)) = (&mut self.redial, &self.script) else {
            return Some(packet);
        };
        let State::Replaying { step: position, answers_due } = &mut redial.state else {
            return Some(packet);
        };
        let step = &script.steps[*position];
        let rule = step.login.as_ref().and_then(|route| route.accepted.as_ref());
        let holds = rule.map(|rule| self.codec.holds(&packet, rule));
        let prompt_id = step.prompt.as_ref().and_then(|prompt| prompt.id.as_ref());
        let accepted = match packet.kind {
            Kind::Reply if packet.id.as_ref() == prompt_id => holds != Some(false),
            Kind::Handshake => holds != Some(false),
            _ if prompt_id.is_none() && holds == Some(true) => true,
            Kind::Goodbye => false,
            _ => return Some(packet),
        };
        *answers_due -= 1;
        let next = (*answers_due == 0).then_some(*position + 1);
        match next {
            _ if !accepted => self.give_up_on_server(Reason::SessionLost.into(), now),
            Some(next) => self.replay_from(next, now),
            None => {}
        }
        None
    }

    fn give_up_on_server(&mut self, close: Close, now: Instant) {
        self.abort(Side::Server, close.clone());
        self.handle_close(Side::Server, close, now);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialled {
    Connected,
    Unreachable,
    /// The server is up, and turned this client down.
    Refused,
}

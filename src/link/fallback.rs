//! Notices UDP that gets through badly, and decides whether TCP is better.
//!
//! From inside, UDP that is throttled looks like a narrow path. So an edge whose link is behind and
//! slow tries TCP and compares. It stays there unless TCP is behind too and no faster, and each
//! outcome lasts longer each time that it repeats, so that the link does not move back and forth.

use std::time::Duration;

use web_time::Instant;

use super::{Carrier, envelope::MAX_PACKET, path::Progress};
use crate::policy::Backoff;

/// Rates are measured over at least this long.
const SPAN: Duration = Duration::from_millis(400);
/// In bytes a second. UDP that delivers this much is not worth leaving.
const FAST_ENOUGH: f64 = 400_000.0;
/// TCP is faster if it delivers this many times as much.
const FASTER: f64 = 1.5;
/// How long TCP gets to connect, and then to show what it delivers.
const DIAL_TIME: Duration = Duration::from_secs(6);
const TRIAL_TIME: Duration = Duration::from_secs(4);
/// How long the link stays on TCP that was faster, and on TCP that merely kept up.
const STAY_IF_FASTER: Backoff = minutes(10, 120);
const STAY_IF_KEEPING_UP: Backoff = minutes(1, 120);
/// How long TCP is left alone after it was no better.
const REST: Backoff = minutes(2, 60);

const fn minutes(first: u64, cap: u64) -> Backoff {
    Backoff { first: Duration::from_mins(first), cap: Duration::from_mins(cap) }
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// The link prefers UDP. It may try TCP from the given time.
    Watching {
        from: Instant,
    },
    Dialling {
        udp_rate: f64,
        until: Instant,
    },
    Comparing {
        udp_rate: f64,
        until: Instant,
    },
    Staying {
        until: Instant,
    },
}

#[derive(Debug)]
pub struct Fallback {
    state: State,
    /// When the present measurement began, and the carrier's count of bytes then.
    span: Option<(Instant, u64)>,
    stays: u32,
    rests: u32,
}

impl Fallback {
    pub fn new(now: Instant) -> Self {
        Self { state: State::Watching { from: now }, span: None, stays: 0, rests: 0 }
    }

    /// The carrier that the link should be on, if both work.
    pub fn preferred(&self) -> Carrier {
        if matches!(self.state, State::Watching { .. }) { Carrier::Udp } else { Carrier::Tcp }
    }

    /// Takes the state of the present carrier, or `None` while there is none that answers.
    pub fn observe(&mut self, now: Instant, present: Option<(Carrier, Progress)>) {
        let Some((carrier, progress)) = present else {
            self.span = None;
            return;
        };
        self.state = match (self.state, carrier) {
            (State::Watching { from }, Carrier::Udp) if progress.is_behind && now >= from => {
                match self.measure(now, progress) {
                    Some(udp_rate) if udp_rate < FAST_ENOUGH => {
                        State::Dialling { udp_rate, until: now + DIAL_TIME }
                    }
                    _ => return,
                }
            }
            (State::Dialling { udp_rate, .. }, Carrier::Tcp) => {
                State::Comparing { udp_rate, until: now + TRIAL_TIME }
            }
            (State::Dialling { until, .. }, Carrier::Udp) if now >= until => self.rest(now),
            (State::Comparing { udp_rate, until }, Carrier::Tcp) => {
                // TCP delivers in lumps, so the last two packets may have come early.
                let (since, bytes) = *self.span.get_or_insert((now, progress.bytes));
                let delivered = progress.bytes.saturating_sub(bytes + 2 * MAX_PACKET as u64);
                let is_faster =
                    delivered as f64 > udp_rate * FASTER * (now - since).max(SPAN).as_secs_f64();
                match (is_faster, now >= until, progress.is_behind) {
                    (true, ..) => self.stay(now, STAY_IF_FASTER),
                    (false, true, false) => self.stay(now, STAY_IF_KEEPING_UP),
                    (false, true, true) => self.rest(now),
                    (false, false, _) => return,
                }
            }
            // TCP has failed, and the dialer has come back to UDP.
            (State::Comparing { .. }, Carrier::Udp) => self.rest(now),
            (State::Staying { .. }, Carrier::Udp) => State::Watching { from: now },
            (State::Staying { until }, Carrier::Tcp) if now >= until => {
                State::Watching { from: now }
            }
            (unchanged, _) => unchanged,
        };
        self.span = None;
    }

    /// Gives the rate of each span as it ends, in bytes a second.
    fn measure(&mut self, now: Instant, progress: Progress) -> Option<f64> {
        let (since, bytes) = *self.span.get_or_insert((now, progress.bytes));
        if now < since + SPAN {
            return None;
        }
        self.span = Some((now, progress.bytes));
        Some(progress.bytes.saturating_sub(bytes) as f64 / (now - since).as_secs_f64())
    }

    fn stay(&mut self, now: Instant, backoff: Backoff) -> State {
        let until = now + backoff.ceiling(self.stays);
        self.stays = self.stays.saturating_add(1);
        State::Staying { until }
    }

    fn rest(&mut self, now: Instant) -> State {
        let from = now + REST.ceiling(self.rests);
        self.rests = self.rests.saturating_add(1);
        State::Watching { from }
    }
}

//! When an edge dials: UDP first and TCP close behind while it has no carrier that works, and UDP
//! now and then while it is on TCP. Dials overlap, since a lost one would retry too slowly. One
//! that has been answered is left to finish, since each handshake costs a busy origin time.

use std::{collections::VecDeque, time::Duration};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use web_time::Instant;

use super::{Carrier, Command, Pairing};
use crate::policy::{Backoff, earliest};

const fn backoff(first_millis: u64, cap_secs: u64) -> Backoff {
    Backoff { first: Duration::from_millis(first_millis), cap: Duration::from_secs(cap_secs) }
}

/// Between dials with no working carrier, and between tries to get back to UDP. Each has a slower
/// form for when no session is waiting, which spares a phone's battery.
const REDIAL: Backoff = backoff(600, 1);
const SPARE_REDIAL: Backoff = backoff(2000, 4);
/// A QUIC dial repeats itself in large packets, and a link that TCP brings back soon returns to UDP.
const UDP_REDIAL: Backoff = backoff(8000, 8);
/// How long a TCP dial that has been answered is waited for. The network may change under it.
const HANDSHAKE: Backoff = backoff(6000, 6);
const IDLE_REDIAL: Backoff = backoff(600, 30);
const RETURN: Backoff = backoff(1000, 10);
const IDLE_RETURN: Backoff = backoff(1000, 300);
/// A carrier that fails sooner was never sound, as where a firewall lets only handshakes through.
const PROBATION: Duration = Duration::from_secs(10);
/// How long UDP is left alone after it has let the link down several times in a row.
const DISTRUST: Backoff = backoff(2000, 300);
/// Enough for UDP to win on most paths, so that TCP is not even dialled.
const HEAD_START: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    /// The link is on TCP.
    Udp,
    /// The link is on UDP, which gets through badly.
    Tcp,
    /// The link's UDP carrier is silent. Its probes will find the end of an outage, so dials are
    /// only for when that carrier is gone for good.
    Spare,
    Any,
}

#[derive(Debug, Default)]
struct Schedule {
    next: Option<Instant>,
    /// The last dial for the present need, and how many came before it.
    last: Option<(Instant, u32)>,
    /// Carriers of this kind in a row that failed on probation.
    early_failures: u32,
}

#[derive(Debug)]
pub struct Dialer {
    pairing: Pairing,
    knows_udp_address: bool,
    need: Need,
    is_busy: bool,
    udp: Schedule,
    tcp: Schedule,
    adopted: Option<(Carrier, Instant)>,
    rng: SmallRng,
}

impl Dialer {
    pub fn new(pairing: Pairing, seed: u64) -> Self {
        Self {
            pairing,
            knows_udp_address: pairing == Pairing::Link,
            need: Need::Nothing,
            is_busy: false,
            udp: Schedule::default(),
            tcp: Schedule::default(),
            adopted: None,
            rng: SmallRng::seed_from_u64(seed),
        }
    }

    pub fn wants(&self, carrier: Carrier) -> bool {
        match self.need {
            _ if carrier == Carrier::Udp && !self.knows_udp_address => false,
            Need::Nothing => false,
            Need::Udp => carrier == Carrier::Udp,
            Need::Tcp => carrier == Carrier::Tcp,
            Need::Spare | Need::Any => true,
        }
    }

    /// `is_busy` says whether any session is open or waiting.
    pub fn steer(&mut self, now: Instant, need: Need, is_busy: bool, out: &mut VecDeque<Command>) {
        let (is_new_need, is_newly_busy) = (need != self.need, is_busy && !self.is_busy);
        (self.need, self.is_busy) = (need, is_busy);
        for carrier in [Carrier::Udp, Carrier::Tcp] {
            if !self.wants(carrier) {
                let was_dialling = self.schedule(carrier).next.take().is_some();
                out.extend(was_dialling.then_some(Command::Cancel(carrier)));
                continue;
            }
            if is_new_need {
                self.begin(now, carrier);
            } else if is_newly_busy {
                self.plan_next(carrier);
            }
            if self.schedule(carrier).next.is_some_and(|next| next <= now) {
                out.push_back(Command::Dial(carrier));
                let schedule = self.schedule(carrier);
                let tries = schedule.last.map_or(0, |(_, tries)| tries.saturating_add(1));
                (schedule.last, schedule.next) = (Some((now, tries)), None);
                self.plan_next(carrier);
            }
        }
    }

    /// Sets the dial that follows the last one, unless it is set for sooner.
    fn plan_next(&mut self, carrier: Carrier) {
        if let Some((at, tries)) = self.schedule(carrier).last {
            let next = at + self.wait(self.backoff(carrier), tries);
            let schedule = self.schedule(carrier);
            schedule.next = earliest([schedule.next, Some(next)]);
        }
    }

    fn begin(&mut self, now: Instant, carrier: Carrier) {
        let early_failures = self.schedule(carrier).early_failures;
        let wait = match (self.need, carrier, early_failures) {
            (Need::Tcp, ..) => Duration::ZERO,
            (Need::Udp, _, 0) if self.pairing != Pairing::Link => Duration::ZERO,
            (Need::Udp, _, 0) => self.wait(RETURN, 0),
            (Need::Udp, ..) => self.wait(DISTRUST, early_failures - 1),
            (_, Carrier::Udp, ..=1) => Duration::ZERO,
            (_, Carrier::Tcp, ..=1) if !self.knows_udp_address || self.udp.early_failures > 1 => {
                Duration::ZERO
            }
            (_, Carrier::Tcp, ..=1) => HEAD_START,
            _ => self.wait(self.backoff(carrier), early_failures),
        };
        *self.schedule(carrier) = Schedule { next: Some(now + wait), last: None, early_failures };
    }

    pub fn handle_announcement(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.knows_udp_address, true) && self.wants(Carrier::Udp) {
            self.begin(now, Carrier::Udp);
        }
    }

    pub fn handle_tcp_answered(&mut self, now: Instant) {
        let until = now + self.wait(HANDSHAKE, 0);
        self.tcp.next = self.tcp.next.map(|next| next.max(until));
    }

    pub fn handle_dial_failed(&mut self, carrier: Carrier) {
        if self.wants(carrier) {
            self.plan_next(carrier);
        }
    }

    pub fn handle_adopted(&mut self, now: Instant, carrier: Carrier) {
        self.adopted = Some((carrier, now));
    }

    /// The carrier adopted last is no longer needed, through no fault of its own.
    pub fn handle_retired(&mut self) {
        self.adopted = None;
        // A link that is paired by URL begins over TCP.
        self.knows_udp_address = self.pairing == Pairing::Link;
    }

    /// The carrier adopted last is being given up. It had worked until `since`.
    pub fn handle_failed(&mut self, since: Instant) {
        if let Some((carrier, adopted)) = self.adopted.take() {
            let early_failures = &mut self.schedule(carrier).early_failures;
            *early_failures =
                if since < adopted + PROBATION { early_failures.saturating_add(1) } else { 0 };
        }
    }

    pub fn forget_failures(&mut self, now: Instant) {
        for schedule in [&mut self.udp, &mut self.tcp] {
            *schedule = Schedule { next: schedule.next.map(|_| now), ..Schedule::default() };
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        earliest([self.udp.next, self.tcp.next])
    }

    fn backoff(&self, carrier: Carrier) -> Backoff {
        match (self.need, self.is_busy) {
            (Need::Udp, true) => RETURN,
            (Need::Udp, false) => IDLE_RETURN,
            (_, true) if carrier == Carrier::Udp => UDP_REDIAL,
            (Need::Spare, true) => SPARE_REDIAL,
            (_, true) => REDIAL,
            (_, false) => IDLE_REDIAL,
        }
    }

    /// Jittered, so that edges that failed together do not dial together, but never near zero.
    fn wait(&mut self, backoff: Backoff, tries: u32) -> Duration {
        backoff.ceiling(tries).mul_f64(self.rng.random_range(0.5..1.0))
    }

    fn schedule(&mut self, carrier: Carrier) -> &mut Schedule {
        match carrier {
            Carrier::Udp => &mut self.udp,
            Carrier::Tcp => &mut self.tcp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dial_that_was_answered_is_left_alone_until_it_fails() {
        let (mut dialer, start) = (Dialer::new(Pairing::Link, 1), Instant::now());
        let commands_at = |dialer: &mut Dialer, millis| {
            let mut commands = VecDeque::new();
            dialer.steer(start + Duration::from_millis(millis), Need::Any, true, &mut commands);
            commands
        };
        assert_eq!(commands_at(&mut dialer, 0), [Command::Dial(Carrier::Udp)]);
        assert_eq!(commands_at(&mut dialer, 300), [Command::Dial(Carrier::Tcp)]);
        dialer.handle_tcp_answered(start + HEAD_START);
        assert_eq!(commands_at(&mut dialer, 3000), []);
        dialer.handle_dial_failed(Carrier::Tcp);
        assert_eq!(commands_at(&mut dialer, 3000), [Command::Dial(Carrier::Tcp)]);
    }
}

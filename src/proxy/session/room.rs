//! The room that a session takes up: its place under `limits.sessions`, and its memory.

use std::{sync::Arc, time::Instant};

use super::{
    Command,
    registry::{Mail, Mailbox},
};
use crate::{
    message::Reason,
    proxy::{
        Service,
        gate::Seat,
        memory::{Charge, Evictable},
    },
};

/// What an idle session counts for. Its buffers count in steps of the same size, so that small
/// traffic touches nothing shared.
const STEP: usize = 8 * 1024;

pub(super) struct Room {
    _seat: Arc<Seat>,
    charge: Charge,
    evictable: Option<Box<Evictable>>,
    was_shed: bool,
}

impl Room {
    pub fn take(service: &Service) -> Result<Self, Reason> {
        let refuse = |cause: &'static str, reason| {
            metrics::counter!("tideover_refused_connections_total", "reason" => cause).increment(1);
            Err(reason)
        };
        if service.draining.is_cancelled() {
            return refuse("draining", Reason::ShuttingDown);
        }
        if service.memory.is_tight() {
            return refuse("memory", Reason::Overloaded);
        }
        let Some(seat) = service.session_gate.admit(service.settings().limits.sessions) else {
            return refuse("sessions", Reason::Overloaded);
        };
        let charge = service.memory.charge(STEP);
        Ok(Self { _seat: seat, charge, evictable: None, was_shed: false })
    }

    /// A session that has to go finds [`Command::Shed`] in its mailbox.
    pub fn update(
        &mut self,
        buffered: usize,
        held: Option<(Instant, u64)>,
        mailbox: &Arc<Mailbox>,
    ) {
        let bytes = STEP + buffered / STEP * STEP;
        if bytes != self.charge.bytes() && !self.charge.set(bytes) && !self.was_shed {
            mailbox.post(Mail::Command(Command::Shed));
        }
        match held.filter(|_| !self.was_shed) {
            Some(place) if self.evictable.is_none() => {
                let mailbox = mailbox.clone();
                let evict = move || mailbox.post(Mail::Command(Command::Shed));
                self.evictable = Some(Box::new(self.charge.offer(place, evict)));
            }
            Some(_) => {}
            None => self.evictable = None,
        }
    }

    pub fn note_shed(&mut self) {
        self.was_shed = true;
    }
}

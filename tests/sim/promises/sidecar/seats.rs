//! Brings a solo client that returns to the session that was held for it.

use tideover::message::{Digest, Opening, Side};

use super::{Peer, Sidecars, Surroundings, Task};
use crate::promises::plug::Plug;

pub enum Challenger {
    Upgrade(Plug, Opening),
    /// One whose login has named its player.
    Task(usize),
}

impl Sidecars {
    pub(super) fn challenge(
        &mut self,
        seat: Digest,
        challenger: Challenger,
        around: &mut Surroundings,
    ) {
        let Some(holder) = self.tasks.iter_mut().rfind(|task| task.seat == Some(seat)) else {
            return self.turn_away(challenger, around);
        };
        holder.session.handle_challenge(around.world.now);
        holder.alarm.set(around.world.now);
        if let Some(earlier) = self.challengers.insert(holder.number, challenger) {
            self.turn_away(earlier, around);
        }
    }

    /// The challenger goes on with a session of its own.
    pub(super) fn turn_away(&mut self, challenger: Challenger, around: &mut Surroundings) {
        let now = around.world.now;
        match challenger {
            Challenger::Upgrade(client, opening) if self.origin_rules.dials_late(&opening) => {
                self.start(Peer::Socket(client), None, &opening, None, now);
            }
            Challenger::Upgrade(client, opening) => {
                let Some(server) = around.server.accept(now) else { return };
                self.start(Peer::Socket(client), Some(Peer::Socket(server)), &opening, None, now);
            }
            Challenger::Task(number) => {
                let Some(task) = self.task(number) else { return };
                task.session.handle_no_seat(now);
                task.alarm.set(now);
            }
        }
    }

    pub(super) fn hand_over(
        &mut self,
        challenger: Challenger,
        holder: usize,
        around: &mut Surroundings,
    ) {
        let now = around.world.now;
        let (client, sent) = match challenger {
            Challenger::Upgrade(client, _) => (Some(Peer::Socket(client)), None),
            Challenger::Task(number) => {
                let Some(task) = self.task(number) else { return };
                let sent = task.session.surrender_client(now);
                task.alarm.set(now);
                (task.peers.client.take_if(|_| sent.is_some()), sent)
            }
        };
        let holder = &mut self.tasks[holder];
        if let Some(client) = client.filter(|_| holder.session.handle_return(sent, now)) {
            holder.attach(Side::Client, client, now);
            around.judge.events.insert("client returned");
        }
    }

    fn task(&mut self, number: usize) -> Option<&mut Task> {
        self.tasks.iter_mut().find(|task| task.number == number)
    }
}

//! Players who send on a fixed schedule whatever comes back, and the count of what they saw.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{SinkExt, StreamExt};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio_tungstenite::tungstenite::Message;

use super::alarm::Alarm;
use super::figures::{Figure, Figures, Samples};
use super::game::{Call, Padding, Socket};
use super::scenario::Scenario;

/// How long after the last request a reply may still come. TCP needs most of it to notice the
/// end of a long blackout.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// When each request is due. Each player keeps its own beat, at a phase that the seed picks.
pub struct Schedule {
    pub start: Instant,
    /// Set in advance, or once the download that the requests run beside has ended.
    pub end: OnceLock<Instant>,
    scenario: Scenario,
    phases: Vec<f64>,
    pub padding: Padding,
    seed: u64,
}

impl Schedule {
    pub fn new(scenario: &Scenario, start: Instant, seed: u64) -> Self {
        let dice = SmallRng::seed_from_u64(seed);
        let phases = dice.random_iter().take(scenario.players as usize).collect();
        let padding = Padding::new(scenario.size);
        Self { start, end: OnceLock::new(), scenario: scenario.clone(), phases, padding, seed }
    }

    pub fn request(&self, call: Call) -> Message {
        match self.scenario.payload {
            Some(payload) => payload.request(call, self.scenario.size, self.seed),
            None => call.request(self.scenario.size, &self.padding),
        }
    }

    /// Where in its beat a player sends, from 0 to 1.
    pub fn phase(&self, player: u32) -> f64 {
        self.phases[player as usize]
    }

    pub fn due(&self, call: Call) -> Instant {
        let turn = f64::from(call.id) + self.phase(call.player);
        self.start + Duration::from_secs_f64(turn / self.scenario.hz)
    }

    /// A player's requests, in order.
    pub fn calls(&self, player: u32) -> impl Iterator<Item = Call> {
        let in_time = |call: &Call| self.end.get().is_none_or(|&end| self.due(*call) < end);
        (0..).map(move |id| Call { player, id }).take_while(in_time)
    }
}

/// What one player saw.
#[derive(Default)]
pub struct Diary {
    pub player: u32,
    pub replies: Vec<(u32, Instant)>,
    pub lateness: Samples,
    pub dropped: bool,
}

impl Diary {
    pub fn new(player: u32) -> Self {
        Self { player, ..Self::default() }
    }
}

/// Plays to the end of the schedule, then waits for the replies that are still out. The socket is
/// handed back, so that closing it does not disturb those who still wait.
pub async fn play(socket: Socket, player: u32, plan: Arc<Schedule>) -> Result<(Diary, Socket)> {
    let mut diary = Diary::new(player);
    let mut alarm = Alarm::new()?;
    let (mut requests, mut replies) = socket.split();
    let (heard, mut answered) = tokio::sync::watch::channel(0);
    let send = async {
        let mut sent = 0;
        for call in plan.calls(player) {
            if let Some(late) = alarm.wait(plan.due(call)).await? {
                diary.lateness.push(late);
            }
            requests.send(plan.request(call)).await?;
            sent += 1;
        }
        answered.wait_for(|&count| count >= sent).await?;
        anyhow::Ok(())
    };
    let listen = async {
        while let Some(Ok(message)) = replies.next().await {
            if let Some(call) = Call::read(&message).filter(|call| call.player == player) {
                diary.replies.push((call.id, Instant::now()));
                heard.send_modify(|count| *count += 1);
            }
        }
    };
    let give_up = async {
        while plan.end.get().is_none_or(|&end| Instant::now() < end + PATIENCE) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    diary.dropped = tokio::select! {
        sent = send => sent.is_err(),
        () = listen => true,
        () = give_up => false,
    };
    Ok((diary, requests.reunite(replies)?))
}

/// All the players' diaries, checked against what the server ran.
#[derive(Default)]
pub struct Tally {
    pub latency: Samples,
    pub lateness: Samples,
    pub faults: Figures,
}

impl Tally {
    /// Faults are counted over the whole schedule, and latency for what was due in `measured`.
    pub fn add(&mut self, diary: Diary, ran: &[Call], plan: &Schedule, measured: &Range<Instant>) {
        let ran = ran.iter().filter(|call| call.player == diary.player);
        let runs = self.first_of_each(ran.map(|call| (call.id, ())));
        let replies = self.first_of_each(diary.replies);
        for call in plan.calls(diary.player) {
            let (due, reply) = (plan.due(call), replies.get(&call.id));
            self.count(Figure::Lost, !runs.contains_key(&call.id));
            self.count(Figure::Unanswered, reply.is_none());
            if measured.contains(&due) {
                self.time(reply.map(|&heard| heard - due));
            }
        }
        self.count(Figure::Dropped, diary.dropped);
        self.lateness.0.extend(diary.lateness.0);
    }

    pub fn time(&mut self, latency: Option<Duration>) {
        match latency {
            Some(latency) => self.latency.push(latency),
            None => self.latency.0.push(f64::INFINITY),
        }
    }

    pub fn count(&mut self, fault: Figure, happened: bool) {
        *self.faults.entry(fault).or_default() += f64::from(happened);
    }

    fn first_of_each<T>(&mut self, events: impl IntoIterator<Item = (u32, T)>) -> BTreeMap<u32, T> {
        let mut first = BTreeMap::new();
        for (id, event) in events {
            let repeated = first.contains_key(&id);
            let overtaken = first.last_key_value().is_some_and(|(&latest, _)| latest > id);
            self.count(Figure::Doubled, repeated);
            self.count(Figure::Disordered, overtaken && !repeated);
            first.entry(id).or_insert(event);
        }
        first
    }
}

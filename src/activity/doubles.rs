//! Notices a request that runs twice where its player probably meant it once.
//!
//! An equal request is a *double* if it comes right after the first, or while the client may lack
//! the first one's reply. A client that repeats itself steadily on a route, as with moves, has no
//! doubles there, and those that were counted before that showed are taken back.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{connection::Connection, history::Double};
use crate::{
    limits::{Charge, Memory},
    message::DOUBLE_TAP,
    rules::Window,
};

/// The table may take one of this many parts of `memory`.
const MEMORY_PART: usize = 32;
/// It is charged in steps of this size, so that most requests leave the budget alone.
const CHARGE_STEP: usize = 64 * 1024;
/// How many requests and routes are remembered for one client.
const MAX_RUNS: usize = 32;
const MAX_BURSTS: usize = 8;
/// A pause of this length on a route ends a burst.
const PAUSE: Duration = Duration::from_secs(5);
/// This many equal requests in quick succession are meant. A player who gets no reply taps more often.
const STEADY_ANSWERED: u8 = 4;
const STEADY_UNANSWERED: u8 = 7;
/// This many notifications in quick succession are a stream, whatever they hold.
const STREAM: u32 = 12;

/// A request that is being written to the server.
pub(super) struct Run {
    pub route: u64,
    /// It covers the route too.
    pub content: u64,
    pub sent: Instant,
    pub answer: Answer,
    pub connection: Arc<Connection>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    NotExpected,
    /// It has not come, or too late for the client.
    Missing,
    SentAt(Instant),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Finding {
    pub double: Option<Double>,
    /// The earlier retries and double taps on this route that have turned out to be meant.
    pub taken_back: Tally,
    /// Those, and this request if it repeats the last.
    pub steady_repeats: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub retries: u64,
    pub double_taps: u64,
}

pub(super) struct Doubles {
    /// Clients that were heard from lately are in the first table. The second is dropped whole.
    clients: [HashMap<u64, Client>; 2],
    bytes: [usize; 2],
    rotated: Instant,
    /// Half of the table's part of `memory`.
    most_bytes: usize,
    memory: Arc<Memory>,
    charge: Charge,
}

#[derive(Default)]
struct Client {
    /// The last run of each content, with how many equal ones came in quick succession.
    runs: Vec<(Run, u8)>,
    bursts: Vec<Burst>,
}

/// A client's requests on one route since it last paused there.
struct Burst {
    route: u64,
    last: Instant,
    last_content: u64,
    /// How many of the last came in quick succession.
    quick: u32,
    is_steady: bool,
    doubles: Tally,
}

impl Doubles {
    pub fn new(memory: &Arc<Memory>, now: Instant) -> Self {
        Self {
            clients: Default::default(),
            bytes: [0; 2],
            rotated: now,
            most_bytes: memory.limit() / MEMORY_PART / 2,
            memory: memory.clone(),
            charge: memory.charge_shared(0),
        }
    }

    /// `caller` names who may have left an equal run behind on an earlier connection.
    pub fn note_run(&mut self, client: u64, caller: Option<u64>, run: Run) -> Finding {
        let left_behind = caller.and_then(|caller| self.take(caller ^ run.content));
        self.update(client, run.sent, |client| {
            if client.position(run.content).is_none() {
                client.runs.extend(left_behind.into_iter().flat_map(|it| it.runs));
            }
            client.note_run(run)
        })
    }

    /// Notes how the run that was `sent` has ended. With no `answer`, nobody has reason to retry it.
    pub fn note_answer(
        &mut self,
        client: u64,
        content: u64,
        sent: Instant,
        answer: Option<Answer>,
    ) {
        let Some(client) = self.clients.iter_mut().find_map(|it| it.get_mut(&client)) else {
            return;
        };
        let Some(position) = client.position(content) else { return };
        match answer {
            _ if client.runs[position].0.sent > sent => {}
            Some(answer) => client.runs[position].0.answer = answer,
            None => drop(client.runs.remove(position)),
        }
    }

    /// Forgets a connection that named no player. The runs that it may retry are left to `caller`.
    pub fn leave_behind(&mut self, client: u64, caller: u64, now: Instant) {
        for (run, _) in self.take(client).into_iter().flat_map(|client| client.runs) {
            if run.may_be_retried(now) {
                self.update(caller ^ run.content, now, |it| it.runs = vec![(run, 1)]);
            }
        }
    }

    fn take(&mut self, key: u64) -> Option<Client> {
        self.clients.iter_mut().zip(&mut self.bytes).find_map(|(clients, bytes)| {
            clients.remove(&key).inspect(|client| *bytes -= client.bytes())
        })
    }

    fn update<T>(&mut self, key: u64, now: Instant, change: impl FnOnce(&mut Client) -> T) -> T {
        if self.bytes[0] > self.most_bytes || now > self.rotated + Window::UntilSeen.longest() {
            self.clients[1] = std::mem::take(&mut self.clients[0]);
            self.bytes = [0, self.bytes[0]];
            self.rotated = now;
            self.most_bytes = self.memory.limit() / MEMORY_PART / 2;
        }
        let ([newer, older], [newer_bytes, older_bytes]) = (&mut self.clients, &mut self.bytes);
        let client = newer.entry(key).or_insert_with(|| {
            let client = older.remove(&key).inspect(|client| *older_bytes -= client.bytes());
            let client = client.unwrap_or_default();
            *newer_bytes += client.bytes();
            client
        });
        *newer_bytes -= client.bytes();
        let result = change(client);
        *newer_bytes += client.bytes();
        self.charge.set((*newer_bytes + *older_bytes) / CHARGE_STEP * CHARGE_STEP);
        result
    }
}

impl Run {
    fn may_be_retried(&self, now: Instant) -> bool {
        now < self.sent + Window::UntilSeen.longest()
            && match self.answer {
                Answer::NotExpected => false,
                Answer::Missing => true,
                Answer::SentAt(sent) => self.connection.may_have_lost(sent, now),
            }
    }

    /// What an equal request is that comes now.
    fn double(&self, now: Instant) -> Option<Double> {
        let last = if let Answer::SentAt(answered) = self.answer { answered } else { self.sent };
        if now < last + DOUBLE_TAP {
            Some(Double::Tap)
        } else {
            self.may_be_retried(now).then_some(Double::Retry)
        }
    }
}

impl Client {
    fn position(&self, content: u64) -> Option<usize> {
        self.runs.iter().position(|(run, _)| run.content == content)
    }

    fn note_run(&mut self, run: Run) -> Finding {
        let (now, burst) = (run.sent, self.burst_of(&run));
        let earlier = self.position(run.content).map(|position| self.runs.remove(position));
        let double = earlier.as_ref().and_then(|(earlier, _)| earlier.double(now));
        let burst = &mut self.bursts[burst];
        burst.quick = if now < burst.last + DOUBLE_TAP { burst.quick.saturating_add(1) } else { 1 };
        burst.is_steady |= run.answer == Answer::NotExpected && burst.quick >= STREAM;
        let mut taps = 1;
        if let (Some((earlier, earlier_taps)), Some(Double::Tap)) = (earlier, double) {
            taps += earlier_taps;
            burst.is_steady |= match earlier.answer {
                Answer::Missing => taps >= STEADY_UNANSWERED,
                // Nobody does something else between the two halves of a double tap.
                _ => taps >= STEADY_ANSWERED || burst.last_content != run.content,
            };
        }
        let is_repeat = double.is_some() || burst.last_content == run.content;
        (burst.last, burst.last_content) = (now, run.content);
        if burst.is_steady {
            let taken_back = std::mem::take(&mut burst.doubles);
            let steady_repeats = taken_back.retries + taken_back.double_taps + u64::from(is_repeat);
            return Finding { double: None, taken_back, steady_repeats };
        }
        match double {
            Some(Double::Retry) => burst.doubles.retries += 1,
            Some(Double::Tap) => burst.doubles.double_taps += 1,
            None => {}
        }
        self.remember(run, taps);
        Finding { double, ..Finding::default() }
    }

    /// The position of the burst that a run belongs to, which may be a new one.
    fn burst_of(&mut self, run: &Run) -> usize {
        let position = self.bursts.iter().position(|burst| burst.route == run.route);
        if let Some(position) = position
            && run.sent < self.bursts[position].last + PAUSE
        {
            return position;
        }
        let burst = Burst {
            route: run.route,
            last: run.sent,
            last_content: run.content,
            quick: 0,
            is_steady: false,
            doubles: Tally::default(),
        };
        let oldest = || (0..MAX_BURSTS).min_by_key(|&position| self.bursts[position].last);
        match position.or_else(|| (self.bursts.len() == MAX_BURSTS).then(oldest)?) {
            Some(position) => {
                self.bursts[position] = burst;
                position
            }
            None => {
                self.bursts.push(burst);
                self.bursts.len() - 1
            }
        }
    }

    /// The oldest run that has had its answer makes room, if it can have no double any more or the
    /// list is full.
    fn remember(&mut self, run: Run, taps: u8) {
        let is_full = self.runs.len() >= MAX_RUNS;
        match self.runs.iter().position(|(run, _)| run.answer != Answer::Missing) {
            Some(oldest) if is_full || self.runs[oldest].0.double(run.sent).is_none() => {
                self.runs.remove(oldest);
            }
            None if is_full => drop(self.runs.remove(0)),
            _ => {}
        }
        self.runs.push((run, taps));
    }

    /// It counts the slack of the table, and the state of a connection that a run keeps alive.
    fn bytes(&self) -> usize {
        2 * size_of::<(u64, Self)>()
            + size_of::<Connection>()
            + self.runs.capacity() * size_of::<(Run, u8)>()
            + self.bursts.capacity() * size_of::<Burst>()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::rules::ConnectionEnd;

    struct Scene {
        doubles: Doubles,
        connection: Arc<Connection>,
        start: Instant,
        /// The retries and the double taps that stand.
        counted: [u64; 2],
    }

    impl Scene {
        fn new() -> Self {
            let start = Instant::now();
            let doubles = Doubles::new(&Memory::new(1 << 20), start);
            Self { doubles, connection: Arc::default(), start, counted: [0; 2] }
        }

        fn at(&self, millis: u64) -> Instant {
            self.start + Duration::from_millis(millis)
        }

        fn send(&mut self, client: u64, millis: u64, content: u64, answer: Answer) {
            let (sent, connection) = (self.at(millis), self.connection.clone());
            connection.confirm_until(sent - DOUBLE_TAP);
            let run = Run { route: 1, content, sent, answer, connection };
            let Finding { double, taken_back, .. } = self.doubles.note_run(client, Some(77), run);
            self.counted[0] += u64::from(double == Some(Double::Retry));
            self.counted[1] += u64::from(double == Some(Double::Tap));
            self.counted[0] -= taken_back.retries;
            self.counted[1] -= taken_back.double_taps;
        }

        /// A request whose reply comes at once.
        fn call(&mut self, millis: u64, content: u64) {
            self.send(1, millis, content, Answer::Missing);
            let now = self.at(millis);
            self.doubles.note_answer(1, content, now, Some(Answer::SentAt(now)));
        }
    }

    #[test]
    fn a_double_tap_counts_and_a_second_purchase_does_not() {
        let mut scene = Scene::new();
        for round in 0..10 {
            scene.call(round * 700, 5);
            scene.call(round * 700 + 100, 5);
        }
        assert_eq!(scene.counted, [0, 10]);
        for round in 10..20 {
            scene.call(round * 700, 5);
        }
        assert_eq!(scene.counted, [0, 10]);
    }

    #[test]
    fn each_retry_of_an_unanswered_request_counts_whatever_comes_between() {
        let mut scene = Scene::new();
        for round in 0..10 {
            scene.send(1, round * 1000, 5, Answer::Missing);
            for other in 0..100 {
                scene.call(round * 1000 + other, 1000 * (round + 1) + other);
            }
        }
        assert_eq!(scene.counted, [9, 0]);
    }

    #[test]
    fn moves_are_no_doubles() {
        for seed in 0..200 {
            let (mut scene, mut rng) = (Scene::new(), SmallRng::seed_from_u64(seed));
            let (directions, every) = (rng.random_range(1..=4), rng.random_range(5..=100));
            for step in 0..60 {
                match seed % 2 {
                    0 => scene.call(step * every, rng.random_range(0..directions)),
                    _ => scene.send(1, step * every, step / directions, Answer::NotExpected),
                }
            }
            assert_eq!(scene.counted, [0, 0], "seed {seed}");
        }
    }

    #[test]
    fn a_new_connection_retries_only_what_the_old_one_may_have_lost() {
        for (end, expected) in [(ConnectionEnd::Failed, 2), (ConnectionEnd::Orderly, 1)] {
            let mut scene = Scene::new();
            scene.call(0, 5);
            scene.call(1000, 6);
            scene.send(1, 1000, 7, Answer::Missing);
            std::mem::take(&mut scene.connection).end(end, scene.at(1100));
            scene.doubles.leave_behind(1, 77, scene.at(1100));
            for content in 5..=7 {
                scene.send(2, 3000, content, Answer::Missing);
            }
            assert_eq!(scene.counted, [expected, 0]);
        }
    }

    #[test]
    fn the_table_keeps_to_its_part_of_memory() {
        let mut scene = Scene::new();
        for client in 0..10_000 {
            scene.send(client, 0, client << 32, Answer::Missing);
        }
        assert!(scene.doubles.bytes.iter().sum::<usize>() <= (1 << 20) / MEMORY_PART + 2048);
    }
}

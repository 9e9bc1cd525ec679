//! What is counted for one route. Times are whole seconds since the proxy started.

use std::ops::AddAssign;

use serde::Serialize;

use super::latency::Latency;
use crate::message::CLIENT_TIMEOUT;

/// The rate is taken over this many seconds.
const RATE_SECONDS: usize = 60;
/// A request that was sent in one of this many last seconds may not be overdue yet.
const YOUNG_SECONDS: usize = CLIENT_TIMEOUT.as_secs() as usize + 1;

/// Declares the counts, so that adding them up cannot leave one out.
macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, Default, Serialize)]
        pub struct Counts {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counts {
            pub fn ran_twice(&self) -> u64 {
                self.retries + self.double_taps
            }
        }

        impl AddAssign for Counts {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counts! {
    /// All that clients sent, notifications included.
    requests,
    /// Replies from the server, of any kind.
    replies,
    /// Replies that took so long that clients may have given up.
    late_replies,
    /// Requests that reached the server, and that got no reply while their client could take it.
    unanswered,
    /// Error replies, and on HTTP the statuses from 500 up.
    server_errors,
    /// The HTTP statuses from 400 to 499.
    client_errors,
    /// Requests that ran again, probably since their client had not seen a reply.
    retries,
    /// Requests that ran again right after an equal one.
    double_taps,
    /// Equal requests that ran in such quick succession that they were probably meant.
    steady_repeats,
    /// Duplicates that did not reach the server.
    duplicates_stopped,
    /// Other requests that the sidecar kept from the server.
    refused,
    /// Requests that a rule of theirs could not protect.
    unprotected,
}

#[derive(Debug)]
pub(super) struct Figures {
    pub counts: Counts,
    pub latency: Latency,
    /// How many requests are waiting for the server.
    waiting: u64,
    /// Those of them that were sent in each of the last seconds.
    young: [u32; YOUNG_SECONDS],
    /// The requests of each of the last seconds.
    arrivals: [u32; RATE_SECONDS],
    first_second: u64,
    second: u64,
}

/// A route's figures at one moment.
#[derive(Clone, Debug)]
pub struct Summary {
    /// `unanswered` includes the requests that are overdue now.
    pub counts: Counts,
    pub latency: Latency,
    /// Requests a second.
    pub rate: f64,
}

impl Figures {
    pub fn new(second: u64) -> Self {
        Self {
            counts: Counts::default(),
            latency: Latency::default(),
            waiting: 0,
            young: [0; _],
            arrivals: [0; _],
            first_second: second,
            second,
        }
    }

    pub fn note_request(&mut self, second: u64) {
        self.advance(second);
        self.counts.requests += 1;
        self.arrivals[self.second as usize % RATE_SECONDS] += 1;
    }

    /// Returns what to pass to [`Figures::stop_waiting`].
    pub fn start_waiting(&mut self, second: u64) -> u64 {
        self.advance(second);
        self.waiting += 1;
        self.young[self.second as usize % YOUNG_SECONDS] += 1;
        self.second
    }

    pub fn stop_waiting(&mut self, since: u64) {
        self.waiting -= 1;
        if self.second - since < YOUNG_SECONDS as u64 {
            self.young[since as usize % YOUNG_SECONDS] -= 1;
        }
    }

    /// Whether the server answers this route, in a protocol where it need not.
    pub fn is_usually_answered(&self) -> bool {
        2 * self.counts.replies >= self.counts.requests
    }

    pub fn summarize(&mut self, second: u64) -> Summary {
        self.advance(second);
        let sum = |counts: &[u32]| counts.iter().copied().map(u64::from).sum::<u64>();
        let mut counts = self.counts;
        counts.unanswered += self.waiting - sum(&self.young);
        // The first and the present second have each been seen only in part.
        let seconds = ((self.second - self.first_second) as f64).clamp(1.0, RATE_SECONDS as f64);
        Summary {
            counts,
            latency: self.latency.clone(),
            rate: sum(&self.arrivals) as f64 / seconds,
        }
    }

    /// Takes over the figures of a route that leaves the table.
    pub fn absorb(&mut self, other: &mut Self, second: u64) {
        let second = second.max(self.second).max(other.second);
        let Summary { counts, latency, .. } = other.summarize(second);
        self.advance(second);
        self.counts += counts;
        self.latency.add(&latency);
        self.first_second = self.first_second.min(other.first_second);
        for (own, other) in self.arrivals.iter_mut().zip(other.arrivals) {
            *own += other;
        }
    }

    fn advance(&mut self, second: u64) {
        for passed in (self.second + 1..=second).rev().take(RATE_SECONDS) {
            self.arrivals[passed as usize % RATE_SECONDS] = 0;
            self.young[passed as usize % YOUNG_SECONDS] = 0;
        }
        self.second = self.second.max(second);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_unanswered_from_when_it_is_overdue_until_its_reply() {
        let mut figures = Figures::new(5);
        let since = figures.start_waiting(5);
        let unanswered = [7, 8, 500].map(|second| figures.summarize(second).counts.unanswered);
        assert_eq!(unanswered, [0, 1, 1]);
        figures.stop_waiting(since);
        assert_eq!(figures.summarize(500).counts.unanswered, 0);
    }

    #[test]
    fn the_rate_is_that_of_the_last_minute() {
        let mut figures = Figures::new(0);
        for second in (0..200).flat_map(|second| [second; 3]) {
            figures.note_request(second);
        }
        assert_eq!([199, 229, 900].map(|second| figures.summarize(second).rate), [3.0, 1.5, 0.0]);
    }
}

//! Tells when a carrier is behind: it has data that it cannot get through.

use std::time::Duration;

use web_time::Instant;

use crate::link::channels::Class;

/// It is behind once bulk data, or any data, has been waiting for this long without a break...
const BULK_WAIT: Duration = Duration::from_millis(500);
const LIGHT_WAIT: Duration = Duration::from_secs(3);
/// ...and for this many round trips, which is what it takes to find a path's rate.
const ROUND_TRIPS: u32 = 8;
/// A carrier that gets this part of the line has little to gain from another, and trying one costs
/// seconds. So it waits this long, which is only for a throttle that hides the rate of the line.
const FAIR_PART: f64 = 0.2;
const FAIR_PART_WAIT: Duration = Duration::from_secs(60);
/// It is also behind once it has lost this many packets over this long, and none as large arrived...
const BLOCKED_PACKETS: u32 = 5;
const BLOCKED_TIME: Duration = Duration::from_millis(500);
/// ...or while it loses this share of all packets.
const MAX_LOSS: f64 = 0.4;

/// Lost packets, since the last that arrived and was as large as any of them.
#[derive(Clone, Copy, Debug)]
struct Blockage {
    since: Instant,
    packets: u32,
    smallest: usize,
}

#[derive(Debug, Default)]
pub struct Lag {
    /// Since when the channels have had something to send.
    backlog_since: Option<Instant>,
    /// The bytes that have been delivered since then.
    delivered: usize,
    /// The highest rate that the bottleneck has been measured at, in bytes a second. A throttle lets
    /// the first few packets through at the full rate of the line.
    line_rate: Option<f64>,
    blockage: Option<Blockage>,
    is_behind: bool,
}

impl Lag {
    /// A packet's content has to be sent again.
    pub fn handle_lost(&mut self, now: Instant, size: usize) {
        let first = Blockage { since: now, packets: 0, smallest: size };
        let blockage = self.blockage.get_or_insert(first);
        (blockage.packets, blockage.smallest) = (blockage.packets + 1, blockage.smallest.min(size));
    }

    pub fn handle_bottleneck(&mut self, rate: f64) {
        self.line_rate = Some(rate.max(self.line_rate.unwrap_or(0.0)));
    }

    pub fn handle_delivered(&mut self, size: usize) {
        self.delivered += size;
        self.blockage.take_if(|blockage| size >= blockage.smallest);
    }

    /// `waiting` is the heaviest class that has something to send.
    pub fn update(&mut self, now: Instant, waiting: Option<Class>, rtt: Duration, loss: f64) {
        let is_backlogged = match waiting {
            Some(class) => {
                let waited = now.saturating_duration_since(*self.backlog_since.get_or_insert(now));
                let wait = match class {
                    _ if self.has_fair_part(waited) => FAIR_PART_WAIT,
                    Class::Bulk => BULK_WAIT,
                    Class::Light => LIGHT_WAIT,
                };
                waited >= wait.max(rtt * ROUND_TRIPS)
            }
            None => {
                (self.backlog_since, self.delivered) = (None, 0);
                false
            }
        };
        let is_blocked = self.blockage.is_some_and(|blockage| {
            blockage.packets >= BLOCKED_PACKETS && now >= blockage.since + BLOCKED_TIME
        });
        self.is_behind = is_backlogged || is_blocked || loss > MAX_LOSS;
    }

    fn has_fair_part(&self, waited: Duration) -> bool {
        let line = self.line_rate.map(|rate| rate * waited.as_secs_f64());
        line.is_some_and(|bytes| self.delivered as f64 >= bytes * FAIR_PART)
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind
    }
}

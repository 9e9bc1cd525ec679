//! The packets that hide loss: copies of a packet that is sent alone, and parity for a burst.
//! [`Loss`] says how many would help, and the [`Budget`] how many the path has room for.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use web_time::Instant;

use super::{
    budget::Budget,
    loss::Loss,
    parity::{self, Group, MAX_BODY, MAX_GROUP, WIDEST_GROUP},
};
use crate::link::{
    Carrier, Features,
    channels::PieceId,
    envelope::{MIN_PACKET, OVERHEAD, PARITY_HEADERS},
};

/// Between copies that are spread out.
const COPY_GAP: Duration = Duration::from_millis(3);
/// A train is this many empty packets behind another.
const FIRST_TRAIN: usize = 3;
/// Enough for the peer to see that the rate has fallen, or has not. The path may be full.
const LATER_TRAIN: usize = 2;
/// A new path, and one whose rate is in doubt, get up to this many trains.
const TRAINS_AT_FIRST: u8 = 8;
const TRAINS_IN_DOUBT: u8 = 3;
/// They are at least this far apart, and take no more than this part of the measured rate.
const TRAIN_GAP: Duration = Duration::from_millis(700);
const TRAIN_PART: usize = 400;
/// A paced carrier has no other way to measure, so its trains may take more.
const PACED_TRAIN_PART: usize = 100;
/// A packet and all its copies are most often lost to a fade, which the next ones should straddle.
const RESEND_GAP: Duration = Duration::from_millis(20);
/// Two such gaps reach most of the way to the next timeout on a usual path.
const FADE_GAP: Duration = Duration::from_millis(30);
/// Only a packet up to this size gets two such copies.
const SMALL: usize = 400;

/// Random loss takes either of two packets sent back to back equally often. A policer or a full
/// queue takes the second. These are the log-odds that each outcome adds for the latter...
const SECOND_LOST: f64 = 0.6;
const FIRST_LOST: f64 = -1.6;
/// ...and the sum at which the path counts as policed, if it is losing this much as well.
const OVERFLOWING: f64 = 7.5;
const HEAVY_LOSS: f64 = 0.18;
/// Where copies are spread out, the first still follows its original directly for the first few
/// packets, and then for one in a period. All copies do while this much speaks for overflow.
const FIRST_PAIRS: u64 = 48;
const PAIR_PERIOD: u64 = 6;
const DOUBTED: f64 = 1.5;

/// What a carrier does with packets that it is given back to back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spacing {
    /// They leave one by one, and at once.
    Kept,
    /// A browser may hold them back, and then merges those that fit into one packet. So copies are
    /// spread out, and only a full packet, which cannot be merged, measures the path.
    Paced,
}

/// A redundant packet that is yet to be sent.
#[derive(Debug)]
pub enum Extra {
    Copy {
        pieces: Vec<PieceId>,
        size: usize,
    },
    Parity {
        group: Group,
        index: u8,
        symbol: Vec<u8>,
    },
    Empty,
    /// A packet that is padded to the largest size.
    Full,
}

/// A packet of small messages that has just been sent.
pub struct Original<'a> {
    pub number: u64,
    pub pieces: &'a [PieceId],
    pub body: Bytes,
    /// The fragments that would wait if it were lost.
    pub held_up: usize,
    pub cause: Cause,
}

/// Why a packet's pieces were sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    New,
    Lost,
    /// They were lost, and the peer has been silent since.
    TimedOut,
}

/// A group whose packets are being sent.
#[derive(Debug)]
struct OpenGroup {
    group: Group,
    bodies: Vec<Bytes>,
    planned: usize,
    body_size: usize,
    held_up: usize,
}

#[derive(Debug)]
pub struct Redundancy {
    pub loss: Loss,
    pub budget: Budget,
    spacing: Spacing,
    features: Features,
    open: Option<OpenGroup>,
    /// By the time at which each is due, and then in the order planned.
    extras: BTreeMap<(Instant, u64), Extra>,
    planned: u64,
    /// Carries fractions of a packet over to later ones.
    owed: f64,
    copied: u64,
    trains_left: u8,
    train_at: Option<Instant>,
    /// The log-odds that losses come from overflow.
    overflow: f64,
    has_last_arrived: bool,
}

impl Redundancy {
    pub fn new(now: Instant, carrier: Carrier, spacing: Spacing, features: Features) -> Self {
        let is_lossy = carrier == Carrier::Udp;
        Self {
            loss: Loss::default(),
            budget: Budget::new(now),
            spacing,
            features: if is_lossy { features } else { Features::NONE },
            open: None,
            extras: BTreeMap::new(),
            planned: 0,
            owed: 0.0,
            copied: 0,
            trains_left: if is_lossy { TRAINS_AT_FIRST } else { 0 },
            train_at: None,
            overflow: 0.0,
            has_last_arrived: true,
        }
    }

    pub fn spacing(&self) -> Spacing {
        self.spacing
    }

    /// Counts a packet that has to be sent. While the bottleneck is unknown or in doubt, a train of
    /// empty packets follows it, by which the peer measures that.
    pub fn handle_essential(&mut self, now: Instant, size: usize) {
        self.budget.handle_essential(now, size);
        let since_train = self.train_at.map_or(Duration::MAX, |at| now - at);
        if since_train < TRAIN_GAP || self.budget.is_withheld(now) {
            return;
        }
        // A paced carrier's rate is never lowered, so there is no use in measuring a fall.
        if self.budget.take_doubt() && self.spacing == Spacing::Kept {
            self.trains_left = TRAINS_IN_DOUBT;
        } else if self.trains_left == 0 || !self.wants_another_train(since_train) {
            return;
        }
        self.trains_left -= 1;
        self.train_at = Some(now);
        if self.spacing == Spacing::Paced {
            return self.plan(now, Extra::Full);
        }
        let length = if self.budget.is_measured() { LATER_TRAIN } else { FIRST_TRAIN };
        (0..length).for_each(|_| self.plan(now, Extra::Empty));
    }

    /// Jitter or a busy host may spread a train out. The rate would then stay too low for long,
    /// since it allows few of the copies that would correct it.
    fn wants_another_train(&self, since_train: Duration) -> bool {
        let affordable_gap = self.budget.transmission_time(match self.spacing {
            Spacing::Kept => LATER_TRAIN * OVERHEAD * TRAIN_PART,
            Spacing::Paced => MIN_PACKET * PACED_TRAIN_PART,
        });
        !self.budget.is_measured()
            || self.loss.is_evident() && !self.budget.is_tiny() && since_train >= affordable_gap
    }

    /// Takes the rate of the bottleneck that the peer has measured, and gives the rate to go by.
    /// Pacing makes a path look narrower, so there the highest counts. If the path does narrow, the
    /// queue shows it, and the carrier's own congestion control holds packets back.
    pub fn handle_measured(&mut self, rate: f64) -> f64 {
        let least = self.budget.bottleneck().filter(|_| self.spacing == Spacing::Paced);
        let rate = rate.max(least.unwrap_or(0.0));
        self.budget.set_bottleneck(rate);
        rate
    }

    /// Takes the fate of each packet, in the order sent.
    pub fn handle_fate(&mut self, now: Instant, has_arrived: bool, is_paired: bool) {
        self.loss.handle_outbound(has_arrived, is_paired);
        self.budget.handle_fate(now, has_arrived);
        if std::mem::replace(&mut self.has_last_arrived, has_arrived) != has_arrived && is_paired {
            let evidence = if has_arrived { FIRST_LOST } else { SECOND_LOST };
            self.overflow = (self.overflow + evidence).max(0.0);
            self.budget.handle_pair(!has_arrived);
            if self.overflow >= OVERFLOWING && self.loss.recent() > HEAVY_LOSS {
                self.budget.handle_overflow(now);
                self.overflow = DOUBTED;
            }
        }
    }

    /// Starts a group, if `backlog` bytes need several packets of `packet_size` and parity for them
    /// can be paid for. Gives the body size for the packets of the group that is open.
    pub fn open_group(
        &mut self,
        now: Instant,
        backlog: usize,
        packet_size: usize,
    ) -> Option<usize> {
        let largest_body = (packet_size - PARITY_HEADERS).min(MAX_BODY);
        if self.open.is_none() && backlog > largest_body && self.features.contains(Features::PARITY)
        {
            let packets = backlog.div_ceil(largest_body);
            // Equal packets make for the smallest parity, and equal groups for the least of it.
            let planned = packets.div_ceil(packets.div_ceil(MAX_GROUP));
            let body_size = backlog.div_ceil(packets);
            let is_affordable = self.budget.credit_after(now, planned * body_size) >= body_size;
            if is_affordable && !self.loss.is_negligible() {
                let (group, bodies) = (Group { first: 0, members: 0 }, Vec::new());
                self.open = Some(OpenGroup { group, bodies, planned, body_size, held_up: 0 });
            }
        }
        self.open.as_ref().map(|open| open.body_size.min(largest_body))
    }

    /// Adds a packet to the open group.
    pub fn handle_member(&mut self, now: Instant, original: Original) {
        let is_too_far = |open: &OpenGroup| original.number >= open.group.first + WIDEST_GROUP;
        if self.open.as_ref().is_some_and(|open| !open.bodies.is_empty() && is_too_far(open)) {
            return self.close_group(now);
        }
        let Some(open) = &mut self.open else { return };
        if open.bodies.is_empty() {
            open.group.first = original.number;
        }
        open.group.members |= 1 << (original.number - open.group.first);
        open.bodies.push(original.body);
        open.held_up = open.held_up.max(original.held_up);
        if open.bodies.len() == open.planned {
            self.close_group(now);
        }
    }

    /// Plans the parity of the open group, with the packets that it has so far.
    pub fn close_group(&mut self, now: Instant) {
        let Some(OpenGroup { group, bodies, held_up, .. }) = self.open.take() else { return };
        let Some(longest) = bodies.iter().map(Bytes::len).max() else { return };
        self.budget.earn(now, bodies.iter().map(|body| body.len() + OVERHEAD).sum());
        // Each packet holds parts of up to two fragments. One more packet of parity costs a group
        // little, so it aims lower than a single packet does.
        let wanted = self.wanted(bodies.len(), 2 + held_up / (2 * bodies.len()));
        let count = self.budget.buy(now, wanted.min(MAX_GROUP), longest + OVERHEAD);
        if count > 0 {
            for (index, symbol) in (0..).zip(parity::encode(&bodies, count)) {
                self.plan(now, Extra::Parity { group, index, symbol });
            }
        }
    }

    /// Plans the copies of a packet that is in no group.
    pub fn handle_single(&mut self, now: Instant, original: Original) {
        let size = original.body.len();
        // A timeout may be the first sign that the rate has fallen.
        if original.cause == Cause::TimedOut && !self.budget.is_tiny() {
            return;
        }
        self.budget.earn(now, size + OVERHEAD);
        if !self.features.contains(Features::COPIES) {
            return;
        }
        // A resend is too often for a lost ack to have more than one copy. But silence is a fade,
        // which may not be over yet.
        let (wanted, gap) = match original.cause {
            Cause::New => (self.wanted(1, original.held_up), COPY_GAP),
            Cause::TimedOut if size <= SMALL => (2, FADE_GAP),
            Cause::Lost | Cause::TimedOut => (1, RESEND_GAP),
        };
        let count = self.budget.buy(now, wanted, size + OVERHEAD);
        let is_new = original.cause == Cause::New;
        self.copied += u64::from(is_new && count > 0);
        let immediate = if is_new { self.immediate_copies() } else { 0 };
        let mut due = now;
        for copy in 0..count {
            if copy >= immediate {
                due += gap;
            }
            self.plan(due, Extra::Copy { pieces: original.pieces.to_vec(), size });
        }
    }

    /// How many copies may follow a new packet directly. Those measure the path, and wake neither
    /// end a second time. Spread out, they do better against a burst of loss or a shallow queue.
    fn immediate_copies(&self) -> usize {
        if self.spacing == Spacing::Paced {
            return 0;
        }
        if self.budget.is_roomy() && !self.loss.is_bursty() || self.overflow >= DOUBTED {
            return usize::MAX;
        }
        let is_due = self.copied <= FIRST_PAIRS || self.copied.is_multiple_of(PAIR_PERIOD);
        usize::from(is_due || self.budget.is_watchful())
    }

    fn wanted(&mut self, originals: usize, held_up: usize) -> usize {
        // Where a packet may delay others, a mere guess at the loss is not worth one.
        if !self.loss.is_evident() && !self.budget.is_roomy() {
            return 0;
        }
        self.owed += self.loss.redundancy_for(originals, held_up);
        let whole = self.owed.floor();
        self.owed -= whole;
        whole as usize
    }

    fn plan(&mut self, due: Instant, extra: Extra) {
        self.planned += 1;
        self.extras.insert((due, self.planned), extra);
    }

    /// When the next redundant packet is due.
    pub fn due(&self) -> Option<Instant> {
        self.extras.first_key_value().map(|(&(due, _), _)| due)
    }

    /// The next redundant packet, if it is due.
    pub fn pop(&mut self, now: Instant) -> Option<Extra> {
        Some(self.extras.first_entry().filter(|entry| entry.key().0 <= now)?.remove())
    }

    /// Drops the redundant packets that were due before `time`.
    pub fn discard_before(&mut self, time: Instant) {
        while self.due().is_some_and(|due| due < time) {
            self.extras.pop_first();
        }
    }

    pub fn discard_all(&mut self) {
        self.extras.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lossy_path(now: Instant, spacing: Spacing) -> Redundancy {
        let mut redundancy = Redundancy::new(now, Carrier::Udp, spacing, Features::COPIES);
        redundancy.handle_measured(1e8);
        for packet in 0..200 {
            redundancy.handle_fate(now, packet % 10 != 0, false);
        }
        redundancy
    }

    #[test]
    fn a_paced_carrier_is_measured_with_one_full_packet() {
        let now = Instant::now();
        let mut redundancy = Redundancy::new(now, Carrier::Udp, Spacing::Paced, Features::COPIES);
        redundancy.handle_essential(now, 200);
        assert!(matches!(redundancy.pop(now), Some(Extra::Full)));
        assert!(redundancy.due().is_none());
    }

    #[test]
    fn only_a_carrier_that_keeps_the_spacing_is_believed_to_have_narrowed() {
        let now = Instant::now();
        assert_eq!(lossy_path(now, Spacing::Kept).handle_measured(5e4), 5e4);
        assert_eq!(lossy_path(now, Spacing::Paced).handle_measured(5e4), 1e8);
    }

    #[test]
    fn no_copy_follows_its_original_directly_on_a_paced_carrier() {
        let now = Instant::now();
        for (spacing, wait) in [(Spacing::Kept, Duration::ZERO), (Spacing::Paced, COPY_GAP)] {
            let mut redundancy = lossy_path(now, spacing);
            let body = Bytes::from_static(&[0; 130]);
            let original = Original { number: 0, pieces: &[], body, held_up: 1, cause: Cause::New };
            redundancy.budget.handle_essential(now, 130 + OVERHEAD);
            redundancy.handle_single(now, original);
            assert_eq!(redundancy.due(), Some(now + wait), "{spacing:?}");
        }
    }
}

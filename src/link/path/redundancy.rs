//! The packets that hide loss: copies of a packet that is sent alone, and parity for a burst.
//! [`Loss`] says how many would help, and the [`Budget`] how many the path has room for.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use web_time::Instant;

use super::{
    budget::Budget,
    loss::Loss,
    parity::{self, Group, LARGEST_GROUP, LONGEST_BODY, WIDEST_GROUP},
};
use crate::link::{
    Carrier, Features,
    channels::PieceId,
    envelope::{OVERHEAD, PARITY_HEADERS},
};

/// Just enough that the carrier does not put a copy in the same packet as the one before it.
const PAIR_GAP: Duration = Duration::from_micros(20);
const COPY_GAP: Duration = Duration::from_millis(3);
/// A train is this many empty packets behind another.
const TRAIN: u32 = 3;
/// Enough to outvote the measurements that the peer has.
const LONG_TRAIN: u32 = 6;
/// A new path sends up to this many trains, this far apart, until it hears a result.
const FIRST_TRAINS: u8 = 8;
const TRAIN_GAP: Duration = Duration::from_millis(700);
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
/// Copies that are spread out do better against a burst of loss. So only the first few follow
/// their original directly, then one in a period, and all while this much speaks for overflow.
const FIRST_PAIRS: u64 = 48;
const PAIR_PERIOD: u64 = 6;
const DOUBTED: f64 = 1.5;

/// A redundant packet that is yet to be sent.
#[derive(Debug)]
pub enum Extra {
    Copy { pieces: Vec<PieceId>, size: usize },
    Parity { group: Group, index: u8, symbol: Vec<u8> },
    Empty,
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
    features: Features,
    open: Option<OpenGroup>,
    /// By the time at which each is due, and then in the order planned.
    extras: BTreeMap<(Instant, u64), Extra>,
    planned: u64,
    /// Carries fractions of a packet over to later ones.
    owed: f64,
    copied: u64,
    first_trains: u8,
    next_train: Instant,
    /// The log-odds that losses come from overflow.
    overflow: f64,
    has_last_arrived: bool,
}

impl Redundancy {
    pub fn new(now: Instant, carrier: Carrier, features: Features) -> Self {
        let is_lossy = carrier == Carrier::Udp;
        Self {
            loss: Loss::default(),
            budget: Budget::new(now),
            features: if is_lossy { features } else { Features::NONE },
            open: None,
            extras: BTreeMap::new(),
            planned: 0,
            owed: 0.0,
            copied: 0,
            first_trains: if is_lossy { FIRST_TRAINS } else { 0 },
            next_train: now,
            overflow: 0.0,
            has_last_arrived: true,
        }
    }

    /// Counts a packet that has to be sent. While the bottleneck is unknown or in doubt, a train of
    /// empty packets follows it, by which the peer measures that.
    pub fn handle_essential(&mut self, now: Instant, size: usize) {
        self.budget.handle_essential(now, size);
        if now < self.next_train || self.budget.is_withheld(now) {
            return;
        }
        let length = if self.budget.take_doubt() {
            LONG_TRAIN
        } else if !self.budget.is_measured() && self.first_trains > 0 {
            self.first_trains -= 1;
            TRAIN
        } else {
            return;
        };
        self.next_train = now + TRAIN_GAP;
        (1..=length).for_each(|place| self.plan(now + PAIR_GAP * place, Extra::Empty));
    }

    /// Takes the fate of each packet, in the order sent.
    pub fn handle_fate(&mut self, now: Instant, has_arrived: bool, is_paired: bool) {
        self.loss.handle_outbound(has_arrived);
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

    /// Whether to ask for a prompt ack that would otherwise ride on the peer's next message. It
    /// finds a loss sooner, and costs a packet.
    pub fn buy_prompt_ack(&mut self, now: Instant) -> bool {
        self.budget.buy_ack(now, OVERHEAD)
    }

    /// Starts a group, if `backlog` bytes need several packets of `packet_size` and parity for them
    /// can be paid for. Gives the body size for the packets of the group that is open.
    pub fn open_group(
        &mut self,
        now: Instant,
        backlog: usize,
        packet_size: usize,
    ) -> Option<usize> {
        let largest_body = (packet_size - PARITY_HEADERS).min(LONGEST_BODY);
        if self.open.is_none() && backlog > largest_body && self.features.contains(Features::PARITY)
        {
            let packets = backlog.div_ceil(largest_body);
            // Equal packets make for the smallest parity, and equal groups for the least of it.
            let planned = packets.div_ceil(packets.div_ceil(LARGEST_GROUP));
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
        let count = self.budget.buy(now, wanted.min(LARGEST_GROUP), longest + OVERHEAD);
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
        if original.cause != Cause::TimedOut || self.budget.is_tiny() {
            self.budget.earn(now, size + OVERHEAD);
        }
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
        let count = self.budget.buy(now, wanted, size + OVERHEAD) as u32;
        let mut due = now;
        for copy in 0..count {
            let is_pair = copy == 0 && original.cause == Cause::New && self.take_turn_to_pair();
            due += if is_pair { PAIR_GAP } else { gap };
            self.plan(due, Extra::Copy { pieces: original.pieces.to_vec(), size });
        }
    }

    fn take_turn_to_pair(&mut self) -> bool {
        self.copied += 1;
        self.copied <= FIRST_PAIRS
            || self.copied.is_multiple_of(PAIR_PERIOD)
            || self.overflow >= DOUBTED
            || self.budget.is_watchful()
    }

    fn wanted(&mut self, originals: usize, held_up: usize) -> usize {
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

//! The machine that stands between one client and its server, solo or at either end of a link.
//!
//! Its driver feeds it through the `handle_*` methods, reading a side only while
//! [`Session::wants_input`] allows, and then drains [`Session::poll_transmit`] and
//! [`Session::poll_action`].

mod action;
mod answers;
mod balances;
mod batch;
mod cache;
mod closing;
mod courier;
mod credentials;
mod dedup;
mod downstream;
mod envelope;
mod gate;
mod heartbeats;
mod hold;
mod intake;
mod lane;
mod ledger;
mod login;
mod namespaces;
mod order;
mod origin_terms;
mod outbox;
mod pending;
mod queue;
mod receipts;
mod redial;
mod replay;
mod report;
mod restart_log;
mod retry;
mod room;
mod rules;
mod script;
mod sequence;
mod setup;
mod undelivered;

use std::{collections::VecDeque, net::IpAddr, sync::Arc, time::Instant};

use rand::rngs::SmallRng;

pub use self::{
    action::Action,
    envelope::EnvelopeFormat,
    ledger::{LedgerUpdate, Ticket},
    outbox::{Kept, OutboxChange},
    pending::CallKey,
    redial::Dialled,
    report::{Awaited, LONGEST_PAYLOAD, Report, Verdict},
    rules::{ClientEnvelopes, Issuer, Limits, Matched, Retry, Rules, Sequence, ServerEnvelopes},
    setup::{Setup, Shared},
    undelivered::Undelivered,
};
use self::{
    batch::Batches,
    cache::ReplyCache,
    closing::Closing,
    courier::Courier,
    credentials::LoginFilter,
    gate::Gate,
    heartbeats::Heartbeats,
    hold::Hold,
    lane::{Input, Lane},
    login::Login,
    order::Order,
    origin_terms::OriginTerms,
    outbox::Outbox,
    pending::Pending,
    receipts::Receipts,
    redial::Redial,
    restart_log::RestartLog,
    script::Script,
    sequence::Sequencing,
};
pub use crate::rules::{Held, Route};
use crate::{
    message::{Close, Digest, Frame, PeerEvent, PerSide, Reason, Side},
    policy::earliest,
    protocol::{Codec, Piece},
    rules::{ConnectionEnd, Deliveries, Outage, Player},
};

pub struct Session {
    rules: Arc<Rules>,
    shared: Arc<Shared>,
    codec: Codec,
    rng: SmallRng,
    /// Whether the sides are byte streams and not WebSockets.
    stream: bool,
    linked: PerSide<bool>,
    /// Only where another sidecar applies the rules.
    origin: Option<Box<OriginTerms>>,
    login_filter: Option<Box<LoginFilter>>,
    player_id: Option<Digest>,
    player: Option<Player>,
    address: IpAddr,
    /// The path that the client opened. One player's requests to two paths are no duplicates.
    path: Digest,

    lanes: PerSide<Lane>,
    gate: Gate,
    actions: VecDeque<Action>,
    /// The codec may hold messages from the client that are not admitted yet.
    unread: bool,
    /// The next of them, which is waiting for something.
    parked: Option<Box<Piece>>,
    client_heard_at: Instant,

    pending: Pending,
    batches: Batches,
    /// Only where replies carry no id.
    order: Option<Box<Order>>,
    cache: ReplyCache,
    /// Only once a reply has been sent whose record must know whether it arrived.
    deliveries: Option<Box<Deliveries>>,
    last_outage: Option<Box<Outage>>,
    claims_held: usize,
    last_serial: u32,
    /// Once an id's reservation has been dropped, a reply to no known call may be a second answer.
    forgot_a_call: bool,
    /// Some requests are not tracked, so a reply to no known call may be the answer to one.
    has_untracked_requests: bool,
    /// When a session that is full may next look for requests to give up on.
    next_review: Option<Instant>,
    over_rate: bool,

    /// Only where a side can be away.
    heartbeats: Option<Box<Heartbeats>>,
    login: Option<Box<Login>>,
    sequencing: Option<Box<Sequencing>>,
    receipts: Option<Box<Receipts>>,
    courier: Option<Box<Courier>>,
    outbox: Option<Box<Outbox>>,
    reports_payloads: bool,

    script: Option<Box<Script>>,
    hold: Option<Box<Hold>>,
    /// Counts the client connections that a held session has lost.
    connection: u32,
    /// Only with `reconnect`.
    restart_log: Option<Box<RestartLog>>,
    /// When this connection last presented its player's secret, if it has `reconnect`.
    logged_in_at: Option<Instant>,
    redial: Option<Box<Redial>>,
    said_goodbye: bool,

    draining: bool,
    closing: Option<Box<Closing>>,
    gave_up: bool,
}

impl Session {
    pub fn handle_event(&mut self, from: Side, event: PeerEvent, now: Instant) {
        match event {
            PeerEvent::Frame(frame) => self.handle_frame(from, frame, now),
            PeerEvent::Away => {
                self.lanes[from].go_away(now);
                self.answer_for(from);
            }
            PeerEvent::Back => {
                let noticed = self.lanes[from].away.unwrap_or(now);
                self.lanes[from].come_back();
                if from == Side::Client {
                    let outage = Outage { last_heard: self.client_heard_at, noticed, ended: now };
                    self.last_outage = Some(Box::new(outage));
                    self.update_deliveries(now, |deliveries| deliveries.outage_ended(outage));
                    self.note_outage(now);
                }
            }
            PeerEvent::Failed(reason) => {
                if from == Side::Client {
                    self.update_deliveries(now, |it| {
                        it.connection_ended(ConnectionEnd::Failed, now)
                    });
                }
                self.handle_failure(from, reason, now);
            }
        }
        self.advance(now);
    }

    fn handle_frame(&mut self, from: Side, frame: Frame, now: Instant) {
        if from == Side::Client {
            self.client_heard_at = now;
            self.update_deliveries(now, |deliveries| match &frame {
                Frame::Close(Close::Abrupt) => {
                    deliveries.connection_ended(ConnectionEnd::Failed, now)
                }
                Frame::Close(_) | Frame::HalfClose => {
                    deliveries.connection_ended(ConnectionEnd::Orderly, now);
                }
                _ => deliveries.client_heard(now),
            });
            if !matches!(frame, Frame::Close(_) | Frame::HalfClose) {
                self.note_client_alive();
            }
        }
        match frame {
            Frame::Close(_) => self.handle_hangup(from, frame, now),
            // What a client sends after the server's close can be neither run nor answered.
            _ if self.lanes[from].input != Input::Open => {}
            _ if self.lanes.server.input == Input::Ended => {}
            Frame::HalfClose => self.handle_hangup(from, frame, now),
            Frame::Nudge => {}
            Frame::Terms(terms) => {
                if let (Side::Server, Some(origin)) = (from, &mut self.origin) {
                    self.login_filter = LoginFilter::new(&terms);
                    **origin = OriginTerms::new(*terms);
                }
            }
            Frame::Ping(_) | Frame::Pong(_) => {
                if let Some(frame) = self.pass_ping(from, frame, now) {
                    self.forward(from, frame);
                }
            }
            Frame::Data(message) => {
                let unwrapped = match from {
                    Side::Client => self.unwrap_from_client(message),
                    Side::Server => self.unwrap_from_server(message, now),
                };
                let Some(message) = unwrapped else { return };
                self.codec.feed(from, message);
                match from {
                    Side::Client => self.unread = true,
                    Side::Server => self.read_server(now),
                }
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.wake_calls(now);
        self.cache.sweep(now);
        self.resend_overdue(now);
        self.expire_hold(now);
        self.expire_redial(now);
        self.gate.throttled_until.take_if(|until| *until <= now);
        self.next_review.take_if(|review| *review <= now);
        self.advance(now);
        self.originate_heartbeats(now);
    }

    /// The next frame for a side. Call it only when the frame would leave at once: from here on, a
    /// request counts as having reached the server.
    pub fn poll_transmit(&mut self, to: Side, now: Instant) -> Option<Frame> {
        let mut frame = loop {
            match self.lanes[to].pop() {
                Some(frame) => break frame,
                None if to == Side::Server && self.open_gate(now) => {}
                None => return None,
            }
        };
        if let (Side::Client, Frame::Close(close)) = (to, &mut frame) {
            self.rules.protocol.adapt_close(close);
        }
        self.note_closing_progress(to, &frame, now);
        if self.unread || self.draining {
            self.advance(now);
        }
        Some(frame)
    }

    /// Whether [`Session::poll_transmit`] is worth calling.
    pub fn has_output(&self, to: Side) -> bool {
        !self.lanes[to].is_empty() || (to == Side::Server && !self.gate.is_empty())
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        let action = self.actions.pop_front()?;
        lane::release_if_drained(&mut self.actions);
        Some(action)
    }

    /// When [`Session::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Instant> {
        earliest([
            self.pending.next_wake().map(|(wake, _)| wake),
            self.cache.next_sweep(),
            self.gate.throttled_until,
            self.next_review,
            self.next_heartbeat(),
            self.login.as_ref().and_then(|login| login.deadline()),
            self.courier.as_ref().and_then(|courier| courier.deadline()),
            self.hold.as_ref().and_then(|hold| hold.deadline()),
            self.redial.as_ref().and_then(|redial| redial.deadline()),
            self.next_closing_step(),
        ])
    }

    /// Whether anything more is expected from a side.
    pub fn is_listening(&self, to: Side) -> bool {
        matches!(self.lanes[to].input, Input::Open | Input::HalfClosed)
    }

    /// Whether a side's transport only has to be flushed and dropped.
    pub fn is_done(&self, side: Side) -> bool {
        self.gave_up || self.lanes[side].is_done()
    }

    /// Applies to messages from now on. A session cannot change its protocol, its mode or how it
    /// began, so rules that differ there leave it with the ones it has.
    pub fn set_rules(&mut self, rules: Arc<Rules>) {
        let beginning = |it: &Rules| (it.observe, it.has_login_route(), it.sequence.is_some());
        if rules.protocol != self.rules.protocol || beginning(&rules) != beginning(&self.rules) {
            return;
        }
        if self.linked.client
            && let terms = rules.terms()
            && terms != self.rules.terms()
        {
            self.lanes.client.push(Frame::Terms(Box::new(terms)));
        }
        self.codec.set_message_limit(rules.limits.message);
        self.rules = rules;
        // An outbox that is open stays so, since it may hold messages of a route that is now gone.
        if self.outbox.is_none() {
            self.open_outbox();
        }
    }

    fn keeps_ids(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.keeps_ids())
    }

    /// Does whatever an event has made possible.
    fn advance(&mut self, now: Instant) {
        self.expire_login(now);
        self.admit_waiting(now);
        self.flush_batches();
        if std::mem::take(&mut self.over_rate) {
            self.end(Reason::RateLimited, now);
        }
        if self.draining && self.pending.callers() == 0 {
            self.end(Reason::ShuttingDown, now);
        }
        self.finish_closing(now);
    }

    fn forward(&mut self, from: Side, frame: Frame) {
        match from {
            Side::Client => self.gate.push_frame(frame),
            Side::Server => self.lanes.client.push(frame),
        }
    }

    /// Lets the backlog of a client that is back pass its rate limits.
    fn note_outage(&mut self, now: Instant) {
        // The outage began before it was noticed.
        let silence = (now - self.client_heard_at).min(self.rules.hold);
        self.player.get_or_insert_default().record_outage(silence, now);
    }
}

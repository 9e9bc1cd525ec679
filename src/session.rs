//! The state machine between one client and its server, solo or at either end of a link.
//!
//! Its host feeds it through the `handle_*` methods, reading a side only while
//! [`Session::wants_input`] allows, and then drains [`Session::poll_transmit`] and
//! [`Session::poll_action`].
//!
//! The session itself only passes each event through its parts, in the right order. Each part owns
//! its state. It is handed the `Context`, and `Calls` if it deals with requests, but never the session.
//!
//! Between two messages the processor's caches go cold, so a message costs as much as the code that it
//! passes through. `#[cold]` keeps what a plain message never needs out of that code.

mod acks;
mod action;
mod calls;
mod client_input;
mod closing;
mod context;
mod credentials;
mod dedup;
mod deferred_dial;
mod handshake_log;
mod heartbeats;
mod hold;
mod login;
mod origin_terms;
mod outbox;
mod packets;
pub(crate) mod part;
mod player;
mod pushes;
mod queue;
mod reconnect;
mod replay;
mod rules;
mod send_queue;
mod sequence;
mod sequence_record;
mod setup;
mod side;
#[cfg(test)]
mod testing;
mod undelivered;
mod watcher;

use std::sync::Arc;

use rand::RngExt;
use web_time::Instant;

pub use self::{
    acks::EnvelopeFormat,
    action::{
        Action, Awaited, CallKey, Dialled, DurableMessage, MAX_PAYLOAD, NewPeer, OutboxChange,
        Report, Undelivered, Verdict,
    },
    rules::{ClientEnvelopes, Issuer, Limits, Matched, Retry, Rules, Sequence, ServerEnvelopes},
    sequence_record::{SequenceCheck, SequenceUpdate},
    setup::{Setup, Shared},
    watcher::SessionWatcher,
};
use self::{
    acks::{FromClient, PushEnvelopes, ServerAcks},
    calls::{BatchKey, Calls, Incoming, Withdrawn},
    client_input::{ClientInput, Readiness},
    closing::ClosingStep,
    context::Context,
    dedup::Record,
    deferred_dial::DeferredDial,
    handshake_log::{GoodbyeScope, HandshakeLog},
    heartbeats::{Disposition, Heartbeats},
    hold::{Expired, Hold, Repeat},
    login::{Login, LoginResult},
    outbox::Outbox,
    packets::{ReceivedBatch, is_request},
    part::{HAS_RULES, OriginPart, Part, part},
    pushes::Pushes,
    queue::Retention,
    reconnect::{DialStep, Reconnect},
    replay::ReplayAnswer,
    send_queue::{Entry, Item},
    sequence::SequenceGuard,
    side::Input,
};
pub use crate::rules::{Held, Route};
use crate::{
    message::{
        Cause, Claim, ClaimResult, Close, Digest, Failure, Frame, Message, Opening, Outcome,
        PeerEvent, Reason, Side, Terms, Unprotected,
    },
    policy::earliest,
    protocol::{Kind, Packet, Piece},
    rules::{ConnectionEnd, Identity, Outage},
};

/// An optional part is boxed, so that a session pays only for what its rules ask for.
pub struct Session {
    cx: Context,
    input: ClientInput,
    calls: Calls,
    pushes: Pushes,
    outbox: Outbox,
    heartbeats: Option<Box<Heartbeats>>,
    login: Option<Part<Login>>,
    sequence: Option<OriginPart<SequenceGuard>>,
    server_acks: Option<OriginPart<ServerAcks>>,
    handshake: Option<OriginPart<HandshakeLog>>,
    hold: Option<OriginPart<Hold>>,
    reconnect: Option<OriginPart<Reconnect>>,
    deferred_dial: Option<OriginPart<DeferredDial>>,
}

impl Session {
    pub fn new(setup: Setup, now: Instant) -> Self {
        let (opening, rules) = (setup.opening, setup.rules.clone());
        let mut cx = Context::new(setup, now);
        let presented = match (&rules.player, opening) {
            (Some(identity), Opening::WebSocket(it)) if HAS_RULES => {
                identity.presented(&it.target, &it.headers)
            }
            _ => None,
        };
        cx.is_guest = presented.is_none()
            && !(HAS_RULES && rules.player.as_ref().is_some_and(Identity::is_in_login));
        let login: Option<Part<Login>> = part(|| Login::new(presented, &cx));
        let holds = rules.solo_hold && !cx.linked.client;
        let outlives_connections = holds || rules.reconnect;
        // A client is not read while its messages wait behind a login, which is as if it were away.
        let may_be_away =
            cx.linked.client || cx.linked.server || outlives_connections || login.is_some();
        let push_envelopes = part(|| {
            let rule = rules.client_envelopes.as_ref().filter(|rule| rule.wrap_pushes)?;
            Some(PushEnvelopes::new(rule.format.clone(), cx.rng.random(), holds))
        });
        let server_acks =
            part(|| Some(ServerAcks::new(rules.server_envelopes.clone()?, cx.rng.random())));
        let mut session = Self {
            input: ClientInput::new(now),
            calls: Calls::new(outlives_connections, &cx),
            pushes: Pushes::new(push_envelopes),
            outbox: Outbox::new(server_acks.is_some()),
            heartbeats: may_be_away.then(|| Box::new(Heartbeats::new(now))),
            login,
            sequence: part(|| rules.sequence.is_some().then(SequenceGuard::default)),
            server_acks,
            handshake: part(|| {
                outlives_connections.then(|| HandshakeLog::new(rules.limits.message))
            }),
            hold: part(|| holds.then(|| Hold::new(opening, &cx))),
            reconnect: part(|| rules.reconnect.then(|| Reconnect::new(&cx))),
            deferred_dial: None,
            cx,
        };
        let player = presented.and_then(|presented| presented.player);
        session.note_login(player);
        if HAS_RULES && session.login.is_none() {
            session.become_player(player);
        }
        session
    }

    // Events.

    pub fn handle_event(&mut self, from: Side, event: PeerEvent, now: Instant) {
        let cx = &mut self.cx;
        cx.now = now;
        if let (Side::Client, Some(watcher)) = (from, &mut cx.watcher) {
            watcher.client_event(&event, now);
        }
        match event {
            PeerEvent::Frame(frame) => self.handle_frame(from, frame),
            PeerEvent::Away => {
                cx.sides[from].go_away(now);
                if let Some(heartbeats) = &mut self.heartbeats {
                    heartbeats.handle_away(from, cx);
                }
            }
            PeerEvent::Back => {
                std::hint::cold_path();
                let noticed = cx.sides[from].away_since().unwrap_or(now);
                cx.sides[from].come_back();
                if HAS_RULES && from == Side::Client {
                    let last_heard = self.input.heard_at();
                    self.calls.handle_outage(Outage { last_heard, noticed, ended: now }, cx);
                    self.input.credit_outage(&mut self.cx);
                }
            }
            PeerEvent::Linked if !HAS_RULES => {}
            PeerEvent::Linked => {
                cx.linked[from] = true;
                self.heartbeats.get_or_insert_with(|| Box::new(Heartbeats::new(now)));
                let server_heartbeat = cx.codec.heartbeat(Side::Server).and_then(|it| it.interval);
                let terms = Terms { server_heartbeat, ..cx.rules.terms() };
                cx.sides[from].push(Frame::Terms(Box::new(terms)));
            }
            PeerEvent::Failed(reason) => {
                if from == Side::Client {
                    self.note_client_connection_ended(ConnectionEnd::Failed);
                }
                self.fail(from, reason);
            }
        }
        self.advance();
    }

    #[inline(never)]
    pub fn handle_timeout(&mut self, now: Instant) {
        let cx = &mut self.cx;
        cx.now = now;
        self.calls.handle_timeout(cx);
        cx.send_queue.handle_timeout(now);
        if let Some(acks) = &mut self.server_acks {
            acks.handle_timeout(&mut self.calls, &self.outbox, cx);
        }
        self.expire_hold();
        self.expire_dials();
        self.advance();
        if let Some(heartbeats) = &mut self.heartbeats {
            heartbeats.handle_timeout(&mut self.cx);
        }
    }

    /// Takes the store's answer to an [`Action::LookUp`], [`Action::Claim`] or [`Action::Wait`].
    pub fn handle_claim(&mut self, key: CallKey, claim: Claim, result: ClaimResult, now: Instant) {
        self.cx.now = now;
        self.calls.handle_claim(key, claim, result, &mut self.cx);
        self.advance();
    }

    /// Takes the answer to an [`Action::Sequence`], or `None` if the store could not be reached.
    pub fn handle_sequence_checks(&mut self, checks: Option<Vec<SequenceCheck>>, now: Instant) {
        self.cx.now = now;
        if let Some(sequence) = &mut self.sequence {
            sequence.handle_checks(checks);
        }
        self.advance();
    }

    /// Takes the outbox that earlier connections left, or `None` while the store cannot tell.
    pub fn handle_outbox(
        &mut self,
        key: Digest,
        stored: Option<Vec<DurableMessage>>,
        now: Instant,
    ) {
        self.cx.now = now;
        self.outbox.load(key, stored, &self.cx);
        self.resend_durable();
        self.advance();
    }

    /// Applies new rules to messages from now on. A session cannot change its protocol, its mode or
    /// how it began, so rules that differ there leave it with the ones it has.
    pub fn set_rules(&mut self, mut rules: Arc<Rules>) {
        if let Some(origin) = &mut self.cx.origin {
            origin.set_own_rules(rules);
            rules = origin.rules(&self.cx.shared.edge_rules);
        }
        self.replace_rules(rules);
    }

    #[cold]
    fn replace_rules(&mut self, rules: Arc<Rules>) {
        let cx = &mut self.cx;
        let beginning = |it: &Rules| (it.observe, it.has_login_route(), it.sequence.is_some());
        if rules.protocol != cx.rules.protocol || beginning(&rules) != beginning(&cx.rules) {
            return;
        }
        if HAS_RULES && cx.linked.client && rules.terms() != cx.rules.terms() {
            cx.sides.client.push(Frame::Terms(Box::new(rules.terms())));
        }
        cx.codec.set_message_limit(rules.limits.message);
        cx.rules = rules;
        // An outbox that is open stays so, since it may hold messages of a route that is now gone.
        if !self.outbox.is_open() {
            self.outbox.open(cx);
        }
    }

    pub fn set_watcher(&mut self, watcher: Box<dyn SessionWatcher>) {
        self.cx.watcher = Some(watcher);
    }

    /// Makes the reports of failures carry the start of the message.
    pub fn report_payloads(&mut self) {
        self.cx.reports_payloads = true;
    }

    /// Sets the player id, for logs, on a session that only relays to another replica.
    pub fn set_player_id(&mut self, player: Option<Digest>) {
        self.cx.player.set(player, &self.cx.shared.players, self.cx.now);
    }

    fn handle_frame(&mut self, from: Side, frame: Frame) {
        if from == Side::Client {
            self.note_client_frame(&frame);
        }
        let cx = &mut self.cx;
        match frame {
            Frame::Close(_) => self.handle_hangup(from, frame),
            // What a client sends after the server's close can be neither run nor answered.
            _ if cx.sides[from].input() != Input::Open => {}
            _ if cx.sides.server.input() == Input::Ended => {}
            Frame::HalfClose => self.handle_hangup(from, frame),
            Frame::Nudge => {}
            Frame::Terms(terms) => {
                if let (Side::Server, Some(origin)) = (from, &mut cx.origin) {
                    if let Some(interval) = terms.server_heartbeat {
                        cx.codec.set_heartbeat_interval(Side::Server, interval);
                    }
                    origin.set_terms(*terms);
                    let rules = origin.rules(&cx.shared.edge_rules);
                    self.replace_rules(rules);
                }
            }
            Frame::Ping(_) | Frame::Pong(_) => {
                let heartbeats = self.heartbeats.as_mut();
                if heartbeats
                    .is_none_or(|it| it.handle_frame(from, &frame, cx) == Disposition::Forward)
                {
                    cx.forward(from, frame);
                }
            }
            Frame::Data(message) if from == Side::Client => self.receive_from_client(message),
            Frame::Data(message) => self.receive_from_server(message),
        }
    }

    /// Does whatever an event has made possible. Every event ends here.
    fn advance(&mut self) {
        if let Some(result) = self.login.as_mut().and_then(|it| it.expire(&self.calls, &self.cx)) {
            self.end_login(result, None);
        }
        self.admit_unread();
        self.calls.flush(&mut self.cx);
        if let (Some(heartbeats), Some(login)) = (&mut self.heartbeats, &self.login) {
            heartbeats.set_client_paused(self.input.has_unread() && login.is_under_way());
        }
        if self.cx.closing.is_under_way() {
            if let Some(reason) = self.cx.closing.take_request() {
                self.end_for(reason);
            }
            if self.cx.closing.is_draining() && self.calls.pending() == 0 {
                self.end_for(Reason::ShuttingDown);
            }
            self.continue_closing();
        }
    }

    // From the client.

    fn note_client_frame(&mut self, frame: &Frame) {
        let now = self.cx.now;
        self.input.note_heard(now);
        match frame {
            Frame::Close(Close::Abrupt) => self.note_client_connection_ended(ConnectionEnd::Failed),
            Frame::Close(_) | Frame::HalfClose => {
                self.note_client_connection_ended(ConnectionEnd::Orderly);
            }
            _ => {
                self.calls.update_deliveries(&mut self.cx, |it| it.client_heard(now));
                if let Some(hold) = &mut self.hold {
                    hold.cancel_probe(&mut self.cx);
                }
            }
        }
    }

    #[cold]
    fn note_client_connection_ended(&mut self, end: ConnectionEnd) {
        let now = self.cx.now;
        self.calls.update_deliveries(&mut self.cx, |it| it.connection_ended(end, now));
    }

    fn receive_from_client(&mut self, message: Message) {
        let received = match self.calls.client_acks_mut() {
            Some(acks) => acks.unwrap(message),
            None => FromClient::Message(message),
        };
        match received {
            FromClient::Message(message) => self.input.feed(message, &mut self.cx),
            FromClient::PushAck(id) => self.pushes.handle_ack(&id),
        }
    }

    /// Admits the client's messages in order, until one has to wait.
    fn admit_unread(&mut self) {
        while self.input.pace(&mut self.cx) == Readiness::Ready
            && self.input.has_unread()
            && !self.cx.closing.is_requested()
            && self.cx.sides.client.is_listening()
        {
            match self.input.next(&mut self.cx) {
                Ok(Some(piece)) => match self.prepare(&piece) {
                    Readiness::Ready => self.admit_piece(piece),
                    Readiness::Waiting => return self.input.put_back(piece),
                },
                Ok(None) => {
                    if let Some(acks) = self.calls.client_acks_mut() {
                        acks.end_payload();
                    }
                }
                Err(reason) => self.cx.closing.request(reason),
            }
        }
    }

    /// Starts whatever a message needs first: room for it, the search for a held session, or the
    /// check of its sequence number.
    fn prepare(&mut self, piece: &Piece) -> Readiness {
        let (cx, packets) = (&mut self.cx, piece.packets());
        self.calls.evict_if_full(cx);
        let would_overtake_outbox =
            self.outbox.is_loading() && packets.iter().any(|it| cx.route_of(it).durable.is_some());
        // A handshake would be sent twice: once from the handshake log, and once as itself.
        let would_be_replayed = self.reconnect.as_ref().is_some_and(|it| it.is_waiting())
            && packets.iter().any(|packet| packet.kind == Kind::Handshake);
        if self.calls.is_full(cx) || would_overtake_outbox || would_be_replayed {
            return Readiness::Waiting;
        }
        let Some(login) = self.login.as_deref_mut() else { return Readiness::Ready };
        let is_enveloped = self.calls.client_acks().is_some_and(|it| it.next_position().is_some());
        let mut guarded = Vec::new();
        for packet in packets {
            let route = cx.route_of(packet);
            if login.request_key(packet, &route, cx).is_some() {
                return Readiness::Waiting;
            }
            let is_login = login.is_login(packet, &route, cx);
            let needs_player = is_login || is_enveloped || route.follows_player();
            if (needs_player && login.is_under_way())
                || (is_login && self.sequence.as_ref().is_some_and(|it| it.is_busy()))
            {
                return Readiness::Waiting;
            }
            if is_login && let Some(hold) = &mut self.hold {
                // A login with attachments cannot be handed to another session in one message.
                if packet.attachments.is_empty()
                    && let Some(player) = login.player_in(packet, cx)
                {
                    hold.search(player, cx);
                }
                if hold.is_searching() {
                    return Readiness::Waiting;
                }
            }
            if route.sequenced && packet.kind.is_command() {
                guarded.push(packet);
            }
        }
        let (Some(sequence), false) = (&mut self.sequence, guarded.is_empty()) else {
            return Readiness::Ready;
        };
        if guarded.iter().all(|packet| login::sender_of(packet, Some(login), cx).is_some()) {
            sequence.request_checks(&guarded, cx);
        }
        if sequence.is_busy() { Readiness::Waiting } else { Readiness::Ready }
    }

    fn admit_piece(&mut self, mut piece: Piece) {
        self.start_deferred_dial();
        if let Some(origin) = &mut self.cx.origin {
            credentials::protect_handshakes(&mut piece);
            origin.protect_logins(&mut piece);
        }
        if let Err(reason) = piece.packets().iter().try_for_each(|it| self.cx.check_fields(it)) {
            return self.cx.closing.request(reason);
        }
        match piece {
            Piece::One(packet) => {
                if let Some(entry) = self.admit(packet, None) {
                    self.cx.send_queue.push_entry(entry);
                }
            }
            Piece::Batch { members, .. } if members.len() > self.cx.rules.limits.pending => {
                self.cx.closing.request(Reason::Overloaded);
            }
            Piece::Batch { whole, members } => self.admit_batch(whole, members),
        }
    }

    #[cold]
    fn admit_batch(&mut self, mut whole: Message, mut members: Vec<Packet>) {
        if let Some(end) = self.login.as_ref().and_then(|it| it.end_in_batch(&members, &self.cx)) {
            let rest = members.split_off(end);
            whole = self.cx.codec.join(&members);
            self.input.put_back(Piece::Batch { whole: self.cx.codec.join(&rest), members: rest });
        }
        let received = ReceivedBatch::new(whole, &members);
        let batch = self.calls.open_batch(members.iter().filter(|it| is_request(it)).count());
        let mut entries: Vec<_> =
            members.into_iter().filter_map(|member| Some(*self.admit(member, batch)?)).collect();
        // A durable message needs an envelope of its own, by which the server knows its copies.
        if self.server_acks.is_some() {
            for entry in entries.extract_if(.., |entry| entry.durable.is_some()) {
                self.cx.send_queue.push_entry(entry);
            }
        }
        self.cx.send_queue.push_batch(received, entries);
    }

    /// Returns a message's entry for the send queue, unless it has been dealt with here.
    fn admit(&mut self, packet: Packet, batch: Option<BatchKey>) -> Option<Box<Entry>> {
        if self.handle_heartbeat(Side::Client, &packet) == Disposition::Absorb {
            return None;
        }
        let has_routes = !self.cx.rules.routes.is_empty();
        let has_rules = has_routes || self.follows_logins() || self.calls.client_acks().is_some();
        let cx = &mut self.cx;
        if packet.kind.is_heartbeat() || !(is_request(&packet) || has_rules) {
            if let Some(log) = &mut self.handshake {
                log.record_from_client(&packet, None);
            }
            let watched = cx.watch_unrouted(&packet);
            return Some(Box::new(Entry { watched, ..Entry::new(packet, None) }));
        }
        if has_routes && !packet.has_shape() {
            let reason = if cx.codec.reads(packet.message.format) {
                Unprotected::UnreadMessage
            } else {
                Unprotected::UnreadFormat
            };
            cx.emit(Action::Unprotected(reason));
        } else if cx.codec.lacks_route_names(&packet) && cx.rules.matches_only_names() {
            cx.emit(Action::Unprotected(Unprotected::UnnamedRoute));
        }
        let route = cx.route_of(&packet);
        let incoming = Incoming { packet, route, batch, sequence_number: None };
        if !has_rules {
            self.calls.admit(incoming, None, |_, _| Ok(None), cx)
        } else if self.follows_logins() {
            self.admit_with_logins(incoming)
        } else {
            self.apply_rules(incoming, false)
        }
    }

    /// Admits a message that may be a handshake, a login or a goodbye.
    #[cold]
    fn admit_with_logins(&mut self, incoming: Incoming) -> Option<Box<Entry>> {
        if self.absorb_repeat(&incoming) == Disposition::Absorb {
            return None;
        }
        let Incoming { packet, route, .. } = &incoming;
        self.note_goodbye(packet, route);
        self.note_namespace(Side::Client, packet);
        let is_login = self.login.as_ref().is_some_and(|it| it.is_login(packet, route, &self.cx));
        let login_route = is_login.then(|| route.clone());
        let entry = self.apply_rules(incoming, is_login)?;
        if let Some(log) = &mut self.handshake {
            log.record_from_client(&entry.packet, login_route.clone());
        }
        if let (Some(login), Some(route)) = (&mut self.login, login_route) {
            let call = if is_request(&entry.packet) { entry.call } else { None };
            login.begin(&entry.packet, route, call, &self.cx);
            self.note_login(self.claimed_player());
        }
        Some(entry)
    }

    #[inline(never)]
    fn apply_rules(&mut self, mut incoming: Incoming, is_login: bool) -> Option<Box<Entry>> {
        // A route's rules are for what the server runs, and not for handshakes or replies.
        if !incoming.packet.kind.is_command() && incoming.packet.kind != Kind::Unknown {
            incoming.route = Matched::fallback(&self.cx.rules);
        }
        let record = match self.record_for(&mut incoming, is_login) {
            Ok(record) => record,
            Err(failure) => {
                self.calls.refuse(incoming, failure, &mut self.cx);
                return None;
            }
        };
        let (cx, outbox) = (&mut self.cx, &mut self.outbox);
        let lifetime = match outbox.lifetime(&incoming.packet, &incoming.route) {
            Some(_) if login::sender_of(&incoming.packet, self.login.as_deref(), cx).is_none() => {
                None
            }
            lifetime => lifetime,
        };
        let persist = |packet: &mut Packet, cx: &mut Context| {
            lifetime.map(|lifetime| outbox.persist(packet, lifetime, cx)).transpose()
        };
        let entry = self.calls.admit(incoming, record, persist, cx)?;
        outbox.note_queued(&entry);
        Some(entry)
    }

    /// The record by which a message's duplicates are known, or the reason why it cannot run.
    fn record_for(
        &mut self,
        incoming: &mut Incoming,
        is_login: bool,
    ) -> Result<Option<Record>, Failure> {
        let Incoming { packet, route, sequence_number, .. } = incoming;
        let (cx, login) = (&mut self.cx, self.login.as_deref());
        let record = if let Some(sequence) = &mut self.sequence
            && route.sequenced
            && packet.kind.is_command()
        {
            let guarded = sequence.apply(packet, cx);
            *sequence_number = guarded.next_number;
            guarded.record?
        } else if is_login || packet.kind == Kind::Handshake {
            // Each connection's login must reach the server.
            None
        } else if let Some(acks) = self.calls.client_acks()
            && let Some(position) = acks.next_position()
        {
            let player = login::sender_of(packet, login, cx);
            Some(dedup::by_envelope(packet, position, acks.window(), player, cx))
        } else if HAS_RULES && route.dedup.is_some() {
            dedup::by_route(packet, route, login::sender_of(packet, login, cx), cx)
        } else {
            None
        };
        if let Some(login) = login
            && !is_login
            && (record.is_some()
                || route.sequenced
                || (is_request(packet) && route.follows_player()))
            && login.is_player_in_doubt(packet, cx)
        {
            return Err(Failure::unknown(Cause::Busy));
        }
        Ok(record)
    }

    // To the server.

    /// Takes the head of the send queue, if it may go to the server now.
    fn take_sendable(&mut self) -> Option<Item> {
        let (cx, calls) = (&mut self.cx, &self.calls);
        let unacked = self.server_acks.as_ref().map_or(0, |acks| acks.bytes());
        let has_no_server = self.deferred_dial.is_some()
            || self.reconnect.as_ref().is_some_and(|it| it.is_waiting());
        let is_blocked = match cx.send_queue.front()? {
            Item::Frame(Frame::Close(_)) => {
                (calls.has_open_claims() || unacked > 0) && cx.closing.may_linger(cx.now)
            }
            item => item.entries().iter().any(|entry| calls.is_blocked(entry, cx)),
        };
        if has_no_server || is_blocked || unacked >= cx.rules.limits.buffer {
            return None;
        }
        cx.send_queue.pop(|entry| calls.is_wanted(entry), || cx.player.state().clone(), cx.now)
    }

    fn send_to_server(&mut self, item: Item) {
        let calls = match &self.server_acks {
            Some(_) => item.entries().iter().filter_map(|entry| entry.call).collect(),
            None => Vec::new(),
        };
        match item {
            Item::Frame(frame) => self.cx.sides.server.push(frame),
            Item::One(mut entry) => {
                if self.write(&mut entry).is_ok() {
                    self.wrap(&mut entry.packet.message, calls, entry.durable);
                    self.cx.sides.server.push_packet(entry.packet);
                }
            }
            Item::Batch(received, mut entries) => {
                std::hint::cold_path();
                entries.retain_mut(|entry| self.write(entry).is_ok());
                let members: Vec<_> = entries.into_iter().map(|entry| entry.packet).collect();
                if let Some(mut message) = received.rebuild(&members, &self.cx.codec) {
                    self.wrap(&mut message, calls, None);
                    self.cx.sides.server.push(Frame::Data(message));
                }
            }
        }
        self.calls.flush(&mut self.cx);
    }

    /// Tells the parts that an entry is being written.
    fn write(&mut self, entry: &mut Entry) -> Result<(), Withdrawn> {
        let (cx, packet) = (&mut self.cx, &mut entry.packet);
        if let Some(id) = entry.durable {
            self.outbox.note_written(id, packet, cx)?;
        }
        if let Some(key) = entry.call {
            self.calls.write(key, packet, cx)?;
        }
        if let Some(reconnect) = &mut self.reconnect {
            reconnect.note_written(packet, entry.call, cx);
        }
        if let Some(watcher) = &mut cx.watcher
            && let Some((watched, route)) = entry.watched.take()
        {
            watcher.sent(watched, packet, route, cx.now);
        }
        Ok(())
    }

    /// Puts a message into an envelope, if the server speaks them.
    #[inline(always)]
    fn wrap(&mut self, message: &mut Message, mut calls: Vec<CallKey>, durable: Option<u64>) {
        if let Some(acks) = &mut self.server_acks {
            calls.retain(|&key| self.calls.contains(key));
            *message = acks.wrap(message.clone(), calls, durable, &mut self.cx);
        }
    }

    fn resend_durable(&mut self) {
        let (login, acks) = (self.login.as_deref(), self.server_acks.as_deref());
        let may_send = |id, packet: &Packet, cx: &Context| {
            !acks.is_some_and(|acks| acks.has_durable(id))
                && login::sender_of(packet, login, cx).is_some()
        };
        self.outbox.resend(may_send, &mut self.calls, &mut self.cx);
    }

    // From the server.

    fn receive_from_server(&mut self, message: Message) {
        let message = match &mut self.server_acks {
            Some(acks) => acks.unwrap(message, &mut self.calls, &mut self.outbox, &mut self.cx),
            None => Some(message),
        };
        let Some(message) = message else { return };
        self.cx.codec.feed(Side::Server, message);
        while self.cx.sides.server.is_listening() {
            let mut piece = match self.cx.codec.next(Side::Server) {
                Ok(Some(piece)) => piece,
                Ok(None) => return,
                Err(reason) => return self.fail(Side::Server, reason),
            };
            if self.cx.linked.client {
                credentials::protect_handshakes(&mut piece);
                // The answer to a login often holds a token of its own.
                if self.login.as_ref().is_some_and(|login| login.awaits_answer()) {
                    credentials::protect(&mut piece);
                }
            }
            match piece {
                Piece::One(packet) => {
                    if let Some(packet) = self.handle_server_packet(packet) {
                        self.send_to_client(packet);
                    }
                }
                Piece::Batch { whole, members } => self.handle_server_batch(whole, members),
            }
            self.calls.flush(&mut self.cx);
        }
    }

    #[cold]
    fn handle_server_batch(&mut self, whole: Message, members: Vec<Packet>) {
        let received = ReceivedBatch::new(whole, &members);
        self.calls.gather(None);
        for member in members {
            match self.handle_server_packet(member) {
                Some(push) if push.kind == Kind::Push && self.travels_alone(&push) => {
                    self.send_to_client(push);
                }
                other => self.calls.gather(other),
            }
        }
        let (members, cx) = (self.calls.end_gathering(), &mut self.cx);
        if !cx.sides.client.is_open() {
            pushes::report_missed(members, cx);
        } else if let Some(message) = received.rebuild(&members, &cx.codec) {
            cx.sides.client.push(Frame::Data(message));
        }
    }

    /// A push that may outlast the connection or be thinned out cannot share a message with replies.
    fn travels_alone(&self, push: &Packet) -> bool {
        let cx = &self.cx;
        self.hold.is_some()
            || self.calls.client_acks().is_some()
            || (cx.sides.client.is_behind(cx.now)
                && pushes::retention_of(push, cx) != Retention::Keep)
    }

    /// Consumes a packet that answers something, and hands back any other.
    fn handle_server_packet(&mut self, mut packet: Packet) -> Option<Packet> {
        if self.handle_heartbeat(Side::Server, &packet) == Disposition::Absorb {
            return None;
        }
        match self.reconnect.as_mut().map(|it| it.handle_server_packet(&packet, &self.cx)) {
            None | Some(ReplayAnswer::Unrelated) => {}
            Some(ReplayAnswer::Fresh) => self.take_dial_step(DialStep::Replay),
            Some(ReplayAnswer::Repeated) => {
                self.take_dial_step(DialStep::Replay);
                return None;
            }
            Some(ReplayAnswer::Refused) => {
                self.take_dial_step(DialStep::GiveUp(Reason::SessionLost.into()));
                return None;
            }
        }
        if let (Kind::Reply | Kind::StreamItem, Some(id)) = (packet.kind, &packet.id) {
            if let Some(watcher) = &mut self.cx.watcher {
                watcher.replied(&packet, &self.cx.codec, self.cx.now);
            }
            let Some(key) = self.calls.find(id) else {
                return self.calls.passes_unknown_replies().then_some(packet);
            };
            self.handle_reply(key, packet);
            return None;
        }
        if self.follows_logins() {
            self.note_server_packet(&mut packet);
        }
        self.cx.observe_balances(&packet);
        Some(packet)
    }

    fn handle_reply(&mut self, key: CallKey, mut reply: Packet) {
        if let Some(acks) = &mut self.server_acks {
            acks.handle_reply(key);
        }
        // Other replies are spared a search of the outbox.
        if self.outbox.is_open() && self.calls.is_durable(key) {
            self.outbox.handle_reply(key, &mut self.cx);
        }
        if reply.kind == Kind::Reply {
            if let Some(reconnect) = &mut self.reconnect {
                reconnect.note_reply(key, &reply, &self.cx);
            }
            if self.login.is_some() {
                self.note_login_answer(&mut reply, Some(key));
            }
        }
        self.calls.handle_reply(key, reply, &mut self.cx);
    }

    /// A push can outlast the client's connection. All else is lost with it.
    fn send_to_client(&mut self, packet: Packet) {
        let cx = &mut self.cx;
        match packet.kind {
            Kind::Push | Kind::Request | Kind::Notification | Kind::Unknown => {
                self.pushes.push(packet, cx);
            }
            kind if kind.is_heartbeat() => cx.sides.client.push_heartbeat(packet),
            // Some protocols answer the client's heartbeat with a reply, for which there is no call.
            Kind::Reply if cx.codec.heartbeat(Side::Client).is_some() => {
                cx.sides.client.push_heartbeat(packet);
            }
            _ => cx.sides.client.push_packet(packet),
        }
    }

    #[inline]
    fn handle_heartbeat(&mut self, from: Side, packet: &Packet) -> Disposition {
        match &mut self.heartbeats {
            Some(heartbeats) => heartbeats.handle_packet(from, packet, &mut self.cx),
            None => Disposition::Forward,
        }
    }

    // Logins.

    /// Whether any part has to know of handshakes, logins and goodbyes.
    fn follows_logins(&self) -> bool {
        self.login.is_some() || self.handshake.is_some()
    }

    /// Notes a packet of the server's that is no reply, and so may be a handshake or a goodbye.
    #[cold]
    fn note_server_packet(&mut self, packet: &mut Packet) {
        if let Some(log) = &mut self.handshake {
            log.record_from_server(packet, &self.cx.codec);
            if packet.kind == Kind::Handshake && !self.cx.codec.is_replayable(packet) {
                self.cx.emit(Action::Unprotected(Unprotected::ServerRecovers));
            }
            self.note_goodbye(packet, &self.cx.route_of(packet));
        }
        self.note_namespace(Side::Server, packet);
        self.note_login_answer(packet, None);
    }

    fn note_login(&mut self, player: Option<Digest>) {
        if let (Some(reconnect), Some(player)) = (&mut self.reconnect, player) {
            reconnect.note_login(player, &self.cx);
        }
    }

    fn note_namespace(&mut self, from: Side, packet: &Packet) {
        if let Some(login) = &mut self.login
            && (packet.kind == Kind::Handshake
                || (from, packet.kind) == (Side::Server, Kind::Goodbye))
            && let Some(namespace) = self.cx.codec.scope(packet)
        {
            login.handle_namespace(from, namespace, packet, &self.cx);
            if from == Side::Server {
                self.resend_durable();
            }
        }
    }

    /// Notes a logout or a kick, after which neither side is waited for.
    fn note_goodbye(&mut self, packet: &Packet, route: &Route) {
        let (Some(log), cx) = (&mut self.handshake, &mut self.cx) else { return };
        if route.goodbye {
            cx.closing.set_goodbye(true);
        } else if packet.kind == Kind::Goodbye {
            if log.leave(packet, &cx.codec) == GoodbyeScope::Session {
                cx.closing.set_goodbye(true);
            }
            if let Some(reconnect) = &mut self.reconnect {
                reconnect.note_goodbye(packet, cx);
            }
        }
    }

    /// Ends the login that a packet answers. One that accepts it gets the first sequence number.
    #[cold]
    fn note_login_answer(&mut self, packet: &mut Packet, call: Option<CallKey>) {
        let Some(login) = &mut self.login else { return };
        let Some(result) = login.handle_server_packet(packet, call, &self.cx) else { return };
        self.end_login(result, Some(packet));
        if let (Some(sequence), LoginResult::Accepted(Some(_))) = (&mut self.sequence, result) {
            sequence.restart(&mut self.cx);
            if let Some(number) = sequence.number(&self.cx) {
                sequence::write_number(packet, number, &self.cx);
            }
        }
    }

    #[cold]
    fn end_login(&mut self, result: LoginResult, answer: Option<&Packet>) {
        match (&mut self.handshake, result) {
            (Some(log), LoginResult::Accepted(_)) => log.end_login(answer),
            (Some(log), LoginResult::Failed) => log.end_login(None),
            // The log stays incomplete until a login is answered.
            _ => {}
        }
        match result {
            LoginResult::Accepted(player) => self.become_player(player),
            LoginResult::PlayerUnknown => self.become_player(None),
            LoginResult::Failed => {}
        }
    }

    /// From here on the connection has this player's records, rate buckets and guards.
    fn become_player(&mut self, player: Option<Digest>) {
        let cx = &mut self.cx;
        cx.player.set(player, &cx.shared.players, cx.now);
        cx.closing.set_goodbye(false);
        cx.forget_balances();
        if let Some(hold) = &self.hold {
            cx.emit(Action::ResumeKey(player.map(|player| hold.resume_key(player))));
        }
        self.outbox.open(cx);
    }

    // Solo hold.

    /// Asks whether another connection of this player may take the session over. The answer is an
    /// [`Action::Probed`].
    pub fn probe_client(&mut self, now: Instant) {
        self.cx.now = now;
        match (self.can_hold(), &mut self.hold, &mut self.heartbeats) {
            (true, Some(hold), Some(heartbeats)) => {
                hold.probe(self.input.heard_at(), heartbeats, &mut self.cx);
            }
            _ => self.cx.emit(Action::Probed { vacant: false }),
        }
    }

    /// Takes a returning client, unless another has been quicker. `login` is what
    /// [`Session::take_client`] returned for it.
    pub fn handle_return(&mut self, login: Option<Message>, now: Instant) -> NewPeer {
        self.cx.now = now;
        let is_vacant = self.can_hold() && self.cx.sides.client.input() == Input::Detached;
        let (true, Some(hold), Some(log)) = (is_vacant, &mut self.hold, &self.handshake) else {
            return NewPeer::Unwanted;
        };
        hold.resume(login.is_some(), log, &mut self.cx);
        if !hold.expects_repeats() {
            self.finish_resuming();
        }
        self.cx.forget_balances();
        self.input.credit_outage(&mut self.cx);
        self.input.note_heard(now);
        if let Some(login) = login {
            self.handle_frame(Side::Client, Frame::Data(login));
        }
        self.advance();
        NewPeer::Attached
    }

    /// Takes the answer to an [`Action::FindSession`] that found none vacant.
    pub fn handle_session_not_found(&mut self, now: Instant) {
        self.cx.now = now;
        if let Some(hold) = &mut self.hold {
            hold.attach();
        }
        self.advance();
    }

    /// Gives the client up to a session that was found, and returns the unread message or chunk
    /// that holds its login. A server's connection that greeted the client is closed.
    pub fn take_client(&mut self, now: Instant) -> Option<Message> {
        self.cx.now = now;
        if self.cx.closing.has_begun() {
            return None;
        }
        let mut unread = self.input.take_all(&mut self.cx)?;
        if let Some(acks) = self.calls.client_acks() {
            unread = acks.rewrap(unread);
        }
        self.cx.sides.client.detach(now);
        self.close(Side::Client, Close::Coded { code: 1000, reason: String::new() });
        Some(unread)
    }

    fn can_hold(&self) -> bool {
        let log = self.handshake.as_ref();
        self.hold.is_some() && log.is_some_and(|log| hold::is_possible(log, &self.cx))
    }

    /// Lets go of a client that dropped, and keeps the session for its return.
    fn detach_client(&mut self) {
        self.note_client_connection_ended(ConnectionEnd::Failed);
        let cx = &mut self.cx;
        if let Some(watcher) = &mut cx.watcher {
            watcher.client_event(&PeerEvent::Frame(Frame::Close(Close::Abrupt)), cx.now);
        }
        let unsent = cx.sides.client.detach(cx.now);
        self.pushes.hold(unsent, cx);
        self.calls.handle_client_lost();
        self.input.discard(cx);
        if let Some(sequence) = &mut self.sequence {
            sequence.discard_checks();
        }
        if let Some(heartbeats) = &mut self.heartbeats {
            heartbeats.handle_lost(Side::Client, cx);
        }
        if let Some(hold) = &mut self.hold {
            hold.detach(cx);
        }
    }

    /// Absorbs a message with which a returning client repeats its handshake or login.
    fn absorb_repeat(&mut self, incoming: &Incoming) -> Disposition {
        let (hold, log) = match (&mut self.hold, &self.handshake) {
            (Some(hold), Some(log)) if hold.expects_repeats() => (hold, log),
            _ => return Disposition::Forward,
        };
        let (cx, login) = (&mut self.cx, self.login.as_deref());
        let number = self.sequence.as_ref().and_then(|sequence| sequence.number(cx));
        match hold.answer_repeat(incoming, log, login, number, &mut self.calls, cx) {
            Repeat::Answered if hold.expects_repeats() => {}
            Repeat::Answered => self.finish_resuming(),
            // A second handshake cannot go to the server, so the client has to connect afresh.
            Repeat::OtherSession => {
                self.pushes.abandon(cx);
                cx.closing.request(Reason::SessionLost);
            }
            Repeat::No => {
                self.finish_resuming();
                return Disposition::Forward;
            }
        }
        Disposition::Absorb
    }

    fn finish_resuming(&mut self) {
        if let Some(hold) = self.hold.as_mut().filter(|hold| hold.is_resuming()) {
            hold.attach();
            self.pushes.release(&mut self.cx);
        }
    }

    fn expire_hold(&mut self) {
        match self.hold.as_ref().and_then(|hold| hold.expired(self.cx.now)) {
            Some(Expired::Hold) => self.end_for(Reason::HoldExpired),
            Some(Expired::Resume) => self.finish_resuming(),
            // A client that is not being read cannot be blamed for its silence.
            Some(Expired::Probe) if self.wants_input(Side::Client) && self.can_hold() => {
                self.detach_client();
            }
            Some(Expired::Probe) => {
                if let Some(hold) = &mut self.hold {
                    hold.cancel_probe(&mut self.cx);
                }
            }
            None => {}
        }
    }

    // Dialling the server.

    /// Starts the session with no server. It asks for one once its client has spoken.
    pub fn defer_dial(&mut self, now: Instant) {
        self.cx.now = now;
        self.deferred_dial = part(|| Some(DeferredDial::new(&mut self.cx)));
    }

    /// Takes the result of an [`Action::Dial`].
    pub fn handle_dial(&mut self, result: Dialled, now: Instant) -> NewPeer {
        self.cx.now = now;
        let mut is_wanted = false;
        if self.deferred_dial.take_if(|dial| dial.is_dialling()).is_some() {
            is_wanted = result == Dialled::Connected;
            if is_wanted {
                self.cx.sides.server.reattach();
            } else {
                self.fail(Side::Server, Reason::UpstreamUnavailable);
            }
        } else if let (Some(reconnect), Some(log)) = (&mut self.reconnect, &self.handshake) {
            let next = reconnect.handle_dial(result, log, &mut self.cx);
            is_wanted = next == DialStep::Replay;
            self.take_dial_step(next);
        }
        self.advance();
        if is_wanted { NewPeer::Attached } else { NewPeer::Unwanted }
    }

    fn start_deferred_dial(&mut self) {
        if let Some(dial) = &mut self.deferred_dial {
            dial.start(self.hold.as_ref().is_some_and(|hold| hold.is_searching()), &mut self.cx);
        }
    }

    fn expire_dials(&mut self) {
        match &self.deferred_dial {
            Some(dial) if dial.has_failed(self.cx.now) => {
                self.take_dial_step(DialStep::GiveUp(Reason::UpstreamUnavailable.into()));
            }
            Some(dial) if dial.deadline() <= self.cx.now => self.start_deferred_dial(),
            _ => {}
        }
        if let Some(next) = self.reconnect.as_mut().map(|it| it.handle_timeout(&mut self.cx)) {
            self.take_dial_step(next);
        }
    }

    /// Lets go of a server that is restarting, if the session can wait for it.
    fn detach_server(&mut self, close: Close) -> DialStep {
        let cx = &mut self.cx;
        let (Some(reconnect), Some(log), Some(heartbeats)) =
            (&mut self.reconnect, &self.handshake, &mut self.heartbeats)
        else {
            return DialStep::GiveUp(close);
        };
        // A server that hangs up on a silent client is not restarting.
        if heartbeats.is_client_unresponsive(cx.now) {
            return DialStep::GiveUp(close);
        }
        let next = reconnect.handle_hangup(close, log, cx);
        if next == DialStep::Wait {
            heartbeats.handle_lost(Side::Server, cx);
            cx.forget_balances();
            let acks = self.server_acks.as_ref();
            self.calls.handle_server_lost(|key| acks.is_some_and(|acks| acks.has_call(key)), cx);
        }
        next
    }

    #[cold]
    fn take_dial_step(&mut self, next: DialStep) {
        let cx = &mut self.cx;
        match (next, &mut self.reconnect) {
            (DialStep::GiveUp(close), _) => {
                undelivered::abort(Side::Server, close.clone(), &mut self.cx);
                self.close(Side::Server, close);
            }
            (DialStep::Replay, Some(reconnect)) => {
                for mut packet in reconnect.take_replay(cx) {
                    if let Some(acks) = &mut self.server_acks {
                        packet.message = acks.wrap_once(packet.message);
                    }
                    cx.sides.server.push_packet(packet);
                }
                if !reconnect.is_waiting() {
                    if let Some(acks) = &mut self.server_acks {
                        acks.resend_all(&mut self.calls, &self.outbox, cx);
                    }
                    self.resend_durable();
                }
            }
            (DialStep::Replay | DialStep::Wait, _) => {}
        }
    }

    // Closing. Pending requests are answered first, and each side's close reaches the other.

    /// Ends the session for a reason of the sidecar's. What the client has sent still goes out, and
    /// its requests get a moment to be answered.
    pub fn end(&mut self, reason: Reason, now: Instant) {
        self.cx.now = now;
        self.end_for(reason);
    }

    /// Refuses new requests, and ends the session once none is pending.
    pub fn drain(&mut self, now: Instant) {
        self.cx.now = now;
        self.cx.closing.drain();
        self.advance();
    }

    #[cold]
    fn end_for(&mut self, reason: Reason) {
        if self.cx.sides.client.input() != Input::Ended {
            self.begin_closing(Side::Client, &reason.into(), Some(reason));
            self.input.refuse_all(&mut self.calls, &mut self.cx);
            self.close(Side::Client, reason.into());
            self.continue_closing();
        }
    }

    /// A side's connection has ended. The session may wait for another in its place.
    #[cold]
    fn handle_hangup(&mut self, side: Side, frame: Frame) {
        let close = if let Frame::Close(close) = &frame { close.clone() } else { Close::Plain };
        // A WebSocket's close frame is a goodbye, but the end of a stream says nothing.
        let may_return = self.cx.is_stream || close == Close::Abrupt;
        if side == Side::Client && may_return && self.can_hold() {
            return self.detach_client();
        }
        if side == Side::Server && self.detach_server(close.clone()) == DialStep::Wait {
            return;
        }
        match frame {
            Frame::HalfClose => self.half_close(side),
            _ => self.close(side, close),
        }
    }

    /// Ends the session because a side has broken a rule or a limit, or its link has given up.
    #[cold]
    fn fail(&mut self, side: Side, reason: Reason) {
        self.begin_closing(side, &reason.into(), Some(reason));
        undelivered::abort(side, reason.into(), &mut self.cx);
        self.close(side, reason.into());
    }

    /// Ends a side's input, and passes its close on to the other.
    fn close(&mut self, side: Side, close: Close) {
        let input = self.cx.sides[side].input();
        if input == Input::Ended {
            return;
        }
        self.begin_closing(side, &close, None);
        let close = self.reason().map_or(close, Close::from);
        self.cx.sides[side].end_input();
        if input == Input::Detached || close == Close::Abrupt {
            undelivered::abort(side, Close::Abrupt, &mut self.cx);
        }
        if side == Side::Server {
            self.abandon_requests();
        }
        self.cx.forward(side, Frame::Close(close.clone()));
        // Nobody waits any longer for a connection that was to take the other side's place.
        let mut was_dialling = self.deferred_dial.take().is_some();
        if let Some(reconnect) = &mut self.reconnect {
            was_dialling |= reconnect.is_waiting();
            reconnect.cancel();
        }
        if was_dialling {
            undelivered::abort(Side::Server, close.clone(), &mut self.cx);
        }
        if was_dialling || self.cx.sides[side.other()].input() == Input::Detached {
            self.close(side.other(), close);
        }
    }

    fn half_close(&mut self, side: Side) {
        let other = self.cx.sides[side.other()].input();
        if other == Input::Detached {
            return self.close(side, Close::Plain);
        }
        if let Some(remainder) = self.cx.codec.remainder(side) {
            self.cx.forward(side, Frame::Data(remainder));
        }
        self.cx.sides[side].half_close_input();
        if side == Side::Server {
            self.abandon_requests();
        }
        self.cx.forward(side, Frame::HalfClose);
        if other == Input::HalfClosed {
            for side in Side::BOTH {
                self.close(side, Close::Plain);
            }
        }
    }

    fn begin_closing(&mut self, by: Side, close: &Close, reason: Option<Reason>) {
        self.finish_resuming();
        let cx = &mut self.cx;
        cx.closing.begin(by, close, reason, cx.rules.hold, cx.now);
        // A closing session has no use for another client.
        if let Some(mut hold) = self.hold.take() {
            hold.cancel_probe(cx);
            self.pushes.abandon(cx);
        }
    }

    /// Answers every request, since no reply can come any more.
    fn abandon_requests(&mut self) {
        self.calls.abandon(&mut self.cx);
        if let Some(acks) = &mut self.server_acks {
            acks.abandon(&mut self.calls, &mut self.cx);
        }
        self.input.refuse_all(&mut self.calls, &mut self.cx);
    }

    #[cold]
    fn continue_closing(&mut self) {
        while let Some(step) = self.cx.closing.poll_step(self.calls.pending(), self.cx.now) {
            match step {
                ClosingStep::Echo(to, _) if self.cx.sides[to].is_sealed() => {}
                ClosingStep::Echo(to, close) => {
                    if to == Side::Client {
                        self.calls.fail_requests(&mut self.cx);
                    }
                    self.cx.forward(to.other(), Frame::Close(close));
                }
                ClosingStep::GiveUp => {
                    self.abandon_requests();
                    for side in Side::BOTH {
                        self.cx.sides[side].end_input();
                        undelivered::abort(side, Close::Abrupt, &mut self.cx);
                    }
                }
            }
        }
    }

    /// Notes that a side has taken a frame from a closing session.
    #[cold]
    fn note_closing_progress(&mut self, to: Side, frame: &Frame) {
        self.cx.closing.note_progress(self.cx.rules.hold, self.cx.now);
        let Frame::Close(close) = frame else { return };
        // Only a WebSocket's close frame draws an echo. Behind a link it may still be on its way.
        if self.cx.is_stream || *close == Close::Abrupt {
            self.close(to, close.clone());
        }
        if Side::BOTH.into_iter().all(|side| self.cx.sides[side].is_closed()) {
            self.cx.closing.note_both_closed(self.cx.now);
        }
    }

    // Output.

    /// The next frame for a side. Call it only when the frame would leave at once: from here on, a
    /// request counts as having reached the server.
    pub fn poll_transmit(&mut self, to: Side, now: Instant) -> Option<Frame> {
        self.cx.now = now;
        while to == Side::Server && self.cx.sides.server.is_empty() {
            let item = self.take_sendable()?;
            self.send_to_server(item);
        }
        let mut frame = self.cx.sides[to].pop()?;
        if let (Side::Client, Frame::Close(close)) = (to, &mut frame) {
            self.cx.rules.protocol.adapt_close(close);
        }
        if self.cx.closing.has_begun() {
            self.note_closing_progress(to, &frame);
        }
        if self.input.has_unread() || self.cx.closing.is_draining() {
            self.advance();
        }
        Some(frame)
    }

    /// Whether [`Session::poll_transmit`] is worth calling.
    pub fn has_output(&self, to: Side) -> bool {
        !self.cx.sides[to].is_empty() || (to == Side::Server && !self.cx.send_queue.is_empty())
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.cx.poll_action()
    }

    /// When [`Session::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let cx = &self.cx;
        earliest([
            self.input.paused_until(cx),
            self.calls.deadline(),
            cx.send_queue.deadline(),
            cx.closing.deadline(),
            self.heartbeats.as_ref().and_then(|heartbeats| heartbeats.deadline(cx)),
            self.login.as_ref().and_then(|login| login.deadline()),
            self.server_acks.as_ref().and_then(|acks| acks.deadline()),
            self.hold.as_ref().and_then(|hold| hold.deadline()),
            self.reconnect.as_ref().and_then(|reconnect| reconnect.deadline(cx)),
            self.deferred_dial.as_ref().map(|dial| dial.deadline()),
        ])
    }

    // Questions.

    /// Whether there is room for a side's next frame. Not reading is what slows a sender down.
    pub fn wants_input(&self, from: Side) -> bool {
        let (cx, to) = (&self.cx, from.other());
        let is_paused = match from {
            // During the first dial, the client's close would overtake what it sent before.
            Side::Client => {
                self.input.has_unread()
                    || self.deferred_dial.as_ref().is_some_and(|dial| dial.is_dialling())
                    || self.queued(from) + self.calls.ordered_bytes() >= cx.flood_limit(from)
            }
            // Answers that wait for their turn need the server's next replies, so they pause it last.
            Side::Server => {
                self.queued(from) >= cx.flood_limit(from)
                    || self.calls.ordered_bytes() >= cx.flood_limit(to)
            }
        };
        cx.sides[from].is_listening() && !is_paused && self.queued(to) < cx.buffer_limit(to)
    }

    /// Whether only an outage lets the session read more of the server. Where memory is scarce, its
    /// host should not.
    pub fn is_past_buffer(&self) -> bool {
        self.queued(Side::Client) >= self.cx.rules.limits.buffer
    }

    fn queued(&self, to: Side) -> usize {
        self.cx.sides[to].bytes()
            + match to {
                Side::Client => self.calls.batched_bytes(),
                Side::Server => self.cx.send_queue.bytes(),
            }
    }

    /// Whether anything more is expected from a side.
    pub fn is_listening(&self, from: Side) -> bool {
        self.cx.sides[from].is_listening()
    }

    /// Whether a side's transport only has to be flushed and dropped.
    pub fn is_done(&self, side: Side) -> bool {
        self.cx.closing.has_given_up() || self.cx.sides[side].is_done()
    }

    /// Why the sidecar ended the session, if it did.
    pub fn reason(&self) -> Option<Reason> {
        self.cx.closing.reason()
    }

    pub fn rules(&self) -> &Arc<Rules> {
        &self.cx.rules
    }

    /// Whether the client comes over a link.
    pub fn is_linked(&self) -> bool {
        self.cx.linked.client
    }

    /// The hash of the player's secret.
    pub fn player_id(&self) -> Option<Digest> {
        self.cx.player.id()
    }

    /// The player, or the one that a login under way names. It is good only for choosing a server.
    pub fn claimed_player(&self) -> Option<Digest> {
        self.login.as_ref().map_or(self.player_id(), |login| login.claimed_player(&self.cx))
    }

    /// The player of the login that waits for the answer to an [`Action::FindSession`].
    pub fn resuming_player(&self) -> Option<Digest> {
        let login = self.login.as_ref()?;
        self.input.waiting()?.packets().iter().find_map(|packet| login.player_in(packet, &self.cx))
    }

    pub fn pending_requests(&self) -> usize {
        self.calls.pending()
    }

    /// The requests that have no answer yet, oldest first.
    pub fn awaited(&self, now: Instant) -> impl Iterator<Item = Awaited> {
        self.calls.awaited(now)
    }

    /// Since when a side has been out of reach.
    pub fn away_since(&self) -> Option<Instant> {
        self.cx.sides.client.away_since().or(self.cx.sides.server.away_since())
    }

    /// Accounts for what a side's link took and did not confirm before it was lost.
    pub fn unconfirmed(&self, to: Side, messages: Vec<Message>) -> Option<Undelivered> {
        let packets = messages.into_iter().map(|it| self.cx.codec.classify(to.other(), it));
        undelivered::describe(to, packets, Outcome::Unknown, &self.cx)
    }

    /// The size of the messages that are queued, kept or cached.
    pub fn buffered_bytes(&self) -> usize {
        self.cx.sides.client.bytes()
            + self.queued(Side::Server)
            + self.calls.bytes()
            + self.pushes.bytes()
            + self.server_acks.as_ref().map_or(0, |acks| acks.bytes())
            + self.handshake.as_ref().map_or(0, |log| log.bytes())
            + self.reconnect.as_ref().map_or(0, |reconnect| reconnect.bytes())
    }

    /// All that a client can make this session hold, for the memory budget.
    pub fn memory_bytes(&self) -> usize {
        self.buffered_bytes()
            + self.calls.overhead_bytes()
            + self.cx.codec.buffered_bytes()
            + self.input.bytes()
            + self.outbox.bytes()
            + self.cx.watcher.as_ref().map_or(0, |watcher| watcher.memory_bytes())
            + self.login.as_ref().map_or(0, |login| login.bytes())
    }
}

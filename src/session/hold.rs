//! Solo hold: keeps the server's connection for a client that dropped, and gives it to the same
//! player's next connection.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::header::SEC_WEBSOCKET_PROTOCOL;

use super::{
    Action, Held, Matched, PlayerSource, Rules, Session,
    answers::Source,
    lane::{Input, frames_len, frames_of},
    pending::Caller,
};
use crate::{
    message::{Close, Digest, Frame, Message, Opening, PeerEvent, Reason, Side},
    protocol::{Kind, Packet, Piece},
};

/// How long a client has to show that it is still there. It allows for a resend or two on a poor
/// network, and a returning player waits this long.
const CHALLENGE_WAIT: Duration = Duration::from_secs(3);
/// How long pushes wait for a returning client that repeats only part of its handshake.
const REJOIN_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Hold {
    /// What the client connected to.
    place: Digest,
    state: State,
    /// When a client that has not answered a challenge counts as gone.
    challenge_ends: Option<Instant>,
    /// The steps of the script that the present client has yet to repeat.
    unplayed: Vec<usize>,
    pushes: BTreeMap<u64, Vec<Frame>>,
    /// Where in `pushes` the one of each `latest` route is.
    latest: BTreeMap<Vec<u8>, u64>,
    bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The login that will name the player has not come yet.
    Anonymous,
    /// It has, and waits while the driver looks for that player's held session.
    Seeking,
    Attached,
    Detached {
        until: Instant,
    },
    Rejoining {
        until: Instant,
    },
}

impl Rules {
    /// The seat that an upgrade request lays claim to, if it names its player.
    pub fn seat(&self, opening: &Opening) -> Option<Digest> {
        let Opening::WebSocket(upgrade) = opening else { return None };
        let identity = self.player.as_ref().filter(|_| self.solo_hold)?;
        let player = identity.identify(&upgrade.target, &upgrade.headers)?;
        Some(Digest::of([player, self.place(opening)]))
    }

    /// Two connections are to one place if they differ only in their secret, and in the `t` that
    /// Socket.IO clients add to get past caches. Another room or subprotocol is another session.
    fn place(&self, opening: &Opening) -> Digest {
        let Opening::WebSocket(upgrade) = opening else { return Digest::of([b"stream"]) };
        let source = self.player.as_ref().map(|identity| &identity.source);
        let is_secret =
            |key: &str| matches!(source, Some(PlayerSource::Query(name)) if name == key);
        let query = upgrade.target.query().unwrap_or_default().split('&').filter(|pair| {
            let key = pair.split('=').next().unwrap_or_default();
            !(is_secret(key) || (key == "t" && self.protocol.is_engine_io()))
        });
        let offered = upgrade.headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().map(|v| v.as_bytes());
        Digest::of(
            [upgrade.target.path()].into_iter().chain(query).map(str::as_bytes).chain(offered),
        )
    }
}

impl Hold {
    pub fn new(rules: &Rules, opening: &Opening) -> Self {
        let anonymous = rules.player.as_ref().is_some_and(|identity| identity.is_in_login());
        Self {
            place: rules.place(opening),
            state: if anonymous { State::Anonymous } else { State::Attached },
            challenge_ends: None,
            unplayed: Vec::new(),
            pushes: BTreeMap::new(),
            latest: BTreeMap::new(),
            bytes: 0,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let until = match self.state {
            State::Detached { until } | State::Rejoining { until } => Some(until),
            State::Anonymous | State::Seeking | State::Attached => None,
        };
        until.into_iter().chain(self.challenge_ends).min()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn keeps_pushes(&self) -> bool {
        matches!(self.state, State::Detached { .. } | State::Rejoining { .. })
    }

    fn keep(&mut self, frames: Vec<Frame>, replacing: Option<&[u8]>) {
        let serial = self.pushes.last_key_value().map_or(0, |(last, _)| last + 1);
        let stale = replacing.and_then(|route| self.latest.insert(route.to_vec(), serial));
        self.bytes += frames_len(&frames);
        self.pushes.insert(serial, frames);
        if let Some(stale) = stale.and_then(|stale| self.pushes.remove(&stale)) {
            self.bytes -= frames_len(&stale);
        }
    }
}

impl Session {
    pub(super) fn announce_seat(&mut self) {
        let Some(hold) = &self.hold else { return };
        let seat = self.player_id.map(|player| Digest::of([player, hold.place]));
        self.actions.push_back(Action::Seated(seat));
    }

    fn may_hold(&self) -> bool {
        let whole = self.script.as_ref().is_some_and(|script| script.is_whole());
        self.hold.is_some()
            && self.player_id.is_some()
            && whole
            && !self.said_goodbye
            && self.closing.is_none()
    }

    /// Lets go of a client that dropped, and says whether the session stays for its return.
    pub(super) fn hold_for_client(&mut self, now: Instant) -> bool {
        let held = self.may_hold();
        let Some(hold) = self.hold.as_mut().filter(|_| held) else { return false };
        hold.state = State::Detached { until: now + self.rules.hold };
        let unsent = self.lanes.client.detach(now);
        unsent.into_iter().for_each(|push| hold.keep(push, None));
        if hold.challenge_ends.take().is_some() {
            self.actions.push_back(Action::Challenged { vacant: true });
        }
        self.connection += 1;
        self.batches = Default::default();
        self.codec.discard(Side::Client);
        self.replace_heartbeats_of(Side::Client);
        self.actions.push_back(Action::Drop(Side::Client));
        true
    }

    /// Keeps a push for the client's return. With no room left the session ends: a gap would be
    /// worse than a new login.
    pub(super) fn hold_push(&mut self, push: Packet, now: Instant) {
        let policy = self.route_of(&push).held;
        let Some(hold) = self.hold.as_mut().filter(|_| policy != Held::Drop) else { return };
        let route = (policy == Held::Latest).then(|| push.route().to_vec());
        hold.keep(frames_of(push).collect(), route.as_deref());
        if hold.bytes > self.rules.limits.buffer {
            self.end(Reason::Overloaded, now);
        }
    }

    /// Asks whether another connection of this player may take the session over. The answer is an
    /// [`Action::Challenged`]: yes if the client is gone, or stays silent when it should not.
    pub fn handle_challenge(&mut self, now: Instant) {
        let vacant = self.may_hold() && self.lanes.client.input == Input::Detached;
        let wait =
            if self.stream { self.heartbeat_interval(Side::Client) } else { Some(Duration::ZERO) };
        let testable = !vacant && self.may_hold();
        let Some((hold, wait)) = self.hold.as_mut().zip(wait).filter(|_| testable) else {
            return self.actions.push_back(Action::Challenged { vacant });
        };
        if hold.challenge_ends.is_none() {
            // A byte stream has no ping. Its client has until its next heartbeat is overdue.
            hold.challenge_ends = Some((self.client_heard_at + wait).max(now) + CHALLENGE_WAIT);
            if !self.stream {
                self.ping(Side::Client, Bytes::from_static(b"tideover?"));
            }
        }
    }

    pub(super) fn note_client_alive(&mut self) {
        if self.hold.as_mut().is_some_and(|hold| hold.challenge_ends.take().is_some()) {
            self.actions.push_back(Action::Challenged { vacant: false });
        }
    }

    /// A closing session has no use for another client.
    pub(super) fn stop_holding(&mut self, now: Instant) {
        self.release_pushes(now);
        self.note_client_alive();
        self.hold = None;
    }

    pub(super) fn expire_hold(&mut self, now: Instant) {
        let Some(hold) = &self.hold else { return };
        match hold.state {
            State::Detached { until } if until <= now => self.end(Reason::HoldExpired, now),
            State::Rejoining { until } if until <= now => self.release_pushes(now),
            _ => {}
        }
        let unanswered =
            self.hold.as_ref().and_then(|hold| hold.challenge_ends).is_some_and(|end| end <= now);
        // A client that is not being read cannot be blamed for its silence.
        if unanswered && !(self.wants_input(Side::Client) && self.hold_for_client(now)) {
            self.note_client_alive();
        }
    }

    /// Takes a returning client, unless another has been quicker. One that comes with its `login`
    /// has been through the steps before that already, on a session of its own.
    pub fn handle_return(&mut self, login: Option<Message>, now: Instant) -> bool {
        let vacant = self.may_hold() && self.lanes.client.input == Input::Detached;
        let (Some(hold), Some(script), true) = (&mut self.hold, &self.script, vacant) else {
            return false;
        };
        self.lanes.client.reattach();
        hold.state = State::Rejoining { until: now + REJOIN_WAIT };
        let first =
            login.as_ref().and_then(|_| script.steps.iter().position(|step| step.login.is_some()));
        hold.unplayed = (first.unwrap_or(0)..script.steps.len()).collect();
        self.note_outage(now);
        self.client_heard_at = now;
        self.forget_balances();
        self.play_step(None, None, now);
        if let Some(login) = login {
            self.handle_event(Side::Client, PeerEvent::Frame(Frame::Data(login)), now);
        }
        true
    }

    /// Answers a returning client's repeated handshake or login from the script. Hands back a
    /// packet that is none.
    pub(super) fn absorb_repeat(
        &mut self,
        packet: Packet,
        route: &Matched,
        caller: &Caller,
        now: Instant,
    ) -> Option<Packet> {
        if self.hold.as_ref().is_none_or(|hold| hold.unplayed.is_empty()) {
            return Some(packet);
        }
        let same_player = || self.player_of(&packet) == self.player_id;
        if (packet.kind == Kind::Handshake || (route.login && same_player()))
            && self.play_step(Some(&packet), Some(caller), now)
        {
            return None;
        }
        self.release_pushes(now);
        Some(packet)
    }

    /// Sends the recorded answers to the first unplayed step that has this prompt, if there is one.
    fn play_step(
        &mut self,
        prompt: Option<&Packet>,
        caller: Option<&Caller>,
        now: Instant,
    ) -> bool {
        let (Some(hold), Some(script)) = (&mut self.hold, &self.script) else { return false };
        let signature = |packet: &Packet| (packet.kind, self.codec.topic(packet));
        let fits =
            |&at: &usize| script.steps[at].prompt.as_ref().map(signature) == prompt.map(signature);
        let found =
            hold.unplayed.iter().position(fits).map(|at| &script.steps[hold.unplayed.remove(at)]);
        let done = hold.unplayed.is_empty();
        let played = found.map(|step| (step.answers.clone(), step.login.is_some()));
        if let Some((answers, is_login)) = &played {
            self.replay_answers(answers, *is_login, caller);
        }
        if done {
            self.release_pushes(now);
        }
        played.is_some()
    }

    fn replay_answers(&mut self, answers: &[Packet], is_login: bool, caller: Option<&Caller>) {
        let address = caller.and_then(|caller| caller.address.as_ref());
        let mut reply = None;
        for (position, answer) in answers.iter().enumerate() {
            let number = self.sequence_number().filter(|_| is_login && position == 0);
            let answer = self.stamp(answer.clone(), number);
            match address.filter(|_| answer.kind == Kind::Reply) {
                Some(address) => reply = Some(self.codec.readdress(&answer, address)),
                None => self.lanes.client.push_packet(answer),
            }
        }
        if let Some(caller) = caller {
            self.answer(caller, reply, None, Source::Sidecar);
            self.flush_batches();
        }
    }

    fn release_pushes(&mut self, now: Instant) {
        let Some(hold) = self.hold.as_mut().filter(|h| matches!(h.state, State::Rejoining { .. }))
        else {
            return;
        };
        (hold.state, hold.bytes) = (State::Attached, 0);
        hold.latest.clear();
        let pushes = std::mem::take(&mut hold.pushes);
        self.resend_wrapped_pushes();
        pushes.into_values().for_each(|frames| self.send_push_frames(frames, now));
    }

    /// Whether this login waits while the driver looks for a session to give its client to.
    pub(super) fn seeks_seat(&mut self, login: &Packet) -> bool {
        let player = self.player_of(login).filter(|_| login.attachments.is_empty());
        let Some(hold) = &mut self.hold else { return false };
        if let (State::Anonymous, Some(player)) = (hold.state, player) {
            hold.state = State::Seeking;
            self.actions.push_back(Action::Seek(Digest::of([player, hold.place])));
        }
        hold.state == State::Seeking
    }

    /// The answer to an [`Action::Seek`] that found nothing vacant.
    pub fn handle_no_seat(&mut self, now: Instant) {
        self.hold.iter_mut().for_each(|hold| hold.state = State::Attached);
        self.advance(now);
    }

    /// Gives the client up to the session that a seek found, with the rest of the message
    /// or chunk that held its login. The server's connection, which never saw a login, is closed.
    pub fn surrender_client(&mut self, now: Instant) -> Option<Message> {
        if self.closing.is_some() {
            return None;
        }
        let mut messages = Vec::new();
        while let Ok(Some(piece)) = self.next_piece() {
            match piece {
                Piece::One(packet) => messages.push(packet.message),
                Piece::Batch { whole, .. } => messages.push(whole),
            }
        }
        messages.extend(self.codec.remainder(Side::Client));
        let format = messages.first()?.format;
        let bytes = messages.iter().flat_map(|message| &message.bytes).copied().collect();
        let sent = self.rewrap_from_client(Message { format, bytes });
        self.lanes.client.detach(now);
        self.handle_close(Side::Client, Close::Coded { code: 1000, reason: String::new() }, now);
        Some(sent)
    }
}
